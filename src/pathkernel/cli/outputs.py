"""Files that the commands write."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.tabular.cells import as_text

FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠].", re.DOTALL)
NUMBER = re.compile(r"\s*[-+][\d.,]+([eE][-+]?\d+)?%?\s*")


def inert(cell: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> inert("=1+1"), inert("-2+cmd"), inert("-2.5"), inert(0.5)
    ("'=1+1", "'-2+cmd", '-2.5', '0.5')
    """
    text = as_text(cell)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def inert_column(cells: pd.Series) -> list[str]:
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    return np.array(list(map(inert, distinct.tolist())), object)[codes].tolist()


def free_name(name: str, taken: pd.Index) -> str:
    """
    >>> free_name("score", pd.Index(["score", "score (original)"]))
    'score (original) (original)'
    """
    return free_name(f"{name} (original)", taken) if name in taken else name


def csv_text(results: Mapping[str, Sequence[Any]], cells: pd.DataFrame) -> str:
    """``results``, then the original columns. Those whose name is taken become "label (original)" and so on."""
    names = [free_name(name, cells.columns) if name.lower() in results else name for name in cells.columns]
    columns = [pd.Series(column, dtype=object) for column in results.values()] + [cells[name] for name in cells]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, [*results, *names]))
    writer.writerows(zip(*map(inert_column, columns), strict=True))
    return text.getvalue()


def write_csv(path: Path, text: str) -> None:
    """Excel needs a byte-order mark to read anything but ASCII."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8" if text.isascii() else "utf-8-sig", errors="replace", newline="") as file:
        file.write(text)


def rounded(values: Any, scale: float = 1) -> list[float]:
    """To a millionth of ``scale``, which is about what the network's arithmetic resolves."""
    digits = 6 - int(f"{scale:e}".partition("e")[2])
    return [round(float(value), digits) for value in values]


def unused(folder: Path) -> Path:
    """``folder``, or else the first of ``folder-2``, ``folder-3`` and so on that holds nothing."""
    names = (folder if number == 1 else Path(f"{folder.resolve()}-{number}") for number in count(1))
    return next(name for name in names if not name.exists() or (name.is_dir() and not any(name.iterdir())))
