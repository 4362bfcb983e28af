"""A column of labels as classes or as numbers."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import MISSING, CellColumn, as_text, plain_text
from pathkernel.tabular.spelling import cased_spelling, find_column, quoted, rival_cases, spelling
from pathkernel.tabular.style import Style, Task
from pathkernel.tabular.values import Reading, inferred_kind

MOST_NUMBERED_CLASSES = 20
WHOLE = re.compile(r"^(-?\d+)[.,]0{1,2}$")
ABBREVIATION = re.compile(r"[A-Z]{2,5}")
ANSWERS = {
    "y",
    "n",
    "yes",
    "no",
    "ok",
    "t",
    "f",
    "true",
    "false",
    "m",
    "male",
    "pos",
    "neg",
    "spam",
    "ham",
    "low",
    "high",
}
JOINERS = ";|,+"
LIST_MARKS = "[]'\" "  # around the labels of a list, as Python and JSON write it


def label_text(cell: Any) -> str:
    """A list of labels is written as a person would type it."""
    if isinstance(cell, list | np.ndarray):
        return "; ".join(map(plain_text, cell))
    return plain_text(cell)


def label_texts(cells: pd.Series) -> pd.Series:
    """Classes keep their text, since 1.1 and 1.10 may be two of them. Only 2.0 becomes 2, as programs mix those."""
    return cells.astype(object).map(label_text).astype(object).str.replace(WHOLE, r"\1", regex=True)


def find_labelled(texts: pd.Series, *, verbatim: bool) -> np.ndarray:
    """Which rows have a label. With ``verbatim``, every cell that is not empty has."""
    distinct = set(texts)
    marks = {text for text in distinct if text.lower() in MISSING}
    if verbatim:
        marks &= {""}
    elif distinct - marks:
        marks -= look_alikes(distinct - marks)
    return ~texts.isin(marks).to_numpy()


def look_alikes(classes: Collection[str]) -> set[str]:
    """The marks for "missing" that are a class among these: NA beside EU and APAC, or Na beside K and Cl."""
    named = [name for name in classes if name.lower() not in ANSWERS]
    abbreviations = sum(bool(ABBREVIATION.fullmatch(name)) for name in named)
    symbols = sum(len(name) <= 2 and name.istitle() for name in named)
    found = {"NA": abbreviations, "Na": symbols}
    return {mark for mark, alike in found.items() if alike > len(classes) / 2}


def declared_labels(target: str, task: str | None, style: Style) -> tuple[str | None, bool]:
    """The task, as far as the user has set it, and whether the target's declared type asks for its labels verbatim."""
    for name, kind in style.types.items():
        if find_column(name, [target]):
            verbatim = kind != "number"
            return task or (Task.CLASSIFICATION if verbatim else Task.REGRESSION), verbatim
    return task, False


def label_kind(cells: pd.Series) -> str:
    """Labels are numbers or categories. Whatever its column is called, a count of days is a number to predict."""
    return "number" if inferred_kind(CellColumn.of(cells.rename(""))) == "number" else "category"


def task_of(values: pd.Series) -> Task | None:
    """The task that a typed column of labels shows. None for texts, which are classes if enough of them repeat."""
    if not pd.api.types.is_float_dtype(values):
        return None
    distinct = values.nunique()
    if values.isna().any():
        return Task.REGRESSION if distinct > MOST_NUMBERED_CLASSES else None
    are_grades = distinct <= min(MOST_NUMBERED_CLASSES, len(values) / 2) and not (values % 1).any()
    return Task.CLASSIFICATION if distinct <= 2 or are_grades else Task.REGRESSION


def read_labels(
    cells: pd.Series, values: pd.Series, task: str | None, *, verbatim: bool
) -> tuple[np.ndarray, list[str]]:
    """Floats for regression, or strings for classification; and notes. ``values`` are the typed ``cells``."""
    task = task or task_of(values)
    if task == Task.REGRESSION:
        if not pd.api.types.is_float_dtype(values) or values.isna().any():
            column = CellColumn.of(cells)
            example = column.first(Reading.of(column, "number").missing)
            raise PathKernelError(
                f"The target {cells.name!r} has {example}, which is no number. Correct it, or empty the cell."
            )
        return values.to_numpy(float), []
    classes, notes = read_classes(cells, verbatim=verbatim)
    if task is None and len(set(classes)) > len(classes) / 2:
        raise PathKernelError(
            f"Most values of {cells.name!r} occur once, so they do not look like classes. "
            "Choose another --target, or pass --task classification."
        )
    return classes, notes


