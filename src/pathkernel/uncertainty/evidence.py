"""The searches, each over one number, that set priors and noise."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from pathkernel.uncertainty.predictions import Prediction

SMALLEST_RIDGE = 1e-12
"""As a share of a matrix's size. Below it, float64 solves return rounding."""


@dataclass(frozen=True)
class LinearEvidence:
    """A network as a linear model, in the eigenbasis of its curvature."""

    values: Tensor  # eigenvalues λ at unit noise
    energies: Tensor  # λ (v · weights)²
    mean_square: float  # of the weights
    observations: int

    def fit(self, *, precision: float | None, noise: float | None) -> tuple[float, float]:
        """The prior's precision α and the ridge ``α · noise``, at the evidence's fixed point (MacKay 1992).

        With γ the number of directions that the data determines, ``α = γ / |θ|²`` and ``noise = 1 / (1 - γ / N)``, in
        units of the mean squared residual. θ is the part of the weights that the data determines. The rest is left
        over from initialisation, and counting it makes error bars too wide.
        """
        narrowest = 1 / (self.mean_square or 1.0)  # a prior is never narrower than the weights are

        def best_precision(ridge: float) -> tuple[float, float]:
            shares = self.values / (self.values + ridge)
            determined, norm = float(shares.sum()), float((shares * self.energies / (self.values + ridge)).sum())
            return precision or (min(determined / norm, narrowest) if norm > 0 else narrowest), determined

        def excess(log_ridge: float) -> float:
            alpha, determined = best_precision(math.exp(log_ridge))
            implied = math.exp(log_ridge) / alpha
            return implied * (1 - determined / self.observations) - 1 if noise is None else implied - noise

        widest = (precision or narrowest) * (1.0 if noise is None else noise)
        floor = SMALLEST_RIDGE * (float(self.values.max()) or widest or 1.0)
        ceiling = 2 * max(widest, floor, float(self.values.sum()) / self.observations if noise is None else 0)
        ridge = math.exp(_largest_root(excess, math.log(floor), math.log(2 * ceiling)))
        return best_precision(ridge)[0], ridge


@dataclass(frozen=True)
class Spectrum:
    """Targets ``(N, outputs)`` in the eigenbasis of a Gram matrix K, for the model ``scale · (K + ridge)``."""

    values: Tensor
    energies: Tensor  # the targets' squares along each eigenvector, summed over outputs
    examples: int
    outputs: int
    floor: float  # the smallest ridge
    missed_energy: float = 0.0  # what inducing points leave out, of the targets
    missed_trace: float = 0.0  # and of K

    def fit(self, *, scale: float | None, noise: float | None) -> tuple[float, float]:
        """The scale and the ridge with the greatest evidence. ``noise`` is a variance."""
        if noise == 0:  # such a model says nothing about targets outside the span of K
            kept = self.values > 10 * self.floor
            quadratic = float((self.energies[kept] / self.values[kept]).mean()) / self.outputs if kept.any() else 0.0
            return scale or max(quadratic, SMALLEST_RIDGE), self.floor
        if noise is None:
            ridge = minimise(lambda ridge: self._cost(scale or self._best_scale(ridge), ridge), self.floor, 1e6)
            return scale or self._best_scale(ridge), ridge
        scale = scale or minimise(lambda scale: self._cost(scale, max(noise / scale, self.floor)), 1e-8, 1e12)
        return scale, max(noise / scale, self.floor)

    def _quadratic(self, ridge: float) -> float:
        return (float((self.energies / (self.values + ridge)).sum()) + self.missed_energy / ridge) / self.outputs

    def _best_scale(self, ridge: float) -> float:
        return max(self._quadratic(ridge) / self.examples, SMALLEST_RIDGE)

    def _cost(self, scale: float, ridge: float) -> float:
        """Minus twice the log evidence of one output, up to a constant. With inducing points, Titsias's bound on it."""
        volume = float(torch.log1p(self.values / ridge).sum()) + self.examples * math.log(scale * ridge)
        return volume + self._quadratic(ridge) / scale + self.missed_trace / ridge


def minimise(cost: Callable[[float], float], low: float, high: float) -> float:
    """The positive number with the least cost. A grid comes first, because the evidence can have several peaks."""
    grid = np.linspace(math.log(low), math.log(high), 100)
    best = int(np.argmin([cost(math.exp(point)) for point in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    return math.exp(minimize_scalar(lambda point: cost(math.exp(point)), bounds=bounds, method="bounded").x)


def held_out_factor(predictions: Callable[[float], Iterable[tuple[Prediction, Tensor]]]) -> float:
    """The factor under which held-out targets are likeliest. ``predictions(factor)`` gives blocks and targets."""

    def cost(log_factor: float) -> float:
        fit = sum(float(block.log_prob(targets).sum()) for block, targets in predictions(math.exp(log_factor)))
        return log_factor**2 / 2 - fit  # without a prior, a few targets that are all right would mean certainty

    return math.exp(minimize_scalar(cost, bounds=(-6, 10), method="bounded", options={"xatol": 0.01}).x)


def _largest_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Of a function that is positive at ``high``; ``low`` if there is none above it."""
    while high > low:
        lower = max(high - 2, low)
        if function(lower) < 0:
            return brentq(function, lower, high, xtol=1e-10)
        high = lower
    return low
