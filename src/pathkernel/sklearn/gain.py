"""What corrections to the training data gain, measured on the same held-out rows with and without them.

Two separate fits cannot tell. Dropping doubtful rows also drops them from the held-out rows, so the second fit looks
better even where the model is no better.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.folds import random_folds
from pathkernel.sklearn.network import Shape, evaluate
from pathkernel.sklearn.training import select, shortest_training, train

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


def measure_gain(layout: Layout, original: np.ndarray, corrected: np.ndarray, dropped: np.ndarray, seed: int) -> Gain:
    """Trains the estimators' network in pairs: on the original and on the corrected rows outside each fold.

    Args:
        layout: The N encoded rows. Copies are held out together.
        original: Their labels before the corrections, ``(N,)``: floats for regression, objects for classes.
        corrected: Their labels afterwards, ``(N,)``.
        dropped: Which rows the corrections remove, ``(N,)``.
        seed: Chooses the folds, and the start of each training.

    Raises:
        PathKernelError: A fold leaves no rows to train on.
    """
    labels = np.stack([original, corrected])
    if labels.dtype == object:
        classes, codes = np.unique(labels, return_inverse=True)
        targets, outputs, scale = torch.from_numpy(codes).reshape(labels.shape), len(classes), 1.0
    else:
        scale = float(original.std())
        targets, outputs = torch.from_numpy((labels - original.mean()) / scale).float(), 1
    shape = Shape.of(layout.features, layout.inputs, outputs)
    steps = shortest_training(len(original))

    def predict(labels: Tensor, trained_on: np.ndarray, held_out: np.ndarray) -> Tensor:
        if not len(trained_on):
            raise PathKernelError("Too few different rows remain to hold some out.")
        network = train(shape, layout.inputs | {"labels": labels}, trained_on, steps=steps, seed=seed)
        found, _ = evaluate(network, select(layout.inputs, held_out))
        return found[:, 0] if labels.is_floating_point() else found.argmax(1)

    folds = random_folds(original, layout.copies, seed)
    before, after = [], []
    for fold in folds:
        before.append(predict(targets[0], fold.trained_on, fold.held_out))
        after.append(predict(targets[1], fold.trained_on[~dropped[fold.trained_on]], fold.held_out))
    predictions = torch.stack([torch.cat(before), torch.cat(after)])
    given, changed = targets[:, np.concatenate([fold.held_out for fold in folds])]
    return Gain(len(given), compare(predictions, changed, scale), compare(predictions, given, scale))


def compare(predictions: Tensor, labels: Tensor, scale: float) -> Comparison:
    scores = scale * (predictions - labels).abs() if labels.is_floating_point() else predictions == labels
    before, after = scores.double()
    margin = Z_95 * (after - before).std() / math.sqrt(len(labels))
    return Comparison(float(before.mean()), float(after.mean()), float(margin))
