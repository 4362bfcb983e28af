"""Sends queries through a sweep in blocks that fit the budget, shared among the processes of a torchrun job."""

from collections.abc import Callable

import torch
from torch import Tensor

from pathkernel.core.memory import allocate
from pathkernel.core.processes import Processes
from pathkernel.core.progress import progress
from pathkernel.core.queries import Queries
from pathkernel.replay.replica import Replica
from pathkernel.store.digests import digest_of
from pathkernel.sweep.plan import Plan

Work = Callable[[Queries, Callable[[], None]], dict[str, Tensor]]
"""``work(block, advance)`` sweeps once, and returns tensors with a row for each query."""


def result_dtype(replica: Replica) -> torch.dtype:
    wide = any(parameter.dtype == torch.float64 for parameter in replica.trained.values())
    return torch.float64 if wide else torch.float32


def in_blocks(
    description: str, replica: Replica, queries: Queries, steps: range, plan: Plan, work: Work
) -> dict[str, Tensor]:
    """The results for all queries, on the CPU."""
    processes = Processes.asking(lambda: f"{description}/{steps}/{_digest(replica, queries)}")
    if processes.size > queries.count:
        processes = Processes()
    start = queries.count * processes.rank // processes.size
    stop = queries.count * (processes.rank + 1) // processes.size
    blocks = queries.blocks(plan.queries, range(start, stop))
    dtype = result_dtype(replica)
    results: dict[str, Tensor] = {}

    def keep(name: str, rows: slice, values: Tensor) -> None:
        if len(values) == queries.count:  # needs no second copy
            results[name] = values.to("cpu", dtype).contiguous()
            return
        if name not in results:
            results[name] = allocate((queries.count, *values.shape[1:]), dtype, plan.budget // 2)
        results[name][rows] = values

    def sweep_own_blocks() -> None:
        with progress(description, len(blocks) * len(steps), memory=plan.memory) as advance:
            for rows in blocks:
                for name, values in work(queries[rows], advance).items():
                    keep(name, rows, values)

    processes.together(sweep_own_blocks, replica.device)
    for values in results.values():
        processes.add_up(values, replica.device)
    return results


def _digest(replica: Replica, queries: Queries) -> str:
    """The same in processes that ask for the same outputs of the same run."""
    replica.seek(replica.recording.steps)
    replica.deploy()
    return digest_of(queries.values())
