"""An explanation whose report highlights the tokens that mattered."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.report import Entry, Ranking, View, view
from pathkernel.results.explanation import Explanation
from pathkernel.transformers.text import Text


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TextExplanation(Explanation):
    """An ``Explanation`` whose report shows the examples' text, with their tokens highlighted.

    ``tokens`` splits a language model's contributions by token. For a classifier, it hides each token in turn. Both
    need the model, so a result that was saved or pickled comes back as a plain ``Explanation``.
    """

    _text: Text | None  # None where there are no tokens to highlight
    _token_scores: Callable[[], dict[Id, Tensor]] | None = None

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        tokens: bool = True,
        top: int = 6,
        queries: Sequence[int] | None = None,
        **options: Any,
    ) -> Path:
        """Writes one self-contained HTML page that shows the top examples' text.

        Args:
            path: The file to write.
            tokens: Whether to highlight tokens, which takes a second sweep over the run.
            top: How many examples to show on each side.
            queries: The rows to show. It is needed beyond 200 queries.
            **options: ``render`` and ``classes``, as for any result.

        Returns:
            The path.
        """
        shown = self
        if tokens and self._text is not None and options.get("render") is None:
            shown = replace(self, _token_scores=cache(partial(self._scores_of_top, top, queries)))
        return Explanation.report(shown, path, top=top, queries=queries, **options)

    def _scores_of_top(self, top: int, queries: Sequence[int] | None) -> dict[Id, Tensor]:
        listed = self.top(top)
        if queries is not None:
            listed = listed[listed["query"].isin(queries)]
        return self.tokens(listed["id"].unique())

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        ranking = super()._ranking(row, show, top)
        if self._token_scores is None:
            return ranking
        supporting = [self._highlighted(entry, row) for entry in ranking.supporting]
        opposing = [self._highlighted(entry, row) for entry in ranking.opposing]
        return replace(ranking, supporting=supporting, opposing=opposing)

    def _highlighted(self, entry: Entry, row: int) -> Entry:
        assert self._text is not None
        assert self._token_scores is not None
        scores = self._token_scores().get(entry.id)
        if scores is None:  # a tie at the end of the list
            return entry
        example = self.subject.examples.example(entry.id)
        shown = view(example, partial(self._text.highlighted, scores=scores[row].tolist()))
        if self._text.classifies:
            shown = replace(shown, label=entry.view.label)
        return replace(entry, view=shown)
