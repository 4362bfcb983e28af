"""CSV, and its relatives with other separators."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.formats.grid import (
    HEADER_WITHIN,
    MOST_BYTES,
    Changes,
    Grid,
    HeaderRank,
    find_header,
    under_header,
)
from pathkernel.tabular.formats.textfiles import Passage, TextFile
from pathkernel.tabular.style import Style

ONE_COLUMN = "\x1f"  # a separator that never occurs, and so reads whole lines, commas and all
SEPARATORS = f"{ONE_COLUMN},;\t|"
HINT = re.compile(r"sep=.\r?\n")  # a first line that Excel does not show as a row


def lines_of(text: str) -> io.StringIO:
    lines = io.StringIO(text, newline="")
    if HINT.match(text):
        lines.readline()
    return lines


def rows_of(lines: io.StringIO, separator: str, *, quoted: bool = True, strict: bool = True) -> Any:
    csv.field_size_limit(MOST_BYTES)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=strict)


def ways_to_quote(separator: str) -> tuple[bool, ...]:
    """Many programs write tab-separated files without quoting, so that a cell may start with a quote."""
    return (True, False) if separator in ("\t", ONE_COLUMN) else (True,)


def find_separator(text: str, wanted: Collection[str]) -> str:
    lines = lines_of(text)
    start = lines.tell()

    def rank(separator: str, quoted: bool) -> HeaderRank:
        lines.seek(start)
        top = list(islice(rows_of(lines, separator, quoted=quoted, strict=False), HEADER_WITHIN))
        found, place = find_header(top, wanted)
        is_ragged = sum(len(row) != len(top[place]) for row in top[place:] if row) > len(top) / 4
        # Without a name to go by, a mark is the separator only if it splits all rows alike.
        return HeaderRank(0, 0) if is_ragged and not found.names else found

    dialects = [(separator, quoted) for separator in SEPARATORS for quoted in ways_to_quote(separator)]
    return max(dialects, key=lambda dialect: rank(*dialect))[0]


@dataclass(frozen=True, kw_only=True)
class DelimitedGrid(Grid):
    file: TextFile
    separator: str
    quoted: bool
    places: dict[str, int]

    @classmethod
    def read(cls, path: Path, wanted: Collection[str], style: Style) -> "DelimitedGrid":
        file = TextFile.read(path, style.encoding)
        separator = find_separator(file.text, wanted)
        for quoted in ways_to_quote(separator):
            rows = rows_of(lines_of(file.text), separator, quoted=quoted)
            try:
                cells, places = under_header(rows, wanted, path)
            except csv.Error:
                continue
            notes = file.notes(style.encoding)
            return cls(
                path=path,
                cells=cells,
                notes=notes,
                style=Style(encoding=file.encoding),
                separator=separator,
                file=file,
                quoted=quoted,
                places=places,
            )
        raise PathKernelError(
            f"{path} has an unmatched quote at or above line {rows.line_num}. Close it, or double it."
        )

    def write(self, changes: Changes, out: Path) -> None:
        self.file.write(self._passages(changes), out)

    def _passages(self, changes: Changes) -> Iterator[Passage]:
        lines = lines_of(self.file.text)
        start = lines.tell()
        for number, _ in enumerate(rows_of(lines, self.separator, quoted=self.quoted), 1):
            end = lines.tell()
            if number in changes.dropped:
                yield start, end, ""
            elif number in changes.cells:
                yield self._new_cell(start, self.places[changes.column], as_text(changes.cells[number]))
            start = end

    def _new_cell(self, start: int, place: int, text: str) -> Passage:
        """Replaces the cell at ``place`` of the row that begins at ``start``. It keeps its quotes and padding."""
        separator = re.escape(self.separator)
        bare = rf"[^{separator}\r\n]*?"
        content = rf'"(?:[^"]|"")*+"|{bare}' if self.quoted else bare
        pattern = re.compile(rf" *+({content}) *(?:({separator})|(?=[\r\n])|\Z)")
        for reached, match in enumerate(pattern.finditer(self.file.text, start)):
            if reached == place:
                break
            if not match[2]:  # the row ends early
                return match.end(), match.end(), self.separator * (place - reached) + self._cell_text(text, "")
        return match.start(1), match.end(1), self._cell_text(text, match[1])

    def _cell_text(self, text: str, old: str) -> str:
        needs_quotes = text.startswith('"') or any(mark in text for mark in (self.separator, "\r", "\n"))
        if self.quoted and (needs_quotes or '"' in text or old.startswith('"')):
            return '"' + text.replace('"', '""') + '"'
        return text
