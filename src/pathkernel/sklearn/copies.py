"""Finds the rows that are copies of each other, exactly or nearly.

A copy gives its twin's label away, so copies must be held out together. But in a table of few, coarse columns, rows
also coincide by chance. New rows will do the same, so those are no copies.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pathkernel.audit.neighbours import LEAF, neighbourhoods
from pathkernel.sklearn.geometry import codes_of, numbers_of, points_of, row_count
from pathkernel.tabular.features import Features, Inputs

NEIGHBOURS = 10
NEAR = {"table": 0.1, "terms": 0.4, "vectors": 0.3}
"""How far a near copy is at most, as a share of the distance to the tenth neighbour."""
NEAR_RANKS = 0.05
"""The share of rows that can lie within the gap between near copies, in any column of numbers."""
CHANCES = (1, 0.3, 0.1, 0.03, 0.01, 0.001)
BEYOND_CHANCE = 5
COMMON_ROWS, COMMON_SHARE = 20, 0.01
"""A row that occurs more often than both is simply a common row."""


@dataclass(frozen=True)
class Layout:
    """Where the rows of encoded ``inputs`` lie, relative to each other."""

    inputs: Inputs
    features: Features

    @cached_property
    def points(self) -> Tensor:
        return points_of(self.inputs, self.features)

    @cached_property
    def copies(self) -> np.ndarray:
        """A group number for each row. Only copies share one."""
        rows = np.arange(row_count(self.inputs))
        first = self._firsts[self.encodings]
        copied = self._are_copied()
        near, twins = self._near_pairs()
        starts, ends = np.concatenate([rows[copied], near]), np.concatenate([first[copied], twins])
        return linked(starts, ends, len(rows))

    @cached_property
    def isolation(self) -> np.ndarray:
        """Each row's distance to its tenth nearest different row."""
        return self._neighbourhoods[1][self.encodings, -1]

    @cached_property
    def encodings(self) -> np.ndarray:
        """A number for each row, which those with the same encoding share."""
        parts = [value.numpy() for name, value in self.inputs.items() if name not in ("labels", "row", "importance")]
        digests = [[xxh3_64_intdigest(row) for row in np.ascontiguousarray(part)] for part in parts]
        return np.unique(np.array(digests, np.uint64).T, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.unique(self.encodings, return_index=True)[1]

    @cached_property
    def _neighbourhoods(self) -> tuple[np.ndarray, np.ndarray]:
        count = min(NEIGHBOURS, len(self._firsts) - 1)
        if not count:
            return np.zeros((1, 1), int), np.zeros((1, 1))
        return neighbourhoods(self.points[self._firsts], count, seed=0)

    @cached_property
    def _has_content(self) -> np.ndarray:
        """Whether each row has an image or a text, which does not recur by chance."""
        if "weights" in self.inputs and "vectors" not in self.inputs:
            return self.inputs["weights"].any(1).numpy()
        return np.full(row_count(self.inputs), "vectors" in self.inputs)

    def _are_copied(self) -> np.ndarray:
        """Whether each row has an equal that chance does not explain."""
        rows = np.arange(len(self.encodings))
        sizes = np.bincount(self.encodings)[self.encodings]
        repeated = (sizes > 1) & (sizes <= max(COMMON_ROWS, COMMON_SHARE * len(rows)))
        if not repeated.any():
            return repeated
        chance = self._chance(rows, rows, sizes)
        for most in CHANCES:
            rare = chance < most
            if np.sum(repeated & rare) >= BEYOND_CHANCE * chance[rare].sum():
                return repeated & rare
        return np.zeros_like(repeated)

    def _near_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        ratio = max(NEAR["table"], *(NEAR.get(name, 0) for name in self.inputs))
        searches = [self._neighbourhoods]
        if len(self._firsts) > LEAF and ratio > NEAR["table"]:  # other splits, for the pairs that the first parted
            searches.append(neighbourhoods(self.points[self._firsts], NEIGHBOURS, seed=1))
        starts, ends = [], []
        for found, distances in searches:
            usual = np.minimum(distances[:, -1:], np.median(distances[:, -1]))
            rows, places = np.nonzero(distances < ratio * usual)
            starts.append(self._firsts[rows])
            ends.append(self._firsts[found[rows, places]])
        start, end = np.concatenate(starts), np.concatenate(ends)
        unlikely = self._chance(start, end, 1) * len(self.encodings) < 1e-3
        return start[unlikely], end[unlikely]

    def _chance(self, rows: np.ndarray, twins: np.ndarray, own: np.ndarray | int) -> np.ndarray:
        """How many rows would be as close to each of ``rows`` as its twin is, if the columns were independent."""
        total = len(self.encodings)
        chance = np.full(len(rows), float(total))
        for column in numbers_of(self.inputs).T:
            chance *= share_as_close(column, rows, twins, own)
        for column in codes_of(self.inputs, self.features, {"category"}).T:
            shares = (np.bincount(column)[column[rows]] - own + 1) / total
            chance *= np.where(column[rows] == column[twins], shares, 1)
        return np.where(self._has_content[rows] & self._has_content[twins], 0, chance)


def share_as_close(column: np.ndarray, rows: np.ndarray, twins: np.ndarray, own: np.ndarray | int) -> np.ndarray:
    """For each of ``rows``, the share of a column's values that are as close as its twin's, apart from its ``own``."""
    ordered, values, total = np.sort(column), column[rows], len(column)
    gap = abs(values - column[twins])
    first = ordered.searchsorted(values - gap, "left")
    within = ordered.searchsorted(values + gap, "right") - first
    # A gap can be far finer than the spacing of the values, which only their density shows.
    spacing = (
        ordered[np.minimum(first + NEIGHBOURS, total - 1)] - ordered[np.maximum(first - NEIGHBOURS, 0)]
    ) / NEIGHBOURS
    finely = np.minimum(within, 4 * gap / (spacing + 1e-12))
    shares = np.where(gap > 0, finely, within - own + 1) / total
    return np.where((gap > 0) & (within > 2 + NEAR_RANKS * total), np.inf, shares)


def linked(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """A group number for each of ``count`` rows, such that each start and its end share one."""
    links = sparse.coo_matrix((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The finest groups that keep together what either of two numberings does."""
    rows = np.arange(len(first))
    leaders = [np.unique(groups, return_index=True, return_inverse=True)[1:] for groups in (first, second)]
    ends = np.concatenate([firsts[inverse] for firsts, inverse in leaders])
    return linked(np.tile(rows, 2), ends, len(rows))
