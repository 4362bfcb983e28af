"""The training examples that are nearest under the path kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.batches import Batch, take
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Output
from pathkernel.core.memory import allocate
from pathkernel.core.progress import progress
from pathkernel.core.spans import Examples
from pathkernel.kernels.path import PathKernel
from pathkernel.replay.queries import Queries, check_finite
from pathkernel.replay.replica import Replica
from pathkernel.report import Ranking, View, rank
from pathkernel.results.scores import Grouping, Scores, one_query
from pathkernel.store.first_views import FirstViews
from pathkernel.sweep.blocks import result_dtype

_KEPT = 50  # nearest and furthest examples for each query, where the whole matrix is too large


@dataclass(frozen=True)
class _Extremes:
    """Stands in for the matrix where only rows' extremes are read. Other entries are zero."""

    values: Tensor
    columns: Tensor
    width: int

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: int) -> Tensor:
        return self.values.new_zeros(self.width).scatter_(0, self.columns[row], self.values[row])


@dataclass(frozen=True, repr=False, eq=False)
class Similarity(Scores):
    """Cosines under the path kernel: 1 for a duplicate, and negative where learning one example unlearns the other.

    Between training examples, ``top`` and ``report`` leave out each example's likeness to itself, and the ``query``
    column of ``top`` holds ids.
    """

    kind = "similarity"
    _values: Callable[[], Tensor]
    _extremes: _Extremes | None
    _among_training: bool

    @property
    def values(self) -> Tensor:
        """``(Q, N)``. If that is too large for the budget, the first use computes it again, into a temporary file."""
        return self._values()

    def to_frame(self) -> pd.DataFrame:
        frame = Scores.to_frame(replace(self, _extremes=None))
        return frame.set_axis(pd.Index(self.ids, name="query"), axis=1) if self._among_training else frame

    def by_group(self, groups: Grouping) -> pd.DataFrame:
        return Scores.by_group(replace(self, _extremes=None), groups)

    @property
    def _matrix(self) -> Tensor:
        return self.values if self._extremes is None else cast(Tensor, self._extremes)

    def _summary(self) -> str:
        if self._among_training:
            return f"Similarity among {len(self.ids)} training examples"
        return f"Similarity of {len(self._matrix)} queries to {len(self.ids)} training examples"

    def _top(self, k: int, rows: range) -> pd.DataFrame:
        if not self._among_training or k < 1:
            return Scores._top(self._holding(k), k, rows)
        found = Scores._top(self._holding(k), k + 1, rows)
        found["query"] = [self.ids[row] for row in found["query"]]
        found = found[found["query"] != found["id"]]
        found = found.assign(rank=found.groupby(["query", "direction"]).cumcount() + 1)
        return found[found["rank"] <= k].reset_index(drop=True)

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        ranking = rank(self.kind, self._holding(top)._matrix[row], self.ids, show, top=top + self._among_training)
        others = [entry for entry in ranking.supporting if not (self._among_training and entry.id == self.ids[row])]
        return replace(ranking, supporting=others[:top])

    def _holding(self, k: int) -> "Similarity":
        return self if k <= _KEPT else replace(self, _extremes=None)


def similar(replica: Replica, queries: Batch | None, output: Output | None, steps: int, budget: int) -> Similarity:
    if not (output is None or callable(output)):
        raise PathKernelError(f"output is {output!r}. Give a function of (model, batch), with one number an example.")
    cosines = _Cosines(replica, queries, output, steps, budget)
    values = cache(cosines.whole)
    extremes = cosines.extremes() if cosines.band < cosines.shape[0] else None
    if extremes is None:
        values()
    return Similarity(replica.recording, cosines.query, values, extremes, queries is None)


class _Cosines:
    """Computes a band of rows at a time, since a cosine is known only once all steps are summed."""

    def __init__(self, replica: Replica, queries: Batch | None, output: Output | None, steps: int, budget: int) -> None:
        recording = replica.recording
        self._kernel = PathKernel(replica, output, steps, max(1, 3 * budget // 8))
        views = FirstViews(recording, budget // 8)
        self._columns, (self._training, self._training_sample) = views.columns, views.joined()
        asked = _checked(replica, self._training_sample if queries is None else queries, output)
        self._sample = take(asked.batch, slice(3), asked.count)
        self._queries = None if queries is None else Examples.of(asked.batch)
        self.query: Callable[[int], Batch] = partial(_example, replica) if queries is None else one_query(asked)
        self.shape = len(recording.ids) if queries is None else asked.count, len(recording.ids)
        self._dtype, self._budget = result_dtype(replica), budget
        self.band = max(1, budget // (6 * self.shape[1] * self._dtype.itemsize))  # three copies in half of the budget

    def whole(self) -> Tensor:
        values = allocate(self.shape, self._dtype, self._budget)
        for rows, band in self._bands():
            values[rows] = band
        return values

    def extremes(self) -> _Extremes:
        count = min(_KEPT + 1, self.shape[1])  # one of them may be the query itself
        values = torch.empty(self.shape[0], 2 * count, dtype=self._dtype)
        columns = torch.empty_like(values, dtype=torch.long)
        for rows, band in self._bands():
            columns[rows] = torch.cat([band.topk(count, largest=largest).indices for largest in (True, False)], 1)
            values[rows] = band.gather(1, columns[rows])
        return _Extremes(values, columns, self.shape[1])

    def _bands(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Row numbers and their cosines, both in the order of the result."""
        count, columns = self.shape[0], self._columns
        rows, starts = columns if self._queries is None else torch.arange(count), range(0, count, self.band)
        with progress("Comparing examples", len(starts) * len(self._kernel.stops)) as advance:
            for start in starts:
                span = slice(start, min(start + self.band, count))
                yield rows[span], self._band(span, advance)[:, columns.argsort()]

    def _band(self, span: slice, advance: Callable[[], Any]) -> Tensor:
        left, right = (self._queries or self._training).within(span), self._training
        symmetric = self._queries is None and self.band >= self.shape[0]
        total = torch.zeros(span.stop - span.start, self.shape[1], dtype=self._dtype)
        squares = torch.zeros(2, len(self._kernel.stops), max(self.shape), dtype=self._dtype)
        for number, term in enumerate(self._kernel.terms()):
            blocks = term.blocks(self._sample, self._training_sample)
            for rows, columns, a, b in blocks.pairs(left, None if symmetric else right):
                block = a.gram(b).cpu()
                total[rows.start - span.start : rows.stop - span.start, columns] += block
                if symmetric and rows != columns:
                    total[columns, rows] += block.T
                squares[0, number, rows], squares[1, number, columns] = a.squared_norms, b.squared_norms
            advance()
        norms = squares.sum(1).sqrt()
        check_finite(norms[0], 0, "gradient")
        if not norms[1].isfinite().all():
            raise PathKernelError("A training example's gradient is NaN or infinite. Choose an output that is smooth.")
        norms[norms == 0] = 1  # an example without a gradient is like no other
        return total.div_(norms[0, span, None]).div_(norms[1, : self.shape[1]]).clamp_(-1, 1)


def _checked(replica: Replica, batch: Batch, output: Output | None) -> Queries:
    with replica.working():
        queries = Queries.of(replica, batch, output)
        if queries.rows is not None:
            raise PathKernelError(
                "Similarity needs each example's output to depend on that example alone. Put the examples on the first "
                "axis of the batch, and give an `output` that draws no random numbers."
            )
        queries.check()
    return queries


def _example(replica: Replica, row: int) -> Batch:
    return replica.recording.example(replica.recording.ids[row])
