"""A copy of a user's file or folder with a reviewer's decisions carried out, and nothing else changed."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import all_text, as_text, place_of
from pathkernel.tabular.decisions import FINGERPRINT, checked, file_fingerprints, read_decisions, row_fingerprints
from pathkernel.tabular.files import READERS, read_grid
from pathkernel.tabular.folders import ExampleFolder, file_name
from pathkernel.tabular.formats.grid import Changes, Grid
from pathkernel.tabular.formats.textfiles import format_suffix
from pathkernel.tabular.reading import read_target
from pathkernel.tabular.relabelling import Amounts, Classes, LabelOptions, label_column
from pathkernel.tabular.spelling import spelling
from pathkernel.tabular.style import Style

OWN_COLUMNS = {
    "decision",
    "label",
    "suggested",
    "score",
    "flagged",
    "probability",
    "issue",
    "evidence",
    "reviewed",
    FINGERPRINT,
}


@dataclass(frozen=True)
class Corrections:
    """What `apply` did. Rows go by their numbers in the original table, or by their files.

    Attributes:
        relabelled: The new label of each row that got one: a class's name, or a number.
        dropped: The rows that were left out.
        kept: The rows that were looked at, and left as they are.
    """

    relabelled: dict[Any, Any]
    dropped: list[Any]
    kept: list[Any]


def apply(
    data: str | os.PathLike[str],
    decisions: str | os.PathLike[str] | pd.DataFrame,
    *,
    out: str | os.PathLike[str],
    target: str | None = None,
    new_labels: bool = False,
    task: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> Corrections:
    """Writes a copy of a file or folder with some rows relabelled or dropped, and nothing else changed.

    A text file keeps every other byte. A workbook keeps its other cells, sheets and formats, and its formulas follow
    the rows that move up. In a folder, files move to their new class's subfolder.

    Args:
        data: The table or folder that was audited.
        decisions: A file that `read_decisions` takes, or a table with the same columns.
        out: Where to write. Nothing is overwritten.
        target: The table's column of labels. A folder needs none.
        new_labels: Whether a row may get a class that the data does not have yet. Otherwise that is taken for a slip.
        task: ``"classification"`` or ``"regression"``, where the labels do not show it.
        encoding: The text's encoding, where it is not detected.
        sheet: The workbook's sheet, where it is not the first that has ``target``.
        decimal: ``"point"`` or ``"comma"``, where labels that are numbers can be read in two ways.

    Returns:
        Which rows were relabelled, dropped and kept.

    Raises:
        PathKernelError: ``out`` exists, or the decisions are malformed or were made for other data. Nothing is written.

    Example:
        >>> import tempfile
        >>> decisions = pd.DataFrame({"row": [2, 4], "decision": ["relabel", "drop"], "label": ["ham", ""]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data, out = Path(folder, "sms.csv"), Path(folder, "corrected.csv")
        ...     _ = data.write_text("text,kind\\nHello,spam\\nLunch?,ham\\n???,ham\\nWIN,spam\\n")
        ...     corrections = apply(data, decisions, target="kind", out=out)
        ...     out.read_text().split()
        ['text,kind', 'Hello,ham', 'Lunch?,ham', 'WIN,spam']
    """
    if isinstance(decisions, pd.DataFrame):
        table = checked(decisions if "row" in decisions else decisions.reset_index(names="row"), "The table")
    else:
        table = read_decisions(decisions)
    style = Style(decimal=decimal, encoding=encoding, sheet=sheet)
    return correct(Path(data), table, Path(out), LabelOptions(target, task, style, new_labels))


def correct(data: Path, decisions: pd.DataFrame, out: Path, options: LabelOptions) -> Corrections:
    is_empty_folder = data.is_dir() and out.is_dir() and not any(out.iterdir())
    if out.is_symlink() or (out.exists() and not is_empty_folder):
        raise PathKernelError(f"{out} already exists, and nothing is overwritten. Choose a new name.")
    if out.resolve().is_relative_to(data.resolve()):
        raise PathKernelError(f"{out} is inside {data}, and would become part of the data. Choose another place.")
    folder = ExampleFolder.at(data)
    if folder is None:
        return correct_table(data, decisions, out, options)
    return correct_folder(folder, decisions, out, options.new_labels)


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """Yields where to write. That becomes ``out`` only if all went well."""
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pathkernel-", dir=out.absolute().parent) as scratch:
        draft = Path(scratch, out.name)
        yield draft
        if out.is_dir():
            out.rmdir()  # which fails unless it is empty
        if out.exists():
            raise PathKernelError(f"{out} appeared meanwhile, and is kept. Choose a new name.")
        draft.rename(out)


def other_data(path: Path, problem: str) -> PathKernelError:
    return PathKernelError(
        f"These decisions were made for other data than {path}: {problem}. "
        "Give the data as it was when it was audited, and the same --target."
    )


def check_fingerprints(decisions: pd.DataFrame, compute: Callable[[pd.Index], list[str]], path: Path) -> None:
    """A page notes what each row held. Lines that a person added have no such note."""
    if FINGERPRINT not in decisions:
        return
    noted = decisions[FINGERPRINT][decisions[FINGERPRINT] != ""]
    changed = noted.index[noted.str.lower() != compute(noted.index)]
    if len(changed):
        raise other_data(path, f"{place_of(changed[0])} is not what was reviewed ({len(changed):,} in all)")


def sort_out(decisions: pd.DataFrame, labels: Classes | Amounts) -> tuple[Corrections, dict[Any, Any]]:
    """What the decisions come to, and the new cells. A label without a decision counts where it was changed."""
    dropped = decisions.index[decisions["decision"] == "drop"]
    staying = decisions.drop(index=dropped)
    named = staying["label"][staying["label"] != ""]
    changed = named[labels.differ(named)] if len(named) else named
    torn = changed[staying["decision"][changed.index] == "keep"]
    if len(torn):
        row, label = torn.index[0], torn.iloc[0]
        raise PathKernelError(
            f"The decision for {place_of(row)} is keep, but its label is {as_text(labels.cells[row])!r}, "
            f"not {label!r}. Write relabel, or empty the label, or check that the decisions are for this data."
        )
    if len(dropped) == len(labels.cells):
        raise PathKernelError("These decisions drop every row. Keep at least one.")
    kept = staying.index[staying["decision"] != ""].difference(changed.index, sort=False)
    if changed.empty and dropped.empty and kept.empty:
        raise PathKernelError(
            "These decisions change nothing. Give the file that the audit page's Save button wrote, "
            "or audit.csv with corrections in its column 'label'."
        )
    if changed.empty:
        return Corrections({}, dropped.tolist(), kept.tolist()), {}
    return Corrections(labels.read(changed).to_dict(), dropped.tolist(), kept.tolist()), labels.cells_for(changed)


# Tables


def correct_table(path: Path, decisions: pd.DataFrame, out: Path, options: LabelOptions) -> Corrections:
    grid, target = read_target(path, options.target, options.style)
    if path.is_file() and READERS.get(format_suffix(out)) != READERS[format_suffix(path)]:
        raise PathKernelError(f"The copy is in the format of {path.name}. Give --out a name that ends likewise.")
    texts = all_text(grid.cells)
    absent = decisions.index.difference(texts.index, sort=False)
    if len(absent):
        rows = f"{texts.index[0]} to {texts.index[-1]}"
        row = next((row for row in absent if not str(row).isdecimal()), absent[0])
        raise other_data(path, f"it has no data in row {row} (its rows are {rows}, as a spreadsheet numbers them)")
    check_fingerprints(decisions, lambda rows: row_fingerprints(texts.loc[rows], target), path)
    labels = label_column(grid.cells[target], grid.separator, options)
    if FINGERPRINT not in decisions:
        check_quotes(decisions, texts.drop(columns=target), path)
        check_quoted_labels(decisions, target, labels, path)
    corrections, cells = sort_out(decisions, labels)
    changes = Changes(target, cells, set(corrections.dropped))
    with drafted(out) as draft:
        grid.write(changes, draft)
        check_copy(texts, changes, read_grid(draft, [target], grid.style), path)
    return corrections


def check_quotes(decisions: pd.DataFrame, texts: pd.DataFrame, path: Path) -> None:
    """Decisions that quote the rows, as audit.csv does, must quote these. A spreadsheet may have reworded a few."""
    shared = [name for name in texts if name in decisions and name not in OWN_COLUMNS]
    if not shared or decisions.empty:
        return
    quotes = decisions[shared].map(spelling)
    differ = (quotes != texts.loc[decisions.index, shared].map(spelling)) & (quotes != "")
    changed = decisions.index[differ.mean(axis=1) > 0.5]
    if len(changed):
        raise other_data(path, f"row {changed[0]} holds other values there ({len(changed):,} in all)")


def check_quoted_labels(decisions: pd.DataFrame, target: str, labels: Classes | Amounts, path: Path) -> None:
    """audit.csv has the labels twice. A correction that was made only in the original column must not get lost."""
    name = f"{target} (original)" if target.lower() in {"row", *OWN_COLUMNS} else target
    if name not in decisions:
        return
    quotes = decisions[(decisions[name] != "") & (decisions[name] != decisions["label"])][name]
    changed = quotes[labels.differ(quotes)] if len(quotes) else quotes
    if len(changed):
        raise PathKernelError(
            f"The decisions have {changed.iloc[0]!r} under {name!r} for row {changed.index[0]}, which {path} does not. "
            "If that is a correction, write it under 'label'. Otherwise give the data as it was when it was audited."
        )


def check_copy(texts: pd.DataFrame, changes: Changes, copy: Grid, path: Path) -> None:
    """The copy must read as the original does, but for the changes."""
    expected = texts.drop(index=list(changes.dropped))
    for row, cell in changes.cells.items():
        expected.loc[row, changes.column] = as_text(cell)
    written = all_text(copy.cells.reindex(columns=texts.columns))
    for table in (expected, written):
        table[changes.column] = table[changes.column].str.strip()
    unmatched = Counter(
        row_fingerprints(written, changes.column)
    )  # in any order, since a label can move a row to another partition
    for row, mark in zip(expected.index, row_fingerprints(expected, changes.column), strict=True):
        unmatched[mark] -= 1
        if unmatched[mark] < 0:
            raise PathKernelError(
                f"Row {row} of {path} would not come out as it should, so nothing was written. "
                "If it has merged cells, unmerge them. Otherwise save the file as CSV."
            )


# Folders


def correct_folder(folder: ExampleFolder, decisions: pd.DataFrame, out: Path, new_labels: bool) -> Corrections:
    files = {file_name(file): file for file in folder.files}
    decisions = decisions.set_axis(names_in(folder, decisions.index), axis=0)
    if decisions.index.has_duplicates:
        raise PathKernelError(f"{decisions.index[decisions.index.duplicated()][0]} has two decisions. Delete one.")
    check_fingerprints(decisions, lambda names: file_fingerprints(files[name] for name in names), folder.path)
    classes = pd.Series({name: folder.label(file) or "" for name, file in files.items()}, dtype=object)
    corrections, subfolders = sort_out(decisions, Classes(classes, new_labels))
    with drafted(out) as draft:
        copy_without(folder.path, draft, {files[name] for name in (*corrections.dropped, *subfolders)})
        for name, subfolder in subfolders.items():
            moved = free_path(draft / moved_path(folder, files[name], subfolder))
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(files[name], moved)
    return corrections


def names_in(folder: ExampleFolder, rows: pd.Index) -> list[str]:
    """The folder's own name for each row's file. A row's path may start anywhere above, so the folder can move."""
    inside: Mapping[tuple[str, ...], str] = {
        tuple(map(file_name, file.relative_to(folder.path).parts)): file_name(file) for file in folder.files
    }
    names = []
    for row in map(str, rows):
        endings = [
            parts[start:] for parts in (Path(row).parts, PureWindowsPath(row).parts) for start in range(len(parts))
        ]
        found = [inside[ending] for ending in endings if ending in inside]
        if not found:
            raise other_data(folder.path, f"it has no file {row}")
        names.append(found[0])
    return names


def copy_without(source: Path, copy: Path, files: Collection[Path]) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in files]

    shutil.copytree(source, copy, ignore=left_out, ignore_dangling_symlinks=True)
    for parent, _, _ in os.walk(copy):  # a data set is often read-only, and files are about to move in
        os.chmod(parent, os.stat(parent).st_mode | 0o700)


def moved_path(folder: ExampleFolder, file: Path, label: str) -> Path:
    """Where a file belongs with this ``label``, from the top of the folder. It stays in its split."""
    if label.startswith(".") or any(mark in label for mark in "/\\\0"):
        raise PathKernelError(f"{label!r} cannot be the name of a class's folder. Choose another label.")
    *folders, name = file.relative_to(folder.path).parts
    return Path(*folders[: folder.depth], label, *folders[folder.depth + 1 :], name)


def free_path(path: Path) -> Path:
    """Classes often number their files alike, so the name may be taken."""
    free, number = path, 1
    while free.exists():
        number += 1
        free = path.with_stem(f"{path.stem}-{number}")
    return free
