"""How a file writes what can be read in two ways. It loads no library, so that ``--help`` can list the choices."""

from dataclasses import dataclass
from enum import StrEnum


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


@dataclass(frozen=True)
class Style:
    """How a file writes numbers and dates. It settles only columns whose own cells can be read in two ways."""

    decimal: str | None = None
    dates: str | None = None

    def __or__(self, fallback: "Style") -> "Style":
        return Style(self.decimal or fallback.decimal, self.dates or fallback.dates)
