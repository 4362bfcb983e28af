"""Judges class labels, from class scores that never saw them.

An example's true class k has the probability ``q_k``, a softmax of its scores. Class k is labelled y at the rate
``T[k, y]``. So the label y has the likelihood ``Σ_k q_k T[k, y]``, and is right with the odds
``q_y T[y, y] / Σ_{k≠y} q_k T[k, y]``.

What tells the two apart is that a predictor's own errors thin out as it gets surer, and wrong labels do not. A
predictor that was trained on wrong labels is never very sure, so the candidates for q measure how sure it is partly by
rank.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit, gammaln, logit, logsumexp, ndtri, softmax
from scipy.stats import rankdata

from pathkernel.audit import verdict
from pathkernel.audit.mixture import NEARLY_CLEAN, NoisePosterior, Rows, sample_of
from pathkernel.audit.verdict import Verdict
from pathkernel.results.findings import ClassSummary, LabelSummary

SHARPNESSES = np.geomspace(0.3, 60, 20).tolist()
"""The candidates' log odds between the two likeliest classes, for an example of median sureness."""
WITHIN_CLASS = (0.0, 0.5, 1.0)
"""How far the candidates rank an example within its predicted class, and not among all."""
BY_RANK = 0.75
ROUNDS = 3
MOST_NOISE, MOST_CREDIBLE = 0.8, 0.68
"""On the grid, and in a result, as shares of the noise at which a label says nothing about the class."""
MUCH_NOISE, LEAST_PEAK = 0.12, 0.6
"""Above that share of wrong labels, the surest examples must be that far on the way from chance to certainty."""
STRONG = 0.82
"""An accuracy at which a wide range for the count is only the doubt of a small sample."""
MOST_FITTED = 20_000
MOST_SCORES = 300_000
FEWEST_IN_CLASS = 5
RARE = 0.12
"""As a share of the mean size of a class."""
LEAST_RECALL = 0.3
SIGNIFICANT, SUGGESTIVE = 3.0, 1.3
"""Standard errors by which a class's own examples score above the others. Two classes must reach the first, and each
class that is judged the second."""


@dataclass(frozen=True)
class Beliefs:
    """Candidates for q. ``gaps`` (N, C) are scores less the best, in units of its lead over the second best."""

    gaps: np.ndarray
    offsets: np.ndarray
    sureness: dict[float, np.ndarray]

    @classmethod
    def of(cls, scores: np.ndarray, labels: np.ndarray) -> "Beliefs":
        second, best = np.partition(scores, -2, axis=1)[:, -2:].T
        lead = best - second + 1e-6
        predicted = scores.argmax(1)
        overall = half_normal_ranks(lead)
        within = np.empty_like(overall)
        for group in np.unique(predicted):
            within[predicted == group] = half_normal_ranks(lead[predicted == group])
        sureness = {}
        for mix in WITHIN_CLASS:
            blend = (overall ** (1 - mix) * within**mix) ** BY_RANK * lead ** (1 - BY_RANK)
            sureness[mix] = (blend / np.median(blend)).astype(np.float32)
        gaps = (scores - best[:, None]) / lead[:, None]
        offsets = confusion_offsets(predicted, labels, within < np.median(within), scores.shape[1])
        return cls(gaps.astype(np.float32), offsets, sureness)

    def __call__(self, mix: float, sharpness: float, rows: Rows) -> np.ndarray:
        logits = sharpness * self.sureness[mix][rows, None] * self.gaps[rows] + self.offsets[rows]
        weights = np.exp(np.maximum(logits, -40))
        return weights / weights.sum(1, keepdims=True)


@dataclass(frozen=True)
class NoiseFit:
    """``joint`` (N, C) has each example's chances of each true class, given its label. ``rates`` (C, C) is T.

    ``peak`` is how sure the best candidate is of the surest examples.
    """

    posterior: NoisePosterior
    joint: np.ndarray
    rates: np.ndarray
    peak: float

    def is_credible(self, accuracy: float) -> bool:
        """Many wrong labels and a weak predictor look alike, unless some examples are plainly easy."""
        share, count = self.posterior.share, len(self.rates)
        if share > MOST_CREDIBLE * (1 - 1 / count):
            return False
        if share > MUCH_NOISE and self.peak - 1 / count < LEAST_PEAK * (1 - 1 / count):
            return False
        return accuracy >= STRONG or not verdict.is_ambiguous(self.posterior)


