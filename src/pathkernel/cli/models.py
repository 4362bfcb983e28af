"""Training an estimator on users' data, and the folder that keeps both."""

import dataclasses
import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.cli.options import Task, Training
from pathkernel.cli.terminal import table
from pathkernel.core.errors import FormatError
from pathkernel.report.words import number
from pathkernel.results.findings import listing
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from pathkernel.sklearn.storage import reading
from pathkernel.tabular.dataset import Dataset, SourceRows
from pathkernel.tabular.features import IDENTIFIER
from pathkernel.tabular.reading import read_labelled, read_new
from pathkernel.tabular.spelling import column_named
from pathkernel.tabular.style import Style

Estimator = PathKernelClassifier | PathKernelRegressor
ESTIMATORS: dict[Task, type[Estimator]] = {
    Task.CLASSIFICATION: PathKernelClassifier,
    Task.REGRESSION: PathKernelRegressor,
}
SOURCE, ROWS = "source.json", "rows.parquet"
LISTED_CLASSES = 20
LEAST_USEFUL_R2 = 0.02
PLURALS = {"number": "Numbers", "date": "Dates", "time": "Times", "category": "Categories", "text": "Text"}


def read_training(path: Path, training: Training, style: Style, *, all_splits: bool = False) -> Dataset:
    return read_labelled(
        path, target=training.target, task=training.task, ignore=training.ignore, style=style, all_splits=all_splits
    )


def kept_columns(data: Dataset, training: Training) -> list[str]:
    return [column_named(name, data.table.columns) for name in training.keep]


def classes_of(model: Estimator) -> list[str] | None:
    return model.classes_.tolist() if isinstance(model, PathKernelClassifier) else None


def facts_about(
    path: Path, data: Dataset, training: Training, kinds: Mapping[str, str], ignored: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "source": path.resolve().name,
        "task": data.task.value,
        "target": data.target,
        "examples": len(data.table),
        "classes": sorted(set(np.asarray(data.rows.labels))) if data.task == Task.CLASSIFICATION else None,
        "columns": dict(kinds),
        "ignored": dict(ignored),
        "encoder": training.encoder,
        "seed": training.seed,
        "notes": data.notes,
    }


def describe(facts: dict[str, Any]) -> list[str]:
    """What is learned from what, in sentences."""
    size, target, classes = f"{facts['examples']:,}", facts["target"], facts["classes"]
    if target is None:
        (kind,) = facts["columns"].values()
        lines = [f"Classification of {size} {kind}s into {len(classes)} classes: {listing(classes, 10)}."]
    elif classes:
        lines = [f"Classification of {target!r} from {size} rows, with {len(classes)} classes: {listing(classes, 6)}."]
    else:
        lines = [f"Regression of {target!r} from {size} rows. If its values are classes, pass --task classification."]
    groups = defaultdict(list)
    for name, kind in facts["columns"].items():
        groups[PLURALS.get(kind)].append(name)
    for name, reason in facts["ignored"].items():
        groups[f"Left out as {'identifiers (--keep uses one)' if reason == IDENTIFIER else reason}"].append(name)
    lines += [f"{heading}: {listing(names, 12)}." for heading, names in groups.items() if heading]
    lines += [f"Encoder: {facts['encoder']}."] if facts["encoder"] else []
    return [*lines, *facts["notes"]]


def report_quality(facts: dict[str, Any]) -> list[Any]:
    """How well a fitted model did on held-out rows, and what could make that too hopeful."""
    held_out = facts["held_out"]
    if not held_out:
        return []
    which = "held-out examples"
    if held_out.get("by_time"):
        which += f", the latest by {facts['time']!r}"
    if held_out.get("by_group"):
        which += f", whose {facts['group']!r} was new to training"
    parts: list[Any] = [f"On {held_out['rows']:,} {which}: {quality(held_out)}."]
    if "classes" in held_out:
        parts.append(class_table(held_out))
    return parts + list(cautions(held_out))


def quality(held_out: dict[str, Any]) -> str:
    if "accuracy" in held_out:
        accuracy = f"{held_out['accuracy']:.1%} (the commonest class alone: {held_out['baseline_accuracy']:.1%})"
        return f"accuracy {accuracy}, log loss {held_out['log_loss']:.3g}"
    error, baseline = number(held_out["rmse"], 4), number(held_out["baseline_rmse"], 4)
    typical = f"typically off by {number(held_out['typical_error'])}, " if "typical_error" in held_out else ""
    return f"{typical}RMSE {error} (the mean alone: {baseline}), R² {held_out['r2']:.3f}"


