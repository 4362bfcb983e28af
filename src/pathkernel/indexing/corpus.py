"""Training data as numbered batches, which can be read again and in any order."""

import random
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, batch_size, fetch, is_column, leaf_length, leaves, one_example, take
from pathkernel.core.data import Batches, Data, is_one_batch
from pathkernel.core.errors import PathKernelError
from pathkernel.core.examples import ExampleSource
from pathkernel.core.ids import Id
from pathkernel.core.rows import collate_in_order
from pathkernel.store.codec import decode, encode

ROWS = 64
Labelled = tuple[list[Id], Batch]
"""A batch, after the ids of its rows."""


class Corpus(ExampleSource):
    """Examples in numbered batches. Where the data allows it, each batch is a random sample."""

    @property
    @abstractmethod
    def groups(self) -> Sequence[Sequence[Id]]:
        """The ids in each batch."""

    @abstractmethod
    def read(self, number: int, view: int = 0) -> Labelled:
        """One batch. Each ``view`` draws its own augmentation, and the same one every time."""

    def emphasis(self) -> Tensor | None:
        """For each of the ids, its weight in training beside the average one's. None where all are equal."""
        return None

    def token_mask(self, number: int) -> Tensor | None:
        """For a batch whose loss has tokens, those that training did not weight zero. None where that is all."""
        return None

    def read_each(self, numbers: Iterable[int], view: int = 0) -> Iterator[Labelled]:
        return (self.read(number, view) for number in numbers)

    @cached_property
    def ids(self) -> list[Id]:
        return sorted(id_ for group in self.groups for id_ in group)

    @property
    def dataset_size(self) -> int | None:
        return len(self.ids)

    def batches(self) -> Iterator[Labelled]:
        return self.read_each(range(len(self.groups)))

    def example(self, id_: Id) -> Batch:
        ids, batch = self.read(int(self._homes[self.columns([id_])]))
        return one_example(batch, ids.index(id_), len(ids))

    @cached_property
    def _homes(self) -> torch.Tensor:
        """For each of the ids, the number of its batch."""
        columns = self.columns(id_ for group in self.groups for id_ in group)
        sizes = torch.tensor([len(group) for group in self.groups])
        return torch.empty_like(columns).index_copy_(0, columns, torch.repeat_interleave(sizes))


def as_corpus(data: Data, count: Callable[[Batch], int | None], rows: int | None = None) -> Corpus:
    """Any form of ``data``, with positions in it as the ids.

    Args:
        data: One batch, a Dataset, a DataLoader or another iterable of batches.
        count: The number of examples in a batch that cannot be cut along its first axis. None for one that can.
        rows: The size of the batches. By default that of a loader.

    Raises:
        PathKernelError: There is no example.
    """
    corpus: Corpus
    data = loader_of_examples(data, rows or ROWS)
    if isinstance(data, Corpus):
        corpus = data
    elif (
        isinstance(data, DataLoader)
        and data.batch_sampler is not None
        and not isinstance(data.dataset, IterableDataset)
    ):
        corpus = DatasetCorpus(data.dataset, rows or data.batch_size or ROWS, data)
    elif _is_indexable(data):
        corpus = DatasetCorpus(data, rows or ROWS)
    elif holds_batches(data):
        corpus = ListCorpus(data if isinstance(data, list) else _Spool(Batches(data, ROWS)), count)
    elif not batch_size(data):
        corpus = ListCorpus([], count)
    else:
        corpus = ListCorpus([data], count) if count(data) else TableCorpus(data, rows or ROWS)
    if not corpus.groups:
        raise PathKernelError("The data has no example. Give a DataLoader, a Dataset or a batch with at least one.")
    return corpus


class TableCorpus(Corpus):
    """One batch that holds all examples, a row each."""

    def __init__(self, batch: Batch, rows: int) -> None:
        self._batch, self._size = batch, batch_size(batch) or 0
        self._groups = _shuffled_groups(range(self._size), rows)

    @property
    def groups(self) -> Sequence[Sequence[Id]]:
        return self._groups

    def read(self, number: int, view: int = 0) -> Labelled:
        rows = self._groups[number]
        return list(rows), take(self._batch, rows, self._size)


class ListCorpus(Corpus):
    """Batches that someone else made. Ids count through them in order."""

    def __init__(self, batches: Sequence[Batch], count: Callable[[Batch], int | None]) -> None:
        self._batches = batches
        sizes = [batch_size(batch) and (count(batch) or batch_size(batch)) for batch in batches]
        self._numbers = [number for number, size in enumerate(sizes) if size]
        starts = list(accumulate((size for size in sizes if size), initial=0))
        self._groups = list(map(range, starts, starts[1:]))

    @property
    def groups(self) -> Sequence[Sequence[Id]]:
        return self._groups

    def read(self, number: int, view: int = 0) -> Labelled:
        return list(self._groups[number]), self._batches[self._numbers[number]]


