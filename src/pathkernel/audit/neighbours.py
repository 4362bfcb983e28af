"""Nearest neighbours by Euclidean distance."""

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.memory import SHARED_CACHE, how_many

EVIDENCE = 3
LEAST_EVIDENCED = 100
"""The most doubtful examples get evidence, flagged or not."""
MOST_CANDIDATES = 10_000
LEAF = 4000
"""Points that are all compared with each other."""


def nearest(points: Tensor, rows: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """For each of ``rows``, the ``count`` nearest among ``candidates``, other than itself. Both are sorted."""
    others = points[candidates].float()
    centre = others.mean(0)
    others = others - centre
    halves = -0.5 * others.square().sum(1)
    step = how_many(4 * len(candidates), SHARED_CACHE // 8)
    found = []
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        closeness = torch.addmm(halves, points[block].float() - centre, others.T)
        _, inside, places = np.intersect1d(block, candidates, assume_unique=True, return_indices=True)
        closeness[inside, places] = -torch.inf
        found.append(closeness.topk(count).indices.numpy())
    return candidates[np.concatenate(found)]


def neighbourhoods(points: Tensor, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's ``count`` nearest others, and the distances to them, each (N, ``count``).

    Over `LEAF` points are first split at the medians of random directions. That makes the cost linear, and misses the
    neighbours that lie across a split.
    """
    random = np.random.default_rng(seed)
    found = np.empty((len(points), count), int)
    waiting = [np.arange(len(points))]
    while waiting:
        rows = waiting.pop()
        if len(rows) <= LEAF:
            found[rows] = nearest(points, rows, rows, count)
            continue
        first, second = points[random.choice(rows, 2, replace=False)]
        order = (points[rows] @ (first - second)).argsort().numpy()
        waiting += [np.sort(half) for half in np.array_split(rows[order], 2)]
    distances = torch.stack([(points - points[column]).norm(dim=1) for column in found.T], 1)
    return found, distances.numpy()


def contradicting(
    points: Tensor, doubts: np.ndarray, flagged: np.ndarray, labels: np.ndarray, suggested: np.ndarray
) -> dict[int, list[int]]:
    """For each doubtful example, the nearest unflagged ones that have its ``suggested`` class as their label."""
    wanted = flagged.copy()
    wanted[np.argsort(-doubts, kind="stable")[:LEAST_EVIDENCED]] = True
    evidence: dict[int, list[int]] = {}
    for group in np.unique(suggested[wanted]):
        rows = np.flatnonzero(wanted & (suggested == group))
        candidates = np.flatnonzero(~flagged & (labels == group))
        candidates = candidates[:: 1 + len(candidates) // MOST_CANDIDATES]
        count = min(EVIDENCE, len(candidates) - int(np.isin(rows, candidates).any()))
        if count < 1:
            continue
        evidence |= zip(rows.tolist(), nearest(points, rows, candidates, count).tolist(), strict=True)
    return evidence
