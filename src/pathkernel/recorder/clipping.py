"""Lets the open recorders see calls of torch's own ``clip_grad_norm_``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakMethod

from torch import Tensor, nn

from pathkernel.core import torch_private

Around = Callable[[list[Tensor], float, float], AbstractContextManager]

_listeners: list[WeakMethod] = []  # weak, so that a recorder that is never closed can still be freed
_undo: list[Callable[[], None]] = []


def listen(around: Around) -> Callable[[], None]:
    """Gradients are clipped inside ``around(parameters, max_norm, norm_type)`` until the result is called."""
    if not _undo:
        _undo.extend([torch_private.observe_clipping(_around_all), _observe_both_halves()])
    reference = WeakMethod(around)
    _listeners.append(reference)

    def stop() -> None:
        _listeners[:] = [each for each in _listeners if each is not reference and each() is not None]
        while _undo and not _listeners:
            _undo.pop()()

    return stop


def _observe_both_halves() -> Callable[[], None]:
    """Accelerate clips with ``get_total_norm`` and then ``clip_grads_with_norm_``. Returns what undoes this."""
    measure, scale = nn.utils.get_total_norm, nn.utils.clip_grads_with_norm_
    latest_type = 2.0

    def measuring(tensors: Any, norm_type: float = 2.0, *others: Any, **options: Any) -> Tensor:
        nonlocal latest_type
        latest_type = float(norm_type)
        return measure(tensors, norm_type, *others, **options)

    def scaling(parameters: Any, max_norm: float, *others: Any, **options: Any) -> None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with _around_all(listed, float(max_norm), latest_type):
            scale(listed, max_norm, *others, **options)

    vars(nn.utils).update(get_total_norm=measuring, clip_grads_with_norm_=scaling)
    return lambda: vars(nn.utils).update(get_total_norm=measure, clip_grads_with_norm_=scale)


@contextmanager
def _around_all(parameters: Any, max_norm: float, norm_type: float) -> Iterator[None]:
    with ExitStack() as stack:
        for reference in list(_listeners):
            around = reference()
            if around is not None:
                stack.enter_context(around(parameters, max_norm, norm_type))
        yield
