"""Judges numeric labels by their left-out residuals, and any other labels by their losses."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import stats
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, gammaln

from pathkernel.audit import verdict
from pathkernel.audit.mixture import NoisePosterior, Rows, sample_of
from pathkernel.audit.ridge import explained_share, radial_ridge, stacked
from pathkernel.audit.verdict import Verdict
from pathkernel.results.findings import LabelSummary

SPREADS = np.geomspace(0.4, 1.6, 16).tolist()
"""The candidates' scales for right values, as multiples of a robust estimate."""
FREEDOMS = (3.0, 5.0, 10.0, 30.0)
"""Their degrees of freedom. Right values can have heavy tails."""
SWAPPED = (0.05, 0.5, 0.95)
"""Their shares of wrong values that belong to another row. The rest are far off."""
MOST_WRONG, MOST_CREDIBLE = 0.45, 0.38
MOST_FITTED = 5000
LEAST_EXPLAINED = 0.05

Predictor = Callable[[np.ndarray], np.ndarray]
"""From targets (N, C), predictions of each row that were made without its own target."""


def judge_values(predict: Predictor, values: np.ndarray) -> Verdict:
    """Gives each of the ``values`` (N,) the probability that it is wrong.

    A right value is its prediction plus an error from Student's t, whose scale varies from example to example. A first
    pass finds the values that would mislead the predictor, and a second predicts without them.
    """
    if len(values) < verdict.FEWEST_EXAMPLES or not np.ptp(values):
        return verdict.undecided(np.zeros(len(values)), values, LabelSummary(len(values)), verdict.TOO_FEW)
    targets, restore = standardised(values)
    low, high = np.quantile(targets, [0.02, 0.98])
    bounded = targets.clip(low - 2, high + 2)
    predicted = predict(bounded[:, None])[:, 0]
    wrong = expit(fit_values(targets, predicted, spread_of(bounded, predicted, None)).log_odds())

    cleaned = np.where(wrong > 0.5, predicted, bounded)
    predicted = predict(cleaned[:, None])[:, 0]
    spread = spread_of(bounded, predicted, predict)
    posterior = fit_values(targets, predicted, spread)

    suggested = restore(predicted)
    explained = explained_share(predicted, bounded)
    summary = LabelSummary(len(values), r2=explained, typical_error=float(np.median(abs(values - suggested))))
    doubts = abs(targets - predicted) / spread
    if explained < max(LEAST_EXPLAINED, 10 / len(values)):
        return verdict.undecided(doubts, suggested, summary, verdict.UNPREDICTABLE)
    if verdict.is_ambiguous(posterior) or posterior.share > MOST_CREDIBLE:
        return verdict.undecided(doubts, suggested, summary, verdict.AMBIGUOUS)
    return verdict.concluded(posterior, posterior.log_odds(), suggested, summary)


