"""``pathkernel audit``."""

from pathlib import Path

import numpy as np

from pathkernel.cli.data import AUDIT_COLUMNS, in_words, read_labelled
from pathkernel.cli.models import describe, facts_about, train
from pathkernel.cli.options import Task, Training
from pathkernel.cli.outputs import csv_text, rounded, write_csv
from pathkernel.cli.terminal import Result, table
from pathkernel.report import Doubts, write_audit
from pathkernel.report.words import audit_finding
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.files import as_text
from pathkernel.tabular.style import Style

LISTED = 5


def audit(path: Path, out: Path, training: Training, style: Style) -> Result:
    with new_folder(out) as draft:
        data = read_labelled(path, training, style)
        model = train(data, training, calibrate=False)  # the shortest training memorises the fewest wrong labels
        found, rows, facts = model.audit(), data.rows, facts_about(model, data)
        labels, suggested = np.asarray(rows.labels), found["suggested"].to_numpy()
        if data.task == Task.REGRESSION:
            suggested = np.array(rounded(suggested, 100 * labels.std()))
        scores, flagged = np.array(rounded(found["score"], 100)), found["flagged"].to_numpy()
        order = np.argsort(-found["score"].to_numpy(), kind="stable")
        columns = zip(AUDIT_COLUMNS, (rows.names, labels, suggested, scores, flagged), strict=True)
        results = {name: np.asarray(column)[order].tolist() for name, column in columns}
        write_csv(draft / "audit.csv", csv_text(results, rows.cells.iloc[order]))
        evidence = [[rows.names[other] for other in others] for others in found["evidence"]]
        doubts, show = Doubts(rows.names, scores, flagged, labels, suggested, evidence), rows.viewer(model.columns_)
        title = f"Labels worth checking in {path.resolve().name}"
        write_audit(draft / "report.html", doubts, show, id_name="row", title=title, notes=describe(facts))
    listed = [
        [
            rows.names[row],
            *map(as_text, (labels[row], suggested[row])),
            "yes" if flagged[row] else "no",
            in_words(show(row)),
        ]
        for row in order[:LISTED]
    ]
    return Result(
        facts | {"flagged": int(flagged.sum()), "csv": str(out / "audit.csv"), "report": str(out / "report.html")},
        [
            *describe(facts),
            audit_finding(int(flagged.sum()), len(flagged)),
            table(["row", "label", "suggested", "flagged", "example"], listed),
            f"Wrote {out / 'audit.csv'} and {out / 'report.html'}.",
        ],
    )
