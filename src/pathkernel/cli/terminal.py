"""What a command prints. Users' text is never read as markup or as terminal codes."""

import json as json_module
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

LONGEST_CELL = 90
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+")


def printable(text: str) -> str:
    return CONTROLS.sub(" ", text)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Long cells are cut short. The last column takes the room that is left."""
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, expand=False)
    for position, name in enumerate(header, 1):
        last = position == len(header)
        shown.add_column(Text(printable(name)), no_wrap=not last, max_width=None if last else 24)
    for row in rows:
        shown.add_row(*(Text(shortened(printable(str(cell)))) for cell in row))
    return shown


def shortened(text: str) -> str:
    """Cut to the longest cell. The reports' own helper would load torch, which ``--help`` must not wait for."""
    return text if len(text) <= LONGEST_CELL else text[: LONGEST_CELL - 1] + "…"


@dataclass(frozen=True)
class Result:
    """``facts`` for programs, and ``message`` for people. With ``csv``, that goes to a pipe, and the message aside."""

    facts: dict[str, Any]
    message: Sequence[str | Table]
    csv: str | None = None

    def show(self, *, json: bool) -> None:
        if json:
            print(json_module.dumps(self.facts, indent=2, allow_nan=False))
            return
        console = Console(stderr=self.csv is not None, highlight=False)
        for part in self.message:
            if isinstance(part, str):
                console.print(Text(printable(part)), soft_wrap=True)
            else:
                console.print("", part, "")
        if self.csv is not None:
            sys.stdout.buffer.write(self.csv.encode(errors="replace"))
