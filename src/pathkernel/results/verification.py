"""Predicted effects beside what really retraining gives."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.models import copy_model, unwrap
from pathkernel.core.progress import progress
from pathkernel.core.queries import Evaluate
from pathkernel.report import Check, write_scores
from pathkernel.results.saving import Saveable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Train = Callable[[list[Id], int], nn.Module]
NUDGE = 1e-3
"""A change in an example's weight so small that whatever it visibly does to the outputs is noise."""
_QUERIES = 4
_GOOD = 0.7  # a correlation at which a forecast accounts for half of the variance


@dataclass(frozen=True)
class Experiment:
    """The means to try a what-if. Both functions return the ``(Q,)`` outputs."""

    evaluate: Evaluate
    replay: Callable[[Mapping[Id, float]], Tensor] | None = None  # the recorded run, with those examples reweighted


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Verification(Saveable, saved_as="verification"):
    """Changes in the queries' outputs after really dropping sets of examples, beside the predicted ones."""

    k: int
    """The size of each set."""
    noise: float
    """How far a real change is off by chance alone, in the output's units. NaN if one seed could not show that."""
    table: dict[str, list]
    examples: int

    @property
    def correlation(self) -> float:
        """Pearson's, between predicted and real changes."""
        table = self.to_frame()
        return float(table["predicted"].corr(table["real"]))

    @property
    def slope(self) -> float:
        """Real change for each unit of predicted change. 1 is ideal."""
        table = self.to_frame()
        return float((table["predicted"] * table["real"]).sum() / (table["predicted"] ** 2).sum())

    @property
    def ceiling(self) -> float:
        """About the highest correlation that any forecast could reach, given the noise."""
        spread = float((self.to_frame()["real"] ** 2).mean())
        if math.isnan(self.noise) or spread == 0:
            return math.nan
        return math.sqrt(max(0.0, 1 - self.noise**2 / spread))

    @property
    def verdict(self) -> Literal["holds", "noisy run", "poor forecast"]:
        """Whether the forecast correlates at 0.7 or more and, if not, whether the noise would have allowed that."""
        if self.correlation >= _GOOD:
            return "holds"
        # The noise comes from a few trainings, so the ceiling is rough. A forecast is blamed only with room to spare.
        return "noisy run" if self.ceiling < (1 + _GOOD) / 2 else "poor forecast"

    def to_frame(self) -> pd.DataFrame:
        """A row for each query and set: ``query``, ``dropped`` (the kind of set), ``predicted``, ``real``, ``ids``."""
        return pd.DataFrame(self.table)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws real against predicted change, on ``ax`` or a new figure. The diagonal is an exact forecast."""
        from matplotlib import pyplot  # slow to import

        ax = ax or pyplot.subplots()[1]
        ax.axline((0, 0), slope=1, color="gray", linewidth=1)
        for name, rows in self.to_frame().groupby("dropped", sort=False):
            ax.scatter(rows["predicted"], rows["real"], label=name)
        ax.set(xlabel="Predicted change", ylabel="Real change", title=f"Retraining without {self.k} examples")
        ax.legend()
        return ax

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Writes the plot and its figures as one self-contained HTML page, and returns its path."""
        check = Check(self.table["predicted"], self.table["real"], self.table["dropped"])
        return write_scores(Path(path), [], examples=self.examples, check=check, notes=[self._summary()])

    def __repr__(self) -> str:
        table = self.to_frame().drop(columns="ids")
        return f"{self._summary()}\n\n{table.to_string(index=False, max_rows=16)}"

    def _repr_html_(self) -> str:
        table = self.to_frame().drop(columns="ids")
        return f"<p>{escape(self._summary())}</p>{table.to_html(index=False, max_rows=16)}"

    def _summary(self) -> str:
        verdicts = {
            "holds": "The forecast holds." if 0.5 <= self.slope <= 2 else "The ranking holds, but not the sizes.",
            "noisy run": "Retraining is too noisy to test the forecast. Try a larger k, or train= with more seeds.",
            "poor forecast": "The forecast is poor, and noise does not account for that. Trust only real retraining.",
        }
        summary = (
            f"{verdicts[self.verdict]} Retrained without sets of {self.k} examples: predicted and real changes "
            f"correlate at {self.correlation:.2f}, and real changes are {self.slope:.2f} times the predicted."
        )
        if math.isnan(self.ceiling):
            return summary
        return f"{summary} Noise of {self.noise:.2g} allows a correlation of about {self.ceiling:.2f}."


@dataclass(frozen=True)
class _Removal:
    kind: str
    rows: Sequence[int]  # the queries that it is about
    columns: list[int]


