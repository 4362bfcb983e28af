"""The processes of a torchrun job, as they record one run or share the queries on one."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pathkernel.core import torch_private
from pathkernel.core.errors import RecordingError

_PATIENCE = 10.0  # seconds to wait for the other processes to ask the same question
_meetings: Counter[str] = Counter()


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1
    group: Any = None

    @staticmethod
    def training(model: nn.Module) -> "Processes":
        """The processes whose gradients are averaged into ``model``'s."""
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                group = module.process_group
                return Processes(dist.get_rank(group), dist.get_world_size(group), group)
        return Processes()

    @staticmethod
    def asking(question: Callable[[], str]) -> "Processes":
        """All processes, if they all come with the same ``question``. One that asks alone must not hang."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return Processes()
        store, size, asked = torch_private.job_store(), dist.get_world_size(), question()
        _meetings[asked] += 1
        key, deadline = f"pathkernel/{asked}/{_meetings[asked]}", time.monotonic() + _PATIENCE
        store.add(key, 1)
        while store.add(key, 0) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        verdict = store.compare_set(f"{key}/verdict", "", "together" if store.add(key, 0) == size else "alone")
        return Processes(dist.get_rank(), size) if verdict == b"together" else Processes()

    def together(self, work: Callable[[], Any], device: torch.device) -> Any:
        """Does ``work`` and waits for the others. If it fails in any process, it fails in all, and none hangs."""
        failed = torch.ones(1)
        try:
            result, failed = work(), torch.zeros(1)
        finally:
            self.add_up(failed, device)
        if failed:
            raise RecordingError("Another process of this job failed. Its error names the cause.")
        return result

    def add_up(self, tensor: Tensor, device: torch.device) -> None:
        """Sums a CPU tensor over the processes, in place. NCCL needs it on ``device``."""
        for part in tensor.view(-1).split(2**24) if self.size > 1 else ():
            total = part.to(device)
            dist.all_reduce(total, group=self.group)
            part.copy_(total)