def class_table(held_out: dict[str, Any]) -> Any:
    """The classes with the lowest recall, and what each is most often taken for."""
    mistakes = defaultdict(list)
    for confusion in held_out["confusions"]:
        mistakes[confusion["label"]].append(f"{confusion['predicted']} ({confusion['rows']:,})")
    classes = sorted((each for each in held_out["classes"] if each["rows"]), key=lambda each: each["recall"])
    rows = [
        [each["label"], f"{each['rows']:,}", f"{each['recall']:.1%}", ", ".join(mistakes[each["label"]][:3])]
        for each in classes[:LISTED_CLASSES]
    ]
    if classes[LISTED_CLASSES:]:
        rows.append([f"{len(classes) - LISTED_CLASSES:,} more", "", "higher", "--json lists them"])
    return table(["class", "held out", "recall", "taken for"], rows)


def cautions(held_out: dict[str, Any]) -> Iterator[str]:
    if "accuracy" in held_out and held_out["accuracy"] <= held_out["baseline_accuracy"]:
        yield "That is no better than always answering with the commonest class."
    if held_out.get("r2", 1) < LEAST_USEFUL_R2:
        yield "That is hardly better than always answering with the mean."
    if held_out.get("muted"):
        yield f"The model did better without these columns, so they have no effect: {listing(held_out['muted'], 12)}."
    if held_out.get("copies"):
        yield f"Copies of other examples: {held_out['copies']:,}. Each was held out together with its original."
    if held_out.get("giveaways"):
        yield giveaway_warning(held_out["giveaways"])
    for name in held_out.get("repeated_ids", ()):
        yield (
            f"Several rows share each {name!r}. If new rows will have other values of it, "
            f"pass {shlex.join(['--group', name])} for a figure that holds for those."
        )
    if latest := held_out.get("latest"):
        if latest["by"] is None:
            start, advice = "The order of the rows matters. On the last", "If it is an order in time, expect that."
        else:
            start = f"Time matters. By {latest['by']!r}, on the latest"
            advice = f"Expect that of future rows, and pass {shlex.join(['--time', latest['by']])}."
        yield f"{start} {latest['rows']:,} rows, after training on those before: {quality(latest)}. {advice}"


def giveaway_warning(columns: list[str]) -> str:
    options = shlex.join(word for name in columns for word in ("--ignore", name))
    subject = f"The column {columns[0]!r}" if len(columns) == 1 else f"Each of {listing(list(map(repr, columns)), 12)}"
    return f"{subject} gives the answer away on its own. If it is not known before the label is, pass {options}."


def save(folder: Path, model: Estimator, data: Dataset, facts: dict[str, Any]) -> None:
    """The estimator's own files, the ``facts`` that ``fit`` reported, and the rows as `explain` will show them."""
    model.save(folder)
    source = {"facts": facts, "style": dataclasses.asdict(data.style)}
    (folder / SOURCE).write_text(json.dumps(source, indent=2), "utf-8")
    rows = data.rows
    columns: dict[str, Any] = {
        f"cell {name}": rows.cells[name].to_numpy() for name in model.columns_ if name in rows.cells
    }
    columns |= {"name": rows.names, "label": rows.labels, "thumbnail": rows.thumbnails}
    pd.DataFrame({name: column for name, column in columns.items() if column is not None}).to_parquet(folder / ROWS)


def read_source(folder: Path) -> dict[str, Any]:
    if not (folder / SOURCE).is_file():
        raise FormatError(f"{folder} holds no fitted model. Give a folder that `pathkernel fit` wrote.")
    with reading(folder):
        return json.loads((folder / SOURCE).read_text("utf-8"))


@dataclass(frozen=True)
class Saved:
    folder: Path
    model: Estimator
    target: str | None
    style: Style

    @classmethod
    def open(cls, folder: Path) -> "Saved":
        source = read_source(folder)
        with reading(folder):
            model = ESTIMATORS[source["facts"]["task"]].load(folder)
            return cls(folder, model, source["facts"]["target"], Style(**source["style"]))

    def read(self, path: Path, style: Style) -> Dataset:
        kinds, classes = self.model.columns_, classes_of(self.model)
        return read_new(path, kinds, target=self.target, classes=classes, style=style, fallback=self.style)

    def training_rows(self) -> SourceRows:
        with reading(self.folder):
            stored = pd.read_parquet(self.folder / ROWS).set_index("name")
            labels, thumbnails = stored.pop("label"), stored.pop("thumbnail") if "thumbnail" in stored else None
        cells = stored.rename(columns=lambda name: name.removeprefix("cell "))
        return SourceRows(cells, labels.to_numpy(), None if thumbnails is None else thumbnails.to_numpy())
