"""Exact nearest neighbours by dot product."""

import numpy as np
import torch
from torch import Tensor

_AT_ONCE = 2**20  # similarities; more would leave the cache before they are ranked
_GROUP = 16


def nearest(features: Tensor, rows: Tensor, candidates: Tensor, count: int) -> Tensor:
    """For each of ``rows``, the ``count`` most similar among ``candidates``, other than itself."""
    if count < 1:
        return candidates.new_empty(len(rows), 0)
    others, found = features.index_select(0, candidates).T.contiguous(), []
    place = torch.full((len(features),), -1).index_put_((candidates,), torch.arange(len(candidates)))
    room = features.new_empty(max(64, _AT_ONCE // len(candidates)), len(candidates))
    for block in rows.split(len(room)):
        similarity = torch.mm(features.index_select(0, block), others, out=room[: len(block)])
        among = (place[block] >= 0).nonzero()[:, 0]
        similarity[among, place[block[among]]] = -torch.inf
        found.append(largest(similarity, count))
    return candidates[torch.cat(found)]


def largest(values: Tensor, count: int) -> Tensor:
    """``values.topk(count).indices``, which is slow on long rows.

    Split a row into groups. At least ``count`` values reach the ``count``-th highest of the groups' peaks, and seldom
    many more, so only those are sorted.
    """
    (height, width), groups = values.shape, values.shape[1] // _GROUP
    if groups < 4 * count:
        return values.topk(count).indices
    peaks = values[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).numpy()
    bar = np.partition(peaks, -count)[:, -count, None]
    rows, columns = np.divmod(np.flatnonzero(values.numpy() >= bar), width)
    sizes = np.bincount(rows, minlength=height)
    if sizes.min() < count or len(rows) > values.numel() // _GROUP:  # NaN, or many ties
        return values.topk(count).indices
    order = np.lexsort((-values.numpy()[rows, columns], rows))
    return torch.from_numpy(columns[order[(sizes.cumsum() - sizes)[:, None] + np.arange(count)]])
