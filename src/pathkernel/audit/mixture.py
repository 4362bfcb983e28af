"""The statistical model behind every audit: each label is either right, or wrong by accident.

A *candidate* says how likely each label is if it is right, and how likely if it is wrong. With a share ε of wrong
labels, the likelihood of a label is ``(1 − ε · exposure) · right + ε · wrong``. Candidates and shares lie on a grid, so
their posterior is exact, and each example's probability is an average over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

SHARES = np.concatenate([np.geomspace(2e-4, 0.04, 12), np.arange(0.05, 0.7, 0.0125)])
"""The grid of shares of wrong labels."""
NEARLY_CLEAN = 0.01
"""Half of the prior lies on shares of about this size or less. The other half is uniform."""
MOST_AVERAGED = 12
MISFIT = 0.12
"""The relative error of a count that is left when the data is plentiful, since no candidate is exactly true."""
LEAST_FLAGGED = 0.25
"""A label that is less likely to be wrong is never flagged."""
TINY = 1e-30

Rows = np.ndarray | slice
Candidate = Callable[[Rows], tuple[np.ndarray, np.ndarray]]
"""For some rows, the likelihood of each label if it is right, and if it is wrong."""


@dataclass(frozen=True)
class NoisePosterior:
    """``weights`` (candidates, shares) add up to 1. ``exposure`` (N,) is each label's relative risk of being spoilt."""

    candidates: Sequence[Candidate]
    shares: np.ndarray
    weights: np.ndarray
    exposure: np.ndarray

    @classmethod
    def fit(cls, candidates: Sequence[Candidate], exposure: np.ndarray, *, most: float, rows: Rows) -> "NoisePosterior":
        """Weighs the ``candidates``, and the shares up to ``most``, by the labels in ``rows``."""
        shares = SHARES[max(most, SHARES[1]) >= SHARES]
        density = np.exp(-shares / NEARLY_CLEAN) / NEARLY_CLEAN + 1 / most
        evidence = np.empty((len(candidates), len(shares)))
        for number, candidate in enumerate(candidates):
            right, wrong = candidate(rows)
            slope = (wrong - exposure[rows] * right).astype(np.float32)
            likelihoods = np.outer(shares.astype(np.float32), slope) + right.astype(np.float32)
            evidence[number] = np.log(np.maximum(likelihoods, TINY)).sum(1, dtype=float)
        weights = softmax(evidence + np.log(density * np.gradient(shares)))
        return cls(candidates, shares, weights, exposure)

    @property
    def best(self) -> int:
        return int(self.weights.sum(1).argmax())

    @property
    def share(self) -> float:
        return float(self.weights.sum(0) @ self.shares)

    def share_quantile(self, level: float) -> float:
        return float(self.shares[np.searchsorted(self.weights.sum(0).cumsum(), level)])

    def log_odds(self) -> np.ndarray:
        """For each label, the log odds that it is wrong."""
        chance_wrong, chance_right = np.zeros((2, len(self.exposure)))
        for number in np.argsort(-self.weights.sum(1))[:MOST_AVERAGED]:
            plausible = np.flatnonzero(self.weights[number] > 1e-3 * self.weights.max())
            if not len(plausible):
                continue
            right, wrong = self.candidates[number](slice(None))
            for share, weight in zip(self.shares[plausible], self.weights[number, plausible], strict=True):
                odds = (share * wrong + TINY) / ((1 - share * self.exposure) * right + TINY)
                chance_wrong += weight * odds / (1 + odds)
                chance_right += weight / (1 + odds)
        return np.log(chance_wrong) - np.log(chance_right)

    def count_range(self, log_odds: np.ndarray) -> tuple[int, int]:
        """A 90% interval for the number of wrong labels."""
        expected = expit(log_odds).sum()
        low = expected * self.share_quantile(0.05) / self.share
        high = expected * self.share_quantile(0.95) / self.share
        misfit = 1.645 * MISFIT * expected
        low = expected - np.hypot(expected - low, misfit)
        high = expected + np.hypot(high - expected, misfit)
        return max(0, int(low)), min(len(log_odds), int(np.ceil(high)))


def sample_of(count: int, most: int) -> Rows:
    """At most ``most`` of ``count`` rows, and the same ones each time."""
    return slice(None) if count <= most else np.random.default_rng(0).choice(count, most, replace=False)


def worth_checking(probabilities: np.ndarray) -> np.ndarray:
    """The set with the best expected F1, which weighs wrong labels that are missed against right ones checked in vain.

    >>> worth_checking(np.array([0.9, 0.05, 0.6, 0.1])).tolist()
    [True, False, True, False]
    """
    ranked = np.sort(probabilities)[::-1]
    expected_f1 = 2 * ranked.cumsum() / (np.arange(1, len(ranked) + 1) + ranked.sum())
    if np.prod(1 - ranked) > expected_f1.max():  # flagging nothing is exactly right if no label is wrong
        return np.zeros(len(ranked), bool)
    return probabilities >= max(ranked[expected_f1.argmax()], LEAST_FLAGGED)
