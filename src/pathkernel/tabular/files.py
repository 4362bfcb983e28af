"""A table's file, whatever its format."""

import dataclasses
import lzma
import re
import zlib
from collections.abc import Callable, Collection
from gzip import BadGzipFile
from pathlib import Path

from pyarrow import ArrowException  # type: ignore[import-untyped]
from python_calamine import CalamineError

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.formats.delimited import DelimitedGrid
from pathkernel.tabular.formats.grid import Grid, check_bytes
from pathkernel.tabular.formats.parquet import PARQUET_SUFFIXES, ParquetGrid
from pathkernel.tabular.formats.records import LINE_SUFFIXES, JsonGrid
from pathkernel.tabular.formats.textfiles import format_suffix
from pathkernel.tabular.formats.workbooks import WorkbookGrid
from pathkernel.tabular.spelling import spelling
from pathkernel.tabular.style import Style

READERS: dict[str, Callable[[Path, Collection[str], Style], Grid]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ""], DelimitedGrid.read),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], WorkbookGrid.read),
    **dict.fromkeys([".json", *LINE_SUFFIXES], JsonGrid.read),
    **dict.fromkeys(PARQUET_SUFFIXES, ParquetGrid.read),
}
DAMAGE = (CalamineError, ArrowException, BadGzipFile, EOFError, zlib.error, lzma.LZMAError, RecursionError)
TOTAL = re.compile(r"(grand )?(totals?|sum):?")


def read_grid(path: Path, wanted: Collection[str], style: Style) -> Grid:
    """Reads a table's file, or a folder of Parquet parts. The header is known by the ``wanted`` names that it holds."""
    if not path.exists():
        raise PathKernelError(f"There is no file {path}. Check the path.")
    check_bytes(path.stat().st_size, path)
    suffix = ".parquet" if path.is_dir() else format_suffix(path)
    if suffix not in READERS:
        raise PathKernelError(f"Cannot read {suffix} files. Save {path} as CSV, TSV, xlsx, Parquet or JSON.")
    try:
        grid = READERS[suffix](path, wanted, style)
    except DAMAGE as error:
        raise PathKernelError(
            f"{path} is not a readable {path.suffix.lower()} file ({error}). Save it again."
        ) from None
    if grid.cells.empty:
        where = f"Sheet {grid.style.sheet!r} of {path}" if grid.style.sheet else path
        raise PathKernelError(f"{where} has no rows of data. Give a header, and a row for each example.")
    return without_total(grid)


def without_total(grid: Grid) -> Grid:
    """A last row is the spreadsheet's own sum if it alone starts with "Total", and the rest is gaps and numbers."""
    cells = grid.cells
    last = [spelling(as_text(cell)) for cell in cells.iloc[-1]]
    start = next((place for place, cell in enumerate(last) if cell), 0)
    others = last[:start] + last[start + 1 :]
    if len(cells) < 2 or not others or not TOTAL.fullmatch(last[start]):
        return grid
    are_sums = "" in others or all(re.search(r"\d", cell) for cell in others)
    column = cells.iloc[:, start]
    if not are_sums or (column == column.iloc[-1]).sum() > 1:
        return grid
    note = f"Row {cells.index[-1]} holds totals, and was left out."
    return dataclasses.replace(grid, cells=cells.iloc[:-1], notes=[*grid.notes, note])
