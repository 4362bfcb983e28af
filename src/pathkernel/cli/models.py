"""Training an estimator on users' data, and the folder that keeps both."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pathkernel.cli.data import Data, Rows, column_named, read_new
from pathkernel.cli.options import Task, Training
from pathkernel.core.errors import FormatError
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from pathkernel.sklearn.storage import reading
from pathkernel.tabular.features import IDENTIFIER
from pathkernel.tabular.style import Style

Estimator = PathKernelClassifier | PathKernelRegressor
ESTIMATORS: dict[Task, type[Estimator]] = {
    Task.CLASSIFICATION: PathKernelClassifier,
    Task.REGRESSION: PathKernelRegressor,
}
SOURCE, ROWS = "source.json", "rows.parquet"
PLURALS = {"number": "Numbers", "date": "Dates", "category": "Categories", "text": "Text"}


def train(data: Data, training: Training, *, calibrate: bool = True) -> Estimator:
    keep = [column_named(name, data.table.columns) for name in training.keep]
    model = ESTIMATORS[data.task](encoder=training.encoder, keep=keep, calibrate=calibrate, random_state=training.seed)
    return model.fit(data.table, data.rows.labels)


def classes_of(model: Estimator) -> list[str] | None:
    return model.classes_.tolist() if isinstance(model, PathKernelClassifier) else None


def facts_about(model: Estimator, data: Data) -> dict[str, Any]:
    return {
        "task": data.task.value,
        "target": data.target,
        "examples": len(data.table),
        "classes": classes_of(model),
        "columns": model.columns_,
        "ignored": model.ignored_,
        "encoder": model.encoder,
        "seed": model.random_state,
        "held_out": model.held_out_,
        "notes": data.notes,
    }


def listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe(facts: dict[str, Any]) -> list[str]:
    """What was learned from what, and how well, in sentences."""
    size, target, classes = f"{facts['examples']:,}", facts["target"], facts["classes"]
    if target is None:
        lines = [f"Classification of {size} images into {len(classes)} classes: {listing(classes, 10)}."]
    elif classes:
        lines = [f"Classification of {target!r} from {size} rows, with {len(classes)} classes: {listing(classes, 6)}."]
    else:
        lines = [f"Regression of {target!r} from {size} rows. If its values are classes, pass --task classification."]
    groups = defaultdict(list)
    for name, kind in facts["columns"].items():
        groups[PLURALS.get(kind)].append(name)
    for name, reason in facts["ignored"].items():
        groups[f"Left out as {'identifiers (--keep uses one)' if reason == IDENTIFIER else reason}"].append(name)
    lines += [f"{heading}: {listing(names)}." for heading, names in groups.items() if heading]
    lines += [f"Encoder: {facts['encoder']}."] if facts["encoder"] else []
    return [*lines, *facts["notes"], *([quality(facts["held_out"])] if facts["held_out"] else [])]


def quality(held_out: dict[str, float]) -> str:
    if "accuracy" in held_out:
        template = (
            "accuracy {accuracy:.1%} (the commonest class alone: {baseline_accuracy:.1%}), log loss {log_loss:.3g}"
        )
    else:
        template = "RMSE {rmse:.4g} (the mean alone: {baseline_rmse:.4g}), R² {r2:.3f}"
    return f"On {held_out['rows']:,} held-out examples: {template.format(**held_out)}."


def save(folder: Path, model: Estimator, data: Data) -> None:
    """The estimator's own files, what ``fit`` reported, and the rows as `explain` will show them."""
    model.save(folder)
    source = {"facts": facts_about(model, data), "style": dataclasses.asdict(data.style)}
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

    def read(self, path: Path, style: Style) -> Data:
        kinds, classes = self.model.columns_, classes_of(self.model)
        return read_new(path, kinds, target=self.target, classes=classes, style=style, fallback=self.style)

    def training_rows(self) -> Rows:
        with reading(self.folder):
            stored = pd.read_parquet(self.folder / ROWS).set_index("name")
            labels, thumbnails = stored.pop("label"), stored.pop("thumbnail") if "thumbnail" in stored else None
        cells = stored.rename(columns=lambda name: name.removeprefix("cell "))
        return Rows(cells, labels.to_numpy(), None if thumbnails is None else thumbnails.to_numpy())
