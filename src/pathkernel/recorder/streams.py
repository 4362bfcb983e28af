"""Batches without indices. Their examples are numbered by position, which must not pass for a dataset's index."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pathkernel.core import torch_private
from pathkernel.core.batches import Batch, batch_size, leaf_length, leaves
from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.processes import Processes
from pathkernel.core.rows import columns_of, sources_of
from pathkernel.recorder.datasets import fetch_quietly, spaced
from pathkernel.recorder.loaders import TaggedDataset
from pathkernel.store.codec import raw

_END = object()


class StreamIds:
    """An example takes its first position as its id, and is known again by its content."""

    def __init__(self, contents: dict[Id, str], trained: set[Id], processes: Processes) -> None:
        self.contents = contents
        self._by_content = {content: id_ for id_, content in contents.items()}
        self._trained, self._processes = trained, processes

    def new_pass(self) -> Callable[[Batch], list[Id]]:
        """A function that gives the ids of each batch in turn."""
        repeats: Counter[str] = Counter()
        positions = count(self._processes.rank, self._processes.size)

        def number(digest: str) -> Id:
            repeats[digest] += 1
            content = f"{digest}-{repeats[digest]}"
            id_ = self._by_content.get(content)
            if id_ is None or id_ not in self._trained or self.contents.get(id_) != content:
                id_ = next(free for free in positions if free not in self._trained)
                self._by_content[content] = id_
                self.contents[id_] = content
            return id_

        return lambda batch: list(map(number, _row_digests(batch)))


def open_stream(stream: Iterable[Batch], *, is_new: bool) -> Iterator[Batch]:
    """Starts a stream. Refuses one that draws from a DataLoader, whose indices it would hide."""
    if isinstance(stream, DataLoader):
        return iter(stream)
    if isinstance(stream, Sequence):
        if is_new:
            _check_not_from_a_dataset(stream)
        return iter(stream)
    with _refusing_loaders():
        batches = iter(stream)
    return _first_checked(stream, batches)


def _first_checked(stream: Iterable[Batch], batches: Iterator[Batch]) -> Iterator[Batch]:
    with _refusing_loaders():
        first = next(batches, _END)
    if _holds_a_loader(batches, 3) or _holds_a_loader(stream, 2):
        raise _hidden_loader()
    if first is not _END:
        yield first
        yield from batches


@contextmanager
def _refusing_loaders() -> Iterator[None]:
    """Notices a DataLoader that starts meanwhile, in any thread."""
    plain = DataLoader.__iter__
    started = []

    def noting(loader: DataLoader) -> Any:
        started.append(loader.dataset)
        return plain(loader)

    DataLoader.__iter__ = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader.__iter__ = plain  # type: ignore[method-assign]
    if any(map(_has_indices, started)):
        raise _hidden_loader()


def _holds_a_loader(value: Any, depth: int) -> bool:
    dataset = value.dataset if isinstance(value, DataLoader) else torch_private.dataset_behind(value)
    if dataset is not None:
        return _has_indices(dataset)
    if not depth:
        return False
    held = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
    followed = (each for each in held if isinstance(each, Iterator | DataLoader) or type(each) in (tuple, dict))
    return any(_holds_a_loader(each, depth - 1) for each in followed)


def _has_indices(dataset: Any) -> bool:
    return not isinstance(dataset, IterableDataset | TaggedDataset)


def _hidden_loader() -> RecordingError:
    return RecordingError(
        "rec.batches was given a wrapper around a DataLoader, which hides the indices. Put it innermost, as in "
        "tqdm(rec.batches(loader))."
    )


def _check_not_from_a_dataset(batches: Sequence[Batch]) -> None:
    """Refuses a list of batches that has the examples of one of the program's datasets, in another order."""
    sizes = [batch_size(batch) or 0 for batch in batches]
    if not sum(sizes):
        return
    datasets = _datasets_of_length(range(sum(sizes), sum(sizes) + max(sizes)))
    rows = _positions_by_content(batches, sizes) if datasets else {}
    verdicts = {_is_in_order(dataset, rows) for dataset in datasets}
    if False in verdicts and True not in verdicts:
        raise RecordingError(
            "These batches hold a dataset's examples in another order, so their positions are not its indices. Put "
            "rec.batches innermost, as in list(rec.batches(loader)), or pass rec.loss(batch, ids=...)."
        )


def _is_in_order(dataset: Any, rows: dict[int, set[int]]) -> bool | None:
    """Whether a few of the dataset's examples stand at their indices among ``rows``. None if they are not there."""
    indices = spaced(len(dataset), 8)
    try:
        widest = max(sources_of(fetch_quietly(dataset, indices)), key=lambda field: len(field[0]))
    except Exception:  # it may have nothing to do with this run
        return None
    found = {index: rows.get(_key(values)) for index, values in zip(indices, widest, strict=True)}
    verdicts = [index in positions for index, positions in found.items() if positions]
    is_there = len(widest[0]) > 1 and 2 * len(verdicts) > len(indices)  # single numbers are found by chance
    return all(verdicts) if is_there else None


def _datasets_of_length(lengths: range) -> list[Any]:
    """A list says nothing of where it came from, so all loaders and datasets in memory are candidates."""
    found = {}
    for value in gc.get_objects():
        kind = type(value)  # isinstance would wake lazy proxies
        if issubclass(kind, DataLoader | Dataset):
            with suppress(Exception):
                dataset = value.dataset if issubclass(kind, DataLoader) else value
                if _has_indices(dataset) and len(dataset) in lengths:
                    found[id(dataset)] = dataset
    return list(found.values())


def _positions_by_content(batches: Sequence[Batch], sizes: list[int]) -> dict[int, set[int]]:
    positions: dict[int, set[int]] = {}
    start = 0
    for batch, size in zip(batches, sizes, strict=True):
        for column in columns_of(batch, size):
            for row, values in enumerate(column.values):
                positions.setdefault(_key(values), set()).add(start + row)
        start += size
    return positions


def _key(values: np.ndarray) -> int:
    """The same for a row with and without padding of zeros, and in either precision."""
    return xxhash.xxh3_64_intdigest(np.trim_zeros(values.astype(np.float32), "b").tobytes())


def _row_digests(batch: Batch) -> list[str]:
    size = batch_size(batch) or 0
    digests = [xxhash.xxh3_128() for _ in range(size)]
    for leaf in leaves(batch):
        if not size or leaf_length(leaf) != size:
            continue
        rows: Any
        if isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject):
            rows = np.asarray(raw(leaf)).reshape(size, -1)
        else:
            rows = [repr(item).encode() for item in leaf]
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row)
    return [digest.hexdigest() for digest in digests]
