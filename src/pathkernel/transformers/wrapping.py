"""Wraps the methods of one trainer, outside all overrides of its class."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any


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
