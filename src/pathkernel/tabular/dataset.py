"""Users' data, ready for an estimator, with what is needed to show each row again."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pathkernel.report import View
from pathkernel.tabular.bitmaps import picture
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.style import Style, Task

MOST_VALUES_SHOWN = 40


def take(array: np.ndarray | None, places: Any) -> np.ndarray | None:
    return None if array is None else array[places]


@dataclass(frozen=True)
class SourceRows:
    """Rows as the user knows them: ``cells`` holds their text, by row number or by file."""

    cells: pd.DataFrame
    labels: np.ndarray | None
    thumbnails: np.ndarray | None = None

    @cached_property
    def names(self) -> list[Any]:
        return self.cells.index.tolist()

    def __getitem__(self, places: Any) -> Self:
        return type(self)(self.cells.iloc[places], take(self.labels, places), take(self.thumbnails, places))

    def viewer(self, kinds: Mapping[str, str]) -> "Viewer":
        shown = [name for name in kinds if name in self.cells]
        texts = [name for name in shown if kinds[name] == "text"]
        values = [name for name in shown if kinds[name] != "text"][:MOST_VALUES_SHOWN]
        return Viewer(self, self.cells[texts].to_numpy(object), values, self.cells[values].to_numpy(object))


@dataclass(frozen=True)
class Viewer:
    """Shows the columns that the model uses, of the row at a position."""

    rows: SourceRows
    texts: np.ndarray
    names: list[str]
    values: np.ndarray

    def __call__(self, place: int) -> View:
        labels, thumbnails = self.rows.labels, self.rows.thumbnails
        images = () if thumbnails is None else (picture(thumbnails[place]),)
        texts = tuple(text for text in self.texts[place] if text)
        values = dict(zip(self.names, self.values[place], strict=True))
        label = "" if labels is None else as_text(labels[place])
        return View(images, texts, values, label or None)


def in_words(view: View) -> str:
    """A row on one line, for a terminal."""
    return ", ".join([*map(str, view.texts), *view.values.values()])


@dataclass(frozen=True)
class Dataset:
    """What a file or folder holds.

    Attributes:
        rows: The rows as they stand there, and their labels.
        table: Typed values for the same rows.
        target: The column of labels. None for a folder, whose subfolders are the labels.
        style: How the file writes numbers and dates.
        notes: What reading chose, merged or left out, in sentences.
        splits: "train", "validation" or "test" for each row, where a folder is divided so.
    """

    rows: SourceRows
    table: pd.DataFrame
    target: str | None
    style: Style
    notes: list[str]
    splits: np.ndarray | None = None

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if np.asarray(self.rows.labels).dtype == object else Task.REGRESSION

    def __getitem__(self, places: Any) -> Self:
        rows, table = self.rows[places], self.table.iloc[places]
        return dataclasses.replace(self, rows=rows, table=table, splits=take(self.splits, places))
