"""The page on which a person reviews labels, most doubtful first."""

import hashlib
import json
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
MOST_CLASSES = 1000
SCRIPTS = ("data", "csv", "examples", "search", "decisions", "files", "rows", "list")


@dataclass(frozen=True)
class Doubts:
    """An audit, as columns of one length N, in any order.

    Attributes:
        ids: What each example is called.
        scores: Higher is more doubtful. If all are equal, the page says that the examples are not ranked.
        flagged: Which labels are most worth a look.
        labels: The given labels. They default to those of the examples' views.
        suggested: The likeliest labels. None or NaN is no suggestion.
        evidence: For each example, the ids of those that contradict it. It may be empty.
        probability: The chance that each label is wrong, or NaN where that cannot be judged. It replaces the score.
    """

    ids: Sequence[Any] | np.ndarray
    scores: ArrayLike
    flagged: ArrayLike
    labels: Sequence[Any] | np.ndarray | None = None
    suggested: Sequence[Any] | np.ndarray | None = None
    evidence: Sequence[Sequence[Any]] | None = None
    probability: ArrayLike | None = None


@dataclass(frozen=True)
class Finding:
    """Something else that an audit found, such as duplicates. It gets a card above the list.

    Attributes:
        title: The card's heading.
        text: What was found, and what to do about it.
        groups: Lists of ids that belong together. The list can be filtered to them, and shows each with its group.
        tag: A word or two that marks those examples. It defaults to the title.
        table: A header and rows, to show below the text.
    """

    title: str
    text: str
    groups: Sequence[Sequence[Any]] = ()
    tag: str | None = None
    table: Sequence[Sequence[Any]] = ()


@dataclass(frozen=True)
class Source:
    """The file or folder that the examples came from. Its rows are in the order of the `Doubts`.

    Attributes:
        columns: The names of its columns. All of them are searched and exported.
        cells: Each row's text in each column.
        texts: The columns to show as text. Those that the examples' views name are shown as values.
        target: The column of labels.
        fingerprints: A code for what each row holds, by which saved decisions are tied to this data.
        command: The command that carries the saved decisions out.
        notes: What reading chose or left out. They get a card above the list.
    """

    columns: Sequence[str]
    cells: Sequence[Sequence[str]]
    texts: Sequence[str] = ()
    target: str | None = None
    fingerprints: Sequence[str] | None = None
    command: str | None = None
    notes: Sequence[str] = ()


