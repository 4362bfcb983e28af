"""Reads a DataLoader's indices without changing what it yields or the random numbers that it draws."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset, default_collate

from pathkernel.core import randomness, torch_private
from pathkernel.core.batches import Batch, fetch
from pathkernel.core.errors import RecordingError
from pathkernel.core.rows import Column, Source, columns_of, match_collated_alone, match_rows, sources_of, spare_copies
from pathkernel.recorder.mixing import Mixing, find_mixing

_PROBED_BATCHES = 4
_ALWAYS = 2**62


@dataclass(frozen=True)
class Tag:
    indices: Any  # as the sampler gave them
    random: dict[str, Any] | None  # what the fetch drew from
    order: Sequence[int] | None  # the position in `indices` of each row. None if it is unknown
    mixing: Mixing | None = None
    is_collated: bool = False  # whether the dataset gave a whole batch


def tagging_twin(loader: DataLoader, earlier: DataLoader | None) -> DataLoader:
    """A copy that yields ``(tag, batch)``. It takes over the ``earlier`` copy's persistent workers."""
    plain = _inside_accelerate(loader) or loader
    if type(plain).__iter__ is not DataLoader.__iter__:
        raise RecordingError(
            f"{type(loader).__name__} iterates in its own way, so its indices cannot be read. Give rec.batches a "
            "plain DataLoader, or pass rec.loss(batch, ids=...)."
        )
    collate = _TaggedCollate(plain.collate_fn)
    if earlier is not None and vars(earlier)["collate_fn"].collate is plain.collate_fn:
        collate = vars(earlier)["collate_fn"]  # with what it has learned
    twin = copy.copy(plain)
    vars(twin).update(dataset=TaggedDataset(plain.dataset, collate.draws), collate_fn=collate)
    torch_private.set_persistent_workers(twin, None if earlier is None else torch_private.persistent_workers(earlier))
    return twin


def tagged_batches(loader: DataLoader, twin: DataLoader) -> Iterator[tuple[Tag | None, Batch]]:
    """Starts a plain loader at once, since that is when it draws its seed."""
    if _inside_accelerate(loader) is None:
        return iter(twin)
    return _through_accelerate(loader, twin)


def _inside_accelerate(loader: DataLoader) -> DataLoader | None:
    """The plain loader whose batches Accelerate's hands on, after moving them to the device."""
    return vars(loader).get("base_dataloader") if type(loader).__name__ == "DataLoaderShard" else None


def _through_accelerate(loader: Any, twin: DataLoader) -> Iterator[tuple[Tag | None, Batch]]:
    """Accelerate's loader keeps count of epochs and of their ends, so it must run itself, around the twin."""
    plain = loader.base_dataloader
    batches = iter(loader)
    loader.base_dataloader = twin
    try:
        first = next(batches, None)
    finally:
        loader.base_dataloader = plain
    if first is not None:
        yield first
        yield from batches


@dataclass
class _Draws:
    """The random numbers that fetches draw. Reading the generators is slow, so it ends if they never draw any."""

    tries_left: int = _PROBED_BATCHES

    def capture(self) -> dict[str, Any] | None:
        return randomness.capture() if self.tries_left else None

    def since(self, before: dict[str, Any] | None) -> dict[str, Any] | None:
        if before is None:
            return None
        drawn = randomness.drawn_from(before)
        self.tries_left = _ALWAYS if drawn else self.tries_left - 1
        return drawn


