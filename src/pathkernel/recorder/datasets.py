"""Whether an index still means the same example: in another dataset, or in the same one an epoch later."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from pathkernel.core import randomness
from pathkernel.core.batches import fetch
from pathkernel.core.errors import RecordingError
from pathkernel.core.rows import sources_of

_PROBES = 32
_DEPTH = 4  # of datasets that wrap each other


def spaced(size: int, count: int = _PROBES) -> list[int]:
    return sorted(set(np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()))


def fetch_quietly(dataset: Any, indices: list[int]) -> list[Any]:
    """Samples under a fixed seed. Training then draws what it would have drawn."""
    with randomness.undisturbed(), randomness.own_generators_kept(dataset):
        randomness.seed()
        return fetch(dataset, indices)


def same_examples(one: Any, other: Any) -> bool:
    """Whether two datasets are one, made twice: they hold the same tables, and give the same samples."""
    if one is other:
        return True
    if not (isinstance(one, Sized) and isinstance(other, Sized)) or len(one) != len(other):
        return False
    ours, theirs = dict(_tables(one)), dict(_tables(other))
    if not all(_equal(ours[path], theirs[path]) for path in ours.keys() & theirs.keys()):
        return False
    indices = spaced(len(one), _PROBES if ours.keys() & theirs.keys() else 16 * _PROBES)
    return _equal(sources_of(fetch_quietly(one, indices)), sources_of(fetch_quietly(other, indices)))


class DatasetOrder:
    """A few entries of each table that a dataset holds, to notice that the loop has shuffled or refilled it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._entries = {}
        for path, table in _tables(dataset):
            self._entries[path] = {index: _kept(table[index]) for index in spaced(len(table))}

    def check(self) -> None:
        """Corrected labels and a cache that fills are changes too, but leave the examples where they were."""
        tables = {path: table for path, table in _tables(self.dataset) if path in self._entries}
        replaced = []
        for path, table in tables.items():
            earlier = self._entries[path]
            gone = [old for index, old in earlier.items() if index >= len(table) or not _equal(table[index], old)]
            replaced.append(len(gone) > len(earlier) / 2)
            if replaced[-1] and _are_indices(list(earlier.values())):
                raise _reordered()
            if any(_is_distinctive(old) and _holds(table, old) for old in gone[:3]):
                raise _reordered()
        if replaced and all(replaced):
            raise _reordered()


def _reordered() -> RecordingError:
    return RecordingError(
        "The dataset was shuffled or refilled between epochs, so an index no longer means the same example. Leave it "
        "as it is and use DataLoader(shuffle=True) or a sampler, or pass rec.loss(batch, ids=...)."
    )


def _tables(dataset: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The lists and arrays with an entry for each example, in the dataset and in those that it wraps."""
    if not isinstance(dataset, Sized):
        return
    if _is_table(dataset):
        yield path, dataset
        return
    for name, value in getattr(dataset, "__dict__", {}).items():
        if _is_table(value) and len(value) == len(dataset) and not _holds_fields(value, len(dataset)):
            yield f"{path}.{name}", value
            continue
        parts = list(value.values()) if type(value) is dict else value
        parts = parts if isinstance(parts, list | tuple) and len(parts) <= _PROBES else [value]
        for number, part in enumerate(parts):
            if depth and (isinstance(part, Dataset) or (_is_table(part) and len(part) >= len(dataset))):
                yield from _tables(part, f"{path}.{name}.{number}", depth - 1)


def _is_table(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _holds_fields(value: Any, size: int) -> bool:
    """As the tensors of a TensorDataset, which may be as many as its examples."""
    return isinstance(value, tuple) and all(_is_table(part) and len(part) == size for part in value)


def _kept(entry: Any) -> Any:
    """A row of an array is a view, which a shuffle in place would change."""
    if isinstance(entry, Tensor):
        return entry.detach().clone()
    return entry.copy() if isinstance(entry, np.ndarray) else entry


def _are_indices(entries: list[Any]) -> bool:
    """As those of a Subset. Class labels repeat."""
    return all(map(_is_integer, entries)) and len(set(map(int, entries))) == len(entries) >= 8


def _is_integer(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.ndim == 0 and not entry.is_floating_point()
    return isinstance(entry, int | np.integer)


def _is_distinctive(entry: Any) -> bool:
    """A class label is found elsewhere in its table whether or not anything has moved."""
    return entry is not None and not isinstance(entry, int | np.integer) and getattr(entry, "ndim", 1) > 0


def _holds(table: Any, entry: Any) -> bool:
    if isinstance(table, Tensor | np.ndarray):
        return table.shape[1:] == entry.shape and bool((table == entry).reshape(len(table), -1).all(1).any())
    if isinstance(entry, Tensor | np.ndarray):
        return any(_equal(each, entry) for each in table)
    return id(entry) in map(id, table)


def _equal(one: Any, other: Any) -> bool:
    """By value. Objects of other kinds, such as open files, count as equal if their classes are."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.shape != other.shape or one.is_sparse or other.is_sparse:
            return one.shape == other.shape
        other = other.to(one.device)
        return bool(((one == other) | (one.isnan() & other.isnan())).all())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and not one.dtype.hasobject:
        return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if _is_table(one) and _is_table(other):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, str | bytes | int | float | np.generic) or hasattr(one, "__fspath__"):
        return bool(one == other) or (one != one and other != other)
    return type(one) is type(other)
