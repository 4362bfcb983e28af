"""``pathkernel explain``."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pathkernel.cli.models import Estimator, Saved, classes_of
from pathkernel.cli.outputs import unused
from pathkernel.cli.predict import predictions
from pathkernel.cli.terminal import Result, table
from pathkernel.core.batches import Batch, take
from pathkernel.core.errors import PathKernelError
from pathkernel.report import Entry, Query, Ranking, rank, write_scores
from pathkernel.report.words import number, signed
from pathkernel.run import Run
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.dataset import Dataset, Viewer, in_words
from pathkernel.tabular.style import Style

MOST_ROWS = 50
PRINTED_ROWS, PRINTED_EXAMPLES = 3, 3


def chosen(data: Dataset, rows: str | None) -> Dataset:
    if rows is not None:
        ranges = [re.fullmatch(r" *(\d+)(?:-(\d+))? *", part) for part in rows.split(",")]
        if data.rows.thumbnails is not None or not all(ranges):
            raise PathKernelError("--rows takes a table's row numbers, such as 2,7,10-12. For images, give their path.")
        spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in ranges if match]
        names = data.rows.names
        if empty := [span for span in spans if not any(name in span for name in names)]:
            raise PathKernelError(f"Row {empty[0].start} holds no data. Choose rows from {names[0]} to {names[-1]}.")
        data = data[[place for place, name in enumerate(names) if any(name in span for span in spans)]]
    if len(data.table) > MOST_ROWS:
        raise PathKernelError(
            f"There are {len(data.table):,} rows or images, and explain takes {MOST_ROWS} at most. "
            "Choose some with --rows, or give fewer."
        )
    return data


@dataclass(frozen=True)
class Answer:
    """One new row: its line of `predictions`, its part of the page, and what really dropping the top rows did."""

    predicted: dict[str, Any]
    page: Query
    dropping: dict[str, Any]


def summary(predicted: dict[str, Any]) -> str:
    if "probability" in predicted:
        sentence = f"Predicted {predicted['prediction']} ({percent(predicted['probability'])})."
    else:
        sentence = "Predicted {prediction} (90% interval {low_90} to {high_90}).".format(**predicted)
    return sentence + (f" It is unlike the training data: {predicted['reason']}." if predicted["unfamiliar"] else "")


def percent(probability: float) -> str:
    return "over 99.9%" if probability > 0.999 else f"{probability:.1%}"


def dropping_sentence(dropping: dict[str, Any], predicted: dict[str, Any]) -> str:
    if not dropping["rows"]:
        return "No single training example holds this prediction up."
    before, after = dropping["before"], dropping["after"]
    start = f"Training again without the {len(dropping['rows'])} that hold it up most"
    if "probability" not in predicted:
        return f"{start} really changed the prediction by {signed(after - before)}."
    chances = [percent(float(torch.tensor(odds).sigmoid())) for odds in (before, after)]
    return (
        f"{start} really took the log-odds from {number(before)} to {number(after)}, "
        f"and the probability of {predicted['prediction']} from {chances[0]} to {chances[1]}."
    )


def answers(model: Estimator, run: Run, data: Dataset, training: Viewer, top: int) -> Iterator[Answer]:
    names, show, new = training.rows.names, cache(training.__call__), data.rows.viewer(model.columns_)
    inputs = model.encode(data.table)
    columns, queries, why = predictions(model, inputs, data.rows.names), model.queries(inputs), model.explain(inputs)
    similar = run.similar(queries, output=model.output)
    # Choosing the curvature would cost another sweep, and what is stated about dropping comes from real retraining.
    effects = run.effects(queries, output=model.output, curvature="gauss-newton")
    by_class = why.by_group(np.asarray(training.rows.labels)) if classes_of(model) else None
    for row, name in enumerate(data.rows.names):
        predicted = {key: column[row] for key, column in columns.items()}
        what_if = rank("effects", effects.values[row], run.ids, show, top=top)
        dropped, before = [entry.id for entry in what_if.supporting], float(why.prediction[row])
        after = before + real_change(model, run, take(queries, [row]), dropped)
        dropping = {"rows": [names[id_] for id_ in dropped], "before": before, "after": after}
        section = why.section(row, new(row), show, top=top)
        rankings = [
            *section.rankings,
            rank("similarity", similar.values[row], run.ids, show, top=top),
            dataclasses.replace(what_if, note=dropping_sentence(dropping, predicted)),
        ]
        page = dataclasses.replace(
            section,
            rankings=[renamed(ranking, names) for ranking in rankings],
            name=name if isinstance(name, str) else f"Row {name}",
            summary=summary(predicted),
            by_group=None if by_class is None else {str(key): total for key, total in by_class.iloc[row].items()},
            by_layer=None,  # the layers mean nothing to those who never saw the model
        )
        yield Answer(predicted, page, dropping)


def real_change(model: Estimator, run: Run, query: Batch, dropped: list[int]) -> float:
    retrained = run.retrain(drop=dropped)
    with torch.no_grad():
        return float(model.output(retrained, query) - model.output(model.network_, query))


def renamed(ranking: Ranking, names: Sequence[Any]) -> Ranking:
    """With the rows' numbers or paths in place of the run's ids."""
    supporting, opposing = (
        [dataclasses.replace(entry, id=names[entry.id]) for entry in side]
        for side in (ranking.supporting, ranking.opposing)
    )
    return dataclasses.replace(ranking, supporting=supporting, opposing=opposing)


def lists_of(answer: Answer) -> dict[str, Sequence[Entry]]:
    contributions, similar, effects = answer.page.rankings
    lists = {"for": contributions.supporting, "against": contributions.opposing, "similar": similar.supporting}
    return lists | {"effects_for": effects.supporting, "effects_against": effects.opposing}


def as_facts(answer: Answer) -> dict[str, Any]:
    lists = {
        name: [{"row": entry.id, "label": entry.view.label, "score": float(entry.score)} for entry in entries]
        for name, entries in lists_of(answer).items()
    }
    assert answer.page.waterfall is not None
    return answer.predicted | lists | {"parts": dataclasses.asdict(answer.page.waterfall), "dropping": answer.dropping}


def as_message(answer: Answer) -> list[Any]:
    lists = lists_of(answer)
    listed = [
        [name, entry.id, signed(entry.score), entry.view.label, in_words(entry.view)]
        for name in ("for", "against", "similar")
        for entry in lists[name][:PRINTED_EXAMPLES]
    ]
    heading = f"{answer.page.name}: {answer.page.summary}"
    return [heading, table(["", "row", "score", "label", "example"], listed), answer.page.rankings[-1].note, ""]


def explain(folder: Path, new: Path, out: Path | None, style: Style, *, rows: str | None, top: int) -> Result:
    out = out or unused(Path("pathkernel-explain"))
    with new_folder(out) as draft:
        saved = Saved.open(folder)
        data = chosen(saved.read(new, style), rows)
        training = saved.training_rows().viewer(saved.model.columns_)
        run = saved.model.run_
        found = list(answers(saved.model, run, data, training, top))
        output = "the log-odds of the predicted class" if classes_of(saved.model) else f"the predicted {saved.target}"
        pages, examples = [answer.page for answer in found], len(training.rows.names)
        write_scores(draft / "report.html", pages, examples=examples, output=output, steps=run.steps, notes=data.notes)
    return Result(
        {"notes": data.notes, "report": str(out / "report.html"), "explanations": list(map(as_facts, found))},
        [
            *data.notes,
            *(part for answer in found[:PRINTED_ROWS] for part in as_message(answer)),
            f"Wrote {out / 'report.html'}, with all {len(found)} in full."
            if found[1:]
            else f"Wrote {out / 'report.html'}.",
        ],
    )
