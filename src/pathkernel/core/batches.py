"""Batches: tensors, arrays and strings, nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

Batch = Any


def is_column(value: Any) -> bool:
    """Whether ``value`` is a list of plain values, one for each example, as a DataLoader collates strings."""
    return (
        isinstance(value, list | tuple)
        and not hasattr(value, "_fields")
        and all(item is None or isinstance(item, str | int | float | np.generic) for item in value)
    )


def map_leaves(function: Callable[[Any], Any], batch: Batch, is_leaf: Callable[[Any], bool] = is_column) -> Batch:
    """``batch`` with ``function`` applied to each tensor, array, column and plain value."""
    if isinstance(batch, torch.Tensor) or is_leaf(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapped[key] = map_leaves(function, value, is_leaf)
        return mapped
    if isinstance(batch, list | tuple):
        items = [map_leaves(function, item, is_leaf) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, map_leaves(function, getattr(batch, field.name), is_leaf))
        return twin
    return function(batch)


def leaves(batch: Batch) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def leaf_length(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return leaf.shape[0] if leaf.ndim else None
    return len(leaf) if isinstance(leaf, list | tuple) else None


def batch_size(batch: Batch) -> int | None:
    """The most common length of the leaves, or None where none has a length."""
    lengths = Counter(length for leaf in leaves(batch) if (length := leaf_length(leaf)) is not None)
    return max(lengths, key=lengths.__getitem__, default=None)


def take(batch: Batch, rows: slice | Sequence[int], size: int | None = None) -> Batch:
    """Those rows of each leaf that has ``size`` of them. Other leaves are shared by all examples, and stay whole.

    >>> take({"x": torch.arange(3), "text": ["a", "b", "c"], "task": "qa"}, [2, 0])
    {'x': tensor([2, 0]), 'text': ['c', 'a'], 'task': 'qa'}
    """
    size = batch_size(batch) if size is None else size

    def is_leaf(value: Any) -> bool:
        """A plain list of that many sequences has one for each example."""
        ragged = type(value) is list and len(value) == size and any(leaf_length(item) != size for item in value)
        return is_column(value) or (ragged and all(isinstance(item, torch.Tensor) and item.ndim for item in value))

    def select(leaf: Any) -> Any:
        if size is None or leaf_length(leaf) != size:
            return leaf
        if isinstance(rows, slice):
            return leaf[rows]
        if isinstance(leaf, torch.Tensor):
            return leaf[to_device(torch.tensor(list(rows), dtype=torch.long), leaf.device)]
        return type(leaf)(leaf[row] for row in rows) if isinstance(leaf, list | tuple) else leaf[list(rows)]

    return map_leaves(select, batch, is_leaf)


def one_example(batch: Batch, row: int, size: int) -> Batch:
    """A batch of one. Where no matrix has the examples on its first axis, the batch is taken as time-first."""
    matrices = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim > 1]
    if all(len(matrix) != size for matrix in matrices):
        seconds = {id(matrix) for matrix in matrices if matrix.shape[1] == size}
        batch = map_leaves(lambda leaf: leaf[:, row : row + 1] if id(leaf) in seconds else leaf, batch)
    return take(batch, slice(row, row + 1), size)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """A copy to a GPU is queued without waiting for it, which takes pinned memory. One to the CPU is waited for."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.is_cpu and leaf.layout == torch.strided and torch.device(device).type == "cuda":
            return torch.empty_like(leaf, pin_memory=True).copy_(leaf).to(device, non_blocking=True)
        return leaf.to(device)

    return map_leaves(moved, batch)


def channels_last(batch: Batch) -> Batch:
    """Images in the layout in which a CPU pools several times as fast."""
    return map_leaves(lambda x: x.to(memory_format=torch.channels_last) if is_image(x) else x, batch)


def is_image(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim == 4 and leaf.is_cpu and leaf.is_floating_point()


def copy_batch(batch: Batch) -> Batch:
    """A copy that is safe from a loss that writes to its batch."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    return map_leaves(copied, batch)


def fetch(dataset: Any, indices: Sequence[Any]) -> list[Any]:
    """The samples that a DataLoader would get."""
    several = getattr(dataset, "__getitems__", None)
    return several(indices) if several else [dataset[index] for index in indices]


def form_of(batch: Batch, size: int) -> list[Hashable]:
    """What batches that can be concatenated have in common. ``size`` is the number of examples in this one."""
    form: list[Hashable] = []
    for leaf in leaves(batch):
        if leaf_length(leaf) == size:
            form.append((getattr(leaf, "shape", ())[1:], getattr(leaf, "dtype", None)))
        elif leaf is None or isinstance(leaf, str | int | float):
            form.append(repr(leaf))
        else:
            form.append(object())  # equal to nothing
    return form


def concatenate(batches: Sequence[Batch], size: int) -> Batch:
    """Batches of one form as one. ``size``, the first one's, tells the leaves that hold examples from shared ones."""
    columns = zip(*map(leaves, batches), strict=True)

    def joined(leaf: Any) -> Any:
        parts = next(columns)
        if len(parts) == 1 or leaf_length(leaf) != size:
            return leaf
        if isinstance(leaf, torch.Tensor):
            return torch.cat(parts)
        return np.concatenate(parts) if isinstance(leaf, np.ndarray) else type(leaf)(chain(*parts))

    return map_leaves(joined, batches[0])
