"""Cosines between queries and training examples."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Ranking, View, rank
from pathkernel.results.saving import LIVE
from pathkernel.results.scores import Scores


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Similarity(Scores, saved_as="similarity"):
    """Cosines of gradients: 1 for a duplicate, and negative where learning one example unlearns the other.

    Between training examples, ``top`` and ``report`` leave out each example's likeness to itself, and the ``query``
    column of ``top`` holds ids.
    """

    kind = "similarity"
    # Either all cosines are held, or each row's extremes with the means to compute the rest.
    cosines: Tensor | None = None
    extremes: tuple[Tensor, Tensor] | None = None  # (Q, 2 k) values and their columns: k highest, then k lowest
    compute: Callable[[], Tensor] | None = field(default=None, metadata=LIVE)

    @cached_property
    def values(self) -> Tensor:
        """``(Q, N)``. If that is too large for the budget, the first use computes it again, into a temporary file."""
        if self.cosines is not None:
            return self.cosines
        if self.compute is None:
            raise PathKernelError(
                "The whole matrix was too large for the budget, so only each query's nearest and furthest examples "
                "were saved. Use top() with a smaller k, or ask again with a larger `memory=`."
            )
        return self.compute()

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame()
        if self._among_training:
            return frame.set_axis(pd.Index(self.ids, name="query"), axis=1)
        return frame

    @property
    def _among_training(self) -> bool:
        return not self.subject.queries

    @property
    def _matrix(self) -> Tensor:
        return self.values

    @property
    def _count(self) -> int:
        return len(self.values if self.extremes is None else self.extremes[0])

    def _row(self, row: int, needed: int) -> Tensor:
        if self.extremes is None or 2 * min(needed, len(self.ids)) > self.extremes[0].shape[1]:
            return self.values[row]
        values, columns = self.extremes
        return values.new_zeros(len(self.ids)).scatter_(0, columns[row], values[row])

    def _summary(self) -> str:
        if self._among_training:
            return f"Similarity among {len(self.ids)} training examples"
        return f"Similarity of {self._count} queries to {len(self.ids)} training examples"

    def _top(self, k: int, rows: range) -> pd.DataFrame:
        if not self._among_training or k < 1:
            return super()._top(k, rows)
        found = super()._top(k + 1, rows)
        found["query"] = [self.ids[row] for row in found["query"]]
        found = found[found["query"] != found["id"]]
        found = found.assign(rank=found.groupby(["query", "direction"]).cumcount() + 1)
        return found[found["rank"] <= k].reset_index(drop=True)

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        if not self._among_training:
            return super()._ranking(row, show, top)
        ranking = rank(self.kind, self._row(row, top + 1), self.ids, show, top=top + 1)
        others = [entry for entry in ranking.supporting if entry.id != self.ids[row]]
        return replace(ranking, supporting=others[:top])