def read_classes(cells: pd.Series, *, verbatim: bool) -> tuple[np.ndarray, list[str]]:
    """Each row's class, and notes. With ``verbatim``, no two spellings are merged."""
    if verbatim:
        return label_texts(cells).to_numpy(object), []
    labels, notes = label_texts(cells), list[str]()
    if label_kind(cells) != "number":  # where 1,2 is no pair of labels
        labels, notes = in_one_order(labels)
    classes, merges = merge_spellings(labels)
    return classes, notes + merges


def parts_of(label: str, joiner: str) -> frozenset[str]:
    return frozenset(spelling(part.strip(LIST_MARKS)) for part in label.split(joiner)) - {""}


def find_joiner(labels: Collection[str]) -> str | None:
    """The mark between several labels in a cell. It shows where joined labels also stand alone, or in another order."""
    for joiner in JOINERS:
        sets = [parts_of(label, joiner) for label in {spelling(label) for label in labels}]
        joined = [parts for parts in sets if len(parts) > 1]
        alone = {part for parts in sets if len(parts) == 1 for part in parts}
        if len(set(joined)) < len(joined) or any(parts <= alone for parts in joined):
            return joiner
    return None


def in_one_order(labels: pd.Series) -> tuple[pd.Series, list[str]]:
    """Cells that hold the same set of labels all take their commonest form."""
    distinct = labels.value_counts().index.tolist()
    joiner = find_joiner(distinct)
    if joiner is None:
        return labels, []
    forms: dict[frozenset[str], str] = {}
    common = {label: forms.setdefault(parts_of(label, joiner), label) for label in distinct}
    example = next(label for parts, label in forms.items() if len(parts) > 1)
    note = f"Some rows have several labels, as in {example!r}. Each set of labels is one class, in whatever order."
    return labels.map(common), [note]


def case_matters(forms: Sequence[str]) -> bool:
    """Spam, spam and SPAM are one word. AA and Aa are two symbols, and so are AaBb and AABB."""
    word = forms[0].lower()
    if word in ANSWERS:
        return False
    styles = {word, word.upper(), word.title(), word.capitalize()}
    return len(word) <= 2 or len(set(forms) - styles) > (len(word) > 4)


def merge_spellings(labels: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Labels that differ only in case or spacing all take their commonest form, unless their case tells them apart."""
    counts = labels.value_counts().to_dict()
    apart = [form for forms in rival_cases(counts) if case_matters(forms) for form in forms]
    forms: dict[str, str] = {}
    common = {}
    for label in map(str, counts):
        if cased_spelling(label) in apart:
            common[label] = forms.setdefault(f"={cased_spelling(label)}", label)
            forms.setdefault(spelling(label), label)
        else:
            common[label] = forms.setdefault(spelling(label), label)
    notes = []
    changed = [f"{label!r} as {form!r}" for label, form in common.items() if label != form]
    if changed:
        notes.append(f"Labels were read as one: {', '.join(changed[:5])}{', …' if len(changed) > 5 else '.'}")
    if apart:
        notes.append(f"These labels differ only in case, but each is common, so each is a class: {quoted(apart)}.")
    return labels.map(common).to_numpy(object), notes


def known_labels(labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
    """In the spelling of ``classes``, and None where missing. A label that is none of them stays as it is."""
    joiner = find_joiner(classes) or JOINERS[0]
    by_parts = {parts_of(name, joiner): name for name in classes}
    by_spelling = {spelling(name): name for name in classes}
    by_case = {cased_spelling(name): name for name in classes}
    forms = {}
    for label in set(map(as_text, labels)):
        known = by_case.get(cased_spelling(label))
        if known is None and label.lower() not in MISSING:
            known = by_spelling.get(spelling(label)) or by_parts.get(parts_of(label, joiner), label)
        forms[label] = label if label in classes else known
    return np.array([forms[as_text(label)] for label in labels], object)
