"""``pathkernel explain``."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathkernel.cli.models import Estimator, Saved, classes_of, read_source
from pathkernel.cli.outputs import unused
from pathkernel.cli.predict import predictions
from pathkernel.cli.terminal import Result, table
from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.report import Entry, Query, Ranking, View, rank, write_scores
from pathkernel.report.predictions import PredictedRow, agreement, percent
from pathkernel.report.words import called
from pathkernel.run import Run
from pathkernel.sklearn.reasons import Reasons, find_reasons
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.cells import as_text
from pathkernel.tabular.dataset import Dataset, in_words
from pathkernel.tabular.style import Style

MOST_ROWS = 50
MOST_CHECKED_SINGLY = 10  # rows; each costs about twice --top trainings
PRINTED_ROWS = 3
SPAN = re.compile(r" *(\d+)(?:-(\d+))? *")
LOG_ODDS = (
    "Log-odds restate a probability so that changes add up: 0 is 50%, 2.2 is 90%, 4.6 is 99%, and below 0 is unlikely."
)


def spans_of(rows: str) -> list[range]:
    spans = []
    for part in rows.split(","):
        match = SPAN.fullmatch(part)
        if not match:
            raise PathKernelError("--rows takes a table's row numbers, such as 2,7,10-12.")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return spans


def chosen(data: Dataset, rows: str | None) -> Dataset:
    if rows is not None:
        names = data.rows.names
        if isinstance(names[0], str):
            raise PathKernelError("--rows takes a table's row numbers. For an image or a text, give its path.")
        wanted = np.zeros(len(names), bool)
        for span in spans_of(rows):
            inside = np.array([name in span for name in names])
            if not inside.any():
                raise PathKernelError(f"Row {span.start} holds no data. Choose rows from {names[0]} to {names[-1]}.")
            wanted |= inside
        data = data[np.flatnonzero(wanted)]
    if len(data.table) > MOST_ROWS:
        raise PathKernelError(
            f"There are {len(data.table):,} rows or files, and explain takes {MOST_ROWS} at most. "
            "Choose some with --rows, or give fewer."
        )
    return data


@dataclass(frozen=True)
class TrainingRows:
    """The training data as the reader knows it. ``show`` and the arrays go by position, as the run's ids do."""

    source: str
    names: list[Any]
    labels: np.ndarray
    doubtful: np.ndarray
    show: Callable[[int], View]

    @classmethod
    def of(cls, saved: Saved) -> "TrainingRows":
        rows = saved.training_rows()
        source = read_source(saved.folder)["facts"].get("source", "the training data")
        doubtful = saved.model.audit()["flagged"].to_numpy()
        show = cache(rows.viewer(saved.model.columns_).__call__)
        return cls(source, rows.names, np.asarray(rows.labels), doubtful, show)

    def named(self, ranking: Ranking) -> Ranking:
        """With the rows' numbers or paths in place of the run's ids, and doubtful labels marked."""

        def entries(side: Sequence[Entry]) -> list[Entry]:
            return [
                dataclasses.replace(entry, id=self.names[entry.id], doubtful=bool(self.doubtful[entry.id]))
                for entry in side
            ]

        return dataclasses.replace(ranking, supporting=entries(ranking.supporting), opposing=entries(ranking.opposing))


@dataclass(frozen=True)
class Answer:
    """One new row: its line of `predictions`, that in words, its reasons, and its part of the page."""

    predicted: dict[str, Any]
    prediction: PredictedRow
    reasons: Reasons
    page: Query


def retrainer(model: Estimator, run: Run, queries: Batch, trained: Tensor) -> Callable[[int, Sequence[int]], float]:
    """Gives one query's output after really training again without some rows. No training is done twice."""

    @cache
    def outputs(dropped: frozenset[int]) -> list[float]:
        network = run.retrain(drop=sorted(dropped)) if dropped else model.network_
        with torch.no_grad():
            change = model.output(network, queries) - model.output(model.network_, queries)
        return (trained.double() + change).tolist()  # a regressor's own output leaves the mean out

    return lambda query, dropped: outputs(frozenset(dropped))[query]


