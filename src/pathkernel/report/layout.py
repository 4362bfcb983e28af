"""How a list of examples is best laid out."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from pathkernel.report.content import Ranking
from pathkernel.report.views import Tokens


def form(ranking: Ranking) -> Literal["gallery", "table", "list"]:
    views = [entry.view for entry in (*ranking.supporting, *ranking.opposing)]
    if all(view.images and not view.texts and not view.values for view in views):
        return "gallery"
    if all(not view.images and not view.texts and view.values.keys() == views[0].values.keys() for view in views):
        return "table"
    return "list"


def timed(ranking: Ranking) -> bool:
    return any(entry.over_time is not None for entry in (*ranking.supporting, *ranking.opposing))


def scored(ranking: Ranking) -> bool:
    """Reasons show what happened without each, and nothing where that was not tried."""
    return ranking.kind != "reasons" or any(entry.outcome for entry in ranking.supporting)


def largest(ranking: Ranking) -> float:
    """The score that a full bar stands for."""
    if ranking.kind == "similarity":
        return 1.0
    return max((abs(entry.score) for entry in (*ranking.supporting, *ranking.opposing)), default=0.0) or 1.0


def shades(text: Tokens) -> Iterator[tuple[str, float, int]]:
    """Each token with its score, and its shade from 0 to 100."""
    scores = np.nan_to_num(np.asarray(text.scores, dtype=float))
    strengths = np.rint(100 * np.abs(scores) / (np.abs(scores).max(initial=0) or 1)).astype(int)
    return zip(text.tokens, scores.tolist(), strengths.tolist(), strict=True)
