"""Data in the forms that people hold it, as batches that can be read several times."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, batch_size, is_column, take

Data = Any
"""One batch, a Dataset, a DataLoader or another iterable of batches."""


class Batches:
    """``data`` as batches that can be read several times.

    Each pass draws the same random numbers, so a loader shuffles and augments in the same way every time. The
    caller's generators are left as they were. An iterator can be read only once, so its batches are kept in memory.

    Args:
        data: One batch, a Dataset, a DataLoader or another iterable of batches.
        rows: The size of the batches that are made from a Dataset. They follow its order.

    >>> batches = Batches(torch.utils.data.TensorDataset(torch.arange(3)), rows=2)
    >>> list(batches)
    [[tensor([0, 1])], [tensor([2])]]
    """

    def __init__(self, data: Data, rows: int = 512) -> None:
        if isinstance(data, Dataset):
            data = DataLoader(data, batch_size=rows)
        elif is_one_batch(data):
            data = [data]
        elif isinstance(data, Iterator):
            data = list(_read_seeded(data))
        self._source = data

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self._source, list | tuple):
            return iter(self._source)
        return _read_seeded(self._source)


def is_one_batch(data: Data) -> bool:
    """Whether ``data`` is a batch itself, such as ``(inputs, targets)``, and not a source of several."""
    if isinstance(data, Dataset):
        return False
    if isinstance(data, list | tuple) and data:
        return hasattr(data[-1], "shape") or is_column(data[-1])
    return isinstance(data, Mapping) or hasattr(data, "shape") or not isinstance(data, Iterable)


def blocks(batch: Batch, rows: int, stride: int = 1) -> Iterator[Batch]:
    """Every ``stride``-th example of ``batch``, at most ``rows`` at a time."""
    count = batch_size(batch) or 0
    for start in range(0, count, rows * stride):
        yield take(batch, slice(start, start + rows * stride, stride), count)


def _read_seeded(source: Iterable[Batch]) -> Iterator[Batch]:
    """The global generators are swapped for each read, since the caller's code runs between two of them."""
    holders = source, getattr(source, "sampler", None)
    generators = [getattr(holder, "generator", None) for holder in holders]
    own_states = {each: each.get_state() for each in generators if isinstance(each, torch.Generator)}
    end = object()
    try:
        with randomness.undisturbed():
            randomness.seed()
            iterator = iter(source)
            state = randomness.capture()
        while True:
            with randomness.undisturbed():
                randomness.restore(state)
                batch = next(iterator, end)
                state = randomness.capture()
            if batch is end:
                return
            yield batch
    finally:
        for generator, own_state in own_states.items():
            generator.set_state(own_state)