def judge_classes(scores: np.ndarray, labels: np.ndarray, trained: np.ndarray | None = None) -> Verdict:
    """Gives each label the probability that it is wrong.

    Args:
        scores: (N, C) estimates of each class's probability, each made without that example's label.
        labels: (N,) class indices. Each of the C classes occurs.
        trained: (N, C) logits of a model that did train on the labels. They refine the order of the examples, and
            have no say in how many are wrong.
    """
    others = scores.copy()
    others[np.arange(len(labels)), labels] = -np.inf
    doubts = others.max(1) - scores[np.arange(len(labels)), labels] if scores.shape[1] > 1 else np.zeros(len(labels))
    found = judge(scores, labels, doubts, trained)
    rivals = np.where(found.suggested == labels, others.argmax(1), found.suggested)
    return dataclasses.replace(found, rivals=rivals)


def judge(scores: np.ndarray, labels: np.ndarray, doubts: np.ndarray, trained: np.ndarray | None) -> Verdict:
    judged = predictable_classes(scores, labels)
    summary = summarised(scores, labels, judged)
    if len(labels) < verdict.FEWEST_EXAMPLES or scores.shape[1] < 2:
        return verdict.undecided(doubts, labels, summary, verdict.TOO_FEW)
    if judged.sum() < 2:
        sizes = np.bincount(labels)
        rare = np.sum(sizes >= RARE * sizes.mean()) < 2
        return verdict.undecided(doubts, labels, summary, verdict.TOO_RARE if rare else verdict.UNPREDICTABLE)

    kept = judged[labels]
    places = np.flatnonzero(judged)
    own = np.searchsorted(places, labels[kept])
    fit = fit_noise(scores[kept][:, judged], own)
    posterior = fit.posterior
    if not fit.is_credible(summary.accuracy or 0):
        if trained is not None:
            doubts = reordered(doubts, trained, labels, np.ones((len(judged), len(judged))))
        return verdict.undecided(doubts, labels, summary, verdict.AMBIGUOUS)

    odds = posterior.log_odds() + 1e-3 * doubts[kept]  # which parts the ties at either end
    if trained is not None:
        odds = reordered(odds, trained[kept][:, judged], own, fit.rates)
    # An example of a class that cannot be judged is as doubtful as any that has not been looked at.
    log_odds = np.full(len(labels), logit(min(posterior.share, 10 * NEARLY_CLEAN)))
    log_odds[kept] = odds
    suggested = labels.copy()
    suggested[kept] = places[likeliest(fit.joint, own, odds)]
    wrong_by_class = np.bincount(labels, expit(log_odds))
    classes = [
        dataclasses.replace(each, expected=float(count)) if each.judged else each
        for each, count in zip(summary.classes, wrong_by_class, strict=True)
    ]
    found = verdict.concluded(posterior, log_odds, suggested, dataclasses.replace(summary, classes=classes))
    return dataclasses.replace(found, unjudged=~kept)


