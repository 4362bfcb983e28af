"""Lets the open recorders see calls of torch's own ``clip_grad_norm_``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakMethod

from torch import Tensor

from pathkernel.core import torch_private

Around = Callable[[list[Tensor], float, float], AbstractContextManager]

_listeners: list[WeakMethod] = []  # weak, so that a recorder that is never closed can still be freed
_undo: list[Callable[[], None]] = []


def listen(around: Around) -> Callable[[], None]:
    """Gradients are clipped inside ``around(parameters, max_norm, norm_type)`` until the result is called."""
    if not _undo:
        _undo.append(torch_private.observe_clipping(_around_all))
    reference = WeakMethod(around)
    _listeners.append(reference)

    def stop() -> None:
        _listeners[:] = [each for each in _listeners if each is not reference and each() is not None]
        if _undo and not _listeners:
            _undo.pop()()

    return stop


@contextmanager
def _around_all(parameters: Any, max_norm: float, norm_type: float) -> Iterator[None]:
    with ExitStack() as stack:
        for reference in list(_listeners):
            around = reference()
            if around is not None:
                stack.enter_context(around(parameters, max_norm, norm_type))
        yield
