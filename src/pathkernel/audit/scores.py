"""How doubtful each label is, and which to flag."""

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

SHARPNESS = 1.5  # a model that was trained on wrong labels is less sure of the true class than it should be
VOTE_WEIGHT = 0.3
LOSS_WEIGHT = 0.15
NEAR_FENCE, FAR_FENCE = 2.25, 3.0
VOTERS = 10
MOST_OUTVOTED = 20
LOSS_FENCE = 3.0
LOSS_WINDOW = 501


def class_doubts(logits: Tensor, labels: Tensor, votes: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, flags and suggested classes, each (N,).

    ``logits`` (N, C) are averages over training, ``votes`` (N, C) the shares of each label among an example's
    neighbours, and ``losses`` (N,) its mean recorded loss. The score is built on the log odds that a label y is wrong,
    ``log Σ_{k≠y} p_k T[k, y] − log p_y T[y, y]``, where T holds the rates at which class k is labelled y.
    """
    own = F.one_hot(labels, logits.shape[1]).bool()
    beliefs = logits + VOTE_WEIGHT * (votes + 0.1).log()
    joint = SHARPNESS * beliefs + mistake_rates(sure_counts(logits, labels, share=0.5)).log().T[labels]
    odds = joint.masked_fill(own, -torch.inf).logsumexp(1) - joint[own]
    # Recorded losses cover every step and every augmented view, where the logits cover a few checkpoints.
    scores = odds + LOSS_WEIGHT * odds.std(correction=0) * standardised(losses)
    count = max(wrong_count(logits, labels, own), outvoted_count(votes, labels, own))
    flagged = scores > scores.sort(descending=True).values[min(count, len(labels) - 1)]
    suggested = torch.where(flagged, joint.masked_fill(own, -torch.inf).argmax(1), beliefs.argmax(1))
    return scores, flagged, suggested


def standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) or 1)


def sure_counts(logits: Tensor, labels: Tensor, *, share: float) -> Tensor:
    """Counts (C, C) of predicted class by label, over the ``share`` of examples that the model is surest of."""
    classes = logits.shape[1]
    best, predicted = logits.topk(2)
    sure = (best[:, 0] - best[:, 1]).topk(int(share * len(labels))).indices
    return torch.bincount(predicted[sure, 0] * classes + labels[sure], minlength=classes**2).view(classes, classes)


def mistake_rates(counts: Tensor) -> Tensor:
    """How often each class is given each label, by empirical Bayes.

    Each count of mistakes is Poisson, with a rate from one gamma distribution whose shape is fitted. So mistakes that
    look uniform get one common rate, and mistakes that cluster in a few pairs of classes get their own.
    """
    wrong = ~torch.eye(len(counts), dtype=torch.bool)
    seen = counts.sum(1, keepdim=True).expand_as(counts).double()
    mean = (counts[wrong].sum() + 0.5) / (seen[wrong].sum() + len(counts))
    found, expected = counts[wrong], mean * seen[wrong]

    def evidence(shape: Tensor) -> float:
        total = shape + expected
        return float(
            ((found + shape).lgamma() - shape.lgamma() + shape * (shape / total).log() - found * total.log()).sum()
        )

    shape = max(torch.logspace(-1, 3, 17, dtype=torch.float64), key=evidence)
    rates = wrong * (counts + shape) / (seen + shape / mean)
    return (rates + torch.diag((1 - rates.sum(1)).clamp_min(0.05))).float()


def wrong_count(logits: Tensor, labels: Tensor, own: Tensor) -> int:
    """How many labels are wrong: the larger of two estimates, each near zero on clean data.

    The model's own errors thin out as it gets surer, and wrong labels do not. So the first is its rate of disagreement
    with the labels, extrapolated from the surest half and quarter of the examples to none.
    A model that memorises is unsure of exactly the wrong labels, but then their margins lie far outside the rest.
    """
    tables = (sure_counts(logits, labels, share=share) for share in (0.25, 0.5))
    quarter, half = ((counts.sum() - counts.trace()) / counts.sum().clamp_min(1) for counts in tables)
    disagreement = quarter - (half - quarter).clamp_min(0)
    margins = logits.masked_fill(own, -torch.inf).amax(1) - logits[own]
    # Wrong labels widen the upper side, so the spread is the lower side's: one standard deviation, if it is normal.
    low, middle = margins.quantile(torch.tensor([0.16, 0.5]))
    near, far = ((margins > (middle + k * (middle - low)).clamp_min(0)).sum() for k in (NEAR_FENCE, FAR_FENCE))
    # The tail of clean data crosses the near fence too, but little of it reaches the far one.
    return int(max(disagreement * len(labels), min(near, 3 * far)))


def outvoted_count(votes: Tensor, labels: Tensor, own: Tensor) -> int:
    """How many labels are wrong, where too few are for `wrong_count` to see, as in a small set that is soon memorised.

    It counts the examples whose neighbours mostly share another label. Classes that overlap have such examples too, but
    there about five have split neighbours for each whose neighbours are all but unanimous. Only the excess is trusted.
    """
    heard = labels.bincount()[labels] > VOTERS  # a smaller class is outvoted whatever its labels
    support, rival = votes[own][heard], votes.masked_fill(own, 0).amax(1)[heard]
    excess = (rival > 0.85).sum() - ((support > 0.25) & (support < 0.65)).sum() // 5
    return min(int((rival > 0.65).sum()), 2 * int(excess), MOST_OUTVOTED)


def loss_doubts(columns: Tensor, losses: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Scores and flags, each (``size``,), for any loss: from the example and the loss of each visit, in order of time.

    The root of a loss's excess over the smallest is like the size of a residual. Each is divided by the median of its
    time, so that all epochs count alike. An example's mean of those is scored so that the median is 0 and the 85th
    percentile is 1, which widens with the tail that clean data has.
    """
    roots = (losses.double() - losses.min()).sqrt()
    typical = torch.tensor(pd.Series(roots.numpy()).rolling(LOSS_WINDOW, min_periods=1, center=True).median().values)
    # A model that fits to rounding error would otherwise have its rounding errors ranked.
    relative = mean_by(columns, roots / (typical + 1e-3 * roots.mean()).clamp_min(1e-300), size)
    excess = relative - relative.median()
    scores = excess / excess.quantile(0.85).clamp_min(0.05)
    return scores, scores > LOSS_FENCE


def mean_by(columns: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_reduce(0, columns, values, "mean", include_self=False)
