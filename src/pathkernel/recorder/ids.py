"""Which examples a batch holds."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from pathkernel.core import torch_private
from pathkernel.core.batches import Batch, batch_size, leaf_length, leaves
from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.processes import Processes
from pathkernel.recorder.loaders import Tag, same_examples, tagging_twin, untagged
from pathkernel.store.codec import raw
from pathkernel.store.origin import Origin

_LOOKAHEAD = 8  # batches that a loop may fetch before it uses one


class Sources:
    """Follows the loaders that ``rec.batches`` is given, and later tells which batch the loss was called on."""

    def __init__(self, trained: dict[Id, str | None], processes: Processes) -> None:
        """``trained`` has the ids of the run so far, each with its content if it came from a stream."""
        self.latest: Origin | None = None
        self._processes, self._trained = processes, set(trained)
        self._contents = {id_: content for id_, content in trained.items() if content}
        self._by_content = {content: id_ for id_, content in self._contents.items()}
        self._waiting: deque[tuple[Batch, Origin, list[int]]] = deque(maxlen=_LOOKAHEAD)
        self._by_tensor = WeakIdKeyDictionary()
        self._twins: WeakKeyDictionary[DataLoader, DataLoader] = WeakKeyDictionary()
        self._dataset: Any = None

    def follow(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Starts the loader at once, since that is when it draws its seed."""
        self._waiting.clear()
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            twin = self._twins[loader] = tagging_twin(loader, self._twins.get(loader))
            return self._noted(iter(twin), loader)
        return self._noted(untagged(loader, iter(loader)), None)

    def _noted(self, batches: Iterator[tuple[Tag | None, Batch]], loader: DataLoader | None) -> Iterator[Batch]:
        numbering, origin = self._numbering(), None
        try:
            for tag, batch in batches:
                self.latest = origin = Origin(as_ids(tag.indices), loader, tag.random) if tag else numbering(batch)
                self._waiting.append((batch, origin, _versions(batch)))
                for tensor in _tensors(batch):  # a tensor that a loader hands out again says nothing about the batch
                    known = self._by_tensor.get(tensor, origin)
                    self._by_tensor[tensor] = origin if known is not None and known.ids == origin.ids else None
                yield batch
        finally:
            if self.latest is origin:
                self.latest = None

    def find(self, batch: Batch) -> Origin | None:
        """The origin of ``batch``, which the loop may have moved or transformed. None if that is ambiguous."""
        origin = next(filter(None, map(self._by_tensor.get, _tensors(batch))), None)
        if origin is None and len(self._waiting) <= 1:
            origin = self._waiting[0][1] if self._waiting else self.latest
        if origin is None:
            shared = [_shared_tensors(waiting, batch) for waiting, *_ in self._waiting]
            if any(shared) and shared.count(max(shared)) == 1:
                origin = self._waiting[shared.index(max(shared))][1]
        while any(origin is candidate for _, candidate, _ in self._waiting):
            yielded, candidate, versions = self._waiting.popleft()
            if candidate is origin and versions == _versions(yielded):
                return replace(candidate, batch=yielded)
        return origin

    def train_on(self, origin: Origin | None) -> Origin:
        """Checks that the ids can stand beside the earlier ones, and completes the origin."""
        if origin is None:
            raise RecordingError(
                "The examples in this batch are unknown. Iterate over rec.batches(loader) and use each batch before "
                "the next, or pass rec.loss(batch, ids=...)."
            )
        if origin.ids and self._trained and type(origin.ids[0]) is not type(next(iter(self._trained))):
            raise RecordingError("Some ids are integers and some are strings. Use one kind for the whole run.")
        self._check_dataset(origin)
        self._trained.update(origin.ids)
        return replace(origin, contents=list(map(self._contents.get, origin.ids))) if self._contents else origin

    def _check_dataset(self, origin: Origin) -> None:
        """Indices into two different datasets would be taken for the same examples."""
        if origin.loader is None or origin.loader.dataset is self._dataset:
            return
        if self._dataset is not None and not same_examples(self._dataset, origin.loader.dataset):
            raise RecordingError(
                "Training batches come from two different datasets, whose indices would be confused. Use one "
                "dataset, with a ConcatDataset or a sampler, or pass rec.loss(batch, ids=...)."
            )
        self._dataset = origin.loader.dataset

    def _numbering(self) -> Callable[[Batch], Origin]:
        """A stream has no indices: an example takes its first position, and is known again by its content."""
        repeats: Counter[str] = Counter()
        positions = count(self._processes.rank, self._processes.size)

        def number(digest: str) -> Id:
            repeats[digest] += 1
            content = f"{digest}-{repeats[digest]}"
            id_ = self._by_content.get(content)
            if id_ is None or id_ not in self._trained or self._contents.get(id_) != content:
                id_ = self._by_content[content] = next(free for free in positions if free not in self._trained)
                self._contents[id_] = content
            return id_

        return lambda batch: Origin(list(map(number, _row_digests(batch))))


def _tensors(batch: Batch) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]


def _versions(batch: Batch) -> list[int]:
    return [torch_private.version(tensor) for tensor in _tensors(batch)]


def _shared_tensors(one: Batch, other: Batch) -> int:
    return sum(any(torch.equal(a, b.to(a)) for b in _tensors(other)) for a in _tensors(one) if a.ndim)


def _row_digests(batch: Batch) -> list[str]:
    size = batch_size(batch) or 0
    digests = [xxhash.xxh3_128() for _ in range(size)]
    for leaf in leaves(batch):
        if not size or leaf_length(leaf) != size:
            continue
        numeric = isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject)
        rows: Any = np.asarray(raw(leaf)).reshape(size, -1) if numeric else [repr(item).encode() for item in leaf]
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row)
    return [digest.hexdigest() for digest in digests]
