"""How far off a regressor's predictions are, as held-out rows show it, across the range of the predictions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from pathkernel.sklearn.validation import best_between

ROWS_FOR_KNOT = 100
MOST_KNOTS = 8
LEVELS = np.array([0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995])
TRUSTED_TAIL = 3
"""Rows beyond a quantile, for which it counts as much as the normal distribution's."""


@dataclass(frozen=True)
class ErrorModel:
    """The variance of an error is ``size(prediction)² · (noise + spread · leverage)``.

    ``size`` runs through ``sizes`` at the ``knots``. Errors can be skewed and have heavy tails, so each knot also has
    the ``quantiles`` of the errors around it, in standard deviations. Without knots, errors are normal and of one size.
    """

    noise: float
    spread: float
    knots: list[float]
    sizes: list[float]
    quantiles: list[list[float]]

    @classmethod
    def fit(cls, predicted: np.ndarray, residuals: np.ndarray, leverages: np.ndarray) -> Self:
        count = min(MOST_KNOTS, 1 + len(predicted) // ROWS_FOR_KNOT)
        ranks = predicted.argsort().argsort() / max(len(predicted) - 1, 1)
        # Each row counts towards the two knots beside it.
        shares = np.maximum(0, 1 - abs(ranks * (count - 1) - np.arange(count)[:, None]))
        shares /= shares.sum(1, keepdims=True)
        knots = shares @ predicted + 1e-9 * np.arange(count)
        sizes = np.sqrt(shares @ residuals**2) + 1e-6
        unscaled = cls(1.0, 0.0, knots.tolist(), sizes.tolist(), [])
        noise, spread = variance_terms(residuals / unscaled.size(predicted), leverages)
        errors = residuals / unscaled.size(predicted) / np.sqrt(noise + spread * leverages)
        return cls(noise, spread, knots.tolist(), sizes.tolist(), [quantiles_of(errors, share) for share in shares])

    def size(self, predicted: np.ndarray) -> np.ndarray:
        """Above the last knot, a size that was growing goes on growing."""
        if len(self.knots) < 2:
            return np.full(len(predicted), self.sizes[0] if self.sizes else 1.0)
        slope = max(0, (self.sizes[-1] - self.sizes[0]) / (self.knots[-1] - self.knots[0]))
        return np.interp(predicted, self.knots, self.sizes) + slope * np.maximum(0, predicted - self.knots[-1])

    def deviation(self, predicted: np.ndarray, leverages: np.ndarray) -> np.ndarray:
        return self.size(predicted) * np.sqrt(self.noise + self.spread * leverages)

    def bounds(self, predicted: np.ndarray, deviations: np.ndarray, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        tail = (1 - coverage) / 2
        low, high = (predicted + deviations * self.quantile(predicted, level) for level in (tail, 1 - tail))
        return np.minimum(low, predicted), np.maximum(high, predicted)

    def quantile(self, predicted: np.ndarray, level: float) -> np.ndarray:
        """In standard deviations."""
        if not self.quantiles:
            return np.full(len(predicted), ndtri(level))
        beyond = ndtri(level) / ndtri(np.clip(level, LEVELS[0], LEVELS[-1])) if level != 0.5 else 1
        at_knots = [beyond * np.interp(ndtri(level), ndtri(LEVELS), quantiles) for quantiles in self.quantiles]
        return np.interp(predicted, self.knots, at_knots)


def quantiles_of(errors: np.ndarray, shares: np.ndarray) -> list[float]:
    """At `LEVELS`, for rows weighted by ``shares``. Where few rows lie beyond one, it leans on the normal's."""
    order = errors.argsort()
    rows = 1 / np.sum(shares**2)
    below = np.cumsum(shares[order]) - shares[order] / 2
    measured = np.interp(LEVELS, (below * rows + 0.5) / (rows + 1), errors[order])
    tail = rows * np.minimum(LEVELS, 1 - LEVELS)
    trust = tail / (tail + TRUSTED_TAIL)
    return np.sort(trust * measured + (1 - trust) * ndtri(LEVELS)).tolist()


def variance_terms(residuals: np.ndarray, leverages: np.ndarray) -> tuple[float, float]:
    """The a and b for which ``N(0, a + b * leverages)`` makes held-out ``residuals`` likeliest."""
    typical, squares = leverages.mean() or 1.0, residuals**2 + 1e-12

    def terms(share: float) -> tuple[float, float]:
        size = float(np.mean(squares / (1 - share + share * leverages / typical)))
        return size * (1 - share), size * share / float(typical)

    def error(share: float) -> float:
        noise, factor = terms(share)
        return float(np.log(noise + factor * leverages).mean())

    # Some share stays with the posterior, so that error bars always widen away from the data.
    return terms(best_between(error, 0.01, 0.99))