def write_audit(
    path: Destination,
    doubts: Doubts,
    show: Callable[[int], View],
    *,
    id_name: str = "id",
    title: str | None = None,
    finding: str | None = None,
    findings: Sequence[Finding] = (),
    classes: Sequence[Any] | None = None,
    source: Source | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Writes one self-contained page, on which each example can be kept, relabelled or dropped.

    Args:
        path: The HTML file to write.
        doubts: The audit's columns.
        show: Gives the view of the example at a position in ``doubts``. It is called once for each, in order.
        id_name: What an id is called, on the page and in the list that it exports.
        title: The page's heading.
        finding: The opening sentences. By default, they count the flags.
        findings: What else was found.
        classes: The labels to choose from. By default, those that the examples have, if they repeat.
        source: The examples' own file.
        notes: Sentences on how the scores were made.

    Returns:
        The path.

    Raises:
        PathKernelError: The columns are empty or of different lengths, or a score is not finite.
    """
    check(doubts)
    order: list[int] = np.argsort(-np.asarray(doubts.scores, dtype=float), kind="stable").tolist()
    row_of = {doubts.ids[j]: row for row, j in enumerate(order)}
    evidence = [[] if doubts.evidence is None else listed(doubts.evidence[j], row_of) for j in order]
    views, data = pack_pictures(show, np.argsort(order).tolist(), first_met(evidence))
    data |= pack_cells(views, source, order) | pack_doubts(doubts, views, order)
    data |= {
        "idName": id_name,
        "evidence": evidence,
        "ranked": len(order) == 1 or data["scores"][0] > data["scores"][-1],
        "classes": choices(data["labels"], data["suggested"]) if classes is None else list(map(cell, classes)),
        "findings": [pack_finding(found, row_of) for found in findings],
        "key": storage_key(data),
    }
    flagged = np.array(data["flagged"], bool)
    return write_page(
        path,
        "audit",
        scripts=[f"audit/{name}.js" for name in SCRIPTS],
        title=title or "Which labels are worth checking",
        data=data,
        finding=finding or words.audit_finding(int(flagged.sum()), len(order)),
        findings=findings,
        mixups=words.common_mixups(data["labels"], data["suggested"], flagged),
        histogram=charts.histogram(np.array(data["scores"]), flagged),
        source=source,
        notes=[note for note in notes if source is None or note not in source.notes],
    )


def check(doubts: Doubts) -> None:
    columns: list[Any] = list(vars(doubts).values())
    if not len(doubts.ids) or any(column is not None and len(column) != len(doubts.ids) for column in columns):
        raise PathKernelError("An audit report needs at least one example, and columns of one length.")
    if not np.isfinite(np.asarray(doubts.scores, dtype=float)).all():
        raise PathKernelError("An audit report needs a finite score for each example.")


def listed(ids: Sequence[Any], row_of: dict[Any, int]) -> list[int]:
    """The page's rows for these ids. An example that is not itself listed cannot be shown."""
    return [row_of[id_] for id_ in ids if id_ in row_of]


def first_met(evidence: list[list[int]]) -> set[int]:
    """The rows that a reader meets first: the most doubtful, and their evidence."""
    met = dict.fromkeys(seen for row, others in enumerate(evidence[:SHARP_ROWS]) for seen in (row, *others))
    return set(list(met)[:SHARP_ROWS])


def pack_pictures(show: Callable[[int], View], rows: list[int], sharp: set[int]) -> tuple[list[View], dict[str, Any]]:
    """The views without their pictures, and the pictures on shared sheets. ``show(j)`` goes to ``rows[j]``."""
    views = [View()] * len(rows)
    tiles: list[Any] = [None] * len(rows)
    sheets: list[Any] = []
    large = SheetWriter(sheets, side=128, quality=88)
    small = SheetWriter(sheets, side=32, quality=60)
    for j, row in enumerate(rows):
        seen = show(j)
        writer = large if row in sharp else small
        tiles[row] = [writer.add(image) for image in seen.images]
        views[row] = View((), seen.texts, seen.values, seen.label)
    large.flush()
    small.flush()
    return views, {"tiles": tiles, "sheets": sheets, "sheetColumns": SHEET_COLUMNS}


def pack_cells(views: list[View], source: Source | None, order: list[int]) -> dict[str, Any]:
    """The examples as a table. A column's role is "text", "value", "label", or "other" for what the model ignores."""
    values = list({name: None for view in views for name in view.values})
    if source is None:
        count = max(len(view.texts) for view in views)
        texts = ["text", *(f"text {number}" for number in range(2, count + 1))][:count]
        cells = [texts_of(view, count) + [view.values.get(name) for name in values] for view in views]
        roles = ["text"] * count + ["value"] * len(values)
        return {"columns": texts + values, "roles": roles, "cells": cells, "fingerprints": None}
    known = dict.fromkeys(values, "value") | dict.fromkeys(source.texts, "text") | {source.target: "label"}
    marks = source.fingerprints
    return {
        "columns": list(source.columns),
        "roles": [known.get(name, "other") for name in source.columns],
        "cells": [list(source.cells[j]) for j in order],
        "fingerprints": None if marks is None else [marks[j] for j in order],
    }


def texts_of(view: View, count: int) -> list[str | None]:
    texts = ["".join(text.tokens) if isinstance(text, Tokens) else text for text in view.texts]
    return [*texts, *[None] * (count - len(texts))]


def pack_doubts(doubts: Doubts, views: list[View], order: list[int]) -> dict[str, Any]:
    def texts(column: Sequence[Any] | np.ndarray) -> list[str]:
        values = list(column)
        return [cell(values[j]) for j in order]

    def numbers(column: ArrayLike) -> list[float | None]:
        values = np.asarray(column, dtype=float)[order]
        return [float(f"{number:.6g}") if np.isfinite(number) else None for number in values]

    return {
        "ids": [str(doubts.ids[j]) for j in order],
        "labels": [view.label or "" for view in views] if doubts.labels is None else texts(doubts.labels),
        "suggested": [""] * len(order) if doubts.suggested is None else texts(doubts.suggested),
        "scores": numbers(doubts.scores),
        "probability": None if doubts.probability is None else numbers(doubts.probability),
        "flagged": np.asarray(doubts.flagged, dtype=bool)[order].astype(int).tolist(),
    }


def pack_finding(finding: Finding, row_of: dict[Any, int]) -> dict[str, Any]:
    groups = [listed(group, row_of) for group in finding.groups]
    return {"title": finding.title, "tag": finding.tag or finding.title, "groups": list(filter(None, groups))}


def choices(labels: Sequence[str], suggested: Sequence[str]) -> list[str]:
    """The classes; or none, where labels are numbers to predict and so hardly repeat."""
    names = {*labels, *suggested} - {""}
    return sorted(names) if len(names) <= min(MOST_CLASSES, max(2, len(labels) / 2)) else []


def storage_key(data: dict[str, Any]) -> str:
    """Under it a browser keeps the decisions. Another audit of the same data finds them again, and no other does."""
    contents = data["fingerprints"] or data["cells"]
    rows = sorted(map(json.dumps, zip(data["ids"], data["labels"], contents, strict=True)))
    return hashlib.sha256("".join(rows).encode()).hexdigest()[:32]
