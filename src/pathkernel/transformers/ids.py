"""Makes the Trainer's batches carry their examples' ids, through workers, devices and prefetching."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pathkernel.core import randomness
from pathkernel.core.batches import fetch
from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.rows import collate_in_order, spare_copies
from pathkernel.store.codec import encode
from pathkernel.transformers.layouts import find_sequences, fold, token_rows, unknown_rows

IDS = "pathkernel_ids"  # (B,), or (B, 2) with each sequence's place in a row of a packed dataset
SIZES = "pathkernel_sizes"  # where sequences were joined


def carry_ids(loader: Any, rows: Sequence[int] | None) -> None:
    """Changes a loader, which Accelerate may have prepared.

    An id is a row of the dataset or, in a stream, a digest. ``rows`` are the user's own numbers for the dataset's rows.
    """
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader):
        raise RecordingError(f"get_train_dataloader returned a {type(base).__name__}. Return a DataLoader.")
    if isinstance(base.collate_fn, _CollateWithIds):
        return
    if isinstance(base.dataset, IterableDataset):
        base.collate_fn = _CollateWithIds(base.collate_fn, indexed=False)
    else:  # a DataLoader refuses to have its dataset set
        collate = _CollateWithIds(base.collate_fn, indexed=True)
        vars(base).update(dataset=_DatasetWithIds(base.dataset, rows), collate_fn=collate)


def without_ids(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key not in (IDS, SIZES)}


def ids_and_batch(inputs: Mapping[str, Any]) -> tuple[list[Id], dict[str, Any]]:
    """The ids that ``inputs`` carry, and the batch with a row for each."""
    ids = inputs[IDS].tolist()
    if inputs[IDS].ndim == 2:
        ids = [f"{row}:{place}" for row, place in ids]
    return ids, fold(without_ids(inputs), len(ids), inputs.get(SIZES))


@dataclass
class _DatasetWithIds:
    dataset: Any
    rows: Sequence[int] | None

    def __getitems__(self, indices: Sequence[int]) -> tuple[Sequence[int], list[Any]]:
        ids = indices if self.rows is None else [self.rows[index] for index in indices]
        return ids, fetch(self.dataset, indices)

    def __len__(self) -> int:
        return len(self.dataset)


@dataclass
class _CollateWithIds:
    collate: Any
    indexed: bool

    def __call__(self, fetched: Any) -> dict[str, Any]:
        if self.indexed:
            ids, samples = fetched
        else:
            ids, samples = [_digest(self._used(sample)) for sample in fetched], fetched
        spares = spare_copies(samples)
        collated, order = collate_in_order(self.collate, samples)
        batch = dict(collated)
        rows = len(batch.get("input_ids", ids))
        if rows != len(ids) or "position_ids" in batch:
            sequences = list(map(token_rows, spares))
            sizes = find_sequences(batch, sequences)
            if sizes is not None:
                return batch | {IDS: _sequence_ids(ids, spares, sequences), SIZES: sizes}
        if rows != len(ids):
            self._check_blocks(batch, spares)
            return batch | {IDS: torch.tensor(ids)}
        if order is None:
            raise RecordingError(
                "The collator reorders the examples, and it is unknown which row is whose. Keep them in their order."
            )
        return batch | {IDS: torch.tensor([ids[example] for example in order])}

    def _check_blocks(self, batch: Mapping[str, Any], samples: list[Any]) -> None:
        """Where each of B examples has k rows, those of example i must be i, B + i, and so on."""
        count, rows = len(samples), len(batch["input_ids"])
        if rows % count:
            raise unknown_rows(count, rows)
        found = _unpadded_rows(batch)
        for number, sample in enumerate(samples):
            with randomness.undisturbed():
                alone = self.collate([copy.deepcopy(sample)])
            if _unpadded_rows(alone) != found[number::count]:
                raise unknown_rows(count, rows)

    def _used(self, sample: Any) -> Any:
        """Without the columns that the Trainer removes, which may hold anything."""
        columns = getattr(self.collate, "signature_columns", None)
        if not columns or type(sample) is not dict:
            return sample
        return {key: sample[key] for key in sample if key in columns}


def _sequence_ids(ids: Sequence[int], samples: Sequence[Any], sequences: Sequence[list[list[int]]]) -> Tensor:
    if "seq_lengths" not in samples[0]:
        return torch.tensor(ids)
    pairs = []
    for id_, parts in zip(ids, sequences, strict=True):
        pairs += [(id_, place) for place in range(len(parts))]
    return torch.tensor(pairs)


def _unpadded_rows(batch: Mapping[str, Any]) -> list[list[int]]:
    tokens = batch["input_ids"]
    masks = batch.get("attention_mask", torch.ones_like(tokens))
    return [row[mask.bool()].tolist() for row, mask in zip(tokens, masks, strict=True)]


def _digest(sample: Any) -> int:
    """Taken before padding, so that it is the same in every batch. 53 bits survive JavaScript and spreadsheets."""
    outline = encode(sample, lambda data, _: xxh3_64_hexdigest(data))
    return xxh3_64_intdigest(json.dumps(outline).encode()) >> 11
