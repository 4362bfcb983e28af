"""``pathkernel predict``."""

import sys
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.cli.models import Estimator, Saved
from pathkernel.cli.outputs import csv_text, rounded, write_csv
from pathkernel.cli.terminal import Result, table
from pathkernel.core.errors import PathKernelError
from pathkernel.report.words import number
from pathkernel.sklearn import PathKernelClassifier
from pathkernel.sklearn.base import Encoded
from pathkernel.tabular.style import Style

LISTED = 20


def predictions(model: Estimator, inputs: Encoded, names: list[Any]) -> dict[str, list[Any]]:
    """The columns of the result."""
    if isinstance(model, PathKernelClassifier):
        probabilities = model.predict_proba(inputs)
        ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, :2]
        classes, chances = model.classes_[ranked].T.tolist(), np.take_along_axis(probabilities, ranked, 1).T
        columns = {"prediction": classes[0], "probability": rounded(chances[0])}
        columns |= {"runner_up": classes[1], "runner_up_probability": rounded(chances[1])}
    else:
        mean, std = model.predict(inputs, return_std=True)
        low, high = model.predict_interval(inputs, 0.9)
        values = {"prediction": mean, "std": std, "low_90": low, "high_90": high}
        columns = {name: rounded(column, 1000 * model.held_out_["rmse"] or 1) for name, column in values.items()}
    reasons = model.unfamiliar(inputs)
    return {"row": names, **columns, "unfamiliar": (reasons != "").tolist(), "reason": reasons.tolist()}


def checked(results: dict[str, list[Any]], labels: np.ndarray | None) -> tuple[dict[str, float], list[str]]:
    """How well the predictions match the new rows' own labels, where they have some."""
    if labels is None or not (known := pd.notna(labels)).any():
        return {}, []
    labels, predicted = labels[known], np.array(results["prediction"], labels.dtype)[known]
    start = f"Against the {len(labels):,} labels that came with them:"
    if "probability" in results:
        accuracy = float(np.mean(predicted == labels))
        return {"accuracy": accuracy}, [f"{start} accuracy {accuracy:.1%}."]
    rmse = float(np.sqrt(np.mean((predicted - labels) ** 2)))
    inside = (np.array(results["low_90"])[known] <= labels) & (labels <= np.array(results["high_90"])[known])
    sentence = f"{start} RMSE {number(rmse, 4)}, and {inside.mean():.1%} lie inside their 90% intervals."
    return {"rmse": rmse, "coverage_90": float(inside.mean())}, [sentence]


def predict(folder: Path, new: Path, out: Path | None, style: Style) -> Result:
    if out is not None and out.exists():
        raise PathKernelError(f"{out} already exists, and nothing is overwritten. Choose a new file.")
    if out is not None and out.suffix.lower() not in ("", ".csv", ".txt"):
        raise PathKernelError(f"Predictions are written as CSV. Give --out {out.with_suffix('.csv')}.")
    saved = Saved.open(folder)
    data = saved.read(new, style)
    results = predictions(saved.model, saved.model.encode(data.table), data.rows.names)
    scores, sentences = checked(results, data.rows.labels)
    count, unfamiliar = len(data.table), sum(results["unfamiliar"])
    message = [*data.notes, f"Predictions: {count:,}. Unlike the training data: {unfamiliar:,}.", *sentences]
    records = [dict(zip(results, values, strict=True)) for values in zip(*results.values(), strict=True)]
    facts = {"examples": count, "unfamiliar": unfamiliar, **scores, "notes": data.notes, "predictions": records}
    if out is not None:
        write_csv(out, csv_text(results, data.rows.cells))
        return Result(facts | {"csv": str(out)}, [*message, f"Wrote {out}."])
    if not sys.stdout.isatty():
        return Result(facts, message, csv_text(results, data.rows.cells))
    header = [name for name in results if name not in ("runner_up_probability", "unfamiliar")]
    listed = table(header, ([record[name] for name in header] for record in islice(records, LISTED)))
    return Result(facts, [listed, *message, *([f"These are the first {LISTED}. --out writes all."] * (count > LISTED))])
