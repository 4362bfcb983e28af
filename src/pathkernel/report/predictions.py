"""One prediction and its reasons, in sentences for a reader who has never heard of log-odds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy.special import expit

from pathkernel.report.content import Entry
from pathkernel.report.words import called, count, in_a_list, number, shortened

NAMED_REASONS = 3
MOST_DECIMALS = 4
MOST_EXTRA_DIGITS = 3
SLIGHT_LOG_ODDS = 0.1  # from 85% to 83.7%
SLIGHT_SHARE = 0.02  # of a number's 90% interval


def percent(probability: float, extra: int = 0) -> str:
    """With as many decimals as it takes to show what is missing from 100%, and ``extra`` ones.

    >>> percent(0.5), percent(0.946), percent(0.99834), percent(1.0)
    ('50.0%', '94.6%', '99.83%', 'over 99.9999%')
    """
    missing = 100 * (1 - probability)
    if missing < 10**-MOST_DECIMALS:
        return f"over {100 - 10**-MOST_DECIMALS}%"
    decimals = min(max(1, 1 - math.floor(math.log10(missing))), MOST_DECIMALS) + extra
    return f"{probability:.{decimals}%}"


@dataclass(frozen=True)
class PredictedRow:
    """What a model said about one row.

    Attributes:
        name: The row's number, or its file.
        target: The column that is predicted, if the data has columns.
        value: The predicted class or number.
        probability: That of the class; None for a number.
        interval: For a number, the range that holds the truth nine times in ten.
        label: The row's own label, if it has one.
        unfamiliar: Why the row is unlike the training data, if it is.
        twin: The training example that is the same as the row, if there is one.
        extra: How many digits outcomes get beyond the usual.
    """

    name: Any
    target: str | None
    value: Any
    probability: float | None
    interval: tuple[float, float] | None
    label: str | None
    unfamiliar: str
    twin: Entry | None = None
    extra: int = 0

    def resolving(self, before: float, outputs: Sequence[float]) -> "PredictedRow":
        """With enough digits that none of the ``outputs`` looks the same as the one ``before``."""
        for extra in range(MOST_EXTRA_DIGITS):
            row = replace(self, extra=extra)
            if row.outcome(before) not in map(row.outcome, outputs):
                return row
        return replace(self, extra=MOST_EXTRA_DIGITS)

    def outcome(self, output: float) -> str:
        """The explained number as a reader knows it: a probability, and not its log-odds."""
        return number(output, 4 + self.extra) if self.probability is None else percent(expit(output), self.extra)

    def opening(self, reasons: Sequence[Entry], change: float, source: str) -> str:
        """What was predicted, how surely, what the label is, and why.

        ``change`` is what dropping all ``reasons`` did to the output, and ``source`` names the training data.
        """
        why = main_reasons(reasons[:NAMED_REASONS], source)
        if reasons and self._is_slight(change):
            why += " Even so, the prediction rests on many examples, and dropping these hardly changes it."
        return " ".join([self._claim(), *self.remarks(), why])

    def _is_slight(self, change: float) -> bool:
        if self.interval is None:
            return abs(change) < SLIGHT_LOG_ODDS
        low, high = self.interval
        return abs(change) < SLIGHT_SHARE * (high - low)

    def remarks(self) -> list[str]:
        """On the row's own label, and on whether the model has seen its like."""
        remarks = [] if self.label is None else [self._agreement()]
        if self.twin:
            twin = f"{called(self.twin.id, 'row')}, labelled {shortened(self.twin.view.label)}"
            doubt = ", which may be wrong" if self.twin.doubtful else ""
            remarks.append(f"The model was trained on this very example, as {twin}{doubt}.")
        if self.unfamiliar:
            remarks.append(f"It is unlike the training data, so take care: {self.unfamiliar}.")
        return remarks

    def what_if(self, reasons: int, before: float, after: float) -> str:
        """What really training again without all the listed reasons did."""
        if not reasons:
            return "Training again without the examples that contributed most did not weaken this prediction."
        listed = "the one listed here" if reasons == 1 else f"the {reasons:,} listed here"
        what = "the prediction" if self.probability is None else f"the probability of {shortened(self.value)}"
        sentence = f"Training again without {listed} took {what} from {self.outcome(before)} to {self.outcome(after)}."
        if self.probability is not None and after > 0:
            sentence += " The prediction stands, as other examples support it too."
        return sentence

    def _claim(self) -> str:
        subject = f"The model predicts that the {self.target or 'class'} of {called(self.name, 'row')} is"
        if self.probability is not None:
            return f"{subject} {shortened(self.value)}, with a probability of {percent(self.probability)}."
        assert self.interval is not None
        low, high = (number(bound, 4) for bound in self.interval)
        return f"{subject} {number(self.value, 4)}, and is 90% sure that it lies between {low} and {high}."

    def _agreement(self) -> str:
        if self.probability is None:
            return f"Its given value is {self.label}."
        if self.label == self.value:
            return "Its given label is the same."
        return f"But its given label is {shortened(self.label)}."


def main_reasons(reasons: Sequence[Entry], source: str) -> str:
    if not reasons:
        return f"No few examples of {source} stand out as the reason."
    names = in_a_list([called(entry.id, "row") for entry in reasons])
    labels = {entry.view.label for entry in reasons}
    sentence = f"The main {'reasons are' if reasons[1:] else 'reason is'} {names} of {source}"
    if len(labels) == 1:
        sentence += f", labelled {shortened(labels.pop())}"
    doubtful = [called(entry.id, "row") for entry in reasons if entry.doubtful]
    if doubtful:
        sentence += f". But {in_a_list(doubtful)} may be labelled wrongly"
    return f"{sentence}."


def agreement(predictions: Sequence[PredictedRow]) -> str:
    """The opening of a page with several predictions."""
    sentence = f"These {len(predictions):,} predictions are explained one by one."
    labelled = [each for each in predictions if each.label is not None and each.probability is not None]
    if not labelled:
        return sentence
    agreeing = sum(each.label == each.value for each in labelled)
    return f"{sentence} The model agrees with {agreeing:,} of {count(len(labelled), 'given label')}."
