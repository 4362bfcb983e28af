"""Rows that a loop has transformed, so that nothing in them is as the loader yielded it."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.rows import Column

_COMPARED = 128  # values of a long row
_REMEMBERED = 2**16  # examples


class ConfusedIdsError(RecordingError):
    """What has been recorded so far has the wrong ids, and must not be kept."""


def order_of_rescaled(sources: Sequence[np.ndarray], columns: Sequence[Column]) -> list[int] | None:
    """The example in each row, if the widest field was only scaled and shifted, each feature in its own way."""
    inputs = max(sources, key=lambda source: source.shape[1], default=None)
    if inputs is None or len(inputs) < 3:
        return None
    before = _standardised(inputs)
    for column in columns:
        if column.values.shape != inputs.shape:
            continue
        after = _standardised(column.values)
        tolerance = 1e-3 * np.abs(before).max()
        if np.abs(after - before).max() <= tolerance:
            return list(range(len(inputs)))
        direction = np.linspace(1, 2, before.shape[1])
        order = np.empty(len(inputs), int)
        order[np.argsort(after @ direction, kind="stable")] = np.argsort(before @ direction, kind="stable")
        if inputs.shape[1] > 1 and np.abs(after - before[order]).max() <= tolerance:
            return order.tolist()
    return None


def _standardised(values: np.ndarray) -> np.ndarray:
    sample = values[:, :: values.shape[1] // _COMPARED | 1].astype(np.float64)
    return (sample - sample.mean(0)) / (sample.std(0) + 1e-30)


class RowMemory:
    """Notices, in a later epoch, a row that came under another id before. Then rows are being reordered unseen."""

    def __init__(self) -> None:
        self._key_of: dict[Id, int] = {}
        self._keys: set[int] = set()

    def check(self, ids: list[Id], columns: Sequence[Column]) -> None:
        widest = max((column.values for column in columns), key=lambda values: values.shape[1], default=None)
        if widest is None or widest.shape[1] < 2:
            return
        keys = [xxh3_64_intdigest(row[: 16 * _COMPARED].tobytes().rstrip(b"\0")) for row in widest]  # without padding
        if len(set(keys)) < len(keys):  # so few values that they repeat by chance
            return
        known = [(self._key_of[id_], key) for id_, key in zip(ids, keys, strict=True) if id_ in self._key_of]
        moved = sum(old != new and new in self._keys for old, new in known)
        if moved >= max(3, len(known) / 2):
            raise ConfusedIdsError(
                "Rows have come under other ids than in an earlier epoch, so the loop reorders its batches as it "
                "transforms them, and the recorded ids are wrong. Pass rec.loss(batch, ids=...) in the rows' order."
            )
        if len(self._key_of) < _REMEMBERED:
            self._key_of.update(zip(ids, keys, strict=True))
            self._keys.update(keys)
