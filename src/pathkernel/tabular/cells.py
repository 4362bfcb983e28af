"""Cells as people write them, as numbers, dates and text. Each distinct cell of a column is read once."""

import datetime
import decimal
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.files import as_text
from pathkernel.tabular.kinds import hashable
from pathkernel.tabular.style import DateOrder, Decimal, Style

MISSING = {"", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
NO_VALUE = {"-", "--", "–", "—", ".", "none", "missing", "unknown"}  # missing among numbers, but a fair category
READABLE = 0.9  # the share of a column's distinct cells that must be numbers, or dates, for it to count as such
SAMPLE = 200
NUMBERS = int | float | decimal.Decimal

AMOUNT = re.compile(r"([-+]?)([$€£¥]? ?)([-+]?[\d.,][\d.,' ]*?(?:e[-+]?\d+)?)( ?[%$€£¥]| ?[a-z°μ][a-z/23]{0,5})?")
IN_BRACKETS = re.compile(r"^\((.*)\)$")  # as accountants write negative amounts
SCALING = re.compile(r"%|[$€£¥]?[a-z]|[$€£¥]?(mn|bn|mio)")  # 5k is not 5, and neither is 5% or 5a
LARGEST = 1e100  # beyond it are only stand-ins for missing values, whose squares overflow
DIGITS = {
    style: re.compile(
        rf"[-+]?(0|[1-9]\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+|\d*(?=[{mark}]\d))([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for style, mark, group in ((Decimal.POINT, ".", ","), (Decimal.COMMA, ",", "."))
}
MARKS = {Decimal.POINT: str.maketrans("", "", ",' "), Decimal.COMMA: str.maketrans(",", ".", ".' ")}
TIME = r"([t ,]+\d{1,2}:\d\d.*)?"
DAY_AND_MONTH = re.compile(rf"(\d{{1,2}})([-/.])(\d{{1,2}})\2(\d{{4}}|\d\d){TIME}")
PLAIN_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ][a-z]{{3,9}}[- ]\d{{2,4}}|[a-z]{{3,9}} \d\d?, \d{{4}}){TIME}"
)


@dataclass(frozen=True)
class Column:
    """Row r holds ``distinct[codes[r]]``. Text is tidied, missing cells are None, and typed cells stay as they are."""

    cells: pd.Series
    codes: np.ndarray
    distinct: list[Any]

    @classmethod
    def of(cls, cells: pd.Series) -> "Column":
        codes, distinct = pd.factorize(hashable(cells), use_na_sentinel=False)
        return cls(cells, codes, [tidy(cell) for cell in distinct.tolist()])

    @cached_property
    def valued(self) -> np.ndarray:
        """Which distinct cells should hold a value, if this is a column of numbers or dates."""
        return np.array([cell is not None and str(cell).lower() not in NO_VALUE for cell in self.distinct])

    def spread(self, values: pd.Series) -> pd.Series:
        return values.iloc[self.codes].set_axis(self.cells.index).rename(str(self.cells.name))

    def first(self, which: np.ndarray) -> str:
        """Names the first row that holds one of ``which`` distinct cells."""
        place = int(which[self.codes].argmax())
        return f"{as_text(self.cells.iloc[place])[:40]!r} in row {self.cells.index[place]}"


def tidy(cell: Any) -> Any:
    if isinstance(cell, NUMBERS | datetime.date) and not isinstance(cell, bool) and not pd.isna(cell):
        return cell
    text = " ".join(unicodedata.normalize("NFKC", as_text(cell)).split())
    return None if text.lower() in MISSING else text


def as_numbers(cells: Sequence[Any], style: Decimal) -> pd.Series:
    """NaN where a cell is no finite number. A unit or currency is fine where the column has just one.

    >>> as_numbers(["1.234,5 €", "-7 €", "1.5", "007"], Decimal.COMMA).tolist()
    [1234.5, -7.0, nan, nan]
    >>> as_numbers(["5k", "7k", "300", "0"], Decimal.POINT).tolist()
    [5.0, 7.0, nan, 0.0]
    """
    texts = (IN_BRACKETS.sub(r"-\1", cell.lower().replace("−", "-")) if isinstance(cell, str) else "" for cell in cells)
    found = list(map(AMOUNT.fullmatch, texts))
    units = [match and (match[2] + (match[4] or "")).strip() for match in found]
    usual = (Counter(unit for unit in units if unit is not None).most_common(1) or [("", 0)])[0][0]
    allowed = {usual} if SCALING.fullmatch(usual) else {usual, ""}

    def value(cell: Any, match: re.Match[str] | None, unit: str | None) -> float:
        if isinstance(cell, NUMBERS):
            return float(cell)
        if match and DIGITS[style].fullmatch(digits := match[1] + match[3].strip()):
            number = float(digits.translate(MARKS[style]))
            return number if unit in allowed or (number, unit) == (0, "") else math.nan
        return math.nan

    values = pd.Series(list(map(value, cells, found, units)), dtype=float)
    return values.where(values.abs() < LARGEST)


