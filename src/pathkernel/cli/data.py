"""Users' data, ready for an estimator, with what is needed to show each row again."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pathkernel.cli.options import Task, Training
from pathkernel.core.errors import PathKernelError
from pathkernel.report import View
from pathkernel.sklearn.validation import FEWEST_ROWS
from pathkernel.tabular.cells import Column, Reading, as_texts, read_values
from pathkernel.tabular.features import require_columns
from pathkernel.tabular.files import as_text, read_cells
from pathkernel.tabular.kinds import is_constant, spelling
from pathkernel.tabular.pictures import is_pictures, picture, read_pictures
from pathkernel.tabular.style import Style

MOST_NUMBERED_CLASSES = 20
MOST_VALUES_SHOWN = 40
AUDIT_COLUMNS = ("row", "label", "suggested", "score", "flagged")
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
WHOLE = re.compile(r"^(-?\d+)[.,]0{1,2}$")
TOTAL = re.compile(r"(grand )?(totals?|sum):?")


@dataclass(frozen=True)
class Rows:
    """Rows as the user knows them: ``cells`` holds their text, by row number or by file."""

    cells: pd.DataFrame
    labels: np.ndarray | None
    thumbnails: np.ndarray | None = None

    @cached_property
    def names(self) -> list[Any]:
        return self.cells.index.tolist()

    def __getitem__(self, places: Any) -> Self:
        arrays = (None if array is None else array[places] for array in (self.labels, self.thumbnails))
        return type(self)(self.cells.iloc[places], *arrays)

    def viewer(self, kinds: Mapping[str, str]) -> "Viewer":
        shown = [name for name in kinds if name in self.cells]
        texts = [name for name in shown if kinds[name] == "text"]
        values = [name for name in shown if kinds[name] != "text"][:MOST_VALUES_SHOWN]
        return Viewer(self, self.cells[texts].to_numpy(object), values, self.cells[values].to_numpy(object))


@dataclass(frozen=True)
class Viewer:
    """Shows the columns that the model uses, of the row at a position."""

    rows: Rows
    texts: np.ndarray
    names: list[str]
    values: np.ndarray

    def __call__(self, place: int) -> View:
        labels, thumbnails = self.rows.labels, self.rows.thumbnails
        return View(
            () if thumbnails is None else (picture(thumbnails[place]),),
            tuple(text for text in self.texts[place] if text),
            dict(zip(self.names, self.values[place], strict=True)),
            None if labels is None else as_text(labels[place]) or None,
        )


def in_words(view: View) -> str:
    """A row on one line, for a terminal."""
    return ", ".join([*map(str, view.texts), *view.values.values()])


@dataclass(frozen=True)
class Data:
    """``table`` holds typed values, for the same rows as ``rows``. ``notes`` say what reading left out or merged."""

    rows: Rows
    table: pd.DataFrame
    target: str | None
    style: Style
    notes: list[str]

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if np.asarray(self.rows.labels).dtype == object else Task.REGRESSION

    def __getitem__(self, places: Any) -> Self:
        return dataclasses.replace(self, rows=self.rows[places], table=self.table.iloc[places])


def column_named(name: str, columns: Iterable[str]) -> str:
    """The column with this name, or else the one that differs only in case or spacing."""
    columns = list(columns)
    alike = [column for column in columns if spelling(column) == spelling(name)]
    name = alike[0] if name not in columns and len(alike) == 1 else name
    require_columns([name], columns)
    return name


def all_text(cells: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({name: list(map(as_text, cells[name].tolist())) for name in cells}, cells.index, dtype=object)


def left_out(rows: pd.Index, why: str) -> list[str]:
    return [f"Left out for {why}: {len(rows):,} (first: {place_of(rows[0])})."] if len(rows) else []


def place_of(name: Any) -> str:
    return name if isinstance(name, str) else f"row {name}"


def without_total(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A last row is the spreadsheet's own sum if it alone starts with "Total", and the rest is gaps and numbers."""
    last = [spelling(as_text(cell)) for cell in cells.iloc[-1]]
    start = next((place for place, cell in enumerate(last) if cell), 0)
    others = last[:start] + last[start + 1 :]
    sums = "" in others or (others and all(re.search(r"\d", cell) for cell in others))
    if len(cells) > 1 and TOTAL.fullmatch(last[start]) and sums:
        column = cells.iloc[:, start]
        if (column == column.iloc[-1]).sum() == 1:
            return cells.iloc[:-1], [f"Row {cells.index[-1]} holds totals, and was left out."]
    return cells, []


