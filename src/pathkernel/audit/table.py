"""The result of an audit."""

import os
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Doubts, Render, view, write_audit
from pathkernel.report.views import label_text
from pathkernel.report.words import audit_finding
from pathkernel.store.first_views import FirstViews
from pathkernel.store.recording import Recording

COLUMNS = ("label", "suggested", "score", "flagged", "evidence")


class Audit(pd.DataFrame):
    """A row for each training example, indexed by id in the order of ``run.ids``.

    ``score`` is higher where ``label`` is more doubtful, and ``flagged`` marks the labels that are probably wrong.
    ``suggested`` is the class that the model prefers or, in regression, its prediction. ``evidence`` holds, for the
    most doubtful examples, the ids of similar ones that contradict the label. What is derived from an audit, by
    filtering or sorting, is a plain DataFrame.
    """

    _metadata = ["_recording", "_method"]  # noqa: RUF012 (pandas declares it so)
    _recording: Recording
    _method: str

    @classmethod
    def of(cls, recording: Recording, method: str, columns: dict[str, Any]) -> "Audit":
        audit = cls(columns, index=pd.Index(recording.ids, name="id"))
        audit._recording, audit._method = recording, method
        return audit

    def top(self, k: int = 10) -> pd.DataFrame:
        """The ``k`` most doubtful examples, most doubtful first."""
        return self.nlargest(k, "score")

    def report(
        self, path: str | os.PathLike[str], *, render: Render | None = None, classes: Sequence[str] | None = None
    ) -> Path:
        """Writes one self-contained HTML page that lists every example, and returns its path.

        ``render(example)`` takes a batch of one and returns a text, an image or a mapping. ``classes`` names the
        integer labels.
        """
        if not self._is_whole():
            raise PathKernelError("This audit has lost rows or columns. Call run.audit() again, and report that.")
        render, classes = render or self._recording.render, self._recording.classes if classes is None else classes
        views = FirstViews(self._recording)
        # In the order of the recorded batches, so that each is read once.
        table = self.loc[[self._recording.ids[column] for column in views.columns.tolist()]]
        labels, suggested = (
            [label_text(value, classes) for value in table[name]] if table[name].notna().any() else None
            for name in ("label", "suggested")
        )
        doubts = Doubts(list(table.index), table["score"], table["flagged"], labels, suggested, list(table["evidence"]))
        examples = views.singly()
        return write_audit(path, doubts, lambda _: view(next(examples), render, classes=classes), notes=[self._method])

    def __repr__(self) -> str:
        if not self._is_whole():
            return super().__repr__()
        return f"{self._summary()}\n\n{self.top().to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        if not self._is_whole():
            return self.to_html(max_rows=20)
        return f"<p>{escape(self._summary())}</p>{self.top().to_html(float_format='{:.3g}'.format)}"

    def __reduce__(self) -> tuple[Any, ...]:
        """The recording holds open files, so only the table travels."""
        return pd.DataFrame, (pd.DataFrame(self),)

    def _summary(self) -> str:
        return audit_finding(int(self["flagged"].sum()), len(self))

    def _is_whole(self) -> bool:
        """An audit can be edited in place, like any DataFrame."""
        return set(COLUMNS) <= set(self.columns) and set(self.index) == set(self._recording.ids)
