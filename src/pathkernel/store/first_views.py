"""A run's training examples as the loss first saw them."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch

from pathkernel.core.batches import Batch, concatenate, form_of, leaves
from pathkernel.core.layout import matrices
from pathkernel.core.memory import bytes_in
from pathkernel.core.spans import Examples
from pathkernel.store.recording import Recording


class FirstViews:
    """The recorded batches in which examples first appear. They stay in memory as far as ``budget`` allows.

    Examples are numbered in the order of training, and number i is ``recording.ids[columns[i]]``.
    """

    def __init__(self, recording: Recording, budget: int = 0) -> None:
        recording.check_views()
        self.recording, self._room = recording, budget
        self._kept: dict[int, tuple[Batch, int]] = {}
        self._places = recording.first_passes
        self._new_rows = [new.rows for new in recording.newcomers]
        self._starts = [0, *accumulate(map(len, self._new_rows))]
        self.columns = recording.columns([id_ for new in recording.newcomers for id_ in new.ids])
        sizes = [len(recording.forwards(step)[number].losses) for step, number in self._places]
        offsets = accumulate(sizes, initial=0)
        rows = np.concatenate([np.add(rows, offset) for rows, offset in zip(self._new_rows, offsets, strict=False)])
        self.rows = torch.empty_like(self.columns).index_copy_(0, self.columns, torch.from_numpy(rows))
        """For each of the ids, its row among those of all the batches."""

    def __iter__(self) -> Iterator[tuple[Batch, int]]:
        """Each batch with its size. Do not write to it."""
        return map(self._batch, range(len(self._places)))

    def singly(self) -> Iterator[Batch]:
        """Each example, as a batch of one."""
        return (example for _, example in self.recording.singly())

    def merged(self, most: int) -> Iterator[tuple[Batch, int]]:
        """The same rows as iterating gives, with up to ``most`` neighbouring batches of one form joined into one."""
        if most <= 1:
            yield from self
            return
        for stretch in self._stretches:
            for start in range(0, len(stretch), most):
                batches, sizes = zip(*map(self._batch, stretch[start : start + most]), strict=True)
                yield concatenate(batches, sizes[0]), sum(sizes)

    def joined(self) -> tuple[Examples, Batch]:
        """The examples, to be read in batches of any size, and a few of those that take the most memory."""
        sizes = [size for _, size in self._forms]
        batch, size = self._batch(sizes.index(max(sizes)))
        spans = [slice(self._starts[stretch.start], self._starts[stretch.stop]) for stretch in self._stretches]
        return Examples(self._read, spans), self.recording.rows_of(batch, slice(3), size)

    @cached_property
    def _forms(self) -> list[tuple[list[Hashable], int]]:
        return [(form_of(batch, size), _example_bytes(batch, size)) for batch, size in self]

    @cached_property
    def _stretches(self) -> list[range]:
        """The numbers of neighbouring batches that can be joined."""
        forms = [form for form, _ in self._forms]
        manifest = self.recording.manifest
        has_states = any(
            [len(leaf), leaf.shape[-1]] in manifest.states for leaf in matrices(self._batch(0)[0]) if leaf.ndim == 3
        )
        apart = manifest.time_first or has_states
        cuts = [0, *(i for i in range(1, len(forms)) if apart or forms[i] != forms[i - 1]), len(forms)]
        return list(map(range, cuts, cuts[1:]))

    def _batch(self, number: int) -> tuple[Batch, int]:
        if number in self._kept:
            return self._kept[number]
        batch, size = self.recording.first_view(*self._places[number])
        if self._room > 0:
            self._room -= _bytes(batch)
            self._kept[number] = batch, size
        return batch, size

    def _read(self, span: slice) -> Batch:
        parts, sizes = [], []
        for number in range(bisect_right(self._starts, span.start) - 1, bisect_right(self._starts, span.stop - 1)):
            (batch, size), start = self._batch(number), self._starts[number]
            rows = self._new_rows[number][max(0, span.start - start) : span.stop - start]
            unbroken = rows[-1] - rows[0] + 1 == len(rows)  # a slice makes no copy
            chosen = slice(rows[0], rows[-1] + 1) if unbroken else rows
            parts.append(self.recording.rows_of(batch, chosen, size))
            sizes.append(len(rows))
        return concatenate(parts, sizes[0]) if len(parts) > 1 else parts[0]


def _example_bytes(batch: Batch, size: int) -> int:
    return _bytes(batch) // size


def _bytes(batch: Batch) -> int:
    return bytes_in(leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
