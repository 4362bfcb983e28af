"""Changes to an xlsx workbook, made in its own XML so that all else stays as it is.

Loading and saving it through a library would lose what that library does not know, such as charts and the stored
results of formulas. The parts and their names are those of ECMA-376.
"""

import posixpath
import re
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lxml import etree
from openpyxl.formula.tokenizer import TokenizerError
from openpyxl.formula.translate import Translator
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.formats.grid import Changes
from pathkernel.tabular.formats.references import BROKEN, RowRemoval

RULES = ("{*}formula", "{*}formula1", "{*}formula2")  # of formats and validation, written for their first cell
FORMULAS = ("{*}f", "{*}definedName", "{*}calculatedColumnFormula", *RULES)
WITH_FORMULAS = re.compile(r"/(worksheets|charts|tables)/[^/]+\.xml$")
NOTE_SHAPE = re.compile(rb"<(\w+:)shape\b(?:(?!</\1shape>).)*?<\w+:Row>(\d+)<.*?</\1shape>", re.DOTALL)


class Package:
    """The files inside a workbook. Only those that are opened with `tree` are written anew."""

    def __init__(self, path: Path) -> None:
        with ZipFile(path) as archive:
            self._entries = archive.infolist()
            self.parts = {entry.filename: archive.read(entry) for entry in self._entries}
        self._trees: dict[str, Any] = {}

    def parse(self, part: str) -> Any:
        return etree.fromstring(self.parts[part], etree.XMLParser(resolve_entities=False, huge_tree=True))

    def tree(self, part: str) -> Any:
        if part not in self._trees:
            self._trees[part] = self.parse(part)
        return self._trees[part]

    def related(self, part: str, kind: str) -> dict[str, str]:
        """The parts of this ``kind`` that ``part`` links to, by the link's id."""
        links = links_of(part)
        found = {}
        for link in self.parse(links) if links in self.parts else []:
            if link.get("Type", "").endswith(f"/{kind}"):
                target = posixpath.join("/", posixpath.dirname(part), link.get("Target"))
                found[link.get("Id")] = posixpath.normpath(target).lstrip("/")
        return found

    def remove(self, owner: str, kind: str) -> None:
        """Removes the parts of this ``kind`` that ``owner`` links to, and all mention of them."""
        for link, part in self.related(owner, kind).items():
            self.parts.pop(part, None)
            for index, key, value in ((links_of(owner), "Id", link), ("[Content_Types].xml", "PartName", f"/{part}")):
                for entry in self.tree(index).xpath(f"*[@{key}=$value]", value=value):
                    entry.getparent().remove(entry)

    def save(self, path: Path) -> None:
        for part, tree in self._trees.items():
            self.parts[part] = etree.tostring(tree, xml_declaration=True, encoding="UTF-8", standalone=True)
        with ZipFile(path, "w") as archive:
            for entry in self._entries:
                if entry.filename in self.parts:
                    archive.writestr(entry, self.parts[entry.filename])


def links_of(part: str) -> str:
    folder, name = posixpath.split(part)
    return posixpath.join(folder, "_rels", f"{name}.rels")


def write_changed(path: Path, sheet: str, column: int, changes: Changes, out: Path) -> None:
    """Writes a copy of the workbook, with the ``changes`` made in the ``column`` of ``sheet`` (counted from 1)."""
    package = Package(path)
    (book,) = package.related("", "officeDocument").values()
    (link,) = package.tree(book).xpath("*/*[local-name()='sheet'][@name=$name]/@*[local-name()='id']", name=sheet)
    part = package.related(book, "worksheet")[link]
    rows = numbered_rows(package.tree(part))
    try:
        unshare_formulas(package.tree(part))
        for number, value in changes.cells.items():
            set_value(cell_in(rows[number], column), value)
        if changes.dropped:
            removal = RowRemoval(sheet, changes.dropped)
            remove_rows(rows, removal)
            move_attachments(package, part, removal)
            move_formulas(package, book, part, removal)
    except TokenizerError as error:
        raise PathKernelError(f"{path} has a formula that cannot be read ({error}). Replace it by its value.") from None
    package.remove(book, "calcChain")  # the order of calculation, which lists cells and is rebuilt where missing
    for settings in package.tree(book).iter("{*}calcPr"):
        settings.set("fullCalcOnLoad", "1")
    package.save(out)


def numbered_rows(sheet: Any) -> dict[int, Any]:
    """The rows by their numbers. Rows and cells that leave their place to be counted get it written out."""
    rows, number = {}, 0
    for row in sheet.find("{*}sheetData").iterfind("{*}row"):
        number = int(row.get("r", number + 1))
        rows[number] = row
        row.set("r", str(number))
        column = 0
        for cell in row.iterfind("{*}c"):
            column = column_of(cell) if "r" in cell.attrib else column + 1
            cell.set("r", f"{get_column_letter(column)}{number}")
    return rows


