"""Ridge regression that predicts each example from all the others.

Leaving one example out has a closed form, so one fit gives N predictions that never saw their own label. Squared error
also suits wrong labels, since none can pull the fit much further than any other.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

PENALTIES = torch.logspace(-4, 1.5, 12, dtype=torch.float64)
"""To choose from, as multiples of the mean eigenvalue of the features' scatter matrix."""
MOST_COMPARED = 32
"""Targets by which the penalty is chosen."""
LANDMARKS = 400
BLOCK = 5000
"""Examples whose features are formed at once."""

Lift = Callable[[Tensor], Tensor]


class LeftOutRidge:
    """Left-out predictions of any targets, from one set of ``points`` (N, D).

    ``lift`` turns a block of points into features, so those of all points need never be held.
    """

    def __init__(self, points: Tensor, lift: Lift = Tensor.float) -> None:
        self._blocks = points.split(BLOCK)
        self._sample = points[:: len(self._blocks)]
        # With few examples, leverages come within rounding of 1, and a label would leak into its own prediction.
        self._dtype = torch.float64 if len(self._blocks) == 1 else torch.float32
        self._lift = lambda block: lift(block).to(self._dtype)
        self._lifted = lru_cache(maxsize=1)(lambda number: self._lift(self._blocks[number]))
        centre = self._lifted(0).mean(0)  # nearly the mean, so that the sums below do not cancel
        total = torch.zeros(len(centre), dtype=torch.float64)
        scatter = torch.outer(total, total)
        for number in range(len(self._blocks)):
            features = self._lifted(number) - centre
            total += features.sum(0)
            scatter += features.T @ features
        values, axes = torch.linalg.eigh(scatter - torch.outer(total, total) / len(points))
        self._mean = (centre + total / len(points)).to(self._dtype)
        self._values = values.clamp_min(0).to(self._dtype)
        self._axes = axes.to(self._dtype)

    def __call__(self, targets: np.ndarray) -> np.ndarray:
        """Predictions of ``targets`` (N, C), at the penalty that predicts them best."""
        centred = torch.from_numpy(targets - targets.mean(0)).to(self._dtype)
        parts = centred.split(BLOCK)
        moments = sum((self._lifted(number) - self._mean).T @ part for number, part in enumerate(parts))
        moments = self._axes.T @ moments
        stride = len(self._blocks)
        sample = self._rotated(self._lifted(0) if stride == 1 else self._lift(self._sample))
        shrinkages = 1 / (self._values + PENALTIES.to(self._dtype)[:, None] * self._values.mean() + 1e-12)
        some = slice(None, None, 1 + targets.shape[1] // MOST_COMPARED)
        errors = self._residuals(sample, centred[::stride, some], moments[:, some], shrinkages).square().sum((1, 2))
        best = shrinkages[errors.argmin(), None]
        residuals = []
        for number, part in enumerate(parts):
            rotated = sample if stride == 1 else self._rotated(self._lifted(number))
            residuals.append(self._residuals(rotated, part, moments, best)[0])
        return targets - torch.cat(residuals).float().numpy()

    def _rotated(self, features: Tensor) -> Tensor:
        return (features - self._mean) @ self._axes

    def _residuals(self, rotated: Tensor, targets: Tensor, moments: Tensor, shrinkages: Tensor) -> Tensor:
        """For each penalty, the residuals of the full fit, divided by one minus each example's leverage."""
        leverages = shrinkages @ rotated.square().T + 1 / sum(map(len, self._blocks))
        fitted = rotated @ (shrinkages[:, :, None] * moments)
        return (targets - fitted) / (1 - leverages).clamp_min(100 * torch.finfo(self._dtype).eps)[:, :, None]


class LeftOutKernelRidge:
    """Left-out predictions of any targets under a whole ``gram`` matrix (N, N), which is overwritten."""

    def __init__(self, gram: Tensor, penalty: float) -> None:
        gram += 1  # the intercept
        gram.diagonal().add_(penalty)
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))

    def __call__(self, targets: np.ndarray) -> np.ndarray:
        weights = self._inverse @ torch.from_numpy(targets).float()
        return targets - (weights / self._inverse.diagonal()[:, None]).numpy()


def radial_kernel(points: Tensor, landmarks: Tensor, width: float) -> Tensor:
    """The Gaussian kernel. ``width`` is a multiple of the mean squared distance between landmarks."""
    centre = landmarks.mean(0)
    typical = 2 * landmarks.var(0, correction=0).sum().clamp_min(1e-12)
    distances = torch.cdist(points - centre, landmarks - centre)
    return distances.square_().div_(-width * typical).clamp_min_(-30).exp_()


def radial_ridge(points: Tensor, width: float, landmarks: int = LANDMARKS) -> LeftOutRidge:
    """Ridge regression under `radial_kernel`, by Nyström's method."""
    order = np.random.default_rng(0).permutation(len(points))
    chosen = points[order[:landmarks]].float()
    among = radial_kernel(chosen, chosen, width).double()
    among.diagonal().add_(1e-3)
    root = torch.linalg.cholesky(among).float()

    def lift(block: Tensor) -> Tensor:
        similarities = radial_kernel(block.float(), chosen, width)
        return torch.linalg.solve_triangular(root.T, similarities, upper=True, left=False)

    return LeftOutRidge(points, lift)


def stacked(predictions: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """The blend of left-out ``predictions``, with no negative weight, that is nearest to ``targets`` (N, C)."""
    mean = targets.mean(0)
    rows = slice(None, None, 1 + targets.size // 10**6)
    columns = np.stack([(prediction[rows] - mean).ravel() for prediction in predictions], 1)
    weights, _ = nnls(columns.astype(float), (targets[rows] - mean).ravel())
    return mean + sum(weight * (prediction - mean) for weight, prediction in zip(weights, predictions, strict=True))


def explained_share(predictions: np.ndarray, targets: np.ndarray) -> float:
    """R²: the share of the variance of ``targets`` that ``predictions`` account for."""
    variance = np.square(targets - targets.mean(0)).sum()
    return float(1 - np.square(targets - predictions).sum() / variance) if variance else 0.0
