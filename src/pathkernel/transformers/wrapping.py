"""Wraps the methods of one trainer or model, outside all overrides of its class."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn


@dataclass(frozen=True)
class _WrappedMethod:
    wrapper: Callable[..., Any]
    method: Callable[..., Any]

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.wrapper(self.method, *args, **options)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method)


def wrap_method(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, ``trainer.name(...)`` calls ``wrapper(method, ...)``."""
    setattr(trainer, name, _WrappedMethod(wrapper, getattr(trainer, name)))


def is_wrapped(trainer: Any) -> bool:
    return any(isinstance(value, _WrappedMethod) for value in vars(trainer).values())


def own_method(trainer: Any, name: str) -> Callable[..., Any]:
    """The method as it was before it was wrapped."""
    method = getattr(trainer, name)
    return method.method if isinstance(method, _WrappedMethod) else method


def unwrap_methods(stand_in: Any) -> None:
    """Gives a shallow copy of a trainer methods that are bound to itself."""
    for name in list(vars(stand_in)):
        method = own_method(stand_in, name)
        if isinstance(method, MethodType) and type(method.__self__) is type(stand_in):
            method = MethodType(method.__func__, stand_in)
        vars(stand_in)[name] = method


@contextmanager
def wrapped_forward(model: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calling the model calls ``wrapper(forward, ...)``."""
    with forward_restored(model):
        model.forward = update_wrapper(partial(wrapper, model.forward), model.forward)
        yield


@contextmanager
def forward_restored(model: nn.Module) -> Iterator[None]:
    earlier = vars(model).get("forward")
    try:
        yield
    finally:
        vars(model).pop("forward", None)
        if earlier is not None:
            model.forward = earlier
