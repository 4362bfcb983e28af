"""What a page of scores holds. Scores are in the output's units, and positive pushed the output up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pathkernel.core.errors import PathKernelError
from pathkernel.report.views import View

Kind = Literal["contributions", "effects", "similarity", "reasons"]


@dataclass(frozen=True)
class Entry:
    """One listed training example.

    ``over_time`` splits its score into equal periods of training, first to last. ``doubtful`` marks a label that may be
    wrong. In a list of reasons, ``outcome`` is what the prediction really became without this example.
    """

    id: Any
    score: float
    view: View
    over_time: ArrayLike | None = None
    doubtful: bool = False
    outcome: str | None = None


@dataclass(frozen=True)
class Ranking:
    """The top training examples for one query, strongest first. ``kind`` chooses the words. Make it with `rank`.

    ``note`` is a sentence to show above the list, such as what really retraining without these examples gave.
    Where a query has a list of ``"reasons"``, its contributions and charts are folded away below, as the exact account.
    """

    kind: Kind
    supporting: Sequence[Entry]
    opposing: Sequence[Entry] = ()
    note: str | None = None


@dataclass(frozen=True)
class Waterfall:
    """The parts of one prediction. ``supporting`` sums the positive contributions, ``opposing`` the negative ones."""

    initial: float
    supporting: float
    opposing: float
    regularization: float = 0.0
    unattributed: float = 0.0
    residual: float = 0.0

    @property
    def examples(self) -> float:
        return self.supporting + self.opposing

    @property
    def prediction(self) -> float:
        return self.initial + self.examples + self.regularization + self.unattributed + self.residual


@dataclass(frozen=True)
class Query:
    """One query and all that is known about it. Whatever is None is left off the page.

    ``name`` defaults to "Query 0", "Query 1" and so on. ``summary`` is a sentence of the caller's, such as "Predicted
    Adelie (93%).". ``by_layer`` and ``by_group`` (such as by class) map names to summed contributions. ``over_time``
    is the summed contribution in each of some equal periods of training, first to last.
    """

    view: View
    rankings: Sequence[Ranking]
    name: str | None = None
    summary: str | None = None
    waterfall: Waterfall | None = None
    by_layer: Mapping[str, float] | None = None
    by_group: Mapping[str, float] | None = None
    over_time: ArrayLike | None = None

    @property
    def has_reasons(self) -> bool:
        return any(ranking.kind == "reasons" for ranking in self.rankings)


@dataclass(frozen=True)
class Check:
    """Predicted against real changes in the output, one point each. ``groups`` names each point's kind of removal."""

    predicted: ArrayLike
    real: ArrayLike
    groups: Sequence[str] | None = None


def rank(
    kind: Kind,
    scores: ArrayLike,
    ids: Sequence[Any] | np.ndarray,
    show: Callable[[int], View],
    *,
    top: int = 6,
    over_time: Callable[[int], ArrayLike] | None = None,
    note: str | None = None,
) -> Ranking:
    """The ``top`` highest positive and lowest negative of one query's ``scores`` (N,); for similarity, the highest.

    Args:
        kind: What the scores are, which chooses the words on the page.
        scores: One for each training example.
        ids: What each is called.
        show: Gives the view of the example in a column. It is called for the listed examples only.
        top: The most examples on each side.
        over_time: Gives a listed example's score in equal periods of training.
        note: A sentence to show above the list.

    Returns:
        The examples for and against, strongest first.

    Raises:
        PathKernelError: The scores are not finite, or not one for each id.

    >>> ranking = rank("effects", [0.5, -2.0, 3.0], ["a", "b", "c"], lambda column: View())
    >>> [entry.id for entry in ranking.supporting], [entry.id for entry in ranking.opposing]
    (['c', 'a'], ['b'])
    """
    values = np.asarray(scores, dtype=float)
    if values.shape != (len(ids),) or not np.isfinite(values).all():
        raise PathKernelError(f"A report needs one finite score for each of the {len(ids)} ids.")
    if top < 1:
        raise PathKernelError(f"top={top} would list nothing. Give at least 1.")

    def entries(columns: np.ndarray) -> list[Entry]:
        return [Entry(ids[j], values[j], show(j), over_time and over_time(j)) for j in columns.tolist()]

    order = np.argsort(-values, kind="stable")
    highest, lowest = order[:top], order[::-1][:top]
    if kind == "similarity":
        return Ranking(kind, entries(highest), note=note)
    return Ranking(kind, entries(highest[values[highest] > 0]), entries(lowest[values[lowest] < 0]), note)
