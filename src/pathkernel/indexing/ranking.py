"""The highest and lowest scores of each query, found without the whole matrix."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.results.scores import TOP_COLUMNS

Extremes = tuple[Tensor, Tensor]
"""``(Q, 2 k)`` scores and their columns: the k highest from the top, then the k lowest from the bottom."""


def extremes(products: Iterable[tuple[Tensor, Tensor]], k: int) -> Extremes:
    """``products`` has some columns at a time, with their ``(Q, n)`` scores."""
    highest: Extremes | None = None
    lowest: Extremes | None = None
    for columns, scores in products:
        highest = _merged(highest, scores, columns, k, largest=True)
        lowest = _merged(lowest, scores, columns, k, largest=False)
    assert highest is not None
    assert lowest is not None
    return torch.cat([highest[0], lowest[0]], 1), torch.cat([highest[1], lowest[1]], 1)


def joined(blocks: Iterable[Extremes]) -> Extremes:
    """The extremes of several blocks of queries, as those of all."""
    scores, columns = zip(*blocks, strict=True)
    return torch.cat(scores), torch.cat(columns)


def top_frame(found: Extremes, ids: Sequence[Id]) -> pd.DataFrame:
    """The frame of ``Effects.top``: only positive scores are "for", and only negative ones "against"."""
    scores, columns = (each.numpy() for each in found)
    k = scores.shape[1] // 2
    queries, places = np.nonzero(scores * np.repeat([1, -1], k) > 0)
    fields = (
        queries,
        np.where(places < k, "for", "against"),
        places % k + 1,
        [ids[column] for column in columns[queries, places].tolist()],
        scores[queries, places].astype(float),
    )
    return pd.DataFrame(dict(zip(TOP_COLUMNS, fields, strict=True)))


def _merged(best: Extremes | None, scores: Tensor, columns: Tensor, k: int, *, largest: bool) -> Extremes:
    scores, places = scores.topk(min(k, scores.shape[1]), largest=largest)
    columns = columns[places]
    if best is None:
        return scores, columns
    scores, columns = torch.cat([best[0], scores], 1), torch.cat([best[1], columns], 1)
    scores, places = scores.topk(min(k, scores.shape[1]), largest=largest)
    return scores, columns.gather(1, places)
