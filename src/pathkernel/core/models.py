"""A model with its optimizers, and all that they hold between two steps."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import torch_private
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import bytes_in

_NUMBERS = (int, float)


@dataclass(frozen=True)
class Mode:
    """How the model was set up for a forward pass."""

    evaluating: tuple[int, ...]  # modules in eval mode
    frozen: tuple[int, ...]  # parameters that did not require a gradient
    autocast: str | None  # the dtype, where autocast was on


@dataclass(frozen=True)
class State:
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    gradients: dict[str, Tensor]
    optimizers: list[dict[str, dict[str, Any]]]  # for each optimizer, each parameter's state

    @property
    def nbytes(self) -> int:
        held = (value for states in self.optimizers for state in states.values() for value in state.values())
        tensors = [*self.parameters.values(), *self.buffers.values(), *self.gradients.values(), *held]
        return bytes_in(tensor for tensor in tensors if isinstance(tensor, Tensor))


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside ``torch.compile`` and ``DistributedDataParallel``, whose names carry no prefix."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = torch_private.inside_compiled(model)
    return model if inner is None else unwrap(inner)


def is_compiled(model: nn.Module) -> bool:
    return any(
        torch_private.inside_compiled(module) is not None or torch_private.compiled_in_place(module)
        for module in model.modules()
    )


def copy_model(model: nn.Module, *, share: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy. Parameters in ``share`` keep their storage, and must not be written to."""
    memo: dict[int, Any] = {id(tensor): nn.Parameter(tensor.data, False) for tensor in share}
    for module in model.modules():  # deepcopy refuses results of a forward pass that a module has kept
        kept = [*vars(module).values(), *torch_private.buffer_table(module).values()]
        memo |= {id(value): value.detach().clone() for value in kept if isinstance(value, Tensor) and not value.is_leaf}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise PathKernelError(
            f"The model cannot be copied ({error}). Move what copy.deepcopy refuses out of the module."
        ) from error


def clone(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's Euclidean norm: a cheap fingerprint of its values."""
    return stacked_norms(tensors).tolist() if tensors else []


def stacked_norms(tensors: Sequence[Tensor]) -> Tensor:
    dense = [t.to_dense() if t.is_sparse else t.detach() if t.requires_grad else t for t in tensors]
    return torch.stack(torch_private.norms_of_each(dense))


class FlatModel:
    """A model's modules, parameters and buffers, listed once so that each step can read them quickly."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.names = list(self.parameters)
        self.tensors = list(self.parameters.values())
        self.index = {id(parameter): index for index, parameter in enumerate(self.tensors)}
        self.device = self.tensors[0].device if self.tensors else torch.device("cpu")
        self._buffer_homes = {
            f"{prefix}.{key}".lstrip("."): (torch_private.buffer_table(module), key)
            for prefix, module in model.named_modules()
            for key in torch_private.buffer_table(module)
        }
        self.has_buffers = bool(self._buffer_homes)
        self._attribute_homes = {
            f"{prefix}.{key}".lstrip("."): (vars(module), key)
            for prefix, module in model.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, _NUMBERS) and key != "training" and not key.startswith("_")
        }

    def attributes(self) -> dict[str, Any]:
        """The plain numbers that modules hold."""
        return {
            name: float(value) if isinstance(value, float) else value
            for name, (home, key) in self._attribute_homes.items()
            if isinstance(value := home.get(key), _NUMBERS)
        }

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self._attribute_homes.keys():
            home, key = self._attribute_homes[name]
            home[key] = values[name]

    def buffers(self) -> dict[str, Tensor]:
        """Looked up each time, because modules replace their buffers as well as write to them."""
        found = ((name, home.get(key)) for name, (home, key) in self._buffer_homes.items())
        return {name: buffer for name, buffer in found if buffer is not None}

    def copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.buffers().items()}

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, (home, key) in self._buffer_homes.items():
            home[key] = values[name].to(self.device, copy=True) if name in values else None

    def copy_parameters(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.parameters[name].detach().clone() for name in names}

    def set_parameters(self, values: Mapping[str, Tensor]) -> None:
        if values:
            with torch.no_grad():
                torch_private.copy_each([self.parameters[name] for name in values], list(values.values()))

    def mode(self) -> Mode:
        kind = self.device.type
        return Mode(
            tuple(index for index, module in enumerate(self.modules) if not module.training),
            tuple(index for index, parameter in enumerate(self.tensors) if not parameter.requires_grad),
            str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if torch.is_autocast_enabled(kind) else None,
        )

    def set_mode(self, mode: Mode) -> None:
        evaluating, frozen = set(mode.evaluating), set(mode.frozen)
        for index, module in enumerate(self.modules):
            vars(module)["training"] = index not in evaluating
        for index, parameter in enumerate(self.tensors):
            parameter.requires_grad = index not in frozen

    def state(self, names: Collection[str], optimizers: Sequence[Optimizer]) -> State:
        """The live tensors, not copies, with only the parameters in ``names``."""
        return State(
            {name: self.parameters[name].detach() for name in names},
            self.buffers(),
            {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None},
            [{self.names[self.index[id(p)]]: held for p, held in each.state.items() if held} for each in optimizers],
        )

    def describe(self) -> dict[str, Any]:
        """What a model must share with the recorded one."""
        return {
            "parameters": {name: [list(p.shape), str(p.dtype)] for name, p in self.parameters.items()},
            "buffers": list(self._buffer_homes),
            "modules": len(self.modules),
        }
