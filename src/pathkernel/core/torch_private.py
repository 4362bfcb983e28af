"""Every use of a name that torch does not promise to keep."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter


def version(tensor: Tensor) -> int:
    """A counter that rises with each write that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def norms_of_each(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(sources))


def after_backward(callback: Callable[[], None]) -> None:
    """Calls ``callback`` when the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, with those that are None. Writing to it replaces them."""
    return module._buffers


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` wrapped, if this is such a wrapper."""
    return dict(module.named_children()).get("_orig_mod")


def compiled_in_place(module: nn.Module) -> bool:
    """Whether ``module.compile()`` was called."""
    return module._compiled_call_impl is not None


def persistent_workers(loader: DataLoader) -> Any:
    return loader._iterator


def set_persistent_workers(loader: DataLoader, workers: Any) -> None:
    loader._iterator = workers


def dataset_behind(iterator: Any) -> Any:
    """The dataset of a DataLoader's iterator, or None for any other object."""
    return iterator._dataset if isinstance(iterator, _BaseDataLoaderIter) else None


def job_store() -> Any:
    """The key-value store that the processes of a torchrun job share."""
    return dist.distributed_c10d._get_default_store()
