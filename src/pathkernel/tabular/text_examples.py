"""A file of texts or chats, as the examples that a Hugging Face model was trained on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.files import read_grid
from pathkernel.tabular.formats.records import LINE
from pathkernel.tabular.formats.textfiles import TextFile, format_suffix
from pathkernel.tabular.labels import JOINERS, known_labels, label_texts
from pathkernel.tabular.spelling import column_named, find_column, list_columns, quoted
from pathkernel.tabular.style import Style

_TEXTS = ("text", "sentence", "content", "review")
_CHATS = ("messages", "conversations", "conversation")
_LABELS = ("label", "labels", "target", "class", "category")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"))


@dataclass(frozen=True)
class TextExamples:
    examples: list[Any]
    rows: list[int]  # the number of each in the file
    unit: str  # what those numbers count: "row" or "line"
    notes: list[str]


def read_texts(path: Path, text: Sequence[str], target: str | None, style: Style) -> TextExamples:
    """For a language model: texts, chats, or prompts with their completions. A .txt file has a text on each line."""
    if path.is_file() and format_suffix(path) == ".txt" and not text and target is None:
        file = TextFile.read(path, style.encoding)
        lines = pd.Series({number: line[0].rstrip("\r\n") for number, line in enumerate(LINE.finditer(file.text), 1)})
        return _without_gaps(path, [lines], "line", file.notes(style.encoding))
    if len(text) > 1:
        raise PathKernelError("A language model reads one column. Name it with --text, and its answers with --target.")
    known = [*_CHATS, *_TEXTS, *(name for pair in _PAIRS for name in pair)]
    grid = read_grid(path, [*text, *filter(None, [target])] or known, style)
    columns = list(grid.cells.columns)
    if target is not None:
        target = column_named(target, columns)
    if text:
        names = [column_named(text[0], columns)]
    elif target is not None:
        names = [
            _one_of([*_TEXTS, "prompt", "question"], [name for name in columns if name != target], "texts", "--text")
        ]
    else:
        pairs = ([find_column(name, columns) for name in pair] for pair in _PAIRS)
        pair = next((pair for pair in pairs if all(pair)), None)
        names = list(map(str, pair)) if pair else [_one_of([*_CHATS, *_TEXTS], columns, "texts or chats", "--text")]
    names += filter(None, [target])
    notes = [*grid.notes, f"Read the column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}."]
    return _without_gaps(path, [grid.cells[name].map(_text_or_chat) for name in names], "row", notes)


def read_labelled_texts(
    path: Path, text: Sequence[str], target: str | None, style: Style, classes: Mapping[int, str] | None, several: bool
) -> TextExamples:
    """For a classifier: ``(text, label)``, where the text may be a pair.

    Args:
        path: The file.
        text: Its one or two columns of text. By default they go by their names.
        target: Its column of labels, likewise.
        style: What the file does not show by itself.
        classes: The model's labels by their numbers, or None for regression.
        several: Whether an example may have several labels.
    """
    if len(text) > 2:
        raise PathKernelError("A classifier reads one text, or a pair. Give --text once or twice.")
    grid = read_grid(path, [*text, *filter(None, [target])] or [*_TEXTS, *_LABELS], style)
    columns = list(grid.cells.columns)
    names = [column_named(name, columns) for name in text]
    if len(columns) < 2:
        raise PathKernelError(f"{path} has one column. A classifier's examples need their labels too, so add those.")
    target = column_named(target, columns) if target else _one_of(_LABELS, columns, "labels", "--target")
    names = names or [_one_of(_TEXTS, [name for name in columns if name != target], "texts", "--text")]
    texts = [grid.cells[name].map(as_text) for name in names]
    notes = [*grid.notes, f"Read the texts in {' and '.join(map(repr, names))}, and the labels in {target!r}."]
    found = _without_gaps(path, [*texts, label_texts(grid.cells[target])], "row", notes)
    labels = _labels([example[-1] for example in found.examples], found.rows, classes, several)
    examples = [
        (each[0] if len(names) == 1 else each[:2], label) for each, label in zip(found.examples, labels, strict=True)
    ]
    return TextExamples(examples, found.rows, found.unit, found.notes)


def _one_of(names: Iterable[str], columns: Sequence[str], what: str, option: str) -> str:
    found = [column for name in names if (column := find_column(name, columns))]
    if len(columns) == 1:
        return columns[0]
    if len(set(found)) != 1:
        raise PathKernelError(f"Say which column holds the {what}, with {option}. {list_columns(columns)}")
    return found[0]


def _text_or_chat(cell: Any) -> Any:
    return list(cell) if isinstance(cell, list | np.ndarray) else as_text(cell)


def _without_gaps(path: Path, columns: Sequence[pd.Series], unit: str, notes: list[str]) -> TextExamples:
    """Examples of one cell, or tuples of several, from the rows in which all are filled."""
    examples, rows = [], []
    for row, *cells in zip(columns[0].index, *columns, strict=True):
        if all(cell.strip() if isinstance(cell, str) else cell for cell in cells):
            examples.append(cells[0] if len(cells) == 1 else tuple(cells))
            rows.append(int(row))
    if not examples:
        raise PathKernelError(f"{path} has no complete example. Give the texts that the model was trained on.")
    if unit == "row" and len(rows) < len(columns[0]):
        notes = [*notes, f"Rows with an empty cell were left out: {len(columns[0]) - len(rows):,}."]
    return TextExamples(examples, rows, unit, notes)


def _labels(cells: list[str], rows: list[int], classes: Mapping[int, str] | None, several: bool) -> list[Any]:
    """A class goes by its name or, where no cell holds anything else, by its number."""
    if classes is None:
        values = pd.to_numeric(pd.Series(cells, index=rows), errors="coerce")
        if values.isna().any():
            raise PathKernelError(
                f"The model predicts a number, but the label in row {values.isna().idxmax()} is none."
            )
        return values.astype(float).tolist()
    parts = [[part.strip() for part in cell.split(JOINERS[0].strip())] if several else [cell.strip()] for cell in cells]
    distinct = sorted({part for each in parts for part in each})
    numbers = {name: number for number, name in classes.items()}
    spelled = dict(zip(distinct, known_labels(pd.Series(distinct), list(numbers)), strict=True))
    found = {cell: numbers[name] for cell, name in spelled.items() if name in numbers}
    if not found or (set(distinct) <= set(map(str, classes)) and len(found) < len(distinct)):
        found = {str(number): number for number in classes}
    for row, each in zip(rows, parts, strict=True):
        if unknown := [part for part in each if part not in found]:
            raise PathKernelError(
                f"The label {unknown[0][:40]!r} in row {row} is not one of the model's. Use {quoted(numbers, 10)}, or "
                f"their numbers from 0 to {len(classes) - 1}."
            )
    return [[found[part] for part in each] if several else found[each[0]] for each in parts]
