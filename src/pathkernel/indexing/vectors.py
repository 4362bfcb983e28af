"""The examples' vectors on disk, and products with them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pathkernel.core.memory import CORE_CACHE, SHARED_CACHE, how_many, within_cache
from pathkernel.gradients import inner_products

EFFECTS, SKETCHES = "effects", "sketches"
_LARGEST = {torch.float16: 2.0**14, torch.int8: 127.0}
_FEW_QUERIES = 8


def shard_tensors(columns: Tensor, effects: Tensor, sketches: Tensor) -> dict[str, Tensor]:
    """A shard's file. Each row has its own scale, so gradients of any size keep their precision."""
    effect_rows, effect_scales = _quantised(effects, torch.float16)
    sketch_rows, _ = _quantised(sketches, torch.int8)
    lengths = sketch_rows.float().norm(dim=1)
    return {
        "columns": columns,
        EFFECTS: effect_rows,
        f"{EFFECTS}_scales": effect_scales,
        SKETCHES: sketch_rows,
        f"{SKETCHES}_scales": torch.where(lengths > 0, 1 / lengths, 0.0),  # only their directions count
    }


class Vectors:
    """One kind of vector of all examples. A product reads each once, and holds only a few at a time."""

    def __init__(self, shards: Sequence[Mapping[str, Tensor]], kind: str) -> None:
        self._shards, self._kind = shards, kind

    def products(self, queries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each shard of n examples, their columns and their products with ``queries``, ``(Q, n)``, on the CPU."""
        count, width = queries.shape
        # A few queries are bound by memory, so the rows are widened within the core's own cache.
        cache = CORE_CACHE // 4 if count < _FEW_QUERIES else SHARED_CACHE // 2
        step = how_many(width * queries.element_size(), within_cache(2**28, cache, queries.device))
        widened = queries.new_empty(step, width)
        for shard in self._shards:
            parts = []
            for rows in shard[self._kind].split(step):
                parts.append(inner_products(widened[: len(rows)].copy_(rows.to(queries.device)), queries))
            yield shard["columns"], torch.cat(parts).cpu().T * shard[f"{self._kind}_scales"].to(queries.dtype)

    def rows(self, columns: Tensor) -> Tensor:
        """The vectors of the examples in these ``columns``, which are in ascending order."""
        found = torch.zeros(len(columns), self._shards[0][self._kind].shape[1])
        for shard in self._shards:
            held = torch.isin(shard["columns"], columns)
            scales = shard[f"{self._kind}_scales"][held, None].float()
            found[torch.searchsorted(columns, shard["columns"][held])] = shard[self._kind][held] * scales
        return found


def _quantised(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = rows.abs().amax(1, keepdim=True)
    scaled = torch.where(largest > 0, rows / largest, 0.0) * _LARGEST[dtype]
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), largest[:, 0] / _LARGEST[dtype]
