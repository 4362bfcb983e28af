"""The result of an audit."""

import dataclasses
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Doubts, Render, write_audit
from pathkernel.report.views import label_text
from pathkernel.results.findings import LabelSummary
from pathkernel.results.saving import Saveable
from pathkernel.results.subject import Subject

COLUMNS = ("label", "suggested", "score", "flagged", "evidence", "probability")


class Audit(Saveable, pd.DataFrame, saved_as="audit"):
    """A DataFrame with a row for each training example, indexed by id, that says how doubtful its label is.

    | Column | Holds |
    |---|---|
    | ``label`` | The label that the example was trained with |
    | ``suggested`` | The likeliest class, which is the label unless another is likelier. In regression, the value that the other examples predict |
    | ``score`` | The log odds that the label is wrong |
    | ``flagged`` | Whether the label is worth checking |
    | ``evidence`` | For the most doubtful examples, the ids of similar ones that contradict the label |
    | ``probability`` | The probability that the label is wrong. NaN where the audit cannot judge |

    What is derived from an audit, by filtering or sorting, is a plain DataFrame.

    Attributes:
        summary: How many labels are expected to be wrong, and how well labels can be predicted at all.

    Examples:
        >>> audit = run.audit()  # doctest: +SKIP
        >>> audit.summary.expected, list(audit.index[audit.flagged])  # doctest: +SKIP
    """  # noqa: E501

    _metadata = ["summary", "_subject", "_method"]  # noqa: RUF012 (pandas declares it so)
    summary: LabelSummary
    _subject: Subject
    _method: str

    @classmethod
    def of(cls, subject: Subject, columns: dict[str, Any], summary: LabelSummary, method: str) -> Self:
        """``columns`` are in the order of the subject's ids. ``method`` says in words how they were made."""
        return cls._with(pd.DataFrame(columns, pd.Index(subject.examples.ids, name="id")), subject, summary, method)

    @classmethod
    def _with(cls, table: pd.DataFrame, subject: Subject, summary: LabelSummary, method: str) -> Self:
        audit = cls(table)
        audit.summary, audit._subject, audit._method = summary, subject, method
        return audit

    def top(self, k: int = 10) -> pd.DataFrame:
        """The ``k`` most doubtful examples, most doubtful first."""
        return self.nlargest(k, "score")

    def report(
        self, path: str | os.PathLike[str], *, render: Render | None = None, classes: Sequence[str] | None = None
    ) -> Path:
        """Writes one self-contained HTML page that lists every example.

        Args:
            path: The file to write.
            render: ``render(example)`` takes a batch of one, and returns a text, an image or a mapping.
            classes: The names of the integer labels.

        Returns:
            The path.

        Raises:
            PathKernelError: If rows or columns were removed from this audit.
        """
        if not self._is_whole():
            raise PathKernelError("This audit has lost rows or columns. Call run.audit() again, and report that.")
        display, source = self._subject.display.overridden(render, classes), self._subject.examples
        # In the order of the batches, so that each is read once.
        table = self.loc[[id_ for ids, _ in source.batches() for id_ in ids]]

        summary = self.summary.named([label_text(each.label, display.classes) for each in self.summary.classes])
        labels, suggested = (texts(table[name], display.classes) for name in ("label", "suggested"))
        probability = None if summary.cannot_judge else table["probability"]
        scores = table["score"] * (not summary.cannot_judge)
        ids, evidence = list(table.index), list(table["evidence"])
        examples = source.singly()
        return write_audit(
            path,
            Doubts(ids, scores, table["flagged"], labels, suggested, evidence, probability),
            lambda _: display.view(next(examples)[1]),
            finding=summary.headline(int(table["flagged"].sum())),
            findings=summary.findings(),
            classes=[each.label for each in summary.classes] or None,
            notes=[self._method],
        )

    def to_plain(self) -> dict[str, Any]:
        """The audit as it stands, with any edits, as tensors, numbers and strings in plain containers."""
        columns = {}
        for name, column in self.items():
            numeric = column.to_numpy().dtype.kind in "biuf"
            columns[name] = torch.tensor(column.to_numpy()) if numeric else column.tolist()
        return {
            "index": self.index.tolist(),
            "columns": columns,
            "subject": self._subject.to_plain(),
            "summary": dataclasses.asdict(self.summary),
            "method": self._method,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], source: Subject | None) -> Self:
        columns = {
            name: column.numpy() if isinstance(column, torch.Tensor) else column
            for name, column in plain["columns"].items()
        }
        table = pd.DataFrame(columns, pd.Index(plain["index"], name="id"))
        subject = Subject.from_plain(plain["subject"], source)
        return cls._with(table, subject, LabelSummary.from_plain(plain["summary"]), plain["method"])

    def __repr__(self) -> str:
        if not self._is_whole():
            return super().__repr__()
        sentences = "\n".join(self._sentences())
        return f"{sentences}\n\n{self.top().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        if not self._is_whole():
            return self.to_html(max_rows=20)
        return f"<p>{escape(' '.join(self._sentences()))}</p>{self.top().to_html(float_format='{:.3g}'.format)}"

    def _sentences(self) -> list[str]:
        return [self.summary.headline(int(self["flagged"].sum())), *self.summary.predictability()]

    def _is_whole(self) -> bool:
        """An audit can be edited in place, like any DataFrame."""
        return set(COLUMNS) <= set(self.columns) and set(self.index) == set(self._subject.examples.ids)


def texts(labels: pd.Series, classes: Sequence[str] | None) -> list[str] | None:
    return [label_text(label, classes) for label in labels] if labels.notna().any() else None
