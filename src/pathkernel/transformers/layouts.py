"""Gives each example one row, where a collator gave it several or joined examples in one.

A recording keeps, and selects, batches by row. ``fold`` makes such a batch, and ``unfold`` gives back exactly what the
collator made, so that a replay draws the same dropout masks.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.errors import RecordingError

IGNORED = -100  # the label of a token that has no loss
STACKED = "stacked"
"""Holds the ``(B, k, ...)`` form of tensors that had k blocks of B rows, as DPO's chosen and rejected answers."""
PACKING = "packing"
"""Holds what it takes to join ``(B, T)`` rows as they were: in one padding-free row, or in several packed ones."""


def token_rows(sample: Any) -> list[list[int]]:
    """The sequences in a sample: several if the dataset was packed, and none if it is not tokenised."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        return []
    tokens = torch.as_tensor(sample["input_ids"])
    if tokens.ndim != 1:
        return []
    lengths = torch.as_tensor(sample.get("seq_lengths", [len(tokens)])).tolist()
    return [part.tolist() for part in tokens.split(lengths)]


def find_sequences(batch: Mapping[str, Any], sequences: Sequence[list[list[int]]]) -> Tensor | None:
    """Each sequence's ``(length, span)``, if the collator joined those of the samples in their order.

    A span is the length, and any padding that follows at the end of a row.
    """
    tokens = batch.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or not all(sequences):
        return None
    marks_starts = "position_ids" in batch and "attention_mask" not in batch
    if len(tokens) == 1 and (len(sequences) > 1 or marks_starts):
        sequences = [list(chain(*sequences))]
    elif not (marks_starts and len(tokens) == len(sequences)):
        return None
    sizes = []
    for row, parts in zip(tokens.tolist(), sequences, strict=True):
        joined = list(chain(*parts))
        if row[: len(joined)] != joined:
            return None
        sizes += [[len(part), len(part)] for part in parts]
        sizes[-1][1] += len(row) - len(joined)
    return torch.tensor(sizes)


def fold(inputs: Mapping[str, Any], count: int, sizes: Tensor | None = None) -> dict[str, Any]:
    """``inputs`` with one row for each of ``count`` examples. ``sizes`` are those of ``find_sequences``."""
    if sizes is not None:
        return _separated(inputs, *sizes.unbind(1))
    rows = len(inputs["input_ids"]) if "input_ids" in inputs else count
    if rows == count:
        return dict(inputs)
    if rows % count:
        raise unknown_rows(count, rows)
    batch: dict[str, Any] = {STACKED: {}}
    for key, value in inputs.items():
        if isinstance(value, Tensor) and value.shape[:1] == (rows,):
            batch[STACKED][key] = value.unflatten(0, (-1, count)).transpose(0, 1).contiguous()
        else:
            batch[key] = value
    return batch


def unfold(batch: Mapping[str, Any]) -> dict[str, Any]:
    """What the collator made. Some of a packed batch's examples stay in padded rows of their own."""
    inputs = {key: value for key, value in batch.items() if key not in (STACKED, PACKING)}
    for key, value in batch.get(STACKED, {}).items():
        inputs[key] = value.transpose(0, 1).flatten(0, 1)
    if not is_whole_packing(batch):
        return inputs
    packing = batch[PACKING]
    del inputs["attention_mask"]
    columns = {key: value for key, value in inputs.items() if key in ("input_ids", "labels")} | packing["columns"]
    inside = _within(packing["spans"], batch["input_ids"].shape[1])
    joined = {key: value[inside].view(-1, packing["width"]) for key, value in columns.items()}
    return inputs | joined | packing["shared"]


def by_example(values: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Values for the tokens of ``unfold(batch)``, in the rows of ``batch``."""
    if not is_whole_packing(batch):
        return values
    return _split(values, batch[PACKING]["spans"], batch["input_ids"].shape[1], 0)


def is_whole_packing(batch: Mapping[str, Any]) -> bool:
    """Whether the rows are all the sequences of a packed batch, in their order."""
    if PACKING not in batch:
        return False
    packing = batch[PACKING]
    ends = packing["spans"].cumsum(0)
    return torch.equal(ends, packing["ends"]) and int(ends[-1]) == packing["tokens"]


def unknown_rows(count: int, rows: int) -> RecordingError:
    return RecordingError(
        f"The collator turned {count} examples into {rows} rows, and it is unknown which tokens are whose. Give each "
        "example a row, or join their input_ids unchanged and in order, as DataCollatorWithFlattening does."
    )


def _separated(inputs: Mapping[str, Any], lengths: Tensor, spans: Tensor) -> dict[str, Any]:
    shape, longest = inputs["input_ids"].shape, int(spans.max())
    if int(spans.sum()) != shape.numel():
        raise RecordingError("A packed batch was cut after it was collated. Set dispatch_batches=False.")
    columns, shared = {}, {}
    for key, value in inputs.items():
        if isinstance(value, Tensor) and value.shape == shape:
            columns[key] = _split(value, spans, longest, IGNORED if "labels" in key else 0)
        else:
            shared[key] = value
    batch: dict[str, Any] = {key: columns.pop(key) for key in ("input_ids", "labels") if key in columns}
    batch["attention_mask"] = _within(lengths, longest).long()
    sizes = {"spans": spans.clone(), "ends": spans.cumsum(0), "width": shape[1], "tokens": shape.numel()}
    return batch | {PACKING: sizes | {"columns": columns, "shared": shared}}


def _split(values: Tensor, spans: Tensor, width: int, fill: int) -> Tensor:
    inside = _within(spans, width)
    places = (inside.flatten().cumsum(0) - 1).view_as(inside)
    return values.flatten()[places].masked_fill(~inside, fill)


def _within(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]
