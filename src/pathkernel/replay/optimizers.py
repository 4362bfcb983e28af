"""Describes an optimizer for the manifest, and builds it again. No class is ever imported by a stored name."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core.errors import PathKernelError
from pathkernel.optimizers import Settings, optimizer_class, optimizer_name
from pathkernel.store.codec import as_tuples
from pathkernel.store.manifest import OptimizerDescription

_STOCK = "torch.optim."


def is_stock(optimizer: Optimizer) -> bool:
    return optimizer_name(type(optimizer)).startswith(_STOCK)


def plain(value: Any) -> Any:
    """An optimizer's setting as Python numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        return value.item()
    return value


def is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float)


def describe_optimizer(optimizer: Optimizer, parameters: Sequence[int]) -> OptimizerDescription:
    defaults = {key: plain(value) for key, value in optimizer.defaults.items()}
    attributes = {}
    if not is_stock(optimizer):
        inherited = vars(Optimizer([torch.zeros(1)], {}))
        attributes = {key: value for key, value in vars(optimizer).items() if key not in inherited and is_plain(value)}
    storable = {key: value for key, value in defaults.items() if is_plain(value)}
    return OptimizerDescription(optimizer_name(type(optimizer)), storable, list(parameters), attributes)


def build_optimizer(description: OptimizerDescription, tensors: Sequence[Tensor], given: Sequence[type]) -> Optimizer:
    """An optimizer without state. Each update brings its own groups and settings."""
    kind = _class_of(description.name, given)
    parameters = [tensors[index] for index in description.parameters]
    defaults = {key: as_tuples(value) for key, value in description.defaults.items()}
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in defaults.items() if key in accepted}
    try:
        optimizer = kind(parameters, **replayable(options))
    except Exception:  # a class that wants its own kind of groups, or arguments that it does not keep as defaults
        if description.name.startswith(_STOCK):
            raise
        optimizer = kind.__new__(kind)
        Optimizer.__init__(optimizer, parameters, defaults)
    held = {key: as_tuples(value) for key, value in description.attributes.items()}
    vars(optimizer).update({key: value for key, value in held.items() if not hasattr(kind, key)})
    return optimizer


def replayable(settings: Settings) -> dict[str, Any]:
    """Capturing only serves CUDA graphs, and would tie the replay to a GPU."""
    return {**settings, "capturable": False} if settings.get("capturable") else dict(settings)


def classes_of(optimizers: Any) -> list[type]:
    """From None, an optimizer, its class, or a list of those."""
    if optimizers is None:
        return []
    listed = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    kinds = [each if isinstance(each, type) else type(unwrap_optimizer(each)) for each in listed]
    for kind in kinds:
        if not issubclass(kind, Optimizer):
            raise PathKernelError(f"`optimizer` must be a torch.optim.Optimizer or its class. Got {kind.__name__}.")
    return kinds


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrappers, which only hand the step on."""
    while any(kind.__module__.startswith(("accelerate.", "lightning.")) for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def _class_of(name: str, given: Sequence[type]) -> type[Optimizer]:
    for kind in given:
        if not name.startswith(_STOCK) and optimizer_name(kind) == name:
            return kind
    try:
        return optimizer_class(name)
    except PathKernelError:
        if name.startswith(_STOCK):
            raise
    raise PathKernelError(
        f"This run was trained with the optimizer {name}, and loading imports no code. Pass its class: "
        f"pk.load(..., optimizer={name}), or call pk.register_optimizer first."
    )