class DatasetCorpus(Corpus):
    """A dataset, with the ``collate_fn`` and the workers of its ``loader``. The loader's order plays no part."""

    def __init__(self, dataset: Any, rows: int, loader: DataLoader | None = None) -> None:
        self._dataset, self._loader = dataset, loader
        self._collate = default_collate if loader is None else loader.collate_fn
        positions = _positions(dataset, loader)
        self._groups = _shuffled_groups(positions, rows)
        if self._groups and self._collated(self._groups[0], 0)[1] is None:
            self._groups = _shuffled_groups(positions, 1)  # one row cannot be mixed up

    @property
    def groups(self) -> Sequence[Sequence[Id]]:
        return self._groups

    @property
    def dataset_size(self) -> int | None:
        return len(self._dataset)

    def read(self, number: int, view: int = 0) -> Labelled:
        positions = self._groups[number]
        batch, order = self._collated(positions, number + view * len(self._groups))
        if order is None:
            raise PathKernelError(
                "The collate_fn reorders the samples, and its rows cannot be matched to them. Sort inside the loss."
            )
        return [positions[sample] for sample in order], batch

    def read_each(self, numbers: Iterable[int], view: int = 0) -> Iterator[Labelled]:
        numbers = list(numbers)
        if self._loader is None or not self._loader.num_workers or len(numbers) <= self._loader.num_workers:
            return super().read_each(numbers, view)
        options = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
        settings = {name: getattr(self._loader, name) for name in options}
        reader = _Reader(self, self._dataset, view)
        return iter(
            DataLoader(reader, None, sampler=numbers, collate_fn=tuple, generator=torch.Generator(), **settings)
        )

    def emphasis(self) -> Tensor | None:
        sampler = _sampler_of(self._loader)
        if not isinstance(sampler, WeightedRandomSampler) or not sampler.replacement:
            return None
        weights = F.pad(sampler.weights, (0, len(self.ids) - len(sampler.weights)))
        return weights / weights.mean()

    def example(self, id_: Id) -> Batch:
        self.columns([id_])
        return self._collated([int(id_)], int(id_))[0]

    def _collated(self, positions: list[int], seed: int) -> tuple[Batch, list[int] | None]:
        with randomness.undisturbed():
            reseed(seed)
            return collate_in_order(self._collate, fetch(self._dataset, positions))


def spread(count: int, most: int) -> list[int]:
    """Up to ``most`` evenly spaced numbers below ``count``.

    >>> spread(10, 3), spread(2, 3)
    ([0, 3, 6], [0, 1])
    """
    chosen = min(count, most)
    return [number * count // chosen for number in range(chosen)]


def reseed(seed: int, device: torch.device = randomness.CPU) -> None:
    """Seeds the global generators of the CPU, and that of ``device``."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        randomness.restore({device.type: state.numpy().tobytes()}, device)


class _Reader(Dataset):
    """A corpus's batches, for a DataLoader's workers."""

    def __init__(self, corpus: Corpus, dataset: Any, view: int) -> None:
        vars(self).update(_corpus=corpus, _dataset=dataset, _view=view)

    def __getitem__(self, number: int) -> Labelled:
        return self._corpus.read(number, self._view)

    def __getattr__(self, name: str) -> Any:  # for a `worker_init_fn` that sets the dataset up
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _Spool(Sequence[Batch]):
    """A stream's batches in a temporary file, so that memory does not grow with them."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._outlines = [encode(batch, self._keep) for batch in batches]

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, number: Any) -> Batch:
        return decode(self._outlines[number], self._fetch)

    def _keep(self, data: memoryview, _rows: int) -> int:
        where = self._file.tell()
        self._file.write(data)
        return where

    def _fetch(self, where: int, size: int) -> bytearray:
        self._file.seek(where)
        return bytearray(self._file.read(size))


def loader_of_examples(data: Data, rows: int) -> Data:
    """A loader, if ``data`` is one example such as ``(x, 3)``, or a list of them. Other data stays as it is."""
    examples = data if isinstance(data, list) and holds_batches(data) else [data]
    if not examples or not isinstance(examples[0], tuple | list | dict):
        return data
    lengths = [leaf_length(leaf) for leaf in leaves(examples[0]) if isinstance(leaf, Tensor | np.ndarray | Number)]
    # A batch has its size in common to its inputs and its labels.
    sized = [length for length in lengths if length is not None]
    is_example = None in lengths and len(set(sized)) == len(sized) > 0
    return DataLoader(examples, rows) if is_example else data  # type: ignore[arg-type]


def holds_batches(data: Data) -> bool:
    """Whether ``data`` is a source of several batches. A tuple never is, nor a list with a bare tensor in it."""
    if isinstance(data, list) and data:
        return not any(hasattr(item, "shape") or is_column(item) for item in data)
    return not (isinstance(data, tuple) or is_one_batch(data))


def _is_indexable(data: Any) -> bool:
    if isinstance(data, IterableDataset):
        return False
    return isinstance(data, Dataset) or hasattr(data, "__getitems__")


def _sampler_of(loader: DataLoader | None) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def _positions(dataset: Any, loader: DataLoader | None) -> Sequence[int]:
    """All of the dataset, unless the loader's sampler lists a part of it."""
    sampler = _sampler_of(loader)
    listed = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(listed, Sequence | np.ndarray | torch.Tensor):
        return sorted(set(map(int, listed)))
    return range(len(dataset))


def _shuffled_groups(positions: Sequence[int], rows: int) -> list[list[int]]:
    """Groups of nearly one size, so that none is left with a single example."""
    if not positions:
        return []
    # NumPy promises that this generator's numbers never change.
    shuffled = np.random.RandomState(0).permutation(np.asarray(positions))
    return [np.sort(group).tolist() for group in np.array_split(shuffled, -(-len(positions) // rows))]
