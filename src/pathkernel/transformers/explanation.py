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
    """``tokens`` splits a language model's contributions by token. For a classifier, it hides each token in turn."""

    _text: Text | None  # None where there are no tokens to highlight
    _marks: Callable[[], dict[Id, Tensor]] | None = None

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        tokens: bool = True,
        top: int = 6,
        queries: Sequence[int] | None = None,
        **options: Any,
    ) -> Path:
        """As for any explanation. Highlighting takes a second sweep, which ``tokens=False`` saves."""

        def marks() -> dict[Id, Tensor]:
            listed = self.top(top)
            return self.tokens((listed if queries is None else listed[listed["query"].isin(queries)])["id"].unique())

        highlights = tokens and self._text is not None and options.get("render") is None
        marked = replace(self, _marks=cache(marks) if highlights else None)
        return Explanation.report(marked, path, top=top, queries=queries, **options)

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        ranking, text, marks = super()._ranking(row, show, top), self._text, self._marks
        if text is None or marks is None:
            return ranking

        def highlighted(entry: Entry) -> Entry:
            if entry.id not in marks():  # a tie at the end of the list
                return entry
            example = self.subject.examples.example(entry.id)
            shown = view(example, partial(text.highlighted, scores=marks()[entry.id][row].tolist()))
            return replace(entry, view=replace(shown, label=entry.view.label if text.classifies else shown.label))

        supporting, opposing = (list(map(highlighted, side)) for side in (ranking.supporting, ranking.opposing))
        return replace(ranking, supporting=supporting, opposing=opposing)
