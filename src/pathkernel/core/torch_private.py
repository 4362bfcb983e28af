"""Every use of a name that torch does not promise to keep.

Where such a name has gone, a function here takes a public way to the same result. Where there is none, it raises
`MissingInTorch`. The gradient code then takes its general route, and other callers pass on the refusal.
"""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from pathkernel.core.errors import PathKernelError

Node = Any
"""A node of an autograd graph. Their classes are made at run time."""


class MissingInTorch(PathKernelError):
    """This version of torch lacks a private name."""


_find = getattr  # all private attributes are read through it, so that tests can take each one away


def _optional(owner: Any, name: str) -> Any:
    try:
        return _find(owner, name)
    except AttributeError:
        return None


def _required(owner: Any, name: str) -> Any:
    try:
        return _find(owner, name)
    except AttributeError:
        raise MissingInTorch(
            f"pathkernel needs {name}, which torch {torch.__version__} lacks. Upgrade pathkernel, or install an "
            "earlier torch."
        ) from None


# Autograd graphs. gradients/checks.py compares what is read here with plain autograd before anything relies on it.


def operation(node: Node) -> str:
    """The ATen operator that made the node, such as ``"native_layer_norm"``. Later overloads are ``"squeeze.1"``."""
    return _operator_name(_find(node, "name")())


@cache
def _operator_name(node_name: str) -> str:
    stem, _, overload = node_name.rpartition("Backward")
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", stem).lower() or node_name
    return f"{name}.{overload}" if stem and overload != "0" else name


def saved(node: Node, argument: str) -> Any:
    """What the node kept of one of its operator's arguments or results."""
    return _required(node, f"_saved_{argument}")


def output_shape(node: Node, number: int = 0) -> torch.Size:
    """The shape of one of the operator's results."""
    return torch.Size(_required(node, "_input_metadata")[number].shape)


def leaf_tensor(node: Node) -> Tensor | None:
    """The tensor whose gradient the node accumulates. None for other nodes, and where that cannot be told."""
    return None if node.next_functions else _optional(node, "variable")


def aten(operator: str) -> Callable[..., Any]:
    """A kernel that has no documented function, such as ``"convolution_backward"``."""
    return _required(torch.ops.aten, operator)


def onednn_inner_products(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T`` for contiguous float32 matrices on a CPU."""
    return _required(torch.ops.mkldnn, "_linear_pointwise")(a, b, None, "none", [], "")


def is_fused_weight_norm(function: Callable[..., Any]) -> bool:
    """Whether this is the kernel ``(v, g, dim)`` behind both of torch's ``weight_norm`` wrappers."""
    return getattr(function, "__name__", "").endswith("weight_norm")


def after_backward(callback: Callable[[], None]) -> None:
    """Calls ``callback`` when the backward pass that is running ends."""
    engine = _required(torch.autograd.Variable, "_execution_engine")
    _required(engine, "queue_callback")(callback)


# Tensors


def version(tensor: Tensor) -> int:
    """A number that changes with each write that autograd knows of."""
    if tensor.is_inference():
        return 0
    counter = _optional(tensor, "_version")
    if counter is not None:
        return counter
    content = tensor.detach().to_dense().cpu().contiguous().view(-1)
    return xxh3_64_intdigest(content.view(torch.uint8).numpy().data)


def norms_of_each(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    if fused := _optional(torch, "_foreach_norm"):
        return fused(list(tensors), order)
    return [torch.linalg.vector_norm(tensor, order) for tensor in tensors]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _update_each("_foreach_copy_", Tensor.copy_, targets, sources)


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _update_each("_foreach_add_", Tensor.add_, targets, sources)


def _update_each(name: str, plain: Callable[..., Any], targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if fused := _optional(torch, name):
        fused(list(targets), list(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        plain(target, source)


# Modules


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, with those that are None. Writing to it replaces them."""
    return _required(module, "_buffers")


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` wrapped, if this is such a wrapper."""
    return dict(module.named_children()).get("_orig_mod")


def compiled_in_place(module: nn.Module) -> bool:
    """Whether ``module.compile()`` was called."""
    return _optional(module, "_compiled_call_impl") is not None


def is_torchscript(module: nn.Module) -> bool:
    """Torch is removing TorchScript, so its classes are not named here."""
    return type(module).__module__.startswith("torch.jit")


def is_loss(module: nn.Module) -> bool:
    """Whether the module is one of torch's losses, or a subclass of one. Their base class is private."""
    return any(base.__module__ == nn.MSELoss.__module__ for base in type(module).__mro__)


# Loaders and processes


def persistent_workers(loader: DataLoader) -> Any:
    """None makes the loader start new workers."""
    return _optional(loader, "_iterator")


def set_persistent_workers(loader: DataLoader, workers: Any) -> None:
    loader._iterator = workers


def dataset_behind(iterator: Any) -> Any:
    """The dataset of a DataLoader's iterator, or None for any other object."""
    is_torchs = any(base.__module__ == DataLoader.__module__ for base in type(iterator).__mro__)
    return _optional(iterator, "_dataset") if is_torchs else None


def job_store() -> Any:
    """The key-value store that the processes of a torchrun job share."""
    return _required(dist.distributed_c10d, "_get_default_store")()


def observe_clipping(around: Callable[[list[Tensor], float, float], AbstractContextManager]) -> Callable[[], None]:
    """Makes ``clip_grad_norm_`` scale gradients inside ``around(parameters, max_norm, norm_type)``.

    It works under any name that the function was imported by. Returns a function that undoes it. Where torch has
    changed, nothing is observed.
    """
    home = vars(torch.nn.utils.clip_grad)
    measure, scale = home.get("_get_total_norm"), home.get("_clip_grads_with_norm_")
    if measure is None or scale is None:
        return lambda: None
    latest = threading.local()

    def measuring(tensors: Any, norm_type: float = 2.0, *others: Any, **options: Any) -> Tensor:
        latest.norm_type = float(norm_type)
        return measure(tensors, norm_type, *others, **options)

    def scaling(parameters: Any, max_norm: float, *others: Any, **options: Any) -> None:
        with around(parameters, float(max_norm), getattr(latest, "norm_type", 2.0)):
            scale(parameters, max_norm, *others, **options)

    home.update(_get_total_norm=measuring, _clip_grads_with_norm_=scaling)
    return lambda: home.update(_get_total_norm=measure, _clip_grads_with_norm_=scale)
