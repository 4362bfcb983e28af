"""A model with its optimizers, and all that they hold between two steps."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import torch_private
from pathkernel.core.closures import FUNCTIONS, redirect
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import bytes_in

_NUMBERS = (int, float)


@dataclass(frozen=True)
class Mode:
    """How the model was set up for a forward pass."""

    evaluating: tuple[int, ...]  # modules in eval mode
    frozen: tuple[int, ...]  # parameters that did not require a gradient
    autocast: str | None  # the dtype, where autocast was on
    autocast_cache: bool = True  # without it, a weight that is used twice has its gradients summed in float32


@dataclass(frozen=True)
class State:
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    gradients: dict[str, Tensor]
    optimizers: list[dict[str, dict[str, Any]]]  # for each optimizer, each parameter's state
    average: dict[str, Tensor] = field(default_factory=dict)  # a moving average of parameters and buffers, if any

    @property
    def nbytes(self) -> int:
        held = (value for states in self.optimizers for state in states.values() for value in state.values())
        tensors = [*self.parameters.values(), *self.buffers.values(), *self.gradients.values(), *held]
        tensors += self.average.values()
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
    for module in model.modules():
        held = [*vars(module).values(), *module.buffers(recurse=False)]
        for tensor in _tensors_in(held, depth=3):
            if not tensor.is_leaf:  # deepcopy refuses results of a forward pass that a module has kept
                memo[id(tensor)] = tensor.detach().clone()
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise PathKernelError(
            f"The model cannot be copied ({error}). Move what copy.deepcopy refuses out of the module."
        ) from error
    _rebind_methods(model, twin)
    return twin


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _rebind_methods(model: nn.Module, twin: nn.Module) -> None:
    """A patched ``forward`` closes over the original module, and deepcopy leaves functions as they are."""
    pairs = list(zip(model.modules(), twin.modules(), strict=True))
    copies: dict[int, Any] = {id(module): copied for module, copied in pairs}
    copies |= {id(parameter): copied for parameter, copied in zip(model.parameters(), twin.parameters(), strict=True)}
    for module, copied in pairs:
        if torch_private.inside_compiled(module) is not None:  # it wraps its own copy anew
            continue
        for key, value in vars(module).items():
            if isinstance(value, FUNCTIONS) and key in vars(copied):
                redirected = redirect(value, copies)
                if redirected is not value:
                    vars(copied)[key] = redirected


def clone(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's Euclidean norm: a cheap fingerprint of its values."""
    return stacked_norms(tensors).tolist() if tensors else []


def stacked_norms(tensors: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
        return torch.stack(list(torch_private.norms_of_each(dense)))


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
            for key, _ in torch_private.buffer_table(module).items()
        }
        self.buffer_names = list(self._buffer_homes)
        self.has_buffers = bool(self.buffer_names)
        self._attribute_homes = {
            f"{prefix}.{key}".lstrip("."): (vars(module), key)
            for prefix, module in model.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, _NUMBERS) and key != "training" and not key.startswith("_")
        }

    def attributes(self) -> dict[str, Any]:
        """The plain numbers that modules hold."""
        found = {}
        for name, (home, key) in self._attribute_homes.items():
            value = home.get(key)
            if isinstance(value, _NUMBERS):
                found[name] = float(value) if isinstance(value, float) else value  # NumPy's floats are floats too
        return found

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self._attribute_homes.keys():
            home, key = self._attribute_homes[name]
            home[key] = values[name]

    def buffers(self) -> dict[str, Tensor]:
        """Looked up each time, because modules replace their buffers as well as write to them."""
        found = {}
        for name, (home, key) in self._buffer_homes.items():
            buffer = home[key] if key in home else None  # noqa: SIM401  # TorchScript's table has no `get`
            if buffer is not None:
                found[name] = buffer
        return found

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
        evaluating = tuple(index for index, module in enumerate(self.modules) if not module.training)
        frozen = tuple(index for index, parameter in enumerate(self.tensors) if not parameter.requires_grad)
        if not torch.is_autocast_enabled(self.device.type):
            return Mode(evaluating, frozen, None)
        dtype = str(torch.get_autocast_dtype(self.device.type)).removeprefix("torch.")
        return Mode(evaluating, frozen, dtype, torch.is_autocast_cache_enabled())

    def set_mode(self, mode: Mode) -> None:
        evaluating, frozen = set(mode.evaluating), set(mode.frozen)
        for index, module in enumerate(self.modules):
            vars(module)["training"] = index not in evaluating
        for index, parameter in enumerate(self.tensors):
            parameter.requires_grad = index not in frozen

    def state(self, names: Collection[str], optimizers: Sequence[Optimizer]) -> State:
        """The live tensors, not copies, with only the parameters in ``names``."""
        parameters = {name: self.parameters[name].detach() for name in names}
        gradients = {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}
        return State(parameters, self.buffers(), gradients, [self._state_of(optimizer) for optimizer in optimizers])

    def _state_of(self, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
        known = (parameter for parameter in optimizer.state if id(parameter) in self.index)
        return {self.names[self.index[id(each)]]: optimizer.state[each] for each in known if optimizer.state[each]}
