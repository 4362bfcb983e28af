"""How a fit holds rows out, and what about the data could make its measured quality too hopeful."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn.copies import Layout, joined
from pathkernel.sklearn.flaws import giveaways
from pathkernel.sklearn.folds import Fold, group_numbers, latest_fold, random_folds, time_ranks
from pathkernel.sklearn.network import Shape
from pathkernel.sklearn.validation import Validation
from pathkernel.tabular.kinds import hashable

FEWEST_FOR_DRIFT = 100
FEWEST_GROUPS = 10
NAMES_SOMETHING = re.compile(r"(?i:(^|[\W_])(id|uuid)([\W_]|$))|[a-z]I[dD]$")


@dataclass(frozen=True)
class LateTrial:
    """A trial on the latest rows that did clearly worse. ``by`` is the column of dates, or None for the rows' order."""

    validation: Validation
    by: str | None


@dataclass(frozen=True)
class Holding:
    """``groups`` numbers the rows that stay together: copies, and those of one of the user's groups."""

    table: pd.DataFrame
    layout: Layout
    groups: np.ndarray
    grouped: bool
    times: np.ndarray | None

    @classmethod
    def of(cls, table: pd.DataFrame, layout: Layout, groups: Any, time: Any) -> Self:
        together = layout.copies
        if groups is not None:
            together = joined(together, group_numbers(groups, len(table)))
            if not np.ptp(together):
                raise PathKernelError("All rows are in one group, so none can be held out. Choose finer groups.")
        elif not np.ptp(together):
            together = np.arange(len(table))
        return cls(table, layout, together, groups is not None, None if time is None else time_ranks(time, len(table)))

    @property
    def labels(self) -> np.ndarray:
        return self.layout.inputs["labels"].numpy()

    def folds(self, seed: int) -> list[Fold]:
        if self.times is None:
            return random_folds(self.labels, self.groups, seed)
        fold = latest_fold(self.times, self.groups)
        if fold is None:
            raise PathKernelError(
                "The latest rows cannot be held out: all rows have one time, or each group goes on to the end. "
                "Give another time, or leave out the time or the groups."
            )
        return [fold]

    def facts(self) -> dict[str, Any]:
        given_away = giveaways(self.table, self.layout, self.labels)
        return {
            "by_group": self.grouped,
            "by_time": self.times is not None,
            "copies": len(self.table) - len(np.unique(self.layout.copies)),
            "giveaways": given_away,
            "repeated_ids": [] if self.grouped else self._repeated_ids(given_away),
        }

    def drift(self, validation: Validation, shape: Shape, seed: int) -> LateTrial | None:
        """Tries the latest rows by the first column of dates, or else the last rows of the table."""
        if self.times is not None or len(self.table) < FEWEST_FOR_DRIFT:
            return None
        by = next((name for name, kind in self.layout.features.kinds.items() if kind == "date"), None)
        if by is None and is_sorted(self.labels):
            return None
        order = np.arange(len(self.table)) if by is None else pd.to_datetime(self.table[by], utc=True)
        fold = latest_fold(time_ranks(order, len(self.table)), self.groups)
        if fold is None or len(fold.trained_on) < len(self.table) / 2:
            return None
        latest = Validation.run([shape], self.layout.inputs, [fold], steps=validation.steps, seed=seed)
        return LateTrial(latest, by) if latest.is_worse_than(validation) else None

    def _repeated_ids(self, given_away: list[str]) -> list[str]:
        """Columns whose many values recur, and which are named like patient_id or settle the label."""
        names = [name for name in self.table.columns if NAMES_SOMETHING.search(name) or name in given_away]
        distinct = {name: hashable(self.table[name]).nunique() for name in names}
        return [name for name in names if FEWEST_GROUPS <= distinct[name] <= 0.8 * self.table[name].count()]


def is_sorted(labels: np.ndarray) -> bool:
    """Whether the rows are in order of label, which says nothing about time."""
    steps = np.diff(labels)
    if labels.dtype.kind == "f":
        return bool(np.all(steps >= 0) or np.all(steps <= 0))
    return bool(np.count_nonzero(steps) < 2 * len(np.unique(labels)))
