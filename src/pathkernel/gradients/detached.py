"""Values that a loss holds constant, such as focal weights or a teacher's targets, still move with the weights.

The gradient leaves that path out, but the gradient's own derivative does not.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pathkernel.core.batches import leaves

_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class ThroughDetach(TorchFunctionMode):
    """Inside it, ``detach`` stops only the backward passes that have ``create_graph=True``.

    So such a pass gives the gradient that training took, and a plain pass through that gives its true derivative.
    Values made under ``no_grad`` or from ``.data`` have no graph to follow. ``lost`` tells whether one was used.
    Buffers count as constants.
    """

    def __init__(self, buffers: Callable[[], Mapping[str, Tensor]]) -> None:
        super().__init__()
        self._buffers = buffers
        self._untracked: dict[int, Tensor] = {}  # held, so that no id is used again
        self.lost = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = _real_tensors((args, kwargs))
        is_tracked = any(each.requires_grad for each in tensors)
        is_untracked = any(id(each) in self._untracked and not each.requires_grad for each in tensors)
        if not (is_tracked or is_untracked):
            return function(*args, **kwargs)
        if name == "detach" and is_tracked and torch.is_grad_enabled():
            return _Detached.apply(tensors[0])
        if name in ("numpy", "__array__"):
            return function(args[0].detach(), *args[1:], **kwargs)
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if self._is_buffer(kwargs.get("out", args[0] if is_write else None)):
            with torch.no_grad():
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        reads_data = function == Tensor.data.__get__  # type: ignore[attr-defined]
        reads_shape = name.startswith("new_") or name.endswith("_like")
        for output in _real_tensors(result):
            if output.requires_grad:
                self.lost |= is_untracked
            elif not reads_shape and (is_untracked or reads_data or not torch.is_grad_enabled()):
                self._untracked[id(output)] = output
        return result

    def _is_buffer(self, target: Any) -> bool:
        if not isinstance(target, Tensor) or target.is_sparse:
            return False
        address = target.untyped_storage().data_ptr()
        buffers = (buffer for buffer in self._buffers().values() if not buffer.is_sparse)
        return any(buffer.untyped_storage().data_ptr() == address for buffer in buffers)


class _Detached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor | None:
        return None if torch.is_grad_enabled() else cotangent


def _real_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
