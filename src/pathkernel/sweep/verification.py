"""Predicted effects beside what really retraining gives."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.replay.queries import Queries
from pathkernel.replay.retraining import retrain
from pathkernel.report import Check, write_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_QUERIES = 4


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """Changes in the queries' outputs after dropping sets of ``k`` examples."""

    k: int
    _table: pd.DataFrame
    _examples: int

    @property
    def correlation(self) -> float:
        """Pearson's, between predicted and real changes."""
        return float(self._table["predicted"].corr(self._table["real"]))

    @property
    def slope(self) -> float:
        """Real change for each unit of predicted change. 1 is ideal."""
        predicted, real = self._table["predicted"], self._table["real"]
        return float((predicted * real).sum() / (predicted**2).sum())

    def to_frame(self) -> pd.DataFrame:
        """A row for each query and set: ``query``, ``dropped`` (the kind of set), ``predicted``, ``real``, ``ids``."""
        return self._table.copy()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Real against predicted change. Points on the diagonal were predicted exactly."""
        from matplotlib import pyplot  # slow to import

        ax = ax or pyplot.subplots()[1]
        ax.axline((0, 0), slope=1, color="gray", linewidth=1)
        for name, rows in self._table.groupby("dropped", sort=False):
            ax.scatter(rows["predicted"], rows["real"], label=name)
        ax.set(xlabel="Predicted change", ylabel="Real change", title=f"Retraining without {self.k} examples")
        ax.legend()
        return ax

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Writes the plot and its figures as one self-contained HTML page."""
        check = Check(self._table["predicted"], self._table["real"], list(self._table["dropped"]))
        return write_scores(Path(path), [], examples=self._examples, check=check, notes=[self._summary()])

    def __repr__(self) -> str:
        return f"{self._summary()}\n\n{self._table.drop(columns='ids').to_string(index=False, max_rows=16)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._summary())}</p>{self._table.drop(columns='ids').to_html(index=False, max_rows=16)}"

    def _summary(self) -> str:
        return (
            f"Retrained without sets of {self.k} examples: predicted and real changes correlate at "
            f"{self.correlation:.2f}, and real changes are {self.slope:.2f} times the predicted."
        )


def verify(
    asked: Sequence[Queries], values: Tensor, k: int | None, rows: Sequence[int] | None, random: int
) -> Verification:
    """``asked`` has the queries of each run that ``values`` is the mean of."""
    ids = asked[0].replica.recording.ids
    k = max(1, len(ids) // 100) if k is None else k
    rows = list(range(min(len(values), _QUERIES)) if rows is None else rows)
    if not 1 <= k <= len(ids) or not rows or not set(rows) <= set(range(len(values))):
        raise PathKernelError(f"Choose k from 1 to {len(ids)}, and one or more queries from 0 to {len(values) - 1}.")
    generator = torch.Generator().manual_seed(0)
    sets = [
        (name, [row], values[row].topk(k, largest=largest).indices)
        for row in rows
        for name, largest in (("most for", True), ("most against", False))
    ]
    sets += [("random", rows, torch.randperm(len(ids), generator=generator)[:k]) for _ in range(random)]
    dropped = [[], *([ids[column] for column in columns.tolist()] for _, _, columns in sets)]
    outcomes = torch.zeros(len(dropped), len(values), dtype=torch.float64)
    with progress("Retraining", len(dropped) * sum(each.replica.recording.steps for each in asked)) as advance:
        for queries in asked:
            with queries.replica.working():
                for outcome, drop in zip(outcomes, dropped, strict=True):
                    retrain(queries.replica, drop, advance)
                    queries.replica.evaluate()
                    outcome += queries.values().cpu() / len(asked)
    table = [
        (row, name, -float(values[row, columns].sum()), float(outcome[row] - outcomes[0, row]), drop)
        for (name, about, columns), outcome, drop in zip(sets, outcomes[1:], dropped[1:], strict=True)
        for row in about
    ]
    return Verification(k, pd.DataFrame(table, columns=["query", "dropped", "predicted", "real", "ids"]), len(ids))
