"""Which rows to hold out, so that what is measured on them holds for new rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError

FOLDS = 5
ENOUGH_HELD_OUT = 1000


@dataclass(frozen=True)
class Fold:
    trained_on: np.ndarray
    held_out: np.ndarray


def random_folds(labels: np.ndarray, groups: np.ndarray, seed: int) -> list[Fold]:
    """As few of five folds as hold enough rows. The rows of a group stay together.

    Groups are dealt out by size and then by class, which gives each fold its share of both.
    """
    _, firsts, members, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    chance = np.random.default_rng(seed).random(len(firsts))
    classes = np.zeros(len(firsts)) if labels.dtype.kind == "f" else labels[firsts]
    order = np.lexsort((chance, classes, -np.log2(sizes).round()))
    fold_of = (order.argsort() % FOLDS)[members]
    needed = min(FOLDS, len(firsts), math.ceil(ENOUGH_HELD_OUT * FOLDS / len(labels)))
    return [Fold(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)) for fold in range(needed)]


def latest_fold(times: np.ndarray, groups: np.ndarray) -> Fold | None:
    """Holds out the latest fifth, and trains on the earlier rows that share no group with those.

    Rows of one time stay together. None if that leaves nothing on one side.
    """
    start = np.sort(times)[int(len(times) * (1 - 1 / FOLDS))]
    late = times >= start if start > times.min() else times > start
    early = ~late & ~np.isin(groups, groups[late])
    return Fold(np.flatnonzero(early), np.flatnonzero(late)) if early.any() and late.any() else None


def as_column(values: Any, name: str, rows: int) -> pd.Series:
    if np.ndim(np.asarray(values)) != 1 or len(np.asarray(values)) != rows:
        raise PathKernelError(
            f"{name} has shape {np.asarray(values).shape}. Give one item for each of the {rows} rows."
        )
    return values.reset_index(drop=True) if isinstance(values, pd.Series) else pd.Series(np.asarray(values))


def group_numbers(groups: Any, rows: int) -> np.ndarray:
    """A row without a group is in one of its own."""
    numbers = pd.factorize(as_column(groups, "groups", rows))[0]
    return np.where(numbers < 0, rows + np.arange(rows), numbers)


def time_ranks(times: Any, rows: int) -> np.ndarray:
    """A row without a time counts as the earliest."""
    column = as_column(times, "time", rows).infer_objects()
    if pd.api.types.infer_dtype(column) not in ("datetime64", "datetime", "date", "integer", "floating"):
        raise PathKernelError("time must hold dates or numbers. Convert it with pandas.to_datetime.")
    return column.rank(method="dense", na_option="top").to_numpy()
