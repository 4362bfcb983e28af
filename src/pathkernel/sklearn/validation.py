"""Trial networks that leave rows out. They choose the length of training, and calibrate the uncertainty."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from pathkernel.sklearn.network import Network, Shape, evaluate
from pathkernel.sklearn.training import select, shortest_training, train
from pathkernel.tabular.features import Inputs

FOLDS = 5
FEWEST_ROWS = 10
ENOUGH_HELD_OUT = 1000
MOST_STEPS = 2500  # over all folds. Longer trials are not made,
MOST_WORK = 3e8  # nor those with more steps times parameters, which is what explaining a row costs


@dataclass(frozen=True)
class Trial:
    network: Network
    trained_on: Tensor
    held_out: Tensor


@dataclass(frozen=True)
class Validation:
    """Trials of one length, with the outputs and labels of the rows that they left out, trial after trial."""

    steps: int
    trials: list[Trial]
    outputs: Tensor
    labels: Tensor

    @property
    def error(self) -> float:
        """The mean squared error, or the perplexity at the best temperature."""
        if self.labels.is_floating_point():
            return float(F.mse_loss(self.outputs[:, 0], self.labels))
        return float(F.cross_entropy(self.outputs / temperature(self.outputs, self.labels), self.labels).exp())


def splits(labels: Tensor, seed: int) -> list[tuple[Tensor, Tensor]]:
    """As few folds as hold enough rows. Dealing rows out in order of label gives each fold its share of each class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order if labels.is_floating_point() else order[labels[order].argsort(stable=True)]
    fold_of = torch.arange(len(order)) % FOLDS
    needed = min(FOLDS, math.ceil(ENOUGH_HELD_OUT * FOLDS / len(order)))
    return [(order[fold_of != fold], order[fold_of == fold]) for fold in range(needed)]


def validate(shape: Shape, data: Inputs, *, steps: int | None, seed: int) -> Validation:
    """Trials of ``steps`` steps. Without it, they get four times as long for as long as that clearly helps."""
    folds = splits(data["labels"], seed)

    def run(length: int) -> Validation:
        trials = [Trial(train(shape, data, kept, steps=length, seed=seed), kept, held) for kept, held in folds]
        outputs = torch.cat([evaluate(trial.network, select(data, trial.held_out))[0] for trial in trials])
        return Validation(length, trials, outputs, data["labels"][torch.cat([held for _, held in folds])])

    best = run(steps or shortest_training(len(data["labels"])))
    parameters = sum(parameter.numel() for parameter in best.trials[0].network.parameters())
    while steps is None and 4 * best.steps <= min(MOST_STEPS / len(folds), MOST_WORK / parameters):
        longer = run(4 * best.steps)
        if longer.error > 0.99 * best.error:
            break
        best = longer
    return best


def best_between(error: Callable[[float], float], low: float, high: float) -> float:
    return float(minimize_scalar(error, bounds=(low, high), method="bounded", options={"xatol": 1e-3}).x)


def temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor that makes held-out labels likeliest. Smoothing, as in Platt's method, keeps it above zero."""
    smoothing = 1 / (len(labels) + 2)

    def error(logarithm: float) -> float:
        return float(F.cross_entropy(logits / math.exp(logarithm), labels, label_smoothing=smoothing))

    return math.exp(best_between(error, -4, 4))


def variance_terms(residuals: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """The a and b for which ``N(0, a + b * variances)`` makes held-out ``residuals`` likeliest."""
    typical, squares = variances.mean() or 1.0, residuals**2 + 1e-12

    def terms(share: float) -> tuple[float, float]:
        size = float(np.mean(squares / (1 - share + share * variances / typical)))
        return size * (1 - share), size * share / float(typical)

    def error(share: float) -> float:
        noise, factor = terms(share)
        return float(np.log(noise + factor * variances).mean())

    # Some share stays with the posterior, so that error bars always widen away from the data.
    return terms(best_between(error, 0.01, 0.99))
