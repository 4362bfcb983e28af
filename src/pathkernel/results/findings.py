"""What an audit found about a data set as a whole, as plain data and in sentences."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from pathkernel.report import Finding
from pathkernel.report.words import count, number

NAMED_CLASSES = 5
MANY_WRONG = 0.12
"""A share of wrong labels that chance in the outcome would explain as well."""


@dataclass(frozen=True)
class ClassSummary:
    """One class of an audit.

    Attributes:
        label: The class.
        examples: How many examples have this label.
        recall: The share of them for which the label was predicted, without seeing it.
        judged: False for a class that is too small or too unpredictable to judge. None of its examples is flagged.
        expected: How many of its examples are expected to have a wrong label, where that was judged.
    """

    label: Any
    examples: int
    recall: float
    judged: bool
    expected: float | None = None


@dataclass(frozen=True)
class LabelSummary:
    """How many labels an audit expects to be wrong, and how well labels can be predicted at all.

    Attributes:
        examples: How many labels were audited.
        expected: The expected number of wrong labels. None where the audit cannot judge.
        interval: A 90% interval for that number.
        cannot_judge: Why the audit cannot judge, or None.
        accuracy: For classes, the share of labels that were predicted without being seen.
        baseline_accuracy: The share of the commonest class.
        classes: The same, class by class.
        r2: For numbers, the share of their variance that was predicted.
        typical_error: The median distance between a number and its prediction.
    """

    examples: int
    expected: float | None = None
    interval: tuple[int, int] | None = None
    cannot_judge: str | None = None
    accuracy: float | None = None
    baseline_accuracy: float | None = None
    classes: list[ClassSummary] = field(default_factory=list)
    r2: float | None = None
    typical_error: float | None = None

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        classes = [ClassSummary(**each) for each in plain["classes"]]
        interval = plain["interval"] and tuple(plain["interval"])
        return dataclasses.replace(cls(**plain), classes=classes, interval=interval)

    def counted(self, expected: float, interval: tuple[int, int]) -> Self:
        return dataclasses.replace(self, expected=expected, interval=interval)

    def unjudged(self, reason: str) -> Self:
        classes = [dataclasses.replace(each, judged=False, expected=None) for each in self.classes]
        return dataclasses.replace(self, cannot_judge=reason, expected=None, interval=None, classes=classes)

    def named(self, names: list[Any]) -> Self:
        """With ``names`` in place of the classes' labels."""
        classes = [dataclasses.replace(each, label=name) for each, name in zip(self.classes, names, strict=True)]
        return dataclasses.replace(self, classes=classes)

    def headline(self, flagged: int) -> str:
        if self.expected is None or self.interval is None:
            return f"The audit cannot judge these labels, because {self.cannot_judge}. Nothing is flagged."
        if self.accuracy is None and self.r2 is None:
            if not flagged:
                return f"None of the {count(self.examples, 'example')} has a loss far above the others'."
            return (
                f"Flagged for losses far above the others': {flagged:,} of {count(self.examples, 'example')}. "
                "They may be wrong, or only rare or hard, which losses cannot tell apart."
            )
        low, high = self.interval
        unjudged = sum(each.examples for each in self.classes if not each.judged)
        labels = count(self.examples - unjudged, "judged label" if unjudged else "label")
        if self.expected < 0.5:
            start = f"None of the {labels} stands out as wrong, and probably no more than {high:,} can be."
        else:
            share = self.expected / self.examples
            start = f"About {self.expected:,.0f} of {labels} ({share:.1%}) look wrong, probably {low:,} to {high:,}."
        flags = f"Flagged as worth checking: {flagged:,}." if flagged else "None is doubtful enough to flag."
        caution = "Mistakes that follow a rule look right, and are not counted."
        if self.classes and self.expected > MANY_WRONG * self.examples:
            caution = "If the labels are outcomes that chance has a part in, that chance is counted as mistakes."
        return f"{start} {flags} {caution}"

    def predictability(self) -> list[str]:
        """Sentences on how well the labels can be predicted. There are none for an audit by losses."""
        if self.r2 is not None:
            return [
                f"Predictions from the other examples explain {max(self.r2, 0):.0%} of the labels' variance, "
                f"and are typically off by {number(self.typical_error or 0)}."
            ]
        if self.accuracy is None:
            return []
        sentences = [
            f"{self.accuracy:.1%} of the labels can be predicted from the other examples "
            f"(the commonest class alone: {self.baseline_accuracy:.1%})."
        ]
        unjudged = [str(each.label) for each in self.classes if not each.judged]
        if unjudged and not self.cannot_judge:
            names = listing(unjudged, NAMED_CLASSES)
            sentences.append(f"Too rare or too unpredictable to judge, and so never flagged: {names}.")
        return sentences

    def findings(self) -> list[Finding]:
        """The page's card on predictability."""
        text = " ".join(self.predictability())
        table = self.class_table() if self.classes else ()
        return [Finding("How predictable the labels are", text, table=table)] if text else []

    def class_table(self) -> list[list[str]]:
        """A header, and a row for each class, with the least predictable first."""
        rows = [["class", "examples", "label predicted", "expected wrong"]]
        for each in sorted(self.classes, key=lambda each: each.recall):
            expected = "cannot judge" if each.expected is None else f"{each.expected:,.0f}"
            rows.append([str(each.label), f"{each.examples:,}", f"{each.recall:.0%}", expected])
        return rows


def listing(names: list[str], most: int) -> str:
    """
    >>> listing(["a", "b", "c", "d"], 2)
    'a, b and 2 more'
    """
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
