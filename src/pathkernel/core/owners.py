"""Works out which example each value of a tensor belongs to, from the operations that made it."""

import math
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.lineage import ALONG_AXES, REARRANGING, Node

_RESHAPING = {"flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
_DEPTH = 48  # operations to look back. Beyond them, the shape decides


class _Pooled(Exception):
    """The values were taken over several examples."""


class Owners:
    """``of(node)`` gives the examples' rows in the batch, as a CPU tensor that broadcasts to the node's shape."""

    def __init__(self, size: int, time_first: bool) -> None:
        self._size, self._time_first = size, time_first
        self._known: dict[Node, Tensor | _Pooled | None] = {}

    def of(self, node: Node) -> Tensor | None:
        """None where a value belongs to several examples, or it cannot be told to which."""
        if self._size == 1:
            return torch.zeros((1,) * len(node.shape), dtype=torch.int32)
        try:
            return self._of(node, _DEPTH)
        except _Pooled:
            return None

    def _of(self, node: Node, depth: int) -> Tensor | None:
        if not node.has_rows:
            return None
        if node not in self._known:
            try:
                found = self._traced(node, depth - 1) if depth and node.parents else None
                self._known[node] = self._by_shape(node.shape) if found is None else found
            except _Pooled as pooled:
                self._known[node] = pooled
        known = self._known[node]
        if isinstance(known, _Pooled):
            raise _Pooled
        return known

    def _by_shape(self, shape: torch.Size) -> Tensor | None:
        axes = [axis for axis, length in enumerate(shape[:2]) if length == self._size]
        if not axes:
            return None
        view = [1] * len(shape)
        view[axes[-1] if self._time_first else axes[0]] = self._size
        return torch.arange(self._size, dtype=torch.int32).view(view)

    def _traced(self, node: Node, depth: int) -> Tensor | None:
        first = node.parents[0]
        if node.name in REARRANGING and node.call is not None and (first.has_rows or node.name != "__getitem__"):
            return self._rearranged(node, depth)
        if node.name in _RESHAPING and first.shape.numel() == node.shape.numel():
            owners = self._of(first, depth)
            return None if owners is None else _reshaped(owners, first.shape, node.shape)
        if node.name in ALONG_AXES and node.call is not None and len(node.parents) == 1:
            owners = self._of(first, depth)
            return None if owners is None else _reduced(owners, node)
        return self._inherited(node, depth)

    def _inherited(self, node: Node, depth: int) -> Tensor | None:
        """Targets and masks come first: their way from the batch is short."""
        is_pooled = False
        for parent in sorted(node.parents, key=lambda each: each.from_weights):
            try:
                owners = self._of(parent, depth)
            except _Pooled:
                is_pooled = True
                continue
            aligned = None if owners is None else _aligned(owners, node.shape)
            if aligned is not None:
                return aligned
        if is_pooled:
            raise _Pooled
        return None

    def _rearranged(self, node: Node, depth: int) -> Tensor | None:
        """Does to the owners what was done to the values."""
        assert node.call is not None

        def stand_in(value: Any) -> Any:
            if isinstance(value, Node):
                owners = self._of(value, depth)
                if owners is None:
                    raise LookupError
                return owners.expand(value.shape)
            if type(value) in (list, tuple):
                return type(value)(map(stand_in, value))
            return value.cpu() if isinstance(value, Tensor) else value

        try:
            kwargs = {key: stand_in(value) for key, value in node.call.kwargs.items()}
            moved = node.call.function(*map(stand_in, node.call.args), **kwargs)
        except LookupError:
            return None
        return _compressed(moved if node.call.output is None else moved[node.call.output])


def _compressed(owners: Tensor) -> Tensor:
    """With length 1 on each axis along which nothing changes."""
    for axis in reversed(range(owners.ndim)):
        if owners.shape[axis] > 1:
            first = owners.narrow(axis, 0, 1)
            if owners.stride(axis) == 0 or bool((owners == first).all()):
                owners = first
    return owners


def _varying_axes(owners: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(owners.shape) if length != 1]


def _reshaped(owners: Tensor, before: torch.Size, after: torch.Size) -> Tensor | None:
    if not after.numel():
        return None
    leading = max(_varying_axes(owners), default=-1) + 1
    block = math.prod(before[leading:])  # this many neighbouring values have one owner
    kept = next(axis for axis in range(len(after) + 1) if block % math.prod(after[axis:]) == 0)
    flat = owners.expand(*before[:leading], *owners.shape[leading:]).reshape(-1)
    spread = flat.repeat_interleave(block // math.prod(after[kept:]))
    return _compressed(spread.view(*after[:kept], *(1,) * (len(after) - kept)))


def _reduced(owners: Tensor, node: Node) -> Tensor | None:
    assert node.call is not None
    args, kwargs = node.call.args, node.call.kwargs
    axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if axes is None:
        axes = range(owners.ndim)
    axes = [axis % owners.ndim for axis in ([axes] if isinstance(axes, int) else axes)]
    if set(axes) & set(_varying_axes(owners)):
        raise _Pooled
    return owners if len(node.shape) == owners.ndim else owners.squeeze(axes)


def _aligned(owners: Tensor, shape: torch.Size) -> Tensor | None:
    """The owners of an input as those of the output, if the axes that they vary along are still there."""
    varying = _varying_axes(owners)
    for shift in (0, len(shape) - owners.ndim):  # as layers add and drop last axes, then as broadcasting adds first
        if all(0 <= axis + shift < len(shape) and shape[axis + shift] == owners.shape[axis] for axis in varying):
            view = [1] * len(shape)
            for axis in varying:
                view[axis + shift] = owners.shape[axis]
            return owners.reshape(view)
    return None
