"""What each column of a table holds, and which columns say nothing about the target."""

import re
from typing import Literal

import pandas as pd

from pathkernel.tabular.bitmaps import is_image
from pathkernel.tabular.spelling import words_of

Kind = Literal["number", "date", "time", "category", "text", "image"]

FEW_CATEGORIES = 40
MOST_CATEGORIES = 1000
IDENTIFIER_NAMES = {"id", "uuid", "guid"}
MEASURE_NAMES = {"year", "age"}
COUNTER_NAMES = {"number", "no", "nr", "num", "index", "idx", "row", "key", "unnamed"}
ADDRESS_NAMES = {"url", "uri", "link", "domain", "host", "hostname", "site", "website"}
ADDRESS = re.compile(r"[a-z]+://|www\.|[\w.-]+\.[a-z]{2,}/", re.IGNORECASE)
KINDS_OF_DTYPES: dict[str, Kind] = {
    **dict.fromkeys(["datetime64", "datetime", "date"], "date"),
    **dict.fromkeys(["timedelta64", "timedelta", "time"], "time"),
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "boolean"], "number"),
}


def hashable(column: pd.Series) -> pd.Series:
    """``column``, as text if it holds lists or mappings."""
    if column.dtype != object or not pd.api.types.infer_dtype(column).startswith("mixed"):
        return column
    return column.map(lambda cell: cell if pd.api.types.is_hashable(cell) else str(cell))


def kind_of(column: pd.Series) -> Kind:
    """
    >>> kind_of(pd.Series(["red", "blue", "red", "red"])), kind_of(pd.Series(["Where is my card?", "It came today."]))
    ('category', 'text')
    """
    held = pd.api.types.infer_dtype(column)
    if held in KINDS_OF_DTYPES:
        return KINDS_OF_DTYPES[held]
    present = column.dropna()
    if len(present) and is_image(present.iloc[0]):
        return "image"
    distinct = present.astype(str).unique()
    if isinstance(column.dtype, pd.CategoricalDtype) or len(distinct) <= min(FEW_CATEGORIES, len(present) / 2):
        return "category"
    are_phrases = sum(len(value.split()) for value in distinct) >= 2 * len(distinct)
    are_many = len(distinct) > min(MOST_CATEGORIES, len(present) / 2)
    return "text" if are_phrases or are_many else "category"


def is_identifier(column: pd.Series, kind: Kind) -> bool:
    """Whether ``column`` names rows instead of describing them, by its name and by how rarely its values repeat.

    >>> is_identifier(pd.Series([17, 5, 902, 44], name="customerID"), "number")
    True
    >>> is_identifier(pd.Series([17, 5, 902, 44], name="price"), "number")
    False
    >>> is_identifier(pd.Series(range(1950, 2020), name="Year"), "number")
    False
    """
    if kind in ("date", "time", "image"):
        return False
    present = column.dropna().astype(float if kind == "number" else str)
    if kind == "number" and (present % 1).any():
        return False
    values = pd.Series(present.unique())
    words = words_of(column.name)
    share = len(values) / len(present)
    if IDENTIFIER_NAMES & {words[0], words[-1]} and share > 0.3:
        return True
    if kind != "number":
        return share > 0.9 and are_codes(values, words)
    if words[-1] in MEASURE_NAMES or len(values) < 20:
        return False
    counts_up = values.max() - values.min() < 1.5 * len(values)
    return counts_up and (share == 1 or (words[-1] in COUNTER_NAMES and share > 0.3))


def are_codes(values: pd.Series, name: list[str]) -> bool:
    """Codes have no spaces. Neither have web addresses, but those are made of words."""
    if not all(value.isascii() and " " not in value for value in values):
        return False
    addresses = sum(bool(ADDRESS.match(value)) for value in values)
    return name[-1] not in ADDRESS_NAMES and addresses < len(values) / 2


def is_constant(column: pd.Series) -> bool:
    return hashable(column).nunique(dropna=False) < 2
