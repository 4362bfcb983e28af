"""Makes the Trainer's batches carry their examples' ids, through workers, devices and prefetching."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pathkernel.core.batches import fetch
from pathkernel.core.errors import RecordingError
from pathkernel.store.codec import encode

IDS = "pathkernel_ids"


def carry_ids(loader: Any) -> None:
    """Changes a loader that Accelerate has prepared. An id is a row of the dataset or, in a stream, a digest."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base.dataset, IterableDataset):
        base.collate_fn = _Collating(base.collate_fn, indexed=False)
    else:  # a DataLoader refuses to have its dataset set
        vars(base).update(dataset=_Indexed(base.dataset), collate_fn=_Collating(base.collate_fn, indexed=True))


@dataclass
class _Indexed:
    dataset: Any

    def __getitems__(self, indices: Sequence[int]) -> tuple[Sequence[int], list[Any]]:
        return indices, fetch(self.dataset, indices)

    def __len__(self) -> int:
        return len(self.dataset)


@dataclass
class _Collating:
    collate: Any
    indexed: bool

    def __call__(self, fetched: Any) -> dict[str, Any]:
        ids, samples = fetched if self.indexed else ([_digest(self._used(each)) for each in fetched], fetched)
        batch = dict(self.collate(samples))
        if "input_ids" in batch and len(batch["input_ids"]) != len(ids):
            raise RecordingError(
                f"The collator turned {len(ids)} examples into {len(batch['input_ids'])} rows, as packing and "
                "DataCollatorWithFlattening do. Use a collator that pads, or pack the dataset beforehand."
            )
        return batch | {IDS: torch.tensor(ids)}

    def _used(self, sample: Any) -> Any:
        """Without the columns that the Trainer removes, which may hold anything."""
        columns = getattr(self.collate, "signature_columns", None)
        return {key: sample[key] for key in sample if key in columns} if columns and type(sample) is dict else sample


def _digest(sample: Any) -> int:
    """Taken before padding, so that it is the same in every batch. 53 bits survive JavaScript and spreadsheets."""
    return xxh3_64_intdigest(json.dumps(encode(sample, lambda data, _: xxh3_64_hexdigest(data))).encode()) >> 11
