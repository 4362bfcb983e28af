"""What each column of a table holds, and which columns say nothing about the target."""

import re
import unicodedata
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from PIL import Image

Kind = Literal["number", "date", "category", "text", "image"]

FEW_CATEGORIES = 40
MOST_CATEGORIES = 1000
IDENTIFIER_NAMES = {"id", "uuid", "guid"}
MEASURE_NAMES = {"year", "age"}
COUNTER_NAMES = {"number", "no", "nr", "num", "index", "idx", "row", "key", "unnamed"}


def spelling(value: Any) -> str:
    """One form for values that differ only in case, spacing, a closing full stop or Unicode form.

    >>> spelling(" New  York."), spelling("ＮＥＷ YORK"), spelling(3) == spelling(3.0)
    ('new york', 'new york', True)
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(float(value)).removesuffix(".0")
    folded = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return folded.removesuffix(".") or folded


def hashable(column: pd.Series) -> pd.Series:
    """``column``, as text if it holds lists or mappings."""
    mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
    return column.map(lambda cell: cell if pd.api.types.is_hashable(cell) else str(cell)) if mixed else column


def kind_of(column: pd.Series) -> Kind:
    """
    >>> kind_of(pd.Series(["red", "blue", "red", "red"])), kind_of(pd.Series(["Where is my card?", "It came today."]))
    ('category', 'text')
    """
    held = pd.api.types.infer_dtype(column)
    if held in ("datetime64", "datetime", "date"):
        return "date"
    if held in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        return "number"
    present = column.dropna()
    if len(present) and isinstance(present.iloc[0], Path | Image.Image):
        return "image"
    distinct = present.astype(str).unique()
    if isinstance(column.dtype, pd.CategoricalDtype) or len(distinct) <= min(FEW_CATEGORIES, len(present) / 2):
        return "category"
    phrases = sum(len(value.split()) for value in distinct) >= 2 * len(distinct)
    return "text" if phrases or len(distinct) > min(MOST_CATEGORIES, len(present) / 2) else "category"


def is_identifier(column: pd.Series, kind: Kind) -> bool:
    """Whether ``column`` names rows instead of describing them, by its name and by how rarely its values repeat.

    >>> is_identifier(pd.Series([17, 5, 902, 44], name="customerID"), "number")
    True
    >>> is_identifier(pd.Series([17, 5, 902, 44], name="price"), "number")
    False
    >>> is_identifier(pd.Series(range(1950, 2020), name="Year"), "number")
    False
    """
    present = column.dropna()
    if kind in ("date", "image") or (kind == "number" and (present.astype(float) % 1).any()):
        return False
    values = pd.Series((present.astype(float) if kind == "number" else present.astype(str)).unique())
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(column.name)).lower()) or [""]
    share = len(values) / len(present)
    if IDENTIFIER_NAMES & {words[0], words[-1]} and share > 0.3:
        return True
    if kind != "number":
        codes = all(value.isascii() and " " not in value for value in values)
        return codes and share > 0.9
    counts_up = words[-1] not in MEASURE_NAMES and len(values) >= 20 and values.max() - values.min() < 1.5 * len(values)
    return counts_up and (share == 1 or (words[-1] in COUNTER_NAMES and share > 0.3))


def is_constant(column: pd.Series) -> bool:
    return hashable(column).nunique(dropna=False) < 2
