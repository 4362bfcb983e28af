"""A file as a grid of cells, under its header, with the row numbers that a spreadsheet shows."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet
import pandas as pd
from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]
from python_calamine import CalamineError, CalamineWorkbook

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.kinds import spelling
from pathkernel.tabular.tables import check_size

MOST_BYTES = 500 * 10**6
MOST_CELLS = 25 * 10**6
HEADER_WITHIN = 50  # rows
SEPARATORS = "\x1f,;\t|"  # the first never occurs, and so reads a file of one column, commas and all
ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "cp1250",
    "cp1251",
    "cp1252",
    "cp1253",
    "cp1254",
    "cp932",
    "cp949",
    "gb18030",
]

Row = Sequence[Any]


def read_cells(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """Cells are text, unless the format types them. The header is known by the ``wanted`` names that it holds."""
    if not path.is_file():
        raise PathKernelError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MOST_BYTES:
        raise PathKernelError(f"{path} is over the limit of {MOST_BYTES // 10**6} MB. Use a sample of it.")
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise PathKernelError(f"Cannot read {suffix} files. Save {path} as CSV, TSV, xlsx, Parquet or JSON Lines.")
    try:
        cells = READERS[suffix](path, {spelling(name) for name in wanted})
    except (CalamineError, ArrowException, UnicodeError) as error:
        raise PathKernelError(f"{path} is not a readable {suffix} file ({error}). Save it again.") from None
    if cells.empty:
        raise PathKernelError(f"{path} has no rows of data. Give a header, and a row for each example.")
    return cells.set_axis(column_names(cells.columns, path), axis=1)


def check_cells(rows: int, columns: int) -> None:
    check_size(rows, columns)
    if rows * columns > MOST_CELLS:
        raise PathKernelError(f"The data has more than {MOST_CELLS:,} cells, which is the limit. Use a sample of it.")


def column_names(header: Iterable[Any], path: Path) -> list[str]:
    names = [" ".join(as_text(name).split()) or f"Unnamed {place}" for place, name in enumerate(header, 1)]
    if (repeated := pd.Index(names).duplicated()).any():
        raise PathKernelError(f"Two columns of {path} are named {names[repeated.argmax()]!r}. Rename one.")
    return names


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


def filled(row: Row) -> int:
    return sum(bool(as_text(cell).strip()) for cell in row)


def find_header(top: Sequence[Row], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """How good the best header among the ``top`` rows is, and its position. Titles and notes fill too few cells."""
    counts = [filled(row) for row in top]
    usual = max(set(counts) - {0}, key=lambda count: (counts.count(count), count), default=0)
    names = [len({spelling(cell) for cell in row} & set(wanted)) for row in top]
    wide = [place for place, count in enumerate(counts) if count > usual / 2]
    place = max(wide, key=names.__getitem__, default=0)
    return ((names[place], counts[place]) if wide else (0, 0)), place


def under_header(rows: Iterator[Row], wanted: Collection[str], path: Path) -> pd.DataFrame:
    top = list(islice(rows, HEADER_WITHIN))
    place = find_header(top, wanted)[1]
    header = list(top[place]) if top else []
    body = {}
    for number, row in enumerate(chain(top[place + 1 :], rows), place + 2):
        if len(row) > len(header) and filled(row[len(header) :]):
            raise PathKernelError(
                f"Row {number} of {path} has {len(row)} cells, but the header has {len(header)}. "
                "Put quotes around cells that contain the separator."
            )
        # Files that were pasted together repeat their header.
        if any(as_text(cell).strip() for cell in row) and (row != header or len(header) == 1):
            body[number] = [*row, *[""] * (len(header) - len(row))][: len(header)]
            check_cells(len(body), len(header))
    cells = pd.DataFrame(list(body.values()), index=list(body), columns=header, dtype=object)
    return cells.loc[:, [name != "" or filled(column.tolist()) > 0 for name, column in cells.items()]]


def text_of(path: Path) -> str:
    raw = path.read_bytes()
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)
    return raw.decode(found["encoding"] or "utf-8")


def read_delimited(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    text = re.sub(r"\Asep=.\r?\n", "", text_of(path))  # a hint that Excel does not show as a row
    csv.field_size_limit(MOST_BYTES)
    lines = io.StringIO(text, newline="")

    def reader(separator: str, **options: Any) -> Any:
        lines.seek(0)
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)

    separator = max(SEPARATORS, key=lambda each: find_header(list(islice(reader(each), HEADER_WITHIN)), wanted)[0])
    # Many programs write tab-separated files without quoting, so that a cell may start with a quote.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 2 if separator in "\t\x1f" else 1]:
        rows = reader(separator, quoting=quoting, strict=True)
        try:
            cells = under_header(rows, wanted, path)
        except csv.Error:
            continue
        cells.attrs["separator"] = separator
        return cells
    raise PathKernelError(f"{path} has an unmatched quote at or above line {rows.line_num}. Close it, or double it.")


def read_workbook(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """Reads the first of the sheets whose header holds the most of the wanted names."""
    with CalamineWorkbook.from_path(path) as book:
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
    for sheet in sheets:
        check_cells(sheet.total_height, sheet.total_width)
    tops = [find_header(sheet.to_python(skip_empty_area=False, nrows=HEADER_WITHIN), wanted)[0] for sheet in sheets]
    best = max(range(len(sheets)), key=lambda index: (tops[index][0], tops[index][1] > 0))
    return under_header(iter(sheets[best].to_python(skip_empty_area=False)), wanted, path)


def read_parquet(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    with parquet.ParquetFile(path) as file:
        check_cells(file.metadata.num_rows, file.metadata.num_columns)
        cells = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    return cells.drop(columns="__index_level_0__", errors="ignore").set_axis(cells.index + 2)


def read_json_lines(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """Line n is row n + 1, as it would be under a header."""
    records = {}
    for number, line in enumerate(io.StringIO(text_of(path), newline=None), 1):
        if line.strip():
            try:
                records[number + 1] = {**json.loads(line)}
            except (ValueError, TypeError):
                raise PathKernelError(f"Line {number} of {path} is not a JSON object. Put one on each line.") from None
            check_cells(len(records), len(records[number + 1]))
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


READERS: dict[str, Callable[[Path, Collection[str]], pd.DataFrame]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ""], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
}