class TaggedDataset:
    """A dataset that also hands over the indices it was asked for. It runs in the loader's workers."""

    def __init__(self, dataset: Any, draws: _Draws) -> None:
        inner = dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        vars(self).update(
            _dataset=dataset, _draws=draws, _reads_together=hasattr(inner, "__getitems__"), _probes_left=1
        )

    def __getitems__(self, indices: Sequence[Any]) -> tuple[Tag, list[Any]]:
        random = self._draws.capture()
        samples = fetch(self._dataset, indices)
        order: Sequence[int] | None = range(len(indices))
        if self._reads_together and isinstance(samples, list) and len(samples) == len(indices):
            order = self._order(indices, lambda: _columns_of_samples(samples), lambda one: fetch(self._dataset, one)[0])
        return Tag(list(indices), random, order), samples

    def __getitem__(self, index: Any) -> tuple[Tag | None, Batch]:
        """With ``batch_size=None``, the sampler gives a batch's indices, or the dataset holds whole batches."""
        batch = self._dataset[index]
        if np.ndim(index) != 1:
            return None, batch
        order = self._order(index, lambda: columns_of(batch, len(index)), self._dataset.__getitem__)
        return Tag(index, None, order, is_collated=True), batch

    def _order(
        self, indices: Any, columns: Callable[[], list[Column]], read: Callable[[Any], Any]
    ) -> Sequence[int] | None:
        """A dataset that reads a batch at once may sort the indices first, as HDF5 files need."""
        if not self._probes_left:
            return range(len(indices))
        try:
            with randomness.undisturbed(), randomness.own_generators_kept(self._dataset):
                alone = sources_of([read(indices[row : row + 1]) for row in range(len(indices))])
        except Exception:  # a dataset that needs a whole batch
            alone = []
        order = match_rows(alone, columns(), len(indices)).order
        vars(self)["_probes_left"] = self._probes_left - 1 if order == list(range(len(indices))) else _ALWAYS
        return order

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:  # for a `worker_init_fn` that sets the dataset up
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


@dataclass
class _TaggedCollate:
    """Collates, and notes in the tag where the samples went."""

    collate: Any
    draws: _Draws = field(default_factory=_Draws)
    probes_left: int = _PROBED_BATCHES  # collating each sample alone is slow, so it ends if rows are never moved

    def __call__(self, tagged: tuple[Tag | None, Any]) -> tuple[Tag | None, Batch]:
        tag, samples = tagged
        if tag is None or tag.is_collated:
            return tag, self.collate(samples)
        if self.collate is default_collate or not isinstance(samples, list):
            batch = self.collate(samples)
            return replace(tag, random=self.draws.since(tag.random)), batch
        # A dataset may give None for a damaged file, which the collate_fn then leaves out.
        present = [number for number, sample in enumerate(samples) if sample is not None]
        spares = spare_copies([samples[number] for number in present])
        sources = sources_of(spares)
        batch = self.collate(samples)
        random = self.draws.since(tag.random)
        columns = columns_of(batch, len(spares))
        order = self._order(spares, sources, columns)
        if order is None or tag.order is None:
            return Tag(tag.indices, random, None), batch
        mixing = find_mixing(_stacked(sources, order), batch, columns)
        return Tag(tag.indices, random, [tag.order[present[number]] for number in order], mixing), batch

    def _order(self, samples: list[Any], sources: list[Source], columns: list[Column]) -> list[int] | None:
        identity = list(range(len(samples)))
        match = match_rows(sources, columns, len(samples))
        if match.order is None or (self.probes_left and not match.is_certain()):
            match = match_collated_alone(self.collate, samples, sources, columns)
            self.probes_left = max(0, self.probes_left - 1)
        if match.order != identity:
            self.probes_left = _ALWAYS
        return match.order


def _stacked(sources: list[Source], order: list[int]) -> list[np.ndarray]:
    """The fields in which all examples have one length."""
    even = [source for source in sources if len(set(map(len, source))) == 1]
    if len(even) < len(sources):  # sequences, which are padded and not mixed
        return []
    return [np.stack([source[example] for example in order]) for source in even]


def _columns_of_samples(samples: list[Any]) -> list[Column]:
    """Their fields, padded with zeros."""
    columns = []
    for source in sources_of(samples):
        width = max(map(len, source))
        columns.append(Column(None, np.stack([np.pad(values, (0, width - len(values))) for values in source])))
    return columns
