"""What corrections to the training data gain, measured on the same held-out rows with and without them.

Two separate fits cannot tell. Dropping doubtful rows also drops them from the held-out rows, so the second fit looks
better even where the model is no better.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GroupKFold

FOLDS = 5
ENOUGH_HELD_OUT = 2000
Z_95 = 1.96


@dataclass(frozen=True)
class Comparison:
    """Accuracy, or for numbers the mean absolute error, of the two models. ``margin`` is 95% for their difference."""

    before: float
    after: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(self.after - self.before) > self.margin


@dataclass(frozen=True)
class Gain:
    """On ``rows`` held-out rows, dropped ones included: judged by the ``corrected`` labels, and by the ``original``."""

    rows: int
    corrected: Comparison
    original: Comparison


def measure_gain(
    estimator: BaseEstimator,
    table: pd.DataFrame,
    original: np.ndarray,
    corrected: np.ndarray,
    dropped: np.ndarray,
    *,
    groups: np.ndarray,
    seed: int,
) -> Gain:
    """Trains ``estimator`` in pairs, on the original and on the corrected rows outside each fold.

    Args:
        estimator: It is cloned for each training.
        table: The N rows.
        original: Their labels before the corrections, ``(N,)``: floats for regression, objects for classes.
        corrected: Their labels afterwards, ``(N,)``.
        dropped: Which rows the corrections remove, ``(N,)``.
        groups: Rows with the same number, such as copies, are held out together.
        seed: Chooses the folds.
    """
    splitter = GroupKFold(min(FOLDS, len(set(groups))), shuffle=True, random_state=seed)
    held_out, before, after = [], [], []
    for trained, held in splitter.split(table, groups=groups):
        kept = trained[~dropped[trained]]
        before += list(clone(estimator).fit(table.iloc[trained], original[trained]).predict(table.iloc[held]))
        after += list(clone(estimator).fit(table.iloc[kept], corrected[kept]).predict(table.iloc[held]))
        held_out += list(held)
        if len(held_out) >= ENOUGH_HELD_OUT:
            break
    predictions = np.array([before, after], original.dtype)
    return Gain(len(held_out), compare(predictions, corrected[held_out]), compare(predictions, original[held_out]))


def compare(predictions: np.ndarray, labels: np.ndarray) -> Comparison:
    scores = predictions == labels if labels.dtype == object else abs(predictions - labels)
    before, after = scores.astype(float)
    margin = Z_95 * (after - before).std(ddof=1) / math.sqrt(len(labels))
    return Comparison(float(before.mean()), float(after.mean()), float(margin))
