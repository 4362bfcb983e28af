"""From the label that a reviewer names to the cell that the file would hold for it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import as_text, plain_text
from pathkernel.tabular.labels import declared_labels, known_labels, label_kind, label_texts, read_classes, task_of
from pathkernel.tabular.numbers import amount_in, as_numbers, unit_of
from pathkernel.tabular.spelling import quoted, suggestion
from pathkernel.tabular.style import Decimal, Style, Task
from pathkernel.tabular.values import read_values

THOUSANDS = re.compile(r"\d([.,' \u00a0\u202f])\d{3}")
AROUND_AMOUNT = re.compile(r"[-+−(]?([^\d.,+−-]*)[-+−]?[\d.,'\s]*\d(?:[eE][-+]?\d+)?([^\d)]*)\)?")


@dataclass(frozen=True)
class LabelOptions:
    """Where a table's labels are and how they are read, and whether a class may be added."""

    target: str | None
    task: str | None
    style: Style
    new_labels: bool


@dataclass(frozen=True)
class Classes:
    """A column of classes. A new label is written exactly as the file writes that class elsewhere."""

    cells: pd.Series
    allow_new: bool
    verbatim: bool = False

    @cached_property
    def given(self) -> pd.Series:
        """Each row's class."""
        return pd.Series(read_classes(self.cells, verbatim=self.verbatim)[0], self.cells.index, object)

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.given.value_counts().index if name]

    def read(self, labels: pd.Series) -> pd.Series:
        """``labels`` in the spelling of the classes."""
        known = known_labels(label_texts(labels), self.names)
        return pd.Series(np.where(pd.isna(known), labels, known), labels.index, object)

    def differ(self, labels: pd.Series) -> pd.Series:
        """Which of these rows' ``labels`` are not the ones that they have."""
        return self.read(labels) != self.read(self.given.loc[labels.index])

    def cells_for(self, labels: pd.Series) -> dict[Any, Any]:
        labels = self.read(labels)
        cells = {label: self._cell_for(label, row) for row, label in labels.drop_duplicates().items()}
        return {row: cells[label] for row, label in labels.items()}

    def _cell_for(self, label: str, row: Any) -> Any:
        if label in self.names:
            alike = self.cells[(self.given == label).to_numpy()].tolist()
            written = [cell for cell in alike if plain_text(cell) == label] or alike
            return written[0].strip() if isinstance(written[0], str) else written[0]
        if not self.allow_new:
            hint = suggestion(label, self.names) or f"The labels are {quoted(self.names, 10)}."
            raise PathKernelError(
                f"Row {row} is to become {label!r}, which is no label in the data. {hint} "
                "If it is a new class, pass --new-labels."
            )
        holds_text = any(isinstance(cell, str) and cell for cell in self.cells)
        return int(label) if label.isdecimal() and not holds_text else label


@dataclass(frozen=True)
class Amounts:
    """A column of numbers to predict. A new value is written as the column writes its numbers."""

    cells: pd.Series
    given: pd.Series
    decimal: str | None

    @cached_property
    def model(self) -> Any:
        """The largest cell, which shows the unit and the thousands."""
        return self.cells.iloc[int(self.given.fillna(0).abs().argmax())]

    @property
    def mark(self) -> str:
        return "," if self.decimal == Decimal.COMMA else "."

    @cached_property
    def group(self) -> str:
        """The mark between thousands, if the column has one."""
        found = THOUSANDS.search(as_text(self.model).partition(self.mark)[0])
        return found[1] if found else ""

    @cached_property
    def decimals(self) -> int:
        """How many decimals every cell has at least."""
        texts = self.cells[self.given.notna().to_numpy()].map(as_text).astype(object)
        return int(texts.str.extract(rf"[{self.mark}](\d+)")[0].fillna("").map(len).min())

    def read(self, labels: pd.Series) -> pd.Series:
        numbers = {label: self._number(label) for label in set(labels)}
        for row, label in labels.items():
            if np.isnan(numbers[label]):
                raise PathKernelError(
                    f"Row {row} is to become {label!r}, but the labels are numbers, such as {as_text(self.model)!r}. "
                    "Give one like that."
                )
        return labels.map(numbers).astype(float)

    def differ(self, labels: pd.Series) -> pd.Series:
        same = np.isclose(self.read(labels), self.given.loc[labels.index], rtol=1e-12, atol=0)
        return pd.Series(~same, labels.index)

    def cells_for(self, labels: pd.Series) -> dict[Any, Any]:
        return {row: self._cell_for(number) for row, number in self.read(labels).items()}

    def _number(self, label: str) -> float:
        """A person may write as the file does, and pages and programs write a bare number with a decimal point."""
        label = plain_text(label)
        typed, own = amount_in(label), amount_in(self.model)
        if typed and unit_of(typed) not in ("", unit_of(own) if own else ""):
            return np.nan
        is_programs = self.group != "." and "," not in label
        first = Decimal.POINT if is_programs else Decimal(self.decimal or Decimal.POINT)
        readings = [as_numbers([label], mark)[0] for mark in (first, *Decimal)]
        return next((number for number in readings if not np.isnan(number)), np.nan)

    def _cell_for(self, number: float) -> Any:
        if not isinstance(self.model, str):
            return int(number) if number.is_integer() and not isinstance(self.model, float) else number
        whole, _, fraction = np.format_float_positional(abs(number)).partition(".")
        digits = f"{int(whole):,}".replace(",", self.group)
        if fraction or self.decimals:
            digits += self.mark + fraction.ljust(self.decimals, "0")
        around = AROUND_AMOUNT.fullmatch(self.model.strip())
        currency, unit = around.groups() if around else ("", "")
        return f"{'-' if number < 0 else ''}{currency}{digits}{unit}"


def label_column(cells: pd.Series, separator: str | None, options: LabelOptions) -> Classes | Amounts:
    """The column of labels, as `read_labelled` would take it."""
    task, verbatim = declared_labels(str(cells.name), options.task, options.style)
    if task != Task.CLASSIFICATION:
        kinds = {str(cells.name): label_kind(cells)}
        values, style, _ = read_values(
            cells.to_frame(), kinds=kinds, separator=separator, style=options.style, fallback=Style()
        )
        numbers = values[cells.name]
        if pd.api.types.is_float_dtype(numbers) and (task or task_of(numbers.dropna())) == Task.REGRESSION:
            return Amounts(cells, numbers, style.decimal)
    return Classes(cells, options.new_labels, verbatim)