def fit_noise(scores: np.ndarray, labels: np.ndarray) -> NoiseFit:
    """The pattern of mistakes starts from the surer half of the examples, and is refined by EM."""
    count = scores.shape[1]
    beliefs = Beliefs.of(scores, labels)
    settings = [(mix, sharpness) for mix in WITHIN_CLASS for sharpness in SHARPNESSES]
    rows = sample_of(len(labels), min(MOST_FITTED, max(2000, MOST_SCORES // count)))
    sure = beliefs.sureness[1.0] >= 1
    counts = pair_counts(scores.argmax(1)[sure], labels[sure], count)
    for _ in range(ROUNDS):
        pattern = mistake_pattern(counts)
        exposure = pattern.sum(1)
        sources = pattern.T.astype(np.float32)
        candidates = [partial(likelihoods, partial(beliefs, *setting), labels, sources) for setting in settings]
        most = (1 - 1 / count) * min(MOST_NOISE, 0.95 / exposure.max())
        posterior = NoisePosterior.fit(candidates, exposure[labels], most=most, rows=rows)
        rates = posterior.share * pattern + np.diag(1 - posterior.share * exposure)
        belief = beliefs(*settings[posterior.best], slice(None))
        joint = belief * rates.T[labels]
        joint /= joint.sum(1, keepdims=True)
        counts = np.stack([np.bincount(labels, column, count) for column in joint.T])
    return NoiseFit(posterior, joint, rates, float(np.quantile(belief.max(1), 0.85)))


def likelihoods(belief: partial, labels: np.ndarray, sources: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    chances, given = belief(rows), labels[rows]
    right = chances[np.arange(len(given)), given]
    wrong = np.einsum("nk,nk->n", chances, sources[given])
    return right.astype(float), wrong.astype(float)


def half_normal_ranks(values: np.ndarray) -> np.ndarray:
    return ndtri(0.5 + 0.5 * rankdata(values) / (len(values) + 1))


def pair_counts(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(first * count + second, minlength=count**2).reshape(count, count)


def confusion_offsets(predicted: np.ndarray, labels: np.ndarray, unsure: np.ndarray, count: int) -> np.ndarray:
    """Logits (N, C) for which classes the predictor mistakes for which, counted on the other ``unsure`` examples.

    Without them, its habit of confusing two similar classes would be put down to the labels.
    """
    every = np.arange(len(labels))
    counts = pair_counts(predicted[unsure], labels[unsure], count).astype(np.float32)[predicted] + 1
    counts[every, labels] -= unsure
    counts[every, predicted] = 0
    counts[every, predicted] = counts.max(1)
    return np.log(counts / counts.max(1, keepdims=True))


def mistake_pattern(counts: np.ndarray) -> np.ndarray:
    """How often each class is given each other label, relative to the overall share of wrong labels.

    Each of the ``counts`` (C, C) of mistakes is Poisson, with a rate from one gamma distribution whose shape is fitted.
    So mistakes that look uniform get one common rate, and mistakes that cluster in a few pairs get their own.
    """
    mistakes = ~np.eye(len(counts), dtype=bool)
    sizes = counts.sum(1, keepdims=True) + 1e-9
    seen = np.broadcast_to(sizes, counts.shape)
    mean = (counts[mistakes].sum() + 0.5) / seen[mistakes].sum()
    found, expected = counts[mistakes], mean * seen[mistakes]

    def evidence(shape: float) -> float:
        total = shape + expected
        return np.sum(gammaln(found + shape) - gammaln(shape) + shape * np.log(shape / total) - found * np.log(total))

    shape = max(np.geomspace(0.3, 1000, 17), key=evidence)
    rates = mistakes * (counts + shape) / (sizes + shape / mean)
    return rates * sizes.sum() / (rates * sizes).sum()


def predictable_classes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each class has enough examples, and they score clearly higher for it than others do (Mann-Whitney)."""
    total = len(labels)
    sizes = np.bincount(labels)
    rank_sums = np.array([rankdata(column)[labels == index].sum() for index, column in enumerate(scores.T)])
    excess = rank_sums - sizes * (total + 1) / 2
    error = np.sqrt(sizes * (total - sizes) * (total + 1) / 12)
    # The examples of a rare class that is seldom predicted all look like mistakes.
    recalls = np.bincount(labels, scores.argmax(1) == labels) / sizes
    overlooked = (sizes < RARE * sizes.mean()) & (recalls < LEAST_RECALL)
    usable = (sizes >= FEWEST_IN_CLASS) & ~overlooked & (excess > SUGGESTIVE * error)
    return usable & (np.sum(usable & (excess > SIGNIFICANT * error)) >= 2)


def summarised(scores: np.ndarray, labels: np.ndarray, judged: np.ndarray) -> LabelSummary:
    sizes = np.bincount(labels)
    hits = np.bincount(labels, scores.argmax(1) == labels)
    classes = [
        ClassSummary(index, int(sizes[index]), float(hits[index] / sizes[index]), bool(judged[index]))
        for index in range(len(sizes))
    ]
    accuracy, baseline = hits.sum() / len(labels), sizes.max() / len(labels)
    return LabelSummary(len(labels), accuracy=float(accuracy), baseline_accuracy=float(baseline), classes=classes)


def reordered(log_odds: np.ndarray, logits: np.ndarray, labels: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The same ``log_odds``, dealt out in an order in which a trained model's ``logits`` have a third of the say."""
    own = labels[:, None] == np.arange(logits.shape[1])
    for _ in range(5):  # undoes class weights and resampling
        logits = logits + np.log(own.mean(0) / (softmax(logits, 1).mean(0) + 1e-12))
    joint = logits + np.log(rates.T[labels])
    opinion = logsumexp(np.where(own, -np.inf, joint), 1) - joint[own]
    # Far from 0, log odds reflect the form of the candidates more than the data.
    bounded = np.arcsinh(log_odds / 10)
    agreement = np.corrcoef(rankdata(opinion), rankdata(log_odds))[0, 1] if np.ptp(opinion) and np.ptp(bounded) else 0
    if agreement < 0.5:  # a model that has hardly been trained
        return log_odds
    blend = 2 * bounded / bounded.std() + opinion / opinion.std()
    return np.sort(log_odds)[blend.argsort().argsort()]


def likeliest(joint: np.ndarray, labels: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Each label, unless one other class is likelier than it."""
    others = joint.copy()
    others[np.arange(len(labels)), labels] = 0
    rival_share = others.max(1) / others.sum(1)
    return np.where(log_odds + np.log(rival_share) > 0, others.argmax(1), labels)
