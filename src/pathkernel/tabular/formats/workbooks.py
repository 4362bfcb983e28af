"""Excel and OpenDocument workbooks."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.formats.grid import HEADER_WITHIN, Changes, Grid, check_cells, find_header, under_header
from pathkernel.tabular.spelling import find_column, quoted
from pathkernel.tabular.style import Style


def candidate_sheets(book: CalamineWorkbook, chosen: str | None, path: Path) -> list[str]:
    """The ``chosen`` sheet, or else those that the workbook's owner sees."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if chosen is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible] or names
    found = find_column(chosen, names)
    if found is None:
        raise PathKernelError(f"{path} has no sheet {chosen!r}. Its sheets are {quoted(names, 20)}.")
    return [found]


def rows_of(sheet: CalamineSheet, header: int, *, merges: bool) -> list[list[Any]]:
    """Below the ``header``, a cell that is merged over several rows holds for each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else []:
        if header < top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


@dataclass(frozen=True, kw_only=True)
class WorkbookGrid(Grid):
    places: dict[str, int]

    @classmethod
    def read(cls, path: Path, wanted: Collection[str], style: Style) -> "WorkbookGrid":
        """Reads the first of the visible sheets whose header holds the most of the wanted names."""
        merges = path.suffix.lower() != ".ods"  # the reader knows none there
        with CalamineWorkbook.from_path(path) as book:
            names = candidate_sheets(book, style.sheet, path)
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=merges) for name in names}
        ranks, headers = {}, {}
        for name, sheet in sheets.items():
            check_cells(sheet.total_height, sheet.total_width)
            rank, headers[name] = find_header(sheet.to_python(skip_empty_area=False, nrows=HEADER_WITHIN), wanted)
            ranks[name] = (rank.names, rank.filled > 0)
        best = max(names, key=ranks.__getitem__)
        cells, places = under_header(iter(rows_of(sheets[best], headers[best], merges=merges)), wanted, path)
        rivals = [name for name in names if name != best and ranks[name] == ranks[best]]
        notes = [f"Sheet {best!r} was read, and not {quoted(rivals)}. --sheet chooses another."] if rivals else []
        return cls(path=path, cells=cells, notes=notes, style=Style(sheet=best), places=places)

    def write(self, changes: Changes, out: Path) -> None:
        if self.path.suffix.lower() not in (".xlsx", ".xlsm") or out.suffix.lower() != self.path.suffix.lower():
            raise PathKernelError(
                f"Cannot write {self.path.name} as {out.name}. Save the workbook as xlsx, and give --out that ending. "
                "The decisions stay valid."
            )
        from pathkernel.tabular.formats.xlsx import write_changed  # its libraries are slow to load

        write_changed(self.path, str(self.style.sheet), self.places[changes.column] + 1, changes, out)
