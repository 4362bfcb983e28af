"""``pathkernel audit``."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from pathkernel.audit.verdict import Verdict
from pathkernel.cli.apply import review_source
from pathkernel.cli.flaws import Flaws, find_flaws
from pathkernel.cli.models import describe, facts_about, kept_columns, read_training
from pathkernel.cli.options import Task, Training
from pathkernel.cli.outputs import csv_text, rounded, write_csv
from pathkernel.cli.terminal import Result, table
from pathkernel.report import Doubts, write_audit
from pathkernel.sklearn.base import seed_from
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.labels import BY_LEFT_OUT, judge_rows
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.dataset import Dataset, Viewer, in_words
from pathkernel.tabular.features import Features
from pathkernel.tabular.reading import read_new
from pathkernel.tabular.style import Style
from pathkernel.tabular.tables import as_table, check_size

LISTED = 5
LISTED_CLASSES = 8


def audit(path: Path, out: Path, training: Training, style: Style, *, test: Path | None = None) -> Result:
    with new_folder(out) as draft:
        data = read_training(path, training, style, all_splits=True)
        rows, labels, seed = data.rows, np.asarray(data.rows.labels), seed_from(training.seed)
        columns = as_table(data.table)
        check_size(*columns.shape)
        features = Features.fit(columns, keep=kept_columns(data, training), encoder=training.encoder, seed=seed)
        facts = facts_about(path, data, training, features.kinds, features.ignored)
        tested = None
        if test is not None:
            tested = read_new(
                test, features.kinds, target=data.target, classes=facts["classes"], style=style, fallback=data.style
            )
        layout = Layout(features(columns), features)
        found = judge_rows(layout, labels, seed)
        flaws = find_flaws(data, layout, tested)
        if flaws.giveaways and not found.flagged.any():
            reason = f"{flaws.giveaways[0]!r} follows them so closely that it would hide the wrong ones"
            found = found.withdrawn(labels, reason)

        results = results_of(data, found, flaws)
        order = np.argsort(-found.log_odds, kind="stable")
        ranked = {name: [column[row] for row in order] for name, column in results.items()}
        write_csv(draft / "audit.csv", csv_text(ranked, rows.cells.iloc[order]))

        summary, show = found.summary, rows.viewer(features.kinds)
        headline = summary.headline(int(found.flagged.sum()))
        scores = np.zeros(len(labels)) if summary.cannot_judge else found.log_odds
        probability = None if summary.cannot_judge else found.probabilities
        evidence = found.evidence_among(rows.names)
        write_audit(
            draft / "report.html",
            Doubts(rows.names, scores, found.flagged, labels, results["suggested"], evidence, probability),
            show,
            id_name="row",
            title=f"Labels worth checking in {facts['source']}",
            finding=headline,
            findings=[*flaws.findings(), *summary.findings()],
            classes=facts["classes"],
            source=review_source(path, data, features.kinds, training, style),
            notes=[*describe(facts), BY_LEFT_OUT],
        )
    written = {"csv": str(out / "audit.csv"), "report": str(out / "report.html")}
    counts = {"flagged": int(found.flagged.sum()), "labels": dataclasses.asdict(summary)}
    header, *classes = summary.class_table()
    return Result(
        facts | counts | dataclasses.asdict(flaws) | written,
        [
            *describe(facts),
            *summary.predictability(),
            *([table(header, classes[:LISTED_CLASSES])] if classes else []),
            headline,
            *([] if summary.cannot_judge else [most_doubtful(ranked, order, show)]),
            *(finding.text for finding in flaws.findings()),
            f"Wrote {written['csv']} and {written['report']}. Open the page to review the rows.",
        ],
    )


def results_of(data: Dataset, found: Verdict, flaws: Flaws) -> dict[str, list[Any]]:
    """The columns of audit.csv, in the order of the rows."""
    names, labels = data.rows.names, np.asarray(data.rows.labels)
    suggested = found.suggested.tolist()
    if data.task == Task.REGRESSION:
        suggested = written_like(labels, suggested)
    issues = flaws.by_row()
    meant = {each.label: each.meant for each in flaws.misspellings}
    suggested = [meant.get(label, other) for label, other in zip(labels.tolist(), suggested, strict=True)]
    return {
        "row": names,
        "label": labels.tolist(),
        "suggested": suggested,
        "score": rounded(found.log_odds),
        "flagged": found.flagged.tolist(),
        "probability": ["" if np.isnan(chance) else round(chance, 4) for chance in found.probabilities.tolist()],
        "issue": ["; ".join(issues.get(name, ())) for name in names],
    }


def written_like(labels: np.ndarray, values: list[float]) -> list[float]:
    """``values`` with as many decimals as the ``labels`` have, since a suggestion may take a label's place.

    >>> written_like(np.array([1.5, 20.0]), [3.14159])
    [3.1]
    """
    values = rounded(values, 100 * labels.std())
    decimals = next((count for count in range(7) if np.allclose(labels, labels.round(count), rtol=1e-12, atol=0)), None)
    return values if decimals is None else [round(value, decimals) for value in values]


def most_doubtful(ranked: dict[str, list[Any]], order: np.ndarray, show: Viewer) -> Any:
    """A file is shown by its path, which is too long for the first column."""
    listed = []
    for place, row in enumerate(order[:LISTED]):
        name, words, chance = ranked["row"][place], in_words(show(row)), ranked["probability"][place]
        label, suggested = (as_text(ranked[column][place]) for column in ("label", "suggested"))
        judged = [label, suggested, in_percent(chance), "yes" if ranked["flagged"][place] else "no"]
        listed.append([*judged, f"{name} {words}"] if isinstance(name, str) else [name, *judged, words])
    header = ["label", "suggested", "wrong", "flagged"]
    return table([*header, "file"] if isinstance(ranked["row"][0], str) else ["row", *header, "example"], listed)


def in_percent(chance: float | str) -> str:
    if isinstance(chance, str):
        return "unknown"
    return "over 99%" if chance > 0.99 else f"{chance:.0%}"
