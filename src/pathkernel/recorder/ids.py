"""Which examples a batch holds."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from pathkernel.core import torch_private
from pathkernel.core.batches import Batch, copy_batch, leaves
from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.processes import Processes
from pathkernel.core.rows import Column, columns_of, match_rows
from pathkernel.recorder.datasets import DatasetOrder, same_examples
from pathkernel.recorder.loaders import Tag, tagged_batches, tagging_twin
from pathkernel.recorder.mixing import UNKNOWN, Mixing, find_mixing
from pathkernel.recorder.streams import StreamIds, open_stream
from pathkernel.recorder.transforms import RowMemory, order_of_rescaled
from pathkernel.store.origin import Fetch, Origin

_LOOKAHEAD = 8  # batches that are copied until they are used, as the loop may write to them


@dataclass(frozen=True)
class Found:
    """What is known of the batch that the loss was called on."""

    origin: Origin | None
    mixing: Mixing | None = None
    problem: str | None = None  # why it must not be trained on
    from_stream: bool = False
    batch_first: bool = False  # whether it is as a loader collated it, with examples on the first axis
    unverified: Sequence[Column] = ()  # its columns, if nothing in them shows that the rows are in place


@dataclass(eq=False)
class _Yielded:
    """A batch that ``rec.batches`` gave out. It does not keep the loop's tensors alive."""

    found: Found
    ids: list[Id]
    tensors: list[weakref.ref]
    versions: list[int]
    copy: Batch
    thread: int = field(default_factory=threading.get_ident)
    first_use: Batch = None  # the batch that the loss first took it as, until the next one comes

    def intact_tensors(self) -> list[torch.Tensor] | None:
        tensors = [reference() for reference in self.tensors]
        if any(tensor is None for tensor in tensors) or _versions(tensors) != self.versions:
            return None
        return tensors  # type: ignore[return-value]

    def content(self) -> Batch:
        """None once it is lost."""
        return self.intact_tensors() if self.copy is None else self.copy


