"""Reads a module as a graph of layers, by watching the torch functions that it calls on one example."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pathkernel.core import torch_private
from pathkernel.core.errors import PathKernelError
from pathkernel.kernels.infinite.layers import Layer
from pathkernel.kernels.infinite.rules import Call, Fixed, NoLimit, Prior, Value, Wide, read, tensors_in

_READS_VALUES = {"__bool__", "__float__", "__int__", "item", "numpy", "tolist", "__setitem__"}


def refusal(place: str, reason: str) -> PathKernelError:
    return PathKernelError(
        f"{place} has no infinite-width kernel here: {reason}. pathkernel.tangent_kernel(model) takes any module."
    )


def place_of(name: str, module: nn.Module) -> str:
    return f"{type(module).__name__} (module {name!r})" if name else type(module).__name__


def trace(model: nn.Module, example: Tensor, prior: Prior) -> Layer:
    """The last layer of the graph. ``example`` is a batch of one."""
    tracer = _Tracer(prior)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(_Enter(tracer.places, place_of(name, module))))
            stack.enter_context(module.register_forward_hook(tracer.leave))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())  # whatever is made from a parameter then says so
        example = example.to(next(model.parameters()).dtype, copy=True)
        tracer.remember(example, Fixed(_same))
        try:
            with tracer:
                output = model(example)
        except RuntimeError as error:
            shape = tuple(example.shape[1:])
            raise PathKernelError(f"The model fails on examples of shape {shape}: {error}. Reshape them.") from error
    value = tracer.recall(output) if isinstance(output, Tensor) else None
    if not isinstance(value, Wide):
        raise refusal(type(model).__name__, "it must return one tensor, which has passed a Linear or Conv layer")
    return value.layer


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class _Enter:
    places: list[str]
    place: str

    def __call__(self, *_: Any) -> None:
        self.places.append(self.place)


class _Tracer(TorchFunctionMode):
    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.places: list[str] = []
        self.values: dict[Tensor, tuple[Value, int]] = {}
        self.used: set[Tensor] = set()

    def leave(self, *_: Any) -> None:
        self.places.pop()

    def remember(self, tensor: Tensor, value: Value) -> None:
        self.values[tensor] = value, torch_private.version(tensor)

    def recall(self, tensor: Tensor) -> Value:
        value, version = self.values.get(tensor, (None, None))
        if value and torch_private.version(tensor) != version:
            raise refusal("A tensor that was changed in place through a view", "use the out-of-place operation")
        return value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        operands = {tensor: value for tensor in tensors if (value := self.recall(tensor))}
        if not operands:
            return func(*args, **kwargs)
        call = Call(func, tuple(args), kwargs, operands)
        try:
            if call.name in _READS_VALUES:
                raise NoLimit("what the model does must not depend on the values in a tensor")
            result = func(*args, **kwargs)
            if outputs := tensors_in(result):
                self._count_uses(call.parameters)
                for output, value in zip(outputs, read(call, outputs, self.prior), strict=True):
                    self.remember(output, value)
        except NoLimit as reason:
            raise refusal(f"{call.name} in {self.places[-1]}", str(reason)) from None
        return result

    def _count_uses(self, parameters: list[Tensor]) -> None:
        if self.used.intersection(parameters):
            raise NoLimit("its parameters are used twice. Give each use a layer of its own")
        self.used.update(parameters)
