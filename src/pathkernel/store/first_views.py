"""A run's training examples as the loss first saw them."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from pathkernel.core.batches import Batch, leaf_length, leaves, map_leaves, one_example, take
from pathkernel.core.memory import bytes_in
from pathkernel.core.spans import Examples
from pathkernel.store.recording import Recording


class FirstViews:
    """The recorded batches in which examples first appear. They stay in memory as far as ``budget`` allows.

    Examples are numbered in the order of training, and number i is ``recording.ids[columns[i]]``.
    """

    def __init__(self, recording: Recording, budget: int = 0) -> None:
        self.recording, self._room = recording, budget
        self._kept: dict[int, Batch] = {}
        self._forwards = [recording.forwards(step)[number] for step, number in recording.first_passes]
        self._new_rows = [new.rows for new in recording.newcomers]
        self._starts = [0, *accumulate(map(len, self._new_rows))]
        self.columns = recording.columns([id_ for new in recording.newcomers for id_ in new.ids])
        offsets = accumulate((len(forward.losses) for forward in self._forwards), initial=0)
        rows = np.concatenate([np.add(rows, offset) for rows, offset in zip(self._new_rows, offsets, strict=False)])
        self.rows = torch.empty_like(self.columns).index_copy_(0, self.columns, torch.from_numpy(rows))
        """For each of the ids, its row among those of all the batches."""

    def __iter__(self) -> Iterator[tuple[Batch, int]]:
        """Each batch with its size. Do not write to it."""
        return map(self._batch, range(len(self._forwards)))

    def singly(self) -> Iterator[Batch]:
        """Each example, as a batch of one."""
        for (batch, size), rows in zip(self, self._new_rows, strict=True):
            yield from (one_example(batch, row, size) for row in rows)

    def merged(self, most: int) -> Iterator[tuple[Batch, int]]:
        """The same rows as iterating gives, with up to ``most`` neighbouring batches of one form joined into one."""
        for stretch in self._stretches if most > 1 else [range(len(self._forwards))]:
            for start in range(0, len(stretch), most):
                batches, sizes = zip(*map(self._batch, stretch[start : start + most]), strict=True)
                yield _joined(batches, batches[0], sizes[0]), sum(sizes)

    def joined(self) -> tuple[Examples, Batch]:
        """The examples, to be read in batches of any size, and a few of those that take the most memory."""
        sizes = [size for _, size in self._forms]
        batch, size = self._batch(sizes.index(max(sizes)))
        spans = [slice(self._starts[stretch.start], self._starts[stretch.stop]) for stretch in self._stretches]
        return Examples(self._read, spans), take(batch, slice(3), size)

    @cached_property
    def _forms(self) -> list[tuple[list[Hashable], int]]:
        return [_form(batch, size) for batch, size in self]

    @cached_property
    def _stretches(self) -> list[range]:
        """The numbers of neighbouring batches that can be joined."""
        forms = [form for form, _ in self._forms]
        cuts = [0, *(i for i in range(1, len(forms)) if forms[i] != forms[i - 1]), len(forms)]
        return list(map(range, cuts, cuts[1:]))

    def _batch(self, number: int) -> tuple[Batch, int]:
        forward = self._forwards[number]
        batch = self._kept[number] if number in self._kept else forward.batch()
        if number not in self._kept and self._room > 0:
            self._room -= bytes_in(leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
            self._kept[number] = batch
        return batch, len(forward.losses)

    def _read(self, span: slice) -> Batch:
        parts = []
        for number in range(bisect_right(self._starts, span.start) - 1, bisect_right(self._starts, span.stop - 1)):
            (batch, size), start = self._batch(number), self._starts[number]
            rows = self._new_rows[number][max(0, span.start - start) : span.stop - start]
            unbroken = rows[-1] - rows[0] + 1 == len(rows)  # a slice makes no copy
            parts.append(take(batch, slice(rows[0], rows[-1] + 1) if unbroken else rows, size))
        return _joined(parts, batch, size)


def _form(batch: Batch, size: int) -> tuple[list[Hashable], int]:
    """What batches that can be joined have in common, and the bytes in one example."""

    def form(leaf: Any) -> Hashable:
        if leaf_length(leaf) == size:
            return getattr(leaf, "shape", ())[1:], getattr(leaf, "dtype", None)
        return repr(leaf) if leaf is None or isinstance(leaf, str | int | float) else object()  # equal to nothing

    found = leaves(batch)
    return list(map(form, found)), bytes_in(leaf for leaf in found if isinstance(leaf, torch.Tensor)) // size


def _joined(parts: Sequence[Batch], batch: Batch, size: int) -> Batch:
    """``batch`` and its ``size`` tell the leaves that hold examples from those that all examples share."""
    columns = zip(*map(leaves, parts), strict=True)
    return map_leaves(lambda leaf: _join(next(columns), leaf_length(leaf) == size), batch)


def _join(parts: tuple[Any, ...], per_example: bool) -> Any:
    if len(parts) == 1 or not per_example:
        return parts[0]
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else type(parts[0])(chain(*parts))