def column_of(cell: Any) -> int:
    return coordinate_to_tuple(cell.get("r"))[1]


def unshare_formulas(sheet: Any) -> None:
    """A formula that was filled down is stored once, in its first cell. This gives every cell its own."""
    firsts = {}
    for formula in sheet.iterfind(".//{*}f[@t='shared']"):
        place, group = formula.getparent().get("r"), formula.get("si")
        if formula.text:
            firsts[group] = Translator(f"={formula.text}", place)
        else:
            formula.text = firsts[group].translate_formula(place).removeprefix("=")
        for name in ("t", "si", "ref"):
            formula.attrib.pop(name, None)


def add_child(parent: Any, name: str) -> Any:
    return etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, name))


def cell_in(row: Any, column: int) -> Any:
    """An empty cell is not stored, and is added in its place."""
    cells = {column_of(cell): cell for cell in row.iterfind("{*}c")}
    if column not in cells:
        cells[column] = add_child(row, "c")
        cells[column].set("r", f"{get_column_letter(column)}{row.get('r')}")
        row.insert(sorted(cells).index(column), cells[column])
        row.attrib.pop("spans", None)
    return cells[column]


def set_value(cell: Any, value: Any) -> None:
    """The cell keeps its format. Text is stored as text, so it is never taken for a formula."""
    del cell[:]
    if isinstance(value, bool):
        cell.set("t", "b")
        add_child(cell, "v").text = str(int(value))
    elif isinstance(value, int | float):
        cell.set("t", "n")
        add_child(cell, "v").text = as_text(value)
    else:
        cell.set("t", "inlineStr")
        add_child(add_child(cell, "is"), "t").text = as_text(value)


def remove_rows(rows: dict[int, Any], removal: RowRemoval) -> None:
    for number in removal.rows:
        row = rows.pop(number)
        row.getparent().remove(row)
    for number, row in rows.items():
        row.set("r", str(removal.row(number)))
        for cell in row.iterfind("{*}c"):
            cell.set("r", removal.area(cell.get("r")))


def move_attachments(package: Package, sheet: str, removal: RowRemoval) -> None:
    """Merged cells, links, filters, tables, notes and rules move with their rows, and go when those go."""
    parts = [sheet]
    for kind in ("table", "comments", "threadedComment"):
        parts += package.related(sheet, kind).values()
    for part in parts:
        for element in package.tree(part).xpath("descendant-or-self::*[@ref or @sqref or local-name()='sqref']"):
            if etree.QName(element).localname != "selection":
                move_element(element, removal)
    for part in package.related(sheet, "vmlDrawing").values():
        package.parts[part] = NOTE_SHAPE.sub(lambda shape: moved_note(shape, removal), package.parts[part])


def move_element(element: Any, removal: RowRemoval) -> None:
    attribute = next((name for name in ("ref", "sqref") if name in element.attrib), None)
    remaining = removal.areas(element.get(attribute) if attribute else element.text)
    if remaining and attribute:
        element.set(attribute, remaining)
    elif remaining:
        element.text = remaining
    else:
        remove_element(element if attribute else element.getparent())


def remove_element(element: Any) -> None:
    """Most lists of the format may not be empty, and some state their length."""
    parent = element.getparent()
    parent.remove(element)
    if "count" in parent.attrib:
        parent.set("count", str(len(parent)))
    if not len(parent) and etree.QName(parent).localname not in ("commentList", "ThreadedComments"):
        remove_element(parent)


def moved_note(shape: re.Match[bytes], removal: RowRemoval) -> bytes:
    """The box of a note, in a drawing that need not be valid XML. It counts rows from 0."""
    number = int(shape[2]) + 1
    if number in removal.rows:
        return b""
    before, after = shape.string[shape.start() : shape.start(2)], shape.string[shape.end(2) : shape.end()]
    return b"%s%d%s" % (before, removal.row(number) - 1, after)


def move_formulas(package: Package, book: str, sheet: str, removal: RowRemoval) -> None:
    """Rewrites every formula that reads the sheet: in cells, rules, names and charts."""
    own = {sheet, *package.related(sheet, "table").values()}
    others = [part for part, content in package.parts.items() if WITH_FORMULAS.search(part) and b"!" in content]
    for part in {book, *own, *others}:
        tree = package.tree(part)
        unshare_formulas(tree)
        rules = set(tree.iter(*RULES))
        for formula in tree.iter(*FORMULAS):
            if not formula.text:
                continue
            moved = removal.formula(formula.text, on_sheet=part in own, sliding=formula in rules)
            is_cell = etree.QName(formula.getparent()).localname == "c"
            if is_cell and moved.count(BROKEN) > formula.text.count(BROKEN):
                raise PathKernelError(
                    f"The formula ={formula.text} reads a row that is to be dropped, and would break. "
                    "Replace such formulas by their values."
                )
            formula.text = moved
