"""What a reviewer decided about each row: to keep its label, to change it, or to drop the row."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import xxhash

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import all_text
from pathkernel.tabular.files import read_grid
from pathkernel.tabular.spelling import find_column, spelling
from pathkernel.tabular.style import Style

DECISIONS = ("keep", "relabel", "drop")
COLUMNS = ("row", "decision", "label")
FINGERPRINT = "fingerprint"
ROW_NUMBER = re.compile(r"^(?:row |#)?(0|[1-9]\d*)(?:\.0+)?$")
GUARD = re.compile(r"^'(?=[\t\r]|\s*[-=+@＝＋－＠])")  # the apostrophe that keeps a spreadsheet from running a cell


def fingerprint(content: bytes) -> str:
    """A short code for what a row holds. Its first letter keeps spreadsheets from reading it as a number."""
    return f"x{xxhash.xxh32_hexdigest(content)}"


def row_fingerprints(texts: pd.DataFrame, target: str) -> list[str]:
    """They include the ``target``, so that decisions on one column are never written into another."""
    rows = ("\x1f".join([target, *row]) for row in texts.to_numpy(object).tolist())
    return [fingerprint(row.encode(errors="replace")) for row in rows]


def file_fingerprints(files: Iterable[Path]) -> list[str]:
    return [fingerprint(file.read_bytes()) for file in files]


def read_decisions(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Reads the decisions that an audit page saved, or that a person typed.

    Args:
        path: A CSV file with the columns ``row``, ``decision`` and ``label``. A decision is ``keep``, ``relabel`` or
            ``drop``, and ``label`` is the new label.

    Returns:
        A table of texts, indexed by row, with ``decision``, ``label`` and the file's other columns. Rows are integers
        if all of them are numbers. For the page of ``run.audit()``, they are the run's ids.

    Raises:
        PathKernelError: A column is missing, a decision is none of the three, or a row has two different ones.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "decisions.csv").write_text("row,decision,label\\n7,relabel,ham\\n12,drop,\\n")
        ...     decisions = read_decisions(Path(folder, "decisions.csv"))
        >>> decisions.index[decisions["decision"] == "drop"].tolist()
        [12]
    """
    cells = all_text(read_grid(Path(path), COLUMNS, Style()).cells)
    return checked(cells.replace(GUARD, "", regex=True), str(path))


def checked(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """``table`` in the form that `read_decisions` gives."""
    table = all_text(table.rename(columns=lambda name: GUARD.sub("", str(name))))
    names = {find_column(name, table.columns): name for name in (*COLUMNS, FINGERPRINT)}
    table = table.rename(columns=names)
    if "row" not in table or not ("decision" in table or "label" in table):
        raise PathKernelError(f"{source} holds no decisions. Its first line must be row,decision,label.")
    for name in COLUMNS:
        table[name] = table[name].str.strip() if name in table else ""
    table["decision"] = table["decision"].map(spelling)
    table = table[(table["decision"] != "") | (table["label"] != "")]
    for row, decision, label in table[list(COLUMNS)].itertuples(index=False):
        if not row:
            raise PathKernelError(f"A decision in {source} has no row. Give its number.")
        if decision not in (*DECISIONS, ""):
            raise PathKernelError(f"Row {row} has the decision {decision!r} in {source}. Write keep, relabel or drop.")
        if decision == "relabel" and not label:
            raise PathKernelError(f"Row {row} is to be relabelled, but {source} gives no label. Add it.")
    numbers = table["row"].map(spelling).astype(object).str.extract(ROW_NUMBER)[0]
    if numbers.notna().all():
        table["row"] = numbers.map(int)
    table = table.drop_duplicates(list(COLUMNS)).set_index("row")
    if table.index.has_duplicates:
        row = table.index[table.index.duplicated()][0]
        raise PathKernelError(f"Row {row} has two different decisions in {source}. Delete one.")
    return table