def standardised(values: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """``values`` with a spread of about 1, and the way back. Positive ones with a long tail become logarithms."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    logarithmic = low > 1e-5 * high > 0 and high - middle > 1.5 * (middle - low)
    # The inverse hyperbolic sine is a logarithm that also takes zeros and stray negative values.
    unit = low / 2
    even = np.arcsinh(values / unit) if logarithmic else values
    centre = np.median(even)
    scale = np.ptp(np.quantile(even, [0.1, 0.9])) / 2.56 or even.std()

    def restore(targets: np.ndarray) -> np.ndarray:
        even = centre + scale * targets.astype(float)
        return unit * np.sinh(even) if logarithmic else even

    return (even - centre) / scale, restore


def spread_of(targets: np.ndarray, predicted: np.ndarray, predict: Predictor | None) -> np.ndarray:
    """Each example's scale of error, from its prediction's rank and, with ``predict``, from its inputs too."""
    errors = abs(targets - predicted)
    sizes = np.sqrt(np.minimum(errors, np.quantile(errors, 0.95)))[:, None]  # wrong values hardly move a mean of roots
    places = np.stack([3 * stats.rankdata(predicted) / len(predicted), predicted], 1)
    guesses = [radial_ridge(torch.from_numpy(places), width=1, landmarks=30)(sizes)]
    if predict is not None:
        guesses.append(predict(sizes))
    shape = np.maximum(stacked(guesses, sizes)[:, 0], 0.5 * sizes.mean()) ** 2 + 1e-12
    return np.hypot(shape * 1.4826 * np.median(errors / shape), resolution_of(targets) / 2) + 1e-3


def resolution_of(targets: np.ndarray) -> np.ndarray:
    """For each target, the gap to the next one, where both repeat. No count is predicted more finely than that."""
    distinct, counts = np.unique(targets, return_counts=True)
    common = distinct[counts >= max(3, 0.01 * len(targets))]
    if len(common) < 2 or np.isin(targets, common).mean() < 0.5:
        return np.zeros(len(targets))
    return np.interp(targets, common, np.gradient(common))


def fit_values(targets: np.ndarray, predicted: np.ndarray, spread: np.ndarray) -> NoisePosterior:
    residuals = targets - predicted
    # Errors can be skewed, so each side of their median has its own scale.
    low, middle, high = np.quantile(residuals / spread, [0.12, 0.5, 0.88])
    skew = np.clip((high - middle + 0.1) / (middle - low + 0.1), 1 / 3, 3)
    residuals = residuals - middle * spread
    spread = spread * np.where(residuals > 0, 2 * skew, 2) / (1 + skew)
    swapped = density_of(targets)
    astray = density_astray(residuals, spread)

    def likelihoods(scale: float, freedom: float, share: float, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        right = student(residuals[rows], scale * spread[rows], freedom)
        return right, share * swapped[rows] + (1 - share) * astray[rows]

    settings = [(scale, freedom, share) for scale in SPREADS for freedom in FREEDOMS for share in SWAPPED]
    candidates = [partial(likelihoods, *setting) for setting in settings]
    return NoisePosterior.fit(
        candidates, np.ones(len(targets)), most=MOST_WRONG, rows=sample_of(len(targets), MOST_FITTED)
    )


def density_astray(residuals: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The density of the residuals of wrong values. Their logarithms are like those of the plainly wrong ones."""
    plain = abs(residuals[abs(residuals) > 4 * spread])
    logarithms = np.log([*plain, 1, 2, 4])  # what is assumed while there are none
    likely = stats.lognorm.pdf(abs(residuals), s=max(logarithms.std(), 0.4), scale=np.exp(logarithms.mean()))
    return 0.475 * likely + 0.05 * student(residuals, 4.0, 1.0)


def student(values: np.ndarray, scale: np.ndarray | float, freedom: float) -> np.ndarray:
    """The density of Student's t. SciPy's spends most of its time on checking arguments."""
    peak = np.exp(gammaln((freedom + 1) / 2) - gammaln(freedom / 2)) / np.sqrt(np.pi * freedom)
    return peak / scale * (1 + np.square(values / scale) / freedom) ** (-(freedom + 1) / 2)


def density_of(targets: np.ndarray) -> np.ndarray:
    """The density of standardised ``targets``, at each of them. It is too smooth to gain from repeated values."""
    counts, edges = np.histogram(targets, bins=200, range=(-10, 10))
    smooth = gaussian_filter1d(counts / (0.1 * len(targets)), sigma=6)
    return np.interp(targets, edges[1:] - 0.05, smooth, left=0, right=0)


def judge_losses(sizes: np.ndarray) -> Verdict:
    """The probability that each example belongs to a group of unusually high losses.

    ``sizes`` (N,) grow with the loss, like the size of a residual. Only those above the median tell about that group.
    """
    summary, nothing = LabelSummary(len(sizes)), np.full(len(sizes), None)
    excess = sizes - np.median(sizes)
    high = excess > 0
    if high.sum() < verdict.FEWEST_EXAMPLES / 2:
        return verdict.undecided(sizes, nothing, summary, verdict.TOO_FEW)
    excess = excess / max(1.4826 * np.median(excess[high]), 0.05 * np.median(sizes))
    above = excess[high]

    def likelihoods(scale: float, freedom: float, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        wrong = stats.lognorm.pdf(above[rows], s=0.7, scale=8 * scale)
        return 2 * student(above[rows], scale, freedom), wrong + 1e-3 * student(above[rows], 8 * scale, 1.0)

    candidates = [partial(likelihoods, scale, freedom) for scale in SPREADS for freedom in FREEDOMS[1:]]
    posterior = NoisePosterior.fit(candidates, np.ones(len(above)), most=0.6, rows=sample_of(len(above), MOST_FITTED))
    log_odds = np.empty(len(sizes))
    log_odds[high] = np.sort(posterior.log_odds())[above.argsort().argsort()]
    log_odds[~high] = log_odds[high].min() + excess[~high]
    return verdict.concluded(posterior, log_odds, nothing, summary)