class Sources:
    """Follows the loaders that ``rec.batches`` is given, and later tells which batch the loss was called on."""

    def __init__(self, trained: dict[Id, str | None], processes: Processes) -> None:
        """``trained`` has the ids of the run so far, each with its content if it came from a stream."""
        self.dataset_size: int | None = None
        self._trained = set(trained)
        contents = {id_: content for id_, content in trained.items() if content}
        self._stream_ids = StreamIds(contents, self._trained, processes)
        self._trains_on_streams = bool(contents)
        self._order: DatasetOrder | None = None
        self._rows = RowMemory()
        self._twins: weakref.WeakKeyDictionary[DataLoader, DataLoader] = weakref.WeakKeyDictionary()

        self._lock = threading.Lock()  # a prefetching thread may take the batches
        self._latest: _Yielded | None = None  # of a loader that is still running
        self._used: _Yielded | None = None
        self._interrupted: _Yielded | None = None  # not used yet when another loader began, as for validation
        self._waiting: deque[_Yielded] = deque()
        self._by_tensor = WeakIdKeyDictionary()

    @property
    def latest_ids(self) -> list[Id] | None:
        return None if self._latest is None else self._latest.ids

    def follow(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Starts the loader at once, since that is when it draws its seed."""
        with self._lock:
            self._interrupted = self._waiting.pop() if self._latest in self._waiting else None
            self._drop_waiting(len(self._waiting))
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            twin = self._twins[loader] = tagging_twin(loader, self._twins.get(loader))
            return self._noted(tagged_batches(loader, twin), loader, self._reordering(loader.dataset))
        batches = open_stream(loader, is_new=not self._trains_on_streams and self._order is None)
        return self._noted(((None, batch) for batch in batches), None, None)

    def find(self, batch: Batch) -> Found:
        """The examples in ``batch``, which the loop may have moved, transformed, reordered or mixed."""
        tensors = _tensors(batch)
        with self._lock:
            yielded = self._source_of(batch, tensors)
            if yielded is None:
                return Found(None, problem=_UNKNOWN_BATCH)
            self._use(yielded, batch)
        content, found = yielded.content(), yielded.found
        if found.origin is None:
            return found
        found = replace(found, origin=replace(found.origin, batch=yielded.copy))
        intact = yielded.intact_tensors()
        if content is None or (intact is not None and list(map(id, intact)) == list(map(id, tensors))):
            return found
        return _after_the_loop(found, content, batch)

    def given(self, batch: Batch, ids: list[Id]) -> Found:
        """The loop has named the examples. If they are the latest batch's, it may still have mixed them."""
        latest = self._latest
        if latest is None or latest.ids != ids:
            return Found(Origin(ids))
        found = self.find(batch)
        if found.origin is not None and found.origin.ids == ids:
            return replace(found, origin=replace(found.origin, ids=ids))
        return Found(Origin(ids))

    def train_on(self, found: Found) -> Origin:
        """Checks that the ids can stand beside the earlier ones, and completes the origin."""
        origin = found.origin
        if origin is None or found.problem is not None:
            raise RecordingError(found.problem)
        if origin.ids and self._trained and type(origin.ids[0]) is not type(next(iter(self._trained))):
            raise RecordingError("Some ids are integers and some are strings. Use one kind for the whole run.")
        self._trains_on_streams |= found.from_stream
        if origin.fetch is not None:
            self._check_dataset(origin.fetch.loader.dataset)
        elif self.dataset_size is not None and not self._within_dataset(origin.ids):
            self.dataset_size = None
        if self._trains_on_streams and self._order is not None:
            raise RecordingError(_TWO_DATASETS)
        self._rows.check(origin.ids, found.unverified)
        self._trained.update(origin.ids)
        contents = self._stream_ids.contents
        return replace(origin, contents=list(map(contents.get, origin.ids))) if contents else origin

    def _within_dataset(self, ids: list[Id]) -> bool:
        return all(id_ in range(self.dataset_size or 0) for id_ in ids)

    def _check_dataset(self, dataset: Any) -> None:
        """Indices into two different datasets would be taken for the same examples."""
        if self._order is not None and dataset is self._order.dataset:
            return
        if self._order is not None and not same_examples(self._order.dataset, dataset):
            raise RecordingError(_TWO_DATASETS)
        self._order = DatasetOrder(dataset)
        self.dataset_size = len(dataset) if isinstance(dataset, Sized) else None

    def _reordering(self, dataset: Any) -> str | None:
        """What has happened to the training set since its last epoch, if its indices have lost their meaning."""
        if self._order is None:
            return None
        try:
            self._order.check()
        except RecordingError as error:
            return str(error)
        if dataset is self._order.dataset and self.dataset_size is not None:
            self.dataset_size = len(dataset)  # it may have grown
        return None

    def _noted(
        self, batches: Iterator[tuple[Tag | None, Batch]], loader: DataLoader | None, problem: str | None
    ) -> Iterator[Batch]:
        numbering, yielded = self._stream_ids.new_pass(), None
        try:
            for tag, batch in batches:
                if tag is None or loader is None:
                    found = Found(Origin(numbering(batch)), from_stream=True)
                else:
                    found = _from_tag(tag, loader, problem)
                yielded = self._note(found, batch)
                yield batch
        finally:
            if self._latest is yielded:
                self._latest = None

    def _note(self, found: Found, batch: Batch) -> _Yielded:
        tensors = _tensors(batch)
        ids = [] if found.origin is None else found.origin.ids
        yielded = _Yielded(found, ids, list(map(weakref.ref, tensors)), _versions(tensors), copy_batch(batch))
        with self._lock:
            self._latest = yielded
            self._waiting.append(yielded)
            self._drop_waiting(len(self._waiting) - _LOOKAHEAD)
            for tensor in tensors:  # a tensor that comes again with other examples says nothing about the batch
                known = self._by_tensor.get(tensor, yielded)
                self._by_tensor[tensor] = yielded if known is not None and known.ids == ids else None
        return yielded

    def _drop_waiting(self, count: int) -> None:
        for _ in range(count):
            self._waiting.popleft().copy = None

    def _use(self, yielded: _Yielded, batch: Batch) -> None:
        """Those that came before it were skipped, or will be known by their tensors."""
        if yielded in self._waiting:
            self._drop_waiting(self._waiting.index(yielded))
            self._waiting.popleft()
        if self._used is not None and self._used is not yielded:
            self._used.copy = self._used.first_use = None
        if self._used is not yielded:
            yielded.first_use = batch
        self._used = yielded

    def _source_of(self, batch: Batch, tensors: list[torch.Tensor]) -> _Yielded | None:
        for tensor in tensors:
            known = self._by_tensor.get(tensor)
            if known is not None:
                return known
        latest = self._latest
        if latest is not None and latest.thread == threading.get_ident() and len(self._waiting) <= 1:
            return self._in_step(latest, batch)
        alive = [each for each in self._by_tensor.values() if each is not None]
        return self._best([*self._waiting, self._used, self._interrupted, *alive], batch)

    def _in_step(self, latest: _Yielded, batch: Batch) -> _Yielded | None:
        """The loop takes one batch at a time, so whatever it made of it, this is the latest, or the one before."""
        used = self._used
        if used is None:
            return latest
        if used is not latest:  # a loop that fetches one batch ahead may call the loss again on the one before
            again = _evidence(used, batch)
            return used if again > 1 and again > _evidence(latest, batch) else latest
        # A second call that lacks all that the first had of the batch is on other data, as from a second loader.
        is_other = not _evidence(latest, batch) and _evidence(latest, latest.first_use)
        return None if is_other else latest

    def _best(self, candidates: Sequence[_Yielded | None], batch: Batch) -> _Yielded | None:
        """The one that shares the most with ``batch``, if that singles it out."""
        distinct = {tuple(each.ids): each for each in reversed(candidates) if each is not None}
        scores = {each: _evidence(each, batch) for each in distinct.values()}
        most = max(scores.values(), default=0)
        best = [each for each, score in scores.items() if score == most]
        return best[0] if most and len(best) == 1 else None


def _from_tag(tag: Tag, loader: DataLoader, problem: str | None) -> Found:
    indices = as_ids(tag.indices)
    if tag.order is None:
        return Found(None, problem=_SORTED.format("The dataset or the collate_fn"))
    origin = Origin([indices[position] for position in tag.order], Fetch(loader, indices, tag.random))
    return Found(origin, tag.mixing, problem, batch_first=loader.collate_fn is default_collate)


def _after_the_loop(found: Found, content: Batch, batch: Batch) -> Found:
    """Follows the rows from ``content``, as it was yielded, to ``batch``."""
    assert found.origin is not None
    ids = found.origin.ids
    sources = [column.values for column in columns_of(content, len(ids))]
    columns = columns_of(batch, len(ids))
    match = match_rows(sources, columns, len(ids))
    order = match.order
    if order is None or not match.evidence:
        order = order_of_rescaled(sources, columns) or order
    if order is not None and order != list(range(len(ids))):
        origin = replace(found.origin, ids=[ids[example] for example in order])
        return replace(found, origin=origin, mixing=found.mixing and UNKNOWN)
    mixing = find_mixing(sources, batch, columns)
    if order is None and (mixing is None or mixing.partners is None):
        return Found(None, problem=_SORTED.format("The loop"))
    if found.mixing is None:
        unverified = () if match.evidence or mixing else columns
        return replace(found, mixing=mixing, batch_first=False, unverified=unverified)
    if mixing is not None:  # mixed twice
        return replace(found, mixing=UNKNOWN)
    if all(any(_same(source, column.values) for source in sources) for column in columns):
        return found
    return replace(found, mixing=replace(found.mixing, unmixed=None))  # that batch lacks what the loop has done


def _same(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool((one == other).all())


def _evidence(yielded: _Yielded, batch: Batch) -> int:
    content, size = yielded.content(), len(yielded.ids)
    if content is None or not size:
        return 0
    sources = [column.values for column in columns_of(content, size)]
    return match_rows(sources, columns_of(batch, size), size).evidence


def _tensors(batch: Batch) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]


def _versions(tensors: Sequence[Any]) -> list[int]:
    return list(map(torch_private.version, tensors))


_UNKNOWN_BATCH = (
    "The examples in this batch are unknown. Iterate over rec.batches(loader) and use each batch before the next, or "
    "pass rec.loss(batch, ids=...)."
)
_SORTED = (
    "{} reorders the rows of a batch and changes them too, so it is unknown which example each one holds. Carry "
    "the ids with the rows, and pass rec.loss(batch, ids=...)."
)
_TWO_DATASETS = (
    "Training batches come from two different datasets, whose indices would be confused. Use one dataset, with a "
    "ConcatDataset or a sampler, or pass rec.loss(batch, ids=...)."
)
