"""What becomes of a spreadsheet's references, such as ``$B$2:$B$9``, when rows are removed."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection

from openpyxl.formula.tokenizer import Token, Tokenizer

BROKEN = "#REF!"
AREA = re.compile(r"(\$?[A-Z]{1,3}\$?)(\d+)(?::(\$?[A-Z]{1,3}\$?)(\d+))?|(\$?)(\d+):(\$?)(\d+)")


class RowRemoval:
    """Moves references as a spreadsheet does when these ``rows`` of ``sheet`` are deleted.

    >>> removal = RowRemoval("Data", [3, 4])
    >>> removal.formula('SUM(B2:B9)+Data!$A$5+Other!A5&"A5"', on_sheet=True)
    'SUM(B2:B7)+Data!$A$3+Other!A5&"A5"'
    >>> removal.areas("A1:C3 B4 5:6"), removal.formula("'Data'!A3+A9", on_sheet=False)
    ('A1:C2 3:4', '#REF!+A9')
    """

    def __init__(self, sheet: str, rows: Collection[int]) -> None:
        self.sheet = sheet
        self.rows = sorted(rows)

    def row(self, number: int) -> int:
        """The row's new number. A removed row gives that of the row that takes its place."""
        return number - bisect_left(self.rows, number)

    def area(self, reference: str, *, sliding: bool = False) -> str | None:
        """None if all its rows are removed, unless it is ``sliding`` on to the next. Names stay as they are."""
        match = AREA.fullmatch(reference)
        if not match:
            return reference
        left, top, right, bottom = match.groups()[:4] if match[2] else match.groups()[4:]
        last = int(bottom or top)
        first, last = self.row(int(top)), last - bisect_right(self.rows, last)
        if last < first and not sliding:
            return None
        return f"{left}{first}:{right}{max(first, last)}" if bottom else f"{left}{first}"

    def areas(self, references: str) -> str:
        """Of a list of areas, those that remain."""
        return " ".join(filter(None, map(self.area, references.split())))

    def formula(self, text: str, *, on_sheet: bool, sliding: bool = False) -> str:
        """``on_sheet`` says whether a reference that names no sheet means the one that loses rows."""
        pieces = []
        for token in Tokenizer(f"={text}").items:
            is_reference = token.type == Token.OPERAND and token.subtype == Token.RANGE
            pieces.append(self._reference(token.value, on_sheet, sliding) if is_reference else token.value)
        return "".join(pieces)

    def _reference(self, text: str, on_sheet: bool, sliding: bool) -> str:
        sheet, mark, reference = text.rpartition("!")
        name = sheet.removeprefix("'").removesuffix("'").replace("''", "'")
        is_affected = name.casefold() == self.sheet.casefold() if mark else on_sheet
        if not is_affected:
            return text
        moved = self.area(reference, sliding=sliding)
        return BROKEN if moved is None else f"{sheet}{mark}{moved}"
