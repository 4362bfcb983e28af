"""From a path to a `Dataset`: labelled examples to learn from, or new ones to predict."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.tabular.cells import CellColumn, all_text, as_text, left_out
from pathkernel.tabular.dataset import Dataset, SourceRows
from pathkernel.tabular.features import DECLARED_KINDS
from pathkernel.tabular.files import read_grid
from pathkernel.tabular.folders import ExampleFolder, file_name, table_hint
from pathkernel.tabular.formats.grid import Grid
from pathkernel.tabular.formats.textfiles import TextFile
from pathkernel.tabular.image_columns import find_images, names_images, read_thumbnails
from pathkernel.tabular.kinds import is_constant
from pathkernel.tabular.labels import (
    declared_labels,
    find_labelled,
    known_labels,
    label_kind,
    label_texts,
    merge_spellings,
    read_labels,
)
from pathkernel.tabular.spelling import column_named, find_column, list_columns, quoted, suggestion
from pathkernel.tabular.style import Style, Task
from pathkernel.tabular.values import Reading, read_values

FEWEST_EXAMPLES = 10
AUDIT_START = ["row", "label", "suggested"]
INFERRED = Style()


def read_labelled(
    path: Path,
    *,
    target: str | None,
    task: Task | None = None,
    ignore: Collection[str] = (),
    style: Style = INFERRED,
    all_splits: bool = False,
) -> Dataset:
    """Reads examples to learn from.

    Args:
        path: A table, or a folder of images or texts with a subfolder for each class.
        target: The table's column of labels.
        task: By default, it is inferred from the labels.
        ignore: Columns not to learn from.
        style: What the file does not show by itself.
        all_splits: Whether to read a folder's validation and test examples too.

    Raises:
        PathKernelError: The data cannot be read, is ambiguous, or is too little to learn from.
    """
    folder = ExampleFolder.at(path)
    if folder is None:
        data = labelled_table(path, target, task, ignore, style)
    elif task == Task.REGRESSION:
        raise PathKernelError("A folder has classes, and no numbers to predict. Leave --task out.")
    else:
        data = labelled_folder(folder, style, all_splits)
    labels = pd.unique(np.asarray(data.rows.labels))
    if len(labels) < 2:
        advice = (folder and table_hint(path)) or "Add examples of another."
        raise PathKernelError(f"There is only one class or value, {as_text(labels[0])!r}. {advice}")
    if len(data.table) < FEWEST_EXAMPLES:
        raise PathKernelError(f"{path} has {len(data.table)} labelled examples. Give at least {FEWEST_EXAMPLES}.")
    return data


def read_new(
    path: Path,
    kinds: Mapping[str, str],
    *,
    target: str | None,
    classes: Sequence[str] | None,
    style: Style,
    fallback: Style,
) -> Dataset:
    """Reads rows to predict, typed as the training columns were.

    Args:
        path: A table, a folder, or one image. For a model that was trained on a folder of texts, also one text.
        kinds: The kind of each column that the model uses.
        target: The column that holds the labels, if the rows have any. Unknown labels are None or NaN.
        classes: The model's classes, or None for regression.
        style: What the file does not show by itself.
        fallback: The training file's style.
    """
    if not path.exists():
        raise PathKernelError(f"There is no file or folder {path}. Check the path.")
    folder = ExampleFolder.at(path)
    if target is None and "text" in kinds.values() and path.is_file() and path.suffix.lower() in (".txt", ".md"):
        folder = ExampleFolder(path, "text", [path], 0)
    if folder is None:
        return new_table(read_grid(path, kinds, style), kinds, target, classes, style, fallback)
    if list(kinds.values()) != [folder.kind]:
        wanted = "an image or a folder of images" if list(kinds.values()) == ["image"] else "a table's file"
        raise PathKernelError(f"This model cannot read {path}. Give {wanted}, as in training.")
    data = read_files(folder, folder.files, style, column=next(iter(kinds)))
    labels = known_labels(pd.Series(data.rows.labels), classes) if classes else None
    return with_labels(data, labels)


def with_labels(data: Dataset, labels: np.ndarray | None, notes: Sequence[str] = ()) -> Dataset:
    rows = dataclasses.replace(data.rows, labels=labels)
    return dataclasses.replace(data, rows=rows, notes=[*data.notes, *notes])


# Tables


def read_target(path: Path, target: str | None, style: Style) -> tuple[Grid, str]:
    """The table, and its own name for the column of labels."""
    grid = read_grid(path, [] if target is None else [target], style)
    if target is None:
        raise PathKernelError(f"Name the column of labels with --target. {list_columns(grid.cells.columns)}")
    return grid, column_named(target, grid.cells.columns)


def labelled_table(path: Path, target: str | None, task: str | None, ignore: Collection[str], style: Style) -> Dataset:
    grid, target = read_target(path, target, style)
    columns = grid.cells.columns
    ignored = {column_named(name, columns) for name in ignore} - {target}
    if len(columns) - len(ignored) < 2:
        raise PathKernelError(f"{path} has no column to learn from, besides {target!r}. Add one.")
    if list(columns[:3]) == AUDIT_START and "suggested" not in ignored:
        raise PathKernelError(
            f"{path} is an audit's result, whose first columns give the answer away. "
            "`pathkernel apply` writes the corrections that you made in it into a copy of your own file."
        )
    declared = {column_named(name, columns): kind for name, kind in style.types.items()}
    declared.pop(target, None)
    task, verbatim = declared_labels(target, task, style)
    cells, notes = with_a_label(grid.cells, target, verbatim)
    used = [name for name in columns if name not in ignored]
    images, lost = image_columns(cells[used].drop(columns=target), declared, path)
    kinds = declared | {target: "category" if verbatim else label_kind(cells[target])}
    data = typed(grid, cells, [name for name in used if name not in lost], kinds, images, target, style, INFERRED)
    labels, merges = read_labels(cells[target].loc[data.table.index], data.table.pop(target), task, verbatim=verbatim)
    if all(name not in images and is_constant(data.table[name]) for name in data.table):
        raise PathKernelError(f"All rows of {path} are the same, but for {target!r}. Add a column to learn from.")
    data.table.attrs[DECLARED_KINDS] = declared
    return with_labels(data, labels, [*notes, *lost.values(), *merges])


def with_a_label(cells: pd.DataFrame, target: str, verbatim: bool) -> tuple[pd.DataFrame, list[str]]:
    texts = label_texts(cells[target])
    labelled = find_labelled(texts, verbatim=verbatim)
    if not labelled.any():
        raise PathKernelError(f"The column {target!r} is empty. Label some rows, or choose another --target.")
    marks = sorted(set(texts[~labelled]) - {""})
    notes = left_out(cells.index[~labelled], " or ".join(["having no label", *map(repr, marks)]))
    if marks and pd.to_numeric(texts[labelled], errors="coerce").isna().any():
        notes[0] += f" If {marks[0]!r} is a class, pass --type {f'{target}=category'!r}."
    return cells[labelled], notes


def image_columns(
    cells: pd.DataFrame, declared: Mapping[str, str], path: Path
) -> tuple[dict[str, pd.Series], dict[str, str]]:
    """The columns of images, and a note on each column that names images which are not there."""
    images: dict[str, pd.Series] = {}
    lost: dict[str, str] = {}
    for name in cells.columns:
        holds_images = declared[name] == "image" if name in declared else names_images(cells[name])
        if not holds_images:
            continue
        found = find_images(cells[name], path)
        if found is not None:
            images[name] = found
            continue
        problem = f"Column {name!r} names images, such as {as_text(cells[name].iloc[0])!r}, that are not beside {path}."
        if name in declared or len(cells.columns) == len(lost) + 1:
            raise PathKernelError(
                f"{problem} Put them there, or pass --type {f'{name}=text'!r} to learn from the names."
            )
        lost[name] = f"{problem} It was left out."
    return images, lost


def typed(
    grid: Grid,
    cells: pd.DataFrame,
    used: list[str],
    kinds: Mapping[str, str],
    images: Mapping[str, pd.Series],
    target: str | None,
    style: Style,
    fallback: Style,
) -> Dataset:
    """The ``used`` columns as values, for the rows whose ``images`` can be read. It has no labels yet."""
    notes = list(grid.notes)
    shown: dict[int, bytes] = {}
    for column in reversed(list(images.values())):  # pages show the first
        shown, unreadable = read_thumbnails(column.loc[cells.index].to_dict())
        cells = cells.loc[list(shown)]
        notes += unreadable
    written = cells[[name for name in used if name not in images]]
    table, style, unread = read_values(written, kinds=kinds, separator=grid.separator, style=style, fallback=fallback)
    for name, column in images.items():
        table[name] = column
    unread.pop(target or "", None)
    notes += [note for column_notes in unread.values() for note in column_notes]
    thumbnails = np.array(list(shown.values()), object) if images else None
    return Dataset(SourceRows(all_text(cells), None, thumbnails), table[used], target, style, notes)


def new_table(
    grid: Grid,
    kinds: Mapping[str, str],
    target: str | None,
    classes: Sequence[str] | None,
    style: Style,
    fallback: Style,
) -> Dataset:
    if target is None and "image" in kinds.values():
        raise PathKernelError(
            f"This model cannot read {grid.path}. Give an image or a folder of images, as in training."
        )
    missing = [name for name in kinds if find_column(name, grid.cells.columns) is None]
    if missing:
        others = f" It also lacks {quoted(missing[1:])}." if missing[1:] else ""
        hint = suggestion(missing[0], grid.cells.columns) or list_columns(grid.cells.columns)
        raise PathKernelError(f"There is no column {missing[0]!r} in {grid.path}.{others} {hint}")
    cells = grid.cells.rename(columns={column_named(name, grid.cells.columns): name for name in kinds})
    images, _ = image_columns(cells[list(kinds)], kinds, grid.path)
    data = typed(grid, cells, list(kinds), kinds, images, target, style, fallback)
    given = None if target is None else find_column(target, cells.columns)
    if given is None:
        return data
    labels = cells[given].loc[data.table.index]
    if classes:
        return with_labels(data, known_labels(label_texts(labels), classes))
    return with_labels(data, Reading.of(CellColumn.of(labels), "number").settle(data.style).to_numpy(float))


# Folders


def labelled_folder(folder: ExampleFolder, style: Style, all_splits: bool) -> Dataset:
    files = [file for file in folder.files if folder.label(file)]
    if not files:
        advice = table_hint(folder.path) or "Put each class's examples in a subfolder."
        raise PathKernelError(f"{folder.path} has no subfolders for classes of {folder.kind}s. {advice}")
    unlabelled = pd.Index([file_name(file) for file in folder.files if not folder.label(file)])
    notes = left_out(unlabelled, "being in no class's subfolder")
    splits = {file: folder.split(file) for file in files}
    if "train" in splits.values() and len(set(splits.values())) > 1:
        held = [file for file in files if splits[file] != "train"]
        names = sorted({file.relative_to(folder.path).parts[folder.depth - 1] for file in held})
        if all_splits:
            notes.append(
                f"The folder is divided into splits. {quoted(names)} and the training split were read together."
            )
        else:
            files = [file for file in files if splits[file] == "train"]
            notes.append(f"Only the training split was read. `pathkernel predict` can score {quoted(names)}.")
    data = read_files(folder, files, style, column=folder.kind)
    labels, merges = merge_spellings(pd.Series(data.rows.labels))
    return with_labels(data, labels, [*notes, *merges])


def read_files(folder: ExampleFolder, files: list[Path], style: Style, *, column: str) -> Dataset:
    """One row for each readable file, labelled with its subfolder."""
    thumbnails = None
    if folder.kind == "image":
        found, notes = read_thumbnails({file: file for file in files})
        files = list(found)
        contents: Sequence[Path | str] = files
        thumbnails = np.array(list(found.values()), object)
    else:
        contents, notes = read_texts(files, style.encoding)
    table = pd.DataFrame({column: contents}, index=[file_name(file) for file in files], dtype=object)
    table.attrs[DECLARED_KINDS] = {column: folder.kind}
    labels = np.array([folder.label(file) for file in files], object)
    splits = np.array([folder.split(file) for file in files], object)
    rows = SourceRows(table.copy() if folder.kind == "text" else table[[]], labels, thumbnails)
    return Dataset(rows, table, None, INFERRED, notes, splits if splits.any() else None)


def read_texts(files: list[Path], encoding: str | None) -> tuple[list[str], list[str]]:
    texts, notes = [], []
    with progress("Reading texts", len(files)) as advance:
        for path in files:
            file = TextFile.read(path, encoding)
            texts.append(file.text.strip())
            notes += file.notes(encoding)
            advance()
    if len(notes) > 1:
        notes = [f"{len(notes):,} files are not UTF-8. {notes[0]}"]
    return texts, notes