def as_dates(cells: Sequence[Any], order: DateOrder) -> pd.Series:
    """NaT where a cell is no date.

    >>> as_dates(["13/01/2024", "01/13/2024", "2024-01-02", "may"], DateOrder.DAY_FIRST).dt.day.tolist()
    [13.0, nan, 2.0, nan]
    """

    def unambiguous(cell: Any) -> str | None:
        if isinstance(cell, datetime.date):
            return cell.isoformat()
        if not isinstance(cell, str):
            return None
        if match := DAY_AND_MONTH.fullmatch(cell.lower()):
            day, month = (match[1], match[3]) if order == DateOrder.DAY_FIRST else (match[3], match[1])
            century = "" if len(match[4]) == 4 else "20" if match[4] < "69" else "19"
            return f"{century}{match[4]}-{month}-{day}{match[5] or ''}".upper() if int(month) <= 12 else None
        return cell if PLAIN_DATE.fullmatch(cell.lower()) else None

    texts = pd.Series(list(map(unambiguous, cells)), dtype=object)
    return pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)


PARSERS: dict[str, tuple[Any, Any, str]] = {
    "number": (as_numbers, Decimal, "decimal"),
    "date": (as_dates, DateOrder, "dates"),
}


@dataclass(frozen=True)
class Reading:
    """A column as numbers or as dates, in each style that reads the most of its cells."""

    column: Column
    kind: str
    styles: dict[str, pd.Series]

    @classmethod
    def of(cls, column: Column, kind: str) -> "Reading":
        parse, styles, _ = PARSERS[kind]
        found = {style: parse(column.distinct, style) for style in styles}
        most = max(values.count() for values in found.values())
        return cls(column, kind, {style: values for style, values in found.items() if values.count() == most})

    @classmethod
    def inferred(cls, column: Column) -> "Reading | None":
        """None for categories and text."""
        valued = [cell for cell, has_value in zip(column.distinct, column.valued, strict=True) if has_value]
        sample = valued[:: len(valued) // SAMPLE + 1]
        for kind, (parse, styles, _) in PARSERS.items():
            if sample and max(parse(sample, style).count() for style in styles) >= READABLE * len(sample):
                return cls.of(column, kind)
        return None

    @property
    def unread(self) -> np.ndarray:
        return self.column.valued & next(iter(self.styles.values())).isna().to_numpy()

    def settle(self, style: Style) -> pd.Series:
        _, choices, option = PARSERS[self.kind]
        first, *others = self.styles.values()
        if others and not first.equals(others[0]):
            if getattr(style, option) is None:
                example = self.column.first(((first != others[0]) & first.notna()).to_numpy())
                raise PathKernelError(
                    f"Column {self.column.cells.name!r} can be read in two ways, as with {example}. "
                    f"Pass {' or '.join(f'--{option} {choice}' for choice in choices)}."
                )
            first = self.styles[getattr(style, option)]
        return self.column.spread(first)


def shown_style(readings: Sequence[Reading], separator: str | None) -> Style:
    """The style that the columns with only one reading agree on."""
    shown = {
        kind: {style for each in readings if each.kind == kind and len(each.styles) == 1 for style in each.styles}
        for kind in PARSERS
    }
    decimals, dates = (styles.pop() if len(styles) == 1 else None for styles in shown.values())
    # Where commas mark decimals, programs separate cells by semicolons.
    return Style(decimals or (None if separator == ";" or has_commas(readings) else Decimal.POINT), dates)


def has_commas(readings: Sequence[Reading]) -> bool:
    numbers = (reading.column.distinct for reading in readings if reading.kind == "number")
    return any(isinstance(cell, str) and "," in cell for cells in numbers for cell in cells)


def read_values(
    cells: pd.DataFrame, *, kinds: Mapping[str, str], style: Style, fallback: Style
) -> tuple[pd.DataFrame, Style, list[str]]:
    """Typed columns, the file's style, and notes on cells that were not read. Columns not in ``kinds`` are inferred."""
    columns = {name: Column.of(cells[name]) for name in cells.columns}
    readings = {}
    for name, column in columns.items():
        if kinds.get(name) in PARSERS:
            readings[name] = Reading.of(column, kinds[name])
        elif name not in kinds and (reading := Reading.inferred(column)):
            readings[name] = reading
    style = style | shown_style(list(readings.values()), cells.attrs.get("separator")) | fallback
    values = {name: readings[name].settle(style) if name in readings else as_texts(columns[name]) for name in columns}
    return pd.DataFrame(values), style, [unread_note(each) for each in readings.values() if each.unread.any()]


def as_texts(column: Column) -> pd.Series:
    return column.spread(pd.Series([cell if cell is None else as_text(cell) for cell in column.distinct], dtype=object))


def unread_note(reading: Reading) -> str:
    column, unread = reading.column, reading.unread
    found = f"Column {column.cells.name!r} should hold {reading.kind}s, but has {column.first(unread)}."
    if unread.sum() > column.valued.sum() / 2:
        raise PathKernelError(f"{found} Correct it, or empty the cell.")
    return f"{found} Such cells ({unread[column.codes].sum():,} in all) count as missing."
