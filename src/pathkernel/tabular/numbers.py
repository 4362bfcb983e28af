"""Numbers as people write them: with either decimal mark, thousands, a currency or a unit."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from pathkernel.tabular.cells import NUMBERS
from pathkernel.tabular.style import Decimal

AMOUNT = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥]? ?)"
    r"(?P<digits>[-+]?[\d.,][\d.,' ]*?(?:e[-+]?\d+)?)"
    r"(?P<unit> ?[%$€£¥]| ?[a-z°μ][a-z/23]{0,5})?"
)
IN_BRACKETS = re.compile(r"^\((.*)\)$")  # as accountants write negative amounts
SCALING = re.compile(r"%|[$€£¥]?[a-z]|[$€£¥]?(mn|bn|mio)")  # 5k is not 5, and neither is 5% or 5a
LARGEST = 1e100  # beyond it are only stand-ins for missing values, whose squares overflow


def digits_pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"0|[1-9]\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+|\d*(?=[{mark}]\d)"
    return re.compile(rf"[-+]?({whole})([{mark}]\d*)?(e[-+]?\d+)?")


DIGITS = {Decimal.POINT: digits_pattern(".", ","), Decimal.COMMA: digits_pattern(",", ".")}
MARKS = {Decimal.POINT: str.maketrans("", "", ",' "), Decimal.COMMA: str.maketrans(",", ".", ".' ")}


def as_numbers(cells: Sequence[Any], style: Decimal) -> pd.Series:
    """NaN where a cell is no finite number. A unit or currency is fine where the column has just one.

    >>> as_numbers(["1.234,5 €", "-7 €", "1.5", "007"], Decimal.COMMA).tolist()
    [1234.5, -7.0, nan, nan]
    >>> as_numbers(["5k", "7k", "300", "0"], Decimal.POINT).tolist()
    [5.0, 7.0, nan, 0.0]
    """
    amounts = [amount_in(cell) for cell in cells]
    units = Counter(unit_of(amount) for amount in amounts if amount)
    usual = max(units, key=units.__getitem__, default="")
    allowed = {usual} if SCALING.fullmatch(usual) else {usual, ""}
    numbers = []
    for cell, amount in zip(cells, amounts, strict=True):
        if isinstance(cell, NUMBERS):
            numbers.append(float(cell))
        else:
            numbers.append(value_of(amount, style, allowed) if amount else math.nan)
    values = pd.Series(numbers, dtype=float)
    return values.where(values.abs() < LARGEST)


def amount_in(cell: Any) -> re.Match[str] | None:
    if not isinstance(cell, str):
        return None
    return AMOUNT.fullmatch(IN_BRACKETS.sub(r"-\1", cell.lower().replace("−", "-")))


def unit_of(amount: re.Match[str]) -> str:
    return (amount["currency"] + (amount["unit"] or "")).strip()


def value_of(amount: re.Match[str], style: Decimal, units: set[str]) -> float:
    digits = amount["sign"] + amount["digits"].strip()
    if not DIGITS[style].fullmatch(digits):
        return math.nan
    number = float(digits.translate(MARKS[style]))
    unit = unit_of(amount)
    is_bare_zero = number == 0 and not unit
    return number if unit in units or is_bare_zero else math.nan
