"""Trial networks that leave rows out. They choose the length of training, and show how well it will do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from pathkernel.sklearn.folds import Fold
from pathkernel.sklearn.network import Shape, TableNetwork, evaluate
from pathkernel.sklearn.selection import can_select, selective
from pathkernel.sklearn.training import select, shortest_training, train
from pathkernel.tabular.features import Features, Inputs

FEWEST_ROWS = 10
MOST_STEPS = 2500  # over all folds. Longer trials are not made,
MOST_WORK = 3e8  # nor those with more steps times parameters, which is what explaining a row costs
BETTER = 0.99
CLEARLY_WORSE = 1.1
SIGNIFICANT = 3.0


@dataclass(frozen=True)
class Trial:
    network: TableNetwork
    fold: Fold


@dataclass(frozen=True)
class Validation:
    """Trials of one length. ``rows`` are those that they held out, trial after trial, and the rest is for those."""

    steps: int
    trials: list[Trial]
    rows: np.ndarray
    outputs: Tensor
    labels: Tensor
    weights: Tensor

    @classmethod
    def run(cls, shapes: Sequence[Shape], data: Inputs, folds: list[Fold], *, steps: int, seed: int) -> "Validation":
        """A trial for each of the ``shapes`` and its fold."""
        trials = [
            Trial(train(shape, data, fold.trained_on, steps=steps, seed=seed), fold)
            for shape, fold in zip(shapes, folds, strict=True)
        ]
        outputs = torch.cat([evaluate(trial.network, select(data, trial.fold.held_out))[0] for trial in trials])
        rows = np.concatenate([fold.held_out for fold in folds])
        weights = data["importance"][rows] if "importance" in data else torch.ones(len(rows))
        return cls(steps, trials, rows, outputs, data["labels"][rows], weights + 1e-12)

    @property
    def shapes(self) -> list[Shape]:
        return [trial.network.shape for trial in self.trials]

    @property
    def error(self) -> float:
        """The mean squared error, or the perplexity at the best temperature."""
        if self.labels.is_floating_point():
            return self.mean(self.misses)
        return math.exp(self.log_loss(self.temperature()))

    @property
    def misses(self) -> Tensor:
        """For each row, the squared error, or 1 where the class is missed."""
        if self.labels.is_floating_point():
            return (self.outputs[:, 0] - self.labels).square()
        return (self.outputs.argmax(1) != self.labels).float()

    def weighted(self, weights: np.ndarray | None) -> "Validation":
        """With other ``weights``, given for all rows."""
        held = np.ones(len(self.rows)) if weights is None else weights[self.rows]
        return replace(self, weights=torch.from_numpy(held) + 1e-12)

    def mean(self, values: Tensor) -> float:
        return float((values.double() * self.weights).sum() / self.weights.double().sum())

    def log_loss(self, temperature: float, smoothing: float = 0.0) -> float:
        logits = self.outputs / temperature
        return self.mean(F.cross_entropy(logits, self.labels, reduction="none", label_smoothing=smoothing))

    def temperature(self) -> float:
        """The divisor that makes held-out labels likeliest. Smoothing, as in Platt's method, keeps it above zero."""
        smoothing = 1 / (len(self.labels) + 2)
        return math.exp(best_between(lambda logarithm: self.log_loss(math.exp(logarithm), smoothing), -4, 4))

    def is_worse_than(self, other: "Validation") -> bool:
        """Whether this is clearly worse on the rows that both held out."""
        _, own, others = np.intersect1d(self.rows, other.rows, return_indices=True)
        if len(own) < FEWEST_ROWS:
            return False
        mine, theirs = self.misses[own], other.misses[others]
        error = (mine - theirs).std() / math.sqrt(len(own))
        return bool(mine.mean() > max(CLEARLY_WORSE * theirs.mean(), theirs.mean() + SIGNIFICANT * error))


def validate(
    shape: Shape, features: Features, data: Inputs, folds: list[Fold], *, steps: int | None, seed: int
) -> Validation:
    """The best trials: with or without gains on the columns, and then four times as long while that clearly helps.

    With ``steps``, they have that length.
    """
    first = steps or shortest_training(len(data["labels"]))
    best = Validation.run([shape] * len(folds), data, folds, steps=first, seed=seed)
    if can_select(shape, len(data["labels"])):
        shapes = [selective(shape, features, data, fold.trained_on, seed) for fold in folds]
        rival = Validation.run(shapes, data, folds, steps=first, seed=seed)
        best = rival if rival.error < BETTER * best.error else best
    parameters = sum(parameter.numel() for parameter in best.trials[0].network.parameters())
    while steps is None and 4 * best.steps <= min(MOST_STEPS / len(folds), MOST_WORK / parameters):
        longer = Validation.run(best.shapes, data, folds, steps=4 * best.steps, seed=seed)
        if longer.error > BETTER * best.error:
            break
        best = longer
    return best


def best_between(error: Callable[[float], float], low: float, high: float) -> float:
    return float(minimize_scalar(error, bounds=(low, high), method="bounded", options={"xatol": 1e-3}).x)