def support_for(prediction: PredictedRow, contributions: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """How far each training row backs the prediction, and whether that is up or down.

    A class is backed by its own examples, and a number by those that pull it away from the average.
    """
    if prediction.probability is not None:
        return contributions * (labels == prediction.value), 1
    direction = 1 if prediction.value >= labels.mean() else -1
    return direction * contributions, direction


def listed(reasons: Reasons, support: np.ndarray, prediction: PredictedRow, training: TrainingRows) -> Ranking:
    prediction = prediction.resolving(reasons.before, [*(reasons.alone or []), reasons.after] if reasons.rows else [])
    entries = []
    for place, row in enumerate(reasons.rows):
        if reasons.alone is None:
            entries.append(Entry(row, float(support[row]), training.show(row)))
        else:
            output = reasons.alone[place]
            entries.append(Entry(row, reasons.before - output, training.show(row), outcome=prediction.outcome(output)))
    note = prediction.what_if(len(entries), reasons.before, reasons.after)
    if entries and reasons.tried > len(entries):
        note += f" {reasons.tried - len(entries)} more were tried, but the prediction did not need them."
    return training.named(Ranking("reasons", entries, note=note))


def prediction_in(predicted: dict[str, Any], target: str | None, view: View, alike: Ranking) -> PredictedRow:
    interval = (predicted["low_90"], predicted["high_90"]) if "low_90" in predicted else None
    unlabelled = dataclasses.replace(view, label=None)
    twins = (entry for entry in alike.supporting if dataclasses.replace(entry.view, label=None) == unlabelled)
    twin = max(twins, key=lambda entry: entry.view.label == view.label, default=None)
    value, probability = predicted["prediction"], predicted.get("probability")
    return PredictedRow(predicted["row"], target, value, probability, interval, view.label, predicted["reason"], twin)


def answers(saved: Saved, run: Run, data: Dataset, training: TrainingRows, top: int) -> Iterator[Answer]:
    model = saved.model
    inputs = model.encode(data.table)
    queries = model.queries(inputs)
    columns = predictions(model, inputs, data.rows.names)
    why = model.explain(inputs)
    similar = run.similar(queries, output=model.output)
    by_class = why.by_group(training.labels) if classes_of(model) else None
    trained = why.prediction if classes_of(model) else torch.tensor(columns["prediction"], dtype=torch.float64)
    output_without = retrainer(model, run, queries, trained)
    show_new = data.rows.viewer(model.columns_)
    singly = len(data.table) <= MOST_CHECKED_SINGLY
    for row, name in enumerate(data.rows.names):
        view = show_new(row)
        predicted = {key: column[row] for key, column in columns.items()}
        alike = training.named(rank("similarity", similar.values[row], run.ids, training.show, top=top))
        prediction = prediction_in(predicted, saved.target, view, alike)
        support, direction = support_for(prediction, why.contributions[row].numpy(), training.labels)
        reasons = find_reasons(support, partial(output_without, row), direction, top=top, singly=singly)
        main = listed(reasons, support, prediction, training)
        account = why.section(row, view, training.show, top=top)
        page = dataclasses.replace(
            account,
            rankings=[main, alike, training.named(account.rankings[0])],
            name=called(name, "") if isinstance(name, str) else f"Row {name}",
            summary=prediction.opening(main.supporting, reasons.after - reasons.before, training.source),
            by_group=None if by_class is None else {str(key): total for key, total in by_class.iloc[row].items()},
            by_layer=None,  # the layers mean nothing to those who never saw the model
        )
        yield Answer(predicted, prediction, reasons, page)


def as_facts(answer: Answer) -> dict[str, Any]:
    main, alike, account = answer.page.rankings
    lists = {"reasons": main.supporting, "for": account.supporting, "against": account.opposing}
    facts = dict(answer.predicted)
    for name, entries in (lists | {"similar": alike.supporting}).items():
        facts[name] = [
            {"row": entry.id, "label": entry.view.label, "score": float(entry.score), "doubtful": entry.doubtful}
            for entry in entries
        ]
    reasons = answer.reasons
    for place, reason in enumerate(facts["reasons"]):
        reason["without"] = None if reasons.alone is None else reasons.alone[place]
    assert answer.page.waterfall is not None
    dropping = {"rows": [entry.id for entry in main.supporting], "before": reasons.before, "after": reasons.after}
    return facts | {"parts": dataclasses.asdict(answer.page.waterfall), "dropping": dropping}


def as_message(answer: Answer) -> list[Any]:
    main, predicted = answer.page.rankings[0], answer.predicted
    if "probability" in predicted:
        sureness = percent(predicted["probability"])
    else:
        sureness = f"90% interval {as_text(predicted['low_90'])} to {as_text(predicted['high_90'])}"
    heading = f"{answer.page.name}: Predicted {as_text(predicted['prediction'])} ({sureness})."
    rows = []
    for entry in main.supporting:
        label = f"{entry.view.label} (doubtful)" if entry.doubtful else entry.view.label
        name = called(entry.id, "row")
        words = in_words(entry.view)
        rows.append([label, entry.outcome or "", f"{name}: {words}" if words else name])
    reasons = [table(["label", "without it", "training example"], rows)] if rows else []
    return [heading, *answer.prediction.remarks(), *reasons, main.note, ""]


def write_page(path: Path, found: list[Answer], saved: Saved, run: Run, new: Path, notes: Sequence[str]) -> None:
    is_class = classes_of(saved.model) is not None
    subject = new.resolve().name
    if len(found) == 1 and not isinstance(found[0].prediction.name, str):
        subject = f"{called(found[0].prediction.name, 'row')} of {subject}"
    write_scores(
        path,
        [answer.page for answer in found],
        title=f"The predicted {saved.target or 'class'} for {subject}",
        finding=agreement([answer.prediction for answer in found]) if found[1:] else None,
        examples=len(run.ids),
        output="the log-odds of the predicted class" if is_class else f"the predicted {saved.target}",
        output_meaning=LOG_ODDS if is_class else None,
        noun="row",
        steps=run.steps,
        notes=notes,
    )


def explain(folder: Path, new: Path, out: Path | None, style: Style, *, rows: str | None, top: int) -> Result:
    out = out or unused(Path("pathkernel-explain"))
    with new_folder(out) as draft:
        saved = Saved.open(folder)
        data = chosen(saved.read(new, style), rows)
        run = saved.model.run_
        found = list(answers(saved, run, data, TrainingRows.of(saved), top))
        notes = list(data.notes)
        if len(found) > MOST_CHECKED_SINGLY:
            notes.append(f"Reasons were checked together. For up to {MOST_CHECKED_SINGLY} rows, each is checked alone.")
        write_page(draft / "report.html", found, saved, run, new, notes)
    message: list[Any] = list(notes)
    for answer in found[:PRINTED_ROWS]:
        message += as_message(answer)
    message.append(
        f"Wrote {out / 'report.html'}" + (f", which explains all {len(found)}." if found[PRINTED_ROWS:] else ".")
    )
    facts = {"notes": notes, "report": str(out / "report.html"), "explanations": list(map(as_facts, found))}
    return Result(facts, message)
