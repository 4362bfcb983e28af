"""The training examples that are nearest under the path kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.asking import ask
from pathkernel.core.batches import take
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Output
from pathkernel.core.memory import allocate, how_many
from pathkernel.core.progress import progress
from pathkernel.core.queries import Queries, check_finite
from pathkernel.core.spans import Examples
from pathkernel.kernels.path import PathKernel
from pathkernel.replay.replica import Replica
from pathkernel.results import Similarity, Subject
from pathkernel.store.first_views import FirstViews
from pathkernel.sweep.blocks import result_dtype

_KEPT = 50  # nearest and furthest examples for each query, where the whole matrix is too large


def similar(
    replica: Replica, queries: Any, output: Output | None, subject: Subject, steps: int, budget: int
) -> Similarity:
    if not (output is None or callable(output)):
        raise PathKernelError(f"output is {output!r}. Give a function of (model, batch), with one number an example.")
    cosines = _Cosines(replica, queries, output, steps, budget)
    if queries is not None:
        subject = subject.asked(cosines.asked)
    if cosines.band >= cosines.shape[0]:
        return Similarity(subject=subject, cosines=cosines.whole())
    return Similarity(subject=subject, extremes=cosines.extremes(), compute=cosines.whole)


class _Cosines:
    """Computes a band of rows at a time, since a cosine is known only once all steps are summed."""

    def __init__(self, replica: Replica, queries: Any, output: Output | None, steps: int, budget: int) -> None:
        recording = replica.recording
        self._kernel = PathKernel(replica, output, steps, max(1, 3 * budget // 8))
        views = FirstViews(recording, budget // 8)
        self._columns = views.columns
        self._training, self._training_sample = views.joined()
        self.asked = _checked(replica, self._training_sample if queries is None else queries, output, budget)
        largest = max(self.asked.parts, key=lambda part: part.graph_bytes)
        self._sample = take(largest.batch, slice(3), largest.count)
        self._queries = None if queries is None else _as_examples(self.asked)
        self.shape = len(recording.ids) if queries is None else self.asked.count, len(recording.ids)
        self._dtype, self._budget = result_dtype(replica), budget
        self.band = how_many(3 * self.shape[1] * self._dtype.itemsize, budget // 2)  # three copies of each row

    def whole(self) -> Tensor:
        values = allocate(self.shape, self._dtype, self._budget)
        for rows, band in self._bands():
            values[rows] = band
        return values

    def extremes(self) -> tuple[Tensor, Tensor]:
        count = min(_KEPT + 1, self.shape[1])  # one of them may be the query itself
        values = torch.empty(self.shape[0], 2 * count, dtype=self._dtype)
        columns = torch.empty_like(values, dtype=torch.long)
        for rows, band in self._bands():
            columns[rows] = torch.cat([band.topk(count).indices, band.topk(count, largest=False).indices], 1)
            values[rows] = band.gather(1, columns[rows])
        return values, columns

    def _bands(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Row numbers and their cosines, both in the order of the result."""
        count = self.shape[0]
        rows = self._columns if self._queries is None else torch.arange(count)
        starts = range(0, count, self.band)
        with progress("Comparing examples", len(starts) * len(self._kernel.stops)) as advance:
            for start in starts:
                span = slice(start, min(start + self.band, count))
                yield rows[span], self._band(span, advance)[:, self._columns.argsort()]

    def _band(self, span: slice, advance: Callable[[], Any]) -> Tensor:
        left = (self._queries or self._training).within(span)
        symmetric = self._queries is None and self.band >= self.shape[0]
        total = torch.zeros(span.stop - span.start, self.shape[1], dtype=self._dtype)
        # The squared norms of the rows and of the columns, under each step's kernel.
        squares = torch.zeros(2, len(self._kernel.stops), max(self.shape), dtype=self._dtype)
        for number, term in enumerate(self._kernel.terms()):
            blocks = term.blocks(self._sample, self._training_sample)
            for rows, columns, a, b in blocks.pairs(left, None if symmetric else self._training):
                block = a.gram(b).cpu()
                total[rows.start - span.start : rows.stop - span.start, columns] += block
                if symmetric and rows != columns:
                    total[columns, rows] += block.T
                squares[0, number, rows] = a.squared_norms
                squares[1, number, columns] = b.squared_norms
            advance()
        norms = squares.sum(1).sqrt()
        check_finite(norms[0], 0, "gradient")
        if not norms[1].isfinite().all():
            raise PathKernelError("A training example's gradient is NaN or infinite. Choose an output that is smooth.")
        norms[norms == 0] = 1  # an example without a gradient is like no other
        total /= norms[0, span, None]
        total /= norms[1, : self.shape[1]]
        return total.clamp_(-1, 1)


def _checked(replica: Replica, given: Any, output: Output | None, budget: int) -> Queries:
    with replica.working():
        replica.seek(replica.recording.steps)
        replica.evaluate()
        queries = ask(replica, given, output, budget)
        if any(part.rows is not None for part in queries.parts):
            raise PathKernelError(
                "Similarity needs each example's output to depend on that example alone. Put the examples on the first "
                "axis of the batch. For a loss that draws random numbers, ask run.index().similar(...)."
            )
        queries.check()
    return queries


def _as_examples(queries: Queries) -> Examples:
    return Examples(lambda span: queries[span].batch, queries.blocks(queries.count))
