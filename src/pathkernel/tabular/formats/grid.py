"""A file as cells under a header, with the row numbers that a spreadsheet shows."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import MISSING, as_text
from pathkernel.tabular.spelling import numbered, spelling
from pathkernel.tabular.style import Style
from pathkernel.tabular.tables import check_size

MOST_BYTES = 500 * 10**6
MOST_CELLS = 25 * 10**6
HEADER_WITHIN = 50  # rows
NUMERAL = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")

Row = Sequence[Any]


@dataclass(frozen=True)
class Changes:
    """New cells for some rows of one column, and rows to remove. Rows go by their numbers."""

    column: str
    cells: Mapping[int, Any]
    dropped: Collection[int]


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A table as its file holds it. Each format has a subclass, which remembers how the file is laid out.

    Attributes:
        path: The file.
        cells: Text, unless the format types them. The index holds the row numbers.
        notes: What the reader had to choose, in sentences.
        style: The encoding or the sheet that was read.
        separator: The mark between cells, in a text file.
    """

    path: Path
    cells: pd.DataFrame
    notes: Sequence[str] = field(default_factory=list)
    style: Style = field(default_factory=Style)
    separator: str | None = None

    def write(self, changes: Changes, out: Path) -> None:
        """Writes a copy of the file to ``out``, with only these changes."""
        raise NotImplementedError


class HeaderRank(NamedTuple):
    """Greater is more like the header: how many of the wanted names a row holds, then how many cells it fills."""

    names: int
    filled: int


def check_bytes(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise PathKernelError(f"{path} is over the limit of {MOST_BYTES // 10**6} MB. Use a sample of it.")


def check_cells(rows: int, columns: int) -> None:
    check_size(rows, columns)
    if rows * columns > MOST_CELLS:
        raise PathKernelError(f"The data has more than {MOST_CELLS:,} cells, which is the limit. Use a sample of it.")


def column_names(header: Iterable[Any], path: Path) -> list[str]:
    names = [" ".join(as_text(name).split()) or f"Unnamed {place}" for place, name in enumerate(header, 1)]
    repeated = pd.Index(names).duplicated()
    if repeated.any():
        raise PathKernelError(f"Two columns of {path} are named {names[repeated.argmax()]!r}. Rename one.")
    return names


def filled(row: Row) -> int:
    return sum(bool(as_text(cell).strip()) for cell in row)


def are_positions(wanted: Collection[str], width: int) -> bool:
    return bool(wanted) and set(wanted) <= set(numbered(width))


def find_header(top: Sequence[Row], wanted: Collection[str]) -> tuple[HeaderRank, int]:
    """The rank and position of the best header among the ``top`` rows. Titles and notes fill too few cells."""
    counts = [filled(row) for row in top]
    usual = max(set(counts) - {0}, key=lambda count: (counts.count(count), count), default=0)
    wide = [place for place, count in enumerate(counts) if count > usual / 2]
    if not wide:
        return HeaderRank(0, 0), 0
    if are_positions(wanted, len(top[wide[0]])):  # any row of data may hold such a number
        return HeaderRank(0, counts[wide[0]]), wide[0]
    spellings = set(map(spelling, wanted))
    names = [len(spellings.intersection(map(spelling, row))) for row in top]
    place = max(wide, key=names.__getitem__)
    return HeaderRank(names[place], counts[place]), place


def fits_column(first: str, below: Sequence[str]) -> bool | None:
    """Whether the first cell of a column is like those below it. None where they have nothing in common to go by."""
    below = [cell for cell in below if cell not in MISSING]
    if first in MISSING or not below:
        return None
    if all(NUMERAL.fullmatch(cell) for cell in below):
        return bool(NUMERAL.fullmatch(first))
    counts = Counter(below)
    if first in counts:
        return True
    return False if min(counts.values()) > 2 else None


def has_header(rows: Sequence[Row], rank: HeaderRank, wanted: Collection[str]) -> bool:
    """Whether the first of ``rows`` names the columns, or is already data."""
    if rank.names:
        return True
    first, *below = ([spelling(cell) for cell in row] for row in rows)
    if first in (numbered(len(first)), ["0", *numbered(len(first) - 1)]):
        return True
    fits = []
    for place, cell in enumerate(first):
        fits.append(fits_column(cell, [row[place] for row in below if place < len(row)]))
    if False in fits:
        return True
    return not (True in fits or are_positions(wanted, len(first)))


def under_header(rows: Iterator[Row], wanted: Collection[str], path: Path) -> tuple[pd.DataFrame, dict[str, int]]:
    """The cells of the rows that hold data, and each column's position in a row. The header holds ``wanted`` names."""
    top = list(islice(rows, HEADER_WITHIN))
    rank, place = find_header(top, wanted)
    if not rank.filled:
        return pd.DataFrame(), {}
    if has_header(top[place:], rank, wanted):
        header, start = list(top[place]), place + 1
    else:
        header, start = numbered(len(top[place])), place
    width = len(header)
    body = {}
    for number, row in enumerate(chain(top[start:], rows), start + 1):
        if len(row) > width and filled(row[width:]):
            raise PathKernelError(
                f"Row {number} of {path} has {len(row)} cells, but the header has {width}. "
                "Put quotes around cells that contain the separator."
            )
        repeats_header = start > place and width > 1 and row == header  # as in files that were pasted together
        if not repeats_header and any(as_text(cell).strip() for cell in row):
            body[number] = [*row, *[""] * (width - len(row))][:width]
            check_cells(len(body), width)
    cells = pd.DataFrame(list(body.values()), index=list(body), columns=range(width), dtype=object)
    places = [place for place in range(width) if header[place] != "" or filled(cells[place].tolist())]
    names = column_names([header[place] for place in places], path)
    return cells[places].set_axis(names, axis=1), dict(zip(names, places, strict=True))
