"""The page that lists every example by how doubtful its label is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pathkernel.core.errors import PathKernelError
from pathkernel.report import charts, words
from pathkernel.report.images import SHEET_COLUMNS, SheetWriter
from pathkernel.report.page import Destination, write_page
from pathkernel.report.views import Tokens, View, cell

SHARP_ROWS = 2048  # whose pictures are kept large
LONGEST_TEXT = 1000


@dataclass(frozen=True)
class Doubts:
    """An audit, as columns of one length N, in any order. Higher ``scores`` are more doubtful.

    ``labels`` default to those of the examples' views. In ``suggested``, None or NaN is no suggestion. ``evidence[j]``
    holds the ids of the examples that contradict example ``j``, and may be empty.
    """

    ids: Sequence[Any] | np.ndarray
    scores: ArrayLike
    flagged: ArrayLike
    labels: Sequence[Any] | np.ndarray | None = None
    suggested: Sequence[Any] | np.ndarray | None = None
    evidence: Sequence[Sequence[Any]] | None = None


def write_audit(
    path: Destination,
    doubts: Doubts,
    show: Callable[[int], View],
    *,
    id_name: str = "id",
    title: str | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Writes one self-contained page to ``path``, and returns the path.

    ``show(j)`` is called once for each position ``j`` in the columns of ``doubts``, in order. ``id_name`` heads the
    ids, on the page and in the CSV that it exports. ``notes`` are sentences on how the scores were made.
    """
    scores, flagged = np.asarray(doubts.scores, dtype=float), np.asarray(doubts.flagged, dtype=bool)
    columns = [scores, flagged, doubts.labels, doubts.suggested, doubts.evidence]
    if not len(doubts.ids) or any(column is not None and len(column) != len(doubts.ids) for column in columns):
        raise PathKernelError("An audit report needs at least one example, and columns of one length.")
    if not np.isfinite(scores).all():
        raise PathKernelError("An audit report needs a finite score for each example.")
    order: list[int] = np.argsort(-scores, kind="stable").tolist()
    evidence = evidence_rows(doubts, order)
    shown = pack_views(show, np.argsort(order).tolist(), first_met(evidence))
    own_labels = shown.pop("labels")
    labels = own_labels if doubts.labels is None else in_order(doubts.labels, order)
    suggested = [""] * len(order) if doubts.suggested is None else in_order(doubts.suggested, order)
    flagged = flagged[order]
    data = shown | {
        "idName": id_name,
        "ids": [str(doubts.ids[j]) for j in order],
        "labels": labels,
        "suggested": suggested,
        "scores": [float(f"{score:.6g}") for score in scores[order]],
        "flagged": flagged.astype(int).tolist(),
        "evidence": evidence,
    }
    return write_page(
        path,
        "audit",
        title=title or "Which labels are worth checking",
        data=data,
        finding=words.audit_finding(int(flagged.sum()), len(order)),
        mixups=words.common_mixups(labels, suggested, flagged),
        histogram=charts.histogram(scores[order], flagged),
        notes=notes,
    )


def in_order(column: Sequence[Any] | np.ndarray, order: list[int]) -> list[str]:
    values = list(column)
    return [cell(values[j]) for j in order]


def evidence_rows(doubts: Doubts, order: list[int]) -> list[list[int]]:
    """Each row's evidence, as rows of the page. Evidence that is not itself listed cannot be shown."""
    if doubts.evidence is None:
        return [[] for _ in order]
    row_of = {doubts.ids[j]: row for row, j in enumerate(order)}
    return [[row_of[other] for other in doubts.evidence[j] if other in row_of] for j in order]


def first_met(evidence: list[list[int]]) -> set[int]:
    """The rows that a reader meets first: the most doubtful, and their evidence."""
    met = dict.fromkeys(seen for row, others in enumerate(evidence[:SHARP_ROWS]) for seen in (row, *others))
    return set(list(met)[:SHARP_ROWS])


def pack_views(show: Callable[[int], View], rows: list[int], sharp: set[int]) -> dict[str, Any]:
    """The views as columns, where ``show(j)`` goes to ``rows[j]``."""
    columns: dict[str, list[Any]] = {name: [None] * len(rows) for name in ("labels", "tiles", "texts", "values")}
    names: dict[str, int] = {}
    sheets: list[Any] = []
    large, small = SheetWriter(sheets, side=128, quality=88), SheetWriter(sheets, side=32, quality=60)
    for j, row in enumerate(rows):
        seen = show(j)
        for name in seen.values:
            names.setdefault(name, len(names))
        columns["labels"][row] = seen.label or ""
        columns["tiles"][row] = [(large if row in sharp else small).add(image) for image in seen.images]
        columns["texts"][row] = [shortened(text) for text in seen.texts]
        columns["values"][row] = [seen.values.get(name) for name in names]
    large.flush()
    small.flush()
    return columns | {"names": list(names), "sheets": sheets, "sheetColumns": SHEET_COLUMNS}


def shortened(text: str | Tokens) -> str:
    text = "".join(text.tokens) if isinstance(text, Tokens) else text
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"
