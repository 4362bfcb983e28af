"""What all results with one score for each query and training example have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.batches import Batch, one_example, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.replay.queries import Queries
from pathkernel.report import Query, Ranking, Render, View, rank, view, write_scores
from pathkernel.report.content import Kind
from pathkernel.store.recording import Recording

Grouping = Sequence[Hashable] | Mapping[Id, Hashable] | Callable[[Id], Hashable] | Tensor | np.ndarray | pd.Series
_MOST_QUERIES_SHOWN = 3
_MOST_QUERIES_REPORTED = 200


@dataclass(frozen=True, repr=False, eq=False)
class Scores(ABC):
    """Column j belongs to the training example ``ids[j]``."""

    kind: ClassVar[Kind]
    _recording: Recording
    _query: Callable[[int], Batch]  # a query as a batch of one

    @property
    @abstractmethod
    def _matrix(self) -> Tensor: ...

    @abstractmethod
    def _summary(self) -> str:
        """The first lines of the repr."""

    @property
    def ids(self) -> list[Id]:
        return self._recording.ids

    def top(self, k: int = 5) -> pd.DataFrame:
        """For each query, up to ``k`` examples most for and ``k`` most against, strongest first."""
        return self._top(k, range(len(self._matrix)))

    def to_frame(self) -> pd.DataFrame:
        """All scores, with a row for each training example and a column for each query."""
        columns = pd.RangeIndex(len(self._matrix), name="query")
        return pd.DataFrame(self._matrix.numpy().T, index=pd.Index(self.ids, name="id"), columns=columns)

    def by_group(self, groups: Grouping) -> pd.DataFrame:
        """Sums over groups of examples, such as classes or sources: a row for each query, a column for each group.

        ``groups`` is a mapping or a function from id to group, or a sequence: one item for each of ``ids``, or, where
        ids are indices into the dataset, one for each example of the dataset.
        """
        codes, names = pd.factorize(pd.Series(self._groups_of(groups)), sort=True, use_na_sentinel=False)
        sums = self._matrix.new_zeros(len(self._matrix), len(names)).index_add_(1, torch.tensor(codes), self._matrix)
        return per_query(sums, pd.Index(names, name="group"))

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        render: Render | None = None,
        classes: Sequence[str] | None = None,
        top: int = 6,
        queries: Sequence[int] | None = None,
    ) -> Path:
        """Writes one self-contained HTML page that shows the top examples themselves, and returns its path.

        ``render(example)`` takes a batch of one and returns a text, an image or a mapping. ``classes`` names the
        integer labels. ``queries`` picks rows, and is needed beyond 200.
        """
        rows = range(len(self._matrix)) if queries is None else queries
        if len(rows) > _MOST_QUERIES_REPORTED:
            raise PathKernelError(f"A report holds {_MOST_QUERIES_REPORTED} queries at most. Pick them with queries=.")
        render, classes = render or self._recording.render, self._recording.classes if classes is None else classes
        show = cache(lambda column: view(self._recording.example(self.ids[column]), render, classes=classes))
        pages = [self.section(row, self._view(row, render, classes), show, top=top) for row in rows]
        sizes: dict[str, Any] = {"examples": len(self.ids), "steps": self._recording.steps}
        return write_scores(Path(path), pages, output=self._output(), notes=self._notes(), **sizes)

    def section(self, row: int, query: View, show: Callable[[int], View], *, top: int = 6) -> Query:
        """One query's part of a report, for pages of your own. ``show(j)`` is the view of the example in column j."""
        return Query(query, [self._ranking(row, show, top)], name=f"Query {row}", **self._details(row))

    def __repr__(self) -> str:
        return f"{self._summary()}\n\n{self._preview().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self._summary())}</pre>{self._preview().to_html(index=False)}"

    def _view(self, row: int, render: Render | None, classes: Sequence[str] | None) -> View:
        return view(self._query(row), render, classes=classes)

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        return rank(self.kind, self._matrix[row], self.ids, show, top=top)

    def _details(self, row: int) -> dict[str, Any]:
        """Further fields of the query's section in a report."""
        return {}

    def _output(self) -> str:
        return "the output"

    def _notes(self) -> list[str]:
        return []

    def _preview(self) -> pd.DataFrame:
        return self._top(3, range(min(len(self._matrix), _MOST_QUERIES_SHOWN)))

    def _top(self, k: int, rows: range) -> pd.DataFrame:
        if k < 1:
            raise PathKernelError(f"k={k} would list nothing. Ask for at least 1.")
        found = []
        for row in rows:
            for direction, sign in (("for", 1), ("against", -1)):
                values, columns = (sign * self._matrix[row]).topk(min(k, len(self.ids)))
                ranked = enumerate(zip(values.tolist(), columns.tolist(), strict=True), 1)
                found += [(row, direction, place, self.ids[j], sign * size) for place, (size, j) in ranked if size > 0]
        return pd.DataFrame(found, columns=["query", "direction", "rank", "id", "score"])

    def _groups_of(self, groups: Any) -> list[Hashable]:
        if callable(groups):
            return [groups(id_) for id_ in self.ids]
        numbered = isinstance(groups, pd.Series) and groups.index.name != "id" and isinstance(self.ids[0], int)
        if numbered and not groups.index.equals(pd.RangeIndex(len(groups))) and int(self.ids[-1]) < len(groups):
            raise PathKernelError(
                "This Series could be read by its index or by position. Pass groups.to_numpy() if ids are positions "
                "in it, or groups.to_dict() if they are its index."
            )
        if not isinstance(groups, Mapping | pd.Series):
            groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
            groups = dict(zip(self.ids, groups, strict=True) if len(groups) == len(self.ids) else enumerate(groups))
        if missing := [id_ for id_ in self.ids if id_ not in groups]:
            raise PathKernelError(f"There is no group for the example {missing[0]!r}. Give one for each of the ids.")
        return [groups[id_] for id_ in self.ids]


def one_query(queries: Queries) -> Callable[[int], Batch]:
    return lambda row: to_device(one_example(queries.batch, row, queries.count), torch.device("cpu"))


def per_query(values: Tensor, columns: list[str] | pd.Index) -> pd.DataFrame:
    return pd.DataFrame(values.numpy(), index=pd.RangeIndex(len(values), name="query"), columns=columns)
