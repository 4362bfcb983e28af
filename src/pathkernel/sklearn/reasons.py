"""The training rows that a prediction rests on, each checked by really training without it.

Contributions say which rows pushed a prediction where it is, but other rows can make up for a missing one. Forecasts of
that miss too often for single rows, in a small ReLU network. So contributions only propose, and retraining decides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

TRIES_PER_REASON = 2


@dataclass(frozen=True)
class Reasons:
    """The ``rows`` that hold an output where it is, strongest first, and what it becomes without them.

    Attributes:
        rows: Their positions in the training data.
        alone: The output without each of them, or None if they were only checked together.
        before: The output of the trained model.
        after: The output without all of them.
        tried: How many rows were tried to find them.
    """

    rows: list[int]
    alone: list[float] | None
    before: float
    after: float
    tried: int


def find_reasons(
    support: np.ndarray, output_without: Callable[[Sequence[int]], float], direction: int, *, top: int, singly: bool
) -> Reasons:
    """Up to ``top`` rows whose removal really moves the output against ``direction``.

    Args:
        support: How far each training row pushed the output in that direction. Only positive ones are tried.
        output_without: Trains again without some rows, and gives the output.
        direction: 1 for the rows that hold the output up, and -1 for those that hold it down.
        top: The most rows to find.
        singly: Whether to check each row alone, as well as all together. It costs a training for each row tried.

    Example:
        >>> removals = {0: -1.0, 1: 0.5, 2: -2.0, 3: -9.0}
        >>> def output_without(rows):
        ...     return 10 + sum(removals[row] for row in rows)
        >>> find_reasons(np.array([3, 2, 1, -1]), output_without, 1, top=2, singly=True)
        Reasons(rows=[2, 0], alone=[8.0, 9.0], before=10, after=7.0, tried=3)
    """
    before = output_without([])

    def loss_without(rows: Sequence[int]) -> float:
        return direction * (before - output_without(rows))

    strongest = np.argsort(-support, kind="stable")[: TRIES_PER_REASON * top]
    rows: list[int] = []
    tried = 0
    for row in strongest[support[strongest] > 0].tolist():
        if len(rows) == top:
            break
        tried += 1
        if not singly or loss_without([row]) > 0:
            rows.append(row)
    if singly:
        rows.sort(key=lambda row: loss_without([row]), reverse=True)
    while rows and loss_without(rows) <= 0:  # what holds for each need not hold for all together
        rows.pop()
    alone = [output_without([row]) for row in rows] if singly else None
    return Reasons(rows, alone, before, output_without(rows), tried)
