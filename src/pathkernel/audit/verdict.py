"""What an audit concludes about the labels, before it is tied to ids and examples."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit
from torch import Tensor

from pathkernel.audit.mixture import NEARLY_CLEAN, NoisePosterior, worth_checking
from pathkernel.audit.neighbours import contradicting
from pathkernel.results.audit import Audit
from pathkernel.results.findings import LabelSummary
from pathkernel.results.subject import Subject

FEWEST_EXAMPLES = 10
WIDEST_DOUBT = 0.15
"""Where clean labels and this share of wrong ones are both plausible, a weak predictor cannot judge."""

TOO_FEW = "there are too few examples, or only one class or value"
UNPREDICTABLE = "the inputs hardly predict them"
TOO_RARE = "all classes but one are rare, and seldom predicted"
AMBIGUOUS = "they are predicted too poorly to tell wrong labels from hard examples"


@dataclass(frozen=True)
class Verdict:
    """One item for each of N examples, and the summary.

    Attributes:
        log_odds: That the label is wrong.
        flagged: Whether it is worth checking.
        suggested: The likeliest class or value.
        summary: The count of wrong labels, and how well labels are predicted.
        rivals: For classes, the likeliest one other than the label.
        unjudged: Which examples are of a class that cannot be judged.
        evidence: The positions of similar examples that contradict the label.
    """

    log_odds: np.ndarray
    flagged: np.ndarray
    suggested: np.ndarray
    summary: LabelSummary
    rivals: np.ndarray | None = None
    unjudged: np.ndarray | None = None
    evidence: dict[int, list[int]] | None = None

    @property
    def probabilities(self) -> np.ndarray:
        """NaN where the audit cannot judge."""
        if self.summary.cannot_judge:
            return np.full(len(self.log_odds), np.nan)
        return expit(self.log_odds) if self.unjudged is None else np.where(self.unjudged, np.nan, expit(self.log_odds))

    def withdrawn(self, labels: np.ndarray, reason: str) -> Self:
        """Only the ranking is left, for a ``reason`` that the predictions could not show."""
        suggested = self.suggested if self.rivals is None else labels
        nothing = np.zeros(len(labels), bool)
        return replace(self, flagged=nothing, suggested=suggested, summary=self.summary.unjudged(reason))

    def with_evidence(self, points: Tensor, labels: np.ndarray) -> Self:
        """``points`` (N, D) say which examples are similar."""
        if self.rivals is None:
            labels = np.zeros(len(labels))
        wanted = labels if self.rivals is None else self.rivals
        return replace(self, evidence=contradicting(points, self.log_odds, self.flagged, labels, wanted))

    def named(self, names: list[Any]) -> Self:
        """With the ``names`` of the classes in place of their indices."""
        suggested = np.fromiter(names, object)[self.suggested]
        return replace(self, suggested=suggested, summary=self.summary.named(names))

    def among(self, judged: np.ndarray, labels: list[Any]) -> Self:
        """Spread over more examples, of which these are the ``judged``. The others are the least doubtful."""
        log_odds = np.full(len(judged), self.log_odds.min())
        flagged = np.zeros(len(judged), bool)
        suggested = np.fromiter(labels, object)
        log_odds[judged], flagged[judged], suggested[judged] = self.log_odds, self.flagged, self.suggested
        places = np.flatnonzero(judged)
        evidence = {int(places[row]): places[others].tolist() for row, others in (self.evidence or {}).items()}
        unjudged = ~judged
        unjudged[judged] = False if self.unjudged is None else self.unjudged
        return replace(
            self, log_odds=log_odds, flagged=flagged, suggested=suggested, evidence=evidence, unjudged=unjudged
        )

    def evidence_among(self, ids: list[Any]) -> list[tuple[Any, ...]]:
        found: list[tuple[Any, ...]] = [()] * len(ids)
        for row, others in (self.evidence or {}).items():
            found[row] = tuple(ids[other] for other in others)
        return found

    def as_audit(self, subject: Subject, method: str, labels: list[Any]) -> Audit:
        columns = {
            "label": labels,
            "suggested": self.suggested.tolist(),
            "score": self.log_odds,
            "flagged": self.flagged,
            "evidence": self.evidence_among(subject.examples.ids),
            "probability": self.probabilities,
        }
        return Audit.of(subject, columns, self.summary, method)


def is_ambiguous(posterior: NoisePosterior) -> bool:
    """Whether the data fits clean labels and very noisy ones alike."""
    return posterior.share_quantile(0.05) <= 2 * NEARLY_CLEAN and posterior.share_quantile(0.95) >= WIDEST_DOUBT


def concluded(posterior: NoisePosterior, log_odds: np.ndarray, suggested: np.ndarray, summary: LabelSummary) -> Verdict:
    probabilities = expit(log_odds)
    summary = summary.counted(float(probabilities.sum()), posterior.count_range(log_odds))
    return Verdict(log_odds, worth_checking(probabilities), suggested, summary)


def undecided(doubts: np.ndarray, suggested: np.ndarray, summary: LabelSummary, reason: str) -> Verdict:
    """Nothing is flagged, and the scores only keep the order of ``doubts``."""
    log_odds = logit(NEARLY_CLEAN) + doubts.argsort(kind="stable").argsort() / len(doubts)
    return Verdict(log_odds, np.zeros(len(doubts), bool), suggested, summary.unjudged(reason))
