"""Sends queries through a sweep in blocks that fit the budget, shared among the processes of a torchrun job."""

from collections.abc import Callable

import torch
from torch import Tensor

from pathkernel.core.memory import allocate
from pathkernel.core.processes import Processes
from pathkernel.core.progress import progress
from pathkernel.replay.queries import Queries
from pathkernel.replay.replica import Replica
from pathkernel.sweep.backward import Plan

Work = Callable[[Queries, Callable[[], None]], dict[str, Tensor]]
"""``work(block, advance)`` sweeps once, and returns tensors with a row for each query."""


def result_dtype(replica: Replica) -> torch.dtype:
    wide = any(parameter.dtype == torch.float64 for parameter in replica.trained.values())
    return torch.float64 if wide else torch.float32


def in_blocks(description: str, queries: Queries, plan: Plan, work: Work) -> dict[str, Tensor]:
    """The results for all queries, on the CPU."""
    replica = queries.replica
    processes = Processes.asking(lambda: f"{description}/{queries.digest()}")
    processes = processes if processes.size <= queries.count else Processes()
    start, stop = (queries.count * rank // processes.size for rank in (processes.rank, processes.rank + 1))
    blocks = [slice(row, min(row + plan.queries, stop)) for row in range(start, stop, plan.queries)]
    results: dict[str, Tensor] = {}

    def sweep_own_blocks() -> None:
        with progress(description, len(blocks) * replica.recording.steps, memory=plan.memory) as advance:
            for rows in blocks:
                for name, values in work(queries[rows], advance).items():
                    if len(values) == queries.count:  # needs no second copy
                        results[name] = values.to("cpu", result_dtype(replica)).contiguous()
                        continue
                    if name not in results:
                        shape = queries.count, *values.shape[1:]
                        results[name] = allocate(shape, result_dtype(replica), plan.budget // 2)
                    results[name][rows] = values

    processes.together(sweep_own_blocks, replica.device)
    for values in results.values():
        processes.add_up(values, replica.device)
    return results
