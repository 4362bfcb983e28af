"""What else ``pathkernel audit`` finds in a data set, under the names of its rows and in sentences."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pathkernel.cli.models import giveaway_warning
from pathkernel.report import Finding
from pathkernel.report.words import count
from pathkernel.results.findings import listing
from pathkernel.sklearn import flaws
from pathkernel.sklearn.copies import Layout
from pathkernel.tabular.cells import place_of
from pathkernel.tabular.dataset import Dataset
from pathkernel.tabular.tables import as_table

NAMED = 5
MOST_TABULATED = 200


@dataclass(frozen=True)
class Copies:
    """Rows that are the same, or if not ``exact`` nearly so. They are ``conflicting`` if their labels differ."""

    rows: list[Any]
    exact: bool
    conflicting: bool

    @property
    def tag(self) -> str:
        kind = "duplicate" if self.exact else "near-duplicate"
        return f"{kind} with another label" if self.conflicting else kind


@dataclass(frozen=True)
class Oddity:
    row: Any
    reason: str


@dataclass(frozen=True)
class Leak:
    """A test row, and the training ``rows`` that it is a copy of."""

    test_row: Any
    rows: list[Any]


@dataclass(frozen=True)
class Misspelling:
    """A rare ``label`` that is nearly the name of the class that was probably ``meant``."""

    label: str
    meant: str
    rows: list[Any]


@dataclass(frozen=True)
class Flaws:
    """``leaks`` is None where there was no test data."""

    duplicates: list[Copies]
    outliers: list[Oddity]
    broken_images: list[Oddity]
    giveaways: list[str]
    misspellings: list[Misspelling]
    leaks: list[Leak] | None

    def by_row(self) -> dict[Any, list[str]]:
        issues = defaultdict(list)
        for group in self.duplicates:
            for row in group.rows:
                twin = group.rows[1] if row == group.rows[0] else group.rows[0]
                issues[row].append(f"{group.tag}: {twin}")
        for kind, oddities in (("outlier", self.outliers), ("broken image", self.broken_images)):
            for oddity in oddities:
                issues[oddity.row].append(f"{kind}: {oddity.reason}")
        for slip in self.misspellings:
            for row in slip.rows:
                issues[row].append(f"misspelling of {slip.meant}")
        leaked = {row: leak.test_row for leak in self.leaks or () for row in leak.rows}
        for row, test_row in leaked.items():
            issues[row].append(f"in the test data: {test_row}")
        return issues

    def findings(self) -> list[Finding]:
        found = []
        if self.giveaways:
            found.append(Finding("A column gives the answer away", giveaway_warning(self.giveaways)))
        if self.leaks is not None:
            found.append(leak_finding(self.leaks))
        if self.misspellings:
            named = listing([f"{each.label!r} for {each.meant!r}" for each in self.misspellings], NAMED)
            rows = [each.rows for each in self.misspellings]
            found.append(Finding("Misspelt labels", f"These rare labels look misspelt: {named}.", rows, "misspelt"))
        found += duplicate_findings(self.duplicates)
        for title, noun, oddities in (
            ("Broken images", "broken image", self.broken_images),
            ("Outliers", "outlier", self.outliers),
        ):
            if oddities:
                named = listing([f"{place_of(each.row)} ({each.reason})" for each in oddities], NAMED)
                groups = [[each.row] for each in oddities]
                found.append(Finding(title, f"{count(len(oddities), noun)}: {named}.", groups, noun))
        return found


def duplicate_findings(duplicates: list[Copies]) -> Iterator[Finding]:
    conflicting = [group for group in duplicates if group.conflicting]
    agreeing = [group for group in duplicates if not group.conflicting]
    if conflicting:
        text = in_a_sentence(conflicting, "conflict")
        yield Finding("Duplicates with conflicting labels", text, [group.rows for group in conflicting], "conflict")
    if agreeing:
        yield Finding("Duplicates", in_a_sentence(agreeing, "agree"), [group.rows for group in agreeing], "duplicate")


def in_a_sentence(groups: list[Copies], verb: str) -> str:
    kinds = sorted({"duplicates" if group.exact else "near-duplicates" for group in groups})
    size = sum(len(group.rows) for group in groups)
    example = " and ".join(map(place_of, groups[0].rows[:2]))
    return (
        f"{size:,} examples form {count(len(groups), 'group')} of {' and '.join(kinds)} whose labels {verb}, "
        f"such as {example}."
    )


def leak_finding(leaks: list[Leak]) -> Finding:
    if not leaks:
        return Finding("No leak", "No test example is a copy of a training example.")
    named = listing([place_of(leak.test_row) for leak in leaks], NAMED)
    text = (
        f"{count(len(leaks), 'test example')} leaked from the training data, so the test is too easy. "
        f"In the test data: {named}. Remove them from one of the two."
    )
    pairs = [[leak.test_row, listing(list(map(str, leak.rows)), NAMED)] for leak in leaks[:MOST_TABULATED]]
    groups = [list(rows) for rows in dict.fromkeys(tuple(leak.rows) for leak in leaks)]
    return Finding("Leaked test examples", text, groups, "leaked", [["test", "training"], *pairs])


def find_flaws(data: Dataset, layout: Layout, tested: Dataset | None) -> Flaws:
    names, labels, table = data.rows.names, np.asarray(data.rows.labels), as_table(data.table)
    contents = flaws.contents_of(table, layout)
    duplicates = [
        Copies([names[row] for row in group], len(set(contents[group])) == 1, len(set(labels[group])) > 1)
        for group in flaws.groups_of(layout.copies)
    ]
    broken = flaws.broken_images(table, layout.features)
    outliers = {row: reason for row, reason in flaws.outliers(table, layout).items() if row not in broken}
    numbered = labels if labels.dtype.kind == "f" else np.unique(labels, return_inverse=True)[1]
    slips = {} if labels.dtype.kind == "f" else flaws.misspellings(labels)
    return Flaws(
        duplicates,
        [Oddity(names[row], outliers[row]) for row in sorted(outliers)],
        [Oddity(names[row], broken[row]) for row in sorted(broken)],
        flaws.giveaways(table, layout, numbered),
        [
            Misspelling(label, meant, [names[row] for row in np.flatnonzero(labels == label)])
            for label, meant in slips.items()
        ],
        find_leaks(data, layout, tested),
    )


def find_leaks(data: Dataset, layout: Layout, tested: Dataset | None) -> list[Leak] | None:
    """Between the data and ``tested``, and between the splits of a folder."""
    names = data.rows.names
    trains = np.ones(len(names), bool) if data.splits is None else data.splits == "train"
    if tested is not None:
        more = layout.features(as_table(tested.table))
        layout = Layout({name: torch.cat([part, more[name]]) for name, part in layout.inputs.items()}, layout.features)
        names = [*names, *tested.rows.names]
        trains = np.concatenate([trains, np.zeros(len(tested.table), bool)])
    if trains.all() or not trains.any():
        return None
    leaks: dict[int, Leak] = {}
    for group in flaws.groups_of(layout.copies):
        sources = [names[row] for row in group if trains[row]]
        leaks |= {row: Leak(names[row], sources) for row in group if sources and not trains[row]}
    return [leaks[row] for row in sorted(leaks)]