def merged(labels: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Labels that differ only in case or spacing all take their commonest form."""
    forms: dict[str, str] = {}
    counts = labels.value_counts()
    common = {label: forms.setdefault(spelling(label), label) for label in counts.index}
    changed = [f"{label!r} as {form!r}" for label, form in common.items() if label != form]
    notes = [f"Labels were read as one: {', '.join(changed[:5])}{', …' if len(changed) > 5 else '.'}"]
    return labels.map(common).to_numpy(object), notes if changed else []


def class_names(cells: pd.Series) -> pd.Series:
    """Classes keep their text, since 1.1 and 1.10 may be two of them. Only 2.0 becomes 2, as programs mix those."""
    return as_texts(Column.of(cells)).str.replace(WHOLE, r"\1", regex=True)


def labels_of(cells: pd.Series, values: pd.Series, task: Task | None) -> tuple[np.ndarray, list[str]]:
    """Floats for regression, and strings for classification."""
    name, numeric = cells.name, pd.api.types.is_float_dtype(values) and values.notna().all()
    distinct, notes = values.nunique(), list[str]()
    if task is None and numeric:
        few = distinct <= 2 or (distinct <= min(MOST_NUMBERED_CLASSES, len(values) / 2) and not (values % 1).any())
        task = Task.CLASSIFICATION if few else Task.REGRESSION
    if task == Task.REGRESSION and numeric:
        labels = values.to_numpy(float)
    elif task == Task.REGRESSION or (
        task is None and pd.api.types.is_float_dtype(values) and distinct > MOST_NUMBERED_CLASSES
    ):
        column = Column.of(cells)
        example = column.first(next(iter(Reading.of(column, "number").styles.values())).isna().to_numpy())
        raise PathKernelError(f"The target {name!r} has {example}, which is no number. Correct it, or empty the cell.")
    else:
        labels, notes = merged(class_names(cells))
        if task is None and len(set(labels)) > len(labels) / 2:
            raise PathKernelError(
                f"Most values of {name!r} occur once, so they do not look like classes. "
                "Choose another --target, or pass --task classification."
            )
    return labels, notes


def read_labelled(path: Path, training: Training, style: Style) -> Data:
    data = labelled_pictures(path, training) if is_pictures(path) else labelled_table(path, training, style)
    labels = pd.unique(np.asarray(data.rows.labels))
    if len(labels) < 2:
        raise PathKernelError(f"There is only one class or value, {as_text(labels[0])!r}. Add examples of another.")
    if len(data.table) < FEWEST_ROWS:
        raise PathKernelError(f"{path} has {len(data.table)} labelled examples. Give at least {FEWEST_ROWS}.")
    return data


def labelled_table(path: Path, training: Training, style: Style) -> Data:
    if training.target is None:
        columns = ", ".join(map(repr, read_cells(path, []).columns[:20]))
        raise PathKernelError(f"Name the column of labels with --target. The columns are {columns}.")
    cells, notes = without_total(read_cells(path, [training.target]))
    target = column_named(training.target, cells.columns)
    ignored = {column_named(name, cells.columns) for name in training.ignore} - {target}
    if len(cells.columns) - len(ignored) < 2:
        raise PathKernelError(f"{path} has no column to learn from, besides {target!r}. Add one.")
    if tuple(cells.columns[:5]) == AUDIT_COLUMNS and "suggested" not in ignored:
        raise PathKernelError(
            f"{path} is an audit's result, whose first five columns give the answer away. "
            "Delete them, after making your corrections in the original column of labels."
        )
    labelled = as_texts(Column.of(cells[target])).notna().to_numpy()
    if not labelled.any():
        raise PathKernelError(f"The column {target!r} is empty. Label some rows, or choose another --target.")
    marks = sorted({as_text(cell).strip() for cell in cells[target][~labelled]} - {""})
    notes += left_out(cells.index[~labelled], " or ".join(["having no label", *map(repr, marks)]))
    cells = cells[labelled]
    table, style, unread = read_values(cells.drop(columns=list(ignored)), kinds={}, style=style, fallback=Style())
    labels, merges = labels_of(cells[target], table.pop(target), training.task)
    if all(is_constant(table[name]) for name in table):
        raise PathKernelError(f"All rows of {path} are the same, but for {target!r}. Add a column to learn from.")
    unread = [note for note in unread if not note.startswith(f"Column {target!r}")]
    return Data(Rows(all_text(cells), labels), table, target, style, [*notes, *unread, *merges])


def labelled_pictures(path: Path, training: Training) -> Data:
    if training.task == Task.REGRESSION:
        raise PathKernelError("A folder of images has classes, and no numbers to predict. Leave --task out.")
    found, notes = read_pictures(path)
    labelled = found["subfolder"].notna()
    if not labelled.any():
        raise PathKernelError(f"{path} has no subfolders of images. Put each class's images in a subfolder.")
    subfolders = found["subfolder"][labelled]
    if set(subfolders.map(spelling)) <= SPLITS and all(file.parent.parent != path for file in found["image"][labelled]):
        raise PathKernelError(f"The subfolders of {path} are splits, not classes. Give {path / subfolders.mode()[0]}.")
    labels, merges = merged(subfolders)
    notes += left_out(found.index[~labelled], "being in no subfolder") + merges
    return picture_data(found[labelled], labels, notes)


def picture_data(found: pd.DataFrame, labels: np.ndarray | None, notes: list[str]) -> Data:
    return Data(Rows(found[[]], labels, found["thumbnail"].to_numpy()), found[["image"]], None, Style(), notes)


def read_new(
    path: Path,
    kinds: Mapping[str, str],
    *,
    target: str | None,
    classes: Sequence[str] | None,
    style: Style,
    fallback: Style,
) -> Data:
    """Rows to predict, typed as the training columns were. Their labels, if they have any, are NaN where unknown."""
    if not path.exists():
        raise PathKernelError(f"There is no file or folder {path}. Check the path.")
    if ("image" in kinds.values()) != is_pictures(path):
        wanted = "an image or a folder of images" if "image" in kinds.values() else "a table's file"
        raise PathKernelError(f"This model cannot read {path}. Give {wanted}, as in training.")
    if is_pictures(path):
        found, notes = read_pictures(path)
        return picture_data(found, known_labels(found["subfolder"], classes), notes)
    cells, notes = without_total(read_cells(path, kinds))
    cells = cells.rename(columns={column_named(name, cells.columns): name for name in kinds})
    table, style, unread = read_values(cells[list(kinds)], kinds=kinds, style=style, fallback=fallback)
    labels = None
    if given := [name for name in cells.columns if target is not None and spelling(name) == spelling(target)]:
        if classes:
            labels = known_labels(class_names(cells[given[0]]), classes)
        else:
            labels = Reading.of(Column.of(cells[given[0]]), "number").settle(style).to_numpy(float)
    return Data(Rows(all_text(cells), labels), table, target, style, notes + unread)


def known_labels(labels: pd.Series, classes: Sequence[str] | None) -> np.ndarray:
    """In the training data's spelling. A label that training never saw stays as it is, and so counts as missed."""
    forms = {spelling(name): name for name in classes or ()}
    return np.array([forms.get(spelling(label), label) if as_text(label) else None for label in labels], object)
