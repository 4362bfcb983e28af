"""What all results with one score for each query and training example have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.report import Query, Ranking, Render, View, rank, write_scores
from pathkernel.report.content import Kind
from pathkernel.results.groups import Grouping, groups_of
from pathkernel.results.saving import Saveable
from pathkernel.results.subject import Subject

TOP_COLUMNS = ["query", "direction", "rank", "id", "score"]
_MOST_QUERIES_SHOWN = 3
_MOST_QUERIES_REPORTED = 200


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Scores(Saveable, ABC):
    """A matrix of scores on the CPU: row q belongs to query q, and column j to the training example ``ids[j]``."""

    kind: ClassVar[Kind]
    subject: Subject

    @property
    @abstractmethod
    def _matrix(self) -> Tensor: ...

    @abstractmethod
    def _summary(self) -> str:
        """The first lines of the repr."""

    @property
    def ids(self) -> list[Id]:
        """The N training examples' ids, sorted."""
        return self.subject.examples.ids

    def top(self, k: int = 5) -> pd.DataFrame:
        """Each query's strongest examples.

        Args:
            k: How many to list on each side at most. Only positive scores are "for", and only negative ones "against".

        Returns:
            A row for each listed example, strongest first: ``query``, ``direction``, ``rank``, ``id`` and ``score``.
        """
        return self._top(k, range(self._count))

    def to_frame(self) -> pd.DataFrame:
        """All scores, with a row for each training example, indexed by id, and a column for each query."""
        columns = pd.RangeIndex(self._count, name="query")
        return pd.DataFrame(self._matrix.numpy().T, index=pd.Index(self.ids, name="id"), columns=columns)

    def by_group(self, groups: Grouping) -> pd.DataFrame:
        """Sums the scores over groups of examples, such as classes or sources.

        Args:
            groups: A mapping or a function from id to group, or a sequence. That has one item for each of ``ids`` or,
                where ids are positions in the loader's dataset, one for each example of that dataset.

        Returns:
            A row for each query, and a column for each group.

        Raises:
            PathKernelError: If an example has no group, or the groups are for a dataset of another length.
        """
        listed = pd.Series(groups_of(self.subject.examples, groups))
        codes, names = pd.factorize(listed, sort=True, use_na_sentinel=False)
        sums = self._matrix.new_zeros(self._count, len(names))
        sums.index_add_(1, torch.tensor(codes), self._matrix)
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
        """Writes one self-contained HTML page that shows the top examples themselves.

        Args:
            path: The file to write.
            render: Takes an example as a batch of one, and returns a text, an image or a mapping.
            classes: The names of integer labels.
            top: How many examples to show on each side.
            queries: The rows to show. It is needed beyond 200 queries.

        Returns:
            The path.
        """
        rows = range(self._count) if queries is None else queries
        if len(rows) > _MOST_QUERIES_REPORTED:
            raise PathKernelError(f"A report holds {_MOST_QUERIES_REPORTED} queries at most. Pick them with queries=.")
        if not set(rows) <= set(range(self._count)):
            raise PathKernelError(f"queries={list(rows)} is out of range. Choose from 0 to {self._count - 1}.")
        subject = self.subject
        display = subject.display.overridden(render, classes)
        show = cache(partial(subject.example_view, display=display))
        sections = [self.section(row, subject.query_view(row, display), show, top=top) for row in rows]
        return write_scores(
            Path(path),
            sections,
            output=subject.output,
            notes=self._notes(),
            examples=len(self.ids),
            steps=subject.steps,
        )

    def section(self, row: int, query: View, show: Callable[[int], View], *, top: int = 6) -> Query:
        """One query's part of a report, for pages of your own. ``show(j)`` is the view of the example in column j."""
        return Query(query, [self._ranking(row, show, top)], name=f"Query {row}", **self._details(row))

    def __repr__(self) -> str:
        return f"{self._summary()}\n\n{self._preview().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self._summary())}</pre>{self._preview().to_html(index=False)}"

    @property
    def _count(self) -> int:
        return len(self._matrix)

    def _row(self, row: int, needed: int) -> Tensor:
        """One query's scores, of which only the ``needed`` highest and lowest will be read."""
        return self._matrix[row]

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        return rank(self.kind, self._row(row, top), self.ids, show, top=top)

    def _details(self, row: int) -> dict[str, Any]:
        """Further fields of the query's section in a report."""
        return {}

    def _notes(self) -> list[str]:
        return []

    def _preview(self) -> pd.DataFrame:
        return self._top(3, range(min(self._count, _MOST_QUERIES_SHOWN)))

    def _top(self, k: int, rows: range) -> pd.DataFrame:
        if k < 1:
            raise PathKernelError(f"k={k} would list nothing. Ask for at least 1.")
        ids, found = self.ids, []
        for row in rows:
            scores = self._row(row, k)
            for direction, sign in (("for", 1), ("against", -1)):
                sizes, columns = (sign * scores).topk(min(k, len(ids)))
                for place, (size, column) in enumerate(zip(sizes.tolist(), columns.tolist(), strict=True), 1):
                    if size > 0:
                        found.append((row, direction, place, ids[column], sign * size))
        return pd.DataFrame(found, columns=TOP_COLUMNS)


def per_query(values: Tensor, columns: list[str] | pd.Index) -> pd.DataFrame:
    return pd.DataFrame(values.numpy(), index=pd.RangeIndex(len(values), name="query"), columns=columns)
