"""What users can say about their files. It loads no library, so that ``--help`` can list the choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from pathkernel.core.errors import PathKernelError

COLUMN_TYPES = ("number", "date", "time", "category", "text", "image")


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


@dataclass(frozen=True)
class Style:
    """How to read a file, where it does not show that itself.

    Attributes:
        decimal: The mark before decimals, for columns whose own cells can be read in two ways.
        dates: The order of day and month, likewise.
        encoding: The name of the text's encoding.
        sheet: The name of a workbook's sheet.
        types: One of `COLUMN_TYPES` for each column whose type is not to be inferred.
    """

    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, fallback: "Style") -> "Style":
        """How numbers and dates are written. The rest describes one file, and does not carry over to another."""
        return Style(self.decimal or fallback.decimal, self.dates or fallback.dates)


def parse_types(options: Sequence[str]) -> dict[str, str]:
    """
    >>> parse_types(["zip code=category", "a=b=Text"])
    {'zip code': 'category', 'a=b': 'text'}
    """
    types = {}
    for option in options:
        column, _, kind = option.rpartition("=")
        kind = kind.strip().lower()
        if not column or kind not in COLUMN_TYPES:
            raise PathKernelError(
                f"Cannot read --type {option!r}. Write COLUMN=TYPE, with one of {', '.join(COLUMN_TYPES)}."
            )
        types[column] = kind
    return types
