"""A file's cells as typed columns, in the style that the file shows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import CellColumn, as_text
from pathkernel.tabular.dates import COMPACT_DATE, as_dates, as_times, may_be_counted
from pathkernel.tabular.numbers import as_numbers
from pathkernel.tabular.style import DateOrder, Decimal, Style

READABLE = 0.9  # the share of a column's distinct cells that must be numbers, or dates, for it to count as such
SAMPLE = 200


@dataclass(frozen=True)
class Notation:
    """How one kind of value is parsed, the ``styles`` that it is written in, and the ``option`` that chooses one."""

    parse: Callable[[Sequence[Any], Any], pd.Series]
    styles: Sequence[Any]
    option: str

    def reads(self, sample: Sequence[Any]) -> bool:
        return any(self.parse(sample, style).count() >= READABLE * len(sample) for style in self.styles)


NOTATIONS = {
    "number": Notation(as_numbers, list(Decimal), "decimal"),
    "date": Notation(as_dates, list(DateOrder), "dates"),
    "time": Notation(as_times, [None], ""),
}


def inferred_kind(column: CellColumn) -> str | None:
    """One of `NOTATIONS`, or None for categories and text."""
    valued = [cell for cell, has_value in zip(column.distinct, column.valued, strict=True) if has_value]
    sample = valued[:: len(valued) // SAMPLE + 1]
    if not sample:
        return None
    compact = sum(bool(COMPACT_DATE.fullmatch(as_text(cell))) for cell in sample)
    dates_first = compact >= READABLE * len(sample) or may_be_counted(column.cells.name)
    for kind in ("date", "number", "time") if dates_first else NOTATIONS:
        if NOTATIONS[kind].reads(sample):
            return kind
    return None


@dataclass(frozen=True)
class Reading:
    """A column as numbers, dates or times, in each style that reads the most of its cells."""

    column: CellColumn
    kind: str
    styles: dict[Any, pd.Series]

    @classmethod
    def of(cls, column: CellColumn, kind: str) -> "Reading":
        notation = NOTATIONS[kind]
        found = {style: notation.parse(column.distinct, style) for style in notation.styles}
        most = max(values.count() for values in found.values())
        best = {style: values for style, values in found.items() if values.count() == most}
        return cls(column, kind, best)

    @property
    def missing(self) -> np.ndarray:
        """Which distinct cells gave no value."""
        return next(iter(self.styles.values())).isna().to_numpy()

    def settle(self, style: Style) -> pd.Series:
        """Each row's value. Where the cells allow two readings, ``style`` must choose."""
        first, *others = self.styles.values()
        if not others or first.equals(others[0]):
            return self.column.spread(first)
        option = NOTATIONS[self.kind].option
        chosen = getattr(style, option)
        if chosen is None:
            example = self.column.first(((first != others[0]) & first.notna()).to_numpy())
            choices = " or ".join(f"--{option} {choice}" for choice in self.styles)
            raise PathKernelError(
                f"Column {self.column.cells.name!r} can be read in two ways, as with {example}. Pass {choices}."
            )
        return self.column.spread(self.styles[chosen])

    def notes(self) -> list[str]:
        """On the cells that should have held a value. If most did not, that is an error."""
        column = self.column
        unread = column.valued & self.missing
        if not unread.any():
            return []
        found = f"Column {column.cells.name!r} should hold {self.kind}s, but has {column.first(unread)}."
        if unread.sum() > column.valued.sum() / 2:
            raise PathKernelError(f"{found} Correct it, or empty the cell.")
        return [f"{found} Such cells ({unread[column.codes].sum():,} in all) count as missing."]


def agreed_style(readings: Sequence[Reading], kind: str) -> Any:
    """The style that all columns of this kind with only one reading agree on, or None."""
    shown: set[str] = set()
    for reading in readings:
        if reading.kind == kind and len(reading.styles) == 1:
            shown.update(reading.styles)
    return shown.pop() if len(shown) == 1 else None


def shown_style(readings: Sequence[Reading], separator: str | None) -> Style:
    decimal = agreed_style(readings, "number")
    # Where commas mark decimals, programs separate cells by semicolons.
    if decimal is None and separator != ";" and not any(map(has_commas, readings)):
        decimal = Decimal.POINT
    return Style(decimal, agreed_style(readings, "date"))


def has_commas(reading: Reading) -> bool:
    return reading.kind == "number" and any(isinstance(cell, str) and "," in cell for cell in reading.column.distinct)


def read_values(
    cells: pd.DataFrame, *, kinds: Mapping[str, str | None], separator: str | None, style: Style, fallback: Style
) -> tuple[pd.DataFrame, Style, dict[str, list[str]]]:
    """Typed columns, the file's style, and each column's notes. Columns that are not in ``kinds`` are inferred."""
    columns = {name: CellColumn.of(cells[name]) for name in cells.columns}
    readings = {}
    for name, column in columns.items():
        kind = kinds[name] if name in kinds else inferred_kind(column)
        if kind in NOTATIONS:
            readings[name] = Reading.of(column, kind)
    style = style | shown_style(list(readings.values()), separator) | fallback
    values = {}
    for name, column in columns.items():
        values[name] = readings[name].settle(style) if name in readings else column.texts()
    notes = {name: reading.notes() for name, reading in readings.items()}
    return pd.DataFrame(values, cells.index), style, notes
