"""Reads a DataLoader's indices without changing what it yields or the random numbers that it draws."""

import copy
import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from pathkernel.core import randomness, torch_private
from pathkernel.core.batches import Batch, fetch, leaves
from pathkernel.core.errors import RecordingError


@dataclass
class Tag:
    indices: Any
    random: dict[str, Any] | None  # what the fetch drew from


def tagging_twin(loader: DataLoader, earlier: DataLoader | None) -> DataLoader:
    """A copy that yields ``(tag, batch)``. It takes over the ``earlier`` copy's persistent workers."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise RecordingError(
            f"{type(loader).__name__} iterates in its own way, so its indices cannot be read. Give rec.batches a "
            "plain DataLoader, or pass rec.loss(batch, ids=...)."
        )
    twin = copy.copy(loader)
    vars(twin).update(dataset=_Tagging(loader.dataset), collate_fn=_Collating(loader.collate_fn))
    torch_private.set_persistent_workers(twin, None if earlier is None else torch_private.persistent_workers(earlier))
    return twin


def untagged(stream: Iterable[Batch], batches: Iterator[Batch]) -> Iterator[tuple[None, Batch]]:
    """Refuses a wrapper around a DataLoader, since positions in it would be taken for indices into the dataset."""
    for number, batch in enumerate(batches):
        if number == 0 and not isinstance(stream, DataLoader | Sequence) and _draws_from_a_dataset(batches, 3):
            raise RecordingError(
                "rec.batches was given a wrapper around a DataLoader, which hides the indices. Put it innermost, as "
                "in tqdm(rec.batches(loader))."
            )
        yield None, batch


def same_examples(one: Any, other: Any) -> bool:
    """Whether two datasets seem to be one, made twice."""
    if isinstance(one, Subset) and isinstance(other, Subset):
        return np.array_equal(one.indices, other.indices) and same_examples(one.dataset, other.dataset)
    return one is other or (len(one) == len(other) and _sample(one) == _sample(other))


def _sample(dataset: Any) -> list[Any]:
    with randomness.undisturbed():
        randomness.seed()
        found = leaves(fetch(dataset, [0, len(dataset) // 2, len(dataset) - 1]))
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in found]


def _draws_from_a_dataset(iterator: Any, depth: int) -> bool:
    if (dataset := torch_private.dataset_behind(iterator)) is not None:
        return not isinstance(dataset, IterableDataset | _Tagging)
    held = (each for each in gc.get_referents(iterator) if isinstance(each, Iterator) or type(each) in (tuple, dict))
    return depth > 0 and any(_draws_from_a_dataset(each, depth - 1) for each in held)


class _Tagging:
    """A dataset that also hands over the indices it was asked for. It runs in the loader's workers."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, indices: Sequence[Any]) -> tuple[Tag, list[Any]]:
        return Tag(list(indices), randomness.capture()), fetch(self._dataset, indices)

    def __getitem__(self, index: Any) -> tuple[Tag | None, Batch]:
        """With ``batch_size=None``, the sampler gives a batch's indices, or the dataset holds whole batches."""
        return Tag(index, None) if np.ndim(index) == 1 else None, self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:  # for a `worker_init_fn` that sets the dataset up
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


@dataclass
class _Collating:
    collate: Any

    def __call__(self, tagged: tuple[Tag | None, Any]) -> tuple[Tag | None, Batch]:
        tag, samples = tagged
        batch = self.collate(samples)
        return tag and Tag(tag.indices, tag.random and randomness.drawn_from(tag.random)), batch
