"""Cells as people write them. Each distinct cell of a column is read once."""

import datetime
import decimal
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.tabular.kinds import hashable

MISSING = {"", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
NO_VALUE = {"-", "--", "–", "—", ".", "none", "missing", "unknown"}  # missing among numbers, but a fair category
NUMBERS = int | float | decimal.Decimal


def as_text(cell: Any) -> str:
    """
    >>> as_text(3.0), as_text(None), as_text(pd.Timestamp("2024-01-31")), as_text(" as it was ")
    ('3', '', '2024-01-31', ' as it was ')
    """
    if isinstance(cell, str):
        return cell
    if pd.isna(cell) is True:
        return ""
    return str(cell).removesuffix(".0" if isinstance(cell, float) else " 00:00:00")


def plain_text(cell: Any) -> str:
    """With single spaces, and in one Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", as_text(cell)).split())


def all_text(cells: pd.DataFrame) -> pd.DataFrame:
    """Bytes, such as an embedded image's, have no text."""
    texts = {}
    for name in cells:
        texts[name] = ["" if isinstance(cell, bytes) else as_text(cell) for cell in cells[name].tolist()]
    return pd.DataFrame(texts, cells.index, dtype=object)


def tidy(cell: Any) -> Any:
    is_typed = isinstance(cell, NUMBERS | datetime.date) and not isinstance(cell, bool)
    if is_typed and not pd.isna(cell):
        return cell
    text = plain_text(cell)
    return None if text.lower() in MISSING else text


def place_of(name: Any) -> str:
    """How a message calls a row: by its number, or by its file."""
    return name if isinstance(name, str) else f"row {name}"


def left_out(rows: pd.Index, why: str) -> list[str]:
    """A note on the ``rows`` that were left out, if there are any."""
    if rows.empty:
        return []
    return [f"Left out for {why}: {len(rows):,} (first: {place_of(rows[0])})."]


@dataclass(frozen=True)
class CellColumn:
    """Row r holds ``distinct[codes[r]]``. Text is tidied, missing cells are None, and typed cells stay as they are."""

    cells: pd.Series
    codes: np.ndarray
    distinct: list[Any]

    @classmethod
    def of(cls, cells: pd.Series) -> "CellColumn":
        codes, distinct = pd.factorize(hashable(cells), use_na_sentinel=False)
        return cls(cells, codes, [tidy(cell) for cell in distinct.tolist()])

    @cached_property
    def valued(self) -> np.ndarray:
        """Which distinct cells should hold a value, if this is a column of numbers or dates."""
        return np.array([cell is not None and str(cell).lower() not in NO_VALUE for cell in self.distinct])

    def spread(self, values: pd.Series) -> pd.Series:
        """One value for each row, from one for each distinct cell."""
        return values.iloc[self.codes].set_axis(self.cells.index).rename(str(self.cells.name))

    def texts(self) -> pd.Series:
        """Each row's tidied text, or None."""
        texts = [cell if cell is None else as_text(cell) for cell in self.distinct]
        return self.spread(pd.Series(texts, dtype=object))

    def first(self, which: np.ndarray) -> str:
        """Names the first row that holds one of ``which`` distinct cells."""
        place = int(which[self.codes].argmax())
        return f"{as_text(self.cells.iloc[place])[:40]!r} in row {self.cells.index[place]}"