def verify(
    experiments: Sequence[Experiment],
    ids: list[Id],
    values: Tensor,
    k: int | None,
    rows: Sequence[int] | None,
    random: int,
    train: Train | None,
    seeds: int,
) -> Verification:
    """``experiments`` has one item for each run that ``values`` is the mean of."""
    if not experiments:
        raise PathKernelError(
            "These effects were saved, and hold no model to retrain. Call verify() before saving, or try the examples "
            "yourself with run.retrain(drop=ids)."
        )
    k = max(1, len(ids) // 100) if k is None else k
    rows = list(range(min(len(values), _QUERIES)) if rows is None else rows)
    if not 1 <= k <= len(ids) or not rows or not set(rows) <= set(range(len(values))):
        raise PathKernelError(f"Choose k from 1 to {len(ids)}, and one or more queries from 0 to {len(values) - 1}.")
    removals = _removals(values, k, rows, random)
    sets = [[ids[column] for column in removal.columns] for removal in removals]
    if train is None:
        changes, variances = _by_replay(experiments, sets)
    else:
        changes, variances = _by_training(experiments[0].evaluate, train, seeds, ids, sets)
    if train is not None and not changes.any():
        raise PathKernelError("Dropping examples changed nothing. `train` must use only the ids that it is given.")
    records = []
    for removal, dropped, change in zip(removals, sets, changes, strict=True):
        for row in removal.rows:
            predicted = -float(values[row, removal.columns].sum())
            records.append((row, removal.kind, predicted, float(change[row]), dropped))
    names = "query", "dropped", "predicted", "real", "ids"
    table = dict(zip(names, map(list, zip(*records, strict=True)), strict=True))
    return Verification(k=k, noise=float(variances[rows].mean().sqrt()), table=table, examples=len(ids))


def _removals(values: Tensor, k: int, rows: list[int], random: int) -> list[_Removal]:
    removals = []
    for row in rows:
        removals.append(_Removal("most for", [row], values[row].topk(k).indices.tolist()))
        removals.append(_Removal("most against", [row], values[row].topk(k, largest=False).indices.tolist()))
    generator = torch.Generator().manual_seed(0)
    for _ in range(random):
        removals.append(_Removal("random", rows, torch.randperm(values.shape[1], generator=generator)[:k].tolist()))
    return removals


def _by_replay(experiments: Sequence[Experiment], sets: list[list[Id]]) -> tuple[Tensor, Tensor]:
    """The ``(sets, Q)`` real changes, and the ``(Q,)`` variances of their noise, from nudging the last three sets."""
    replays = [experiment.replay for experiment in experiments if experiment.replay is not None]
    if len(replays) < len(experiments):
        raise PathKernelError(
            "There is no recording to replay. Pass train=fn, where fn(kept_ids, seed) trains and returns a model."
        )
    drops = [dict.fromkeys(dropped, 0.0) for dropped in sets]
    nudges = [dict.fromkeys(dropped, 1 - NUDGE) for dropped in sets[-3:]]
    outputs = []
    with progress("Retraining", 1 + len(drops) + len(nudges)) as advance:
        for weights in ({}, *drops, *nudges):
            outputs.append(torch.stack([replay(weights).cpu().double() for replay in replays]).mean(0))
            advance()
    dropped, nudged = (torch.stack(outputs[1:]) - outputs[0]).split([len(drops), len(nudges)])
    errors = nudged - NUDGE * dropped[-len(nudges) :]
    return dropped, errors.square().mean(0)


def _by_training(
    evaluate: Evaluate, train: Train, seeds: int, ids: list[Id], sets: list[list[Id]]
) -> tuple[Tensor, Tensor]:
    """The same, from the user's own training. Each seed is compared with itself on all examples."""
    if seeds < 1:
        raise PathKernelError(f"seeds={seeds} would train nothing. Give at least 1.")
    outputs = []
    with progress("Retraining", (1 + len(sets)) * seeds) as advance:
        for dropped in map(set, [[], *sets]):
            for seed in range(seeds):
                model = train([id_ for id_ in ids if id_ not in dropped], seed)
                if not isinstance(model, nn.Module):
                    raise PathKernelError(f"train returned a {type(model).__name__}. Return the trained nn.Module.")
                with randomness.undisturbed():
                    twin = copy_model(unwrap(model), share=model.parameters())
                    outputs.append(evaluate(twin.eval()).cpu().double())
                advance()
    by_set = torch.stack(outputs).view(1 + len(sets), seeds, -1)
    changes = by_set[1:] - by_set[0]
    variances = changes.var(1).mean(0) / seeds if seeds > 1 else torch.full_like(changes[0, 0], torch.nan)
    return changes.mean(1), variances
