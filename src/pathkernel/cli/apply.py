"""``pathkernel apply``, and what an audit's page must know to lead there."""

import dataclasses
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.cli.models import kept_columns, read_training
from pathkernel.cli.options import Training
from pathkernel.cli.terminal import Result, table
from pathkernel.core.errors import PathKernelError
from pathkernel.report import Source
from pathkernel.report.words import count, number, signed
from pathkernel.sklearn.base import seed_from
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.gain import Comparison, Gain, measure_gain
from pathkernel.tabular.corrections import Corrections, correct
from pathkernel.tabular.dataset import Dataset
from pathkernel.tabular.decisions import file_fingerprints, read_decisions, row_fingerprints
from pathkernel.tabular.features import Features
from pathkernel.tabular.folders import ExampleFolder, file_name
from pathkernel.tabular.labels import known_labels
from pathkernel.tabular.relabelling import LabelOptions
from pathkernel.tabular.style import Style, Task
from pathkernel.tabular.tables import as_table


def review_source(path: Path, data: Dataset, kinds: Mapping[str, str], training: Training, style: Style) -> Source:
    """The rows of ``data`` for an audit's page, with the command that applies what is decided there."""
    cells, folder = data.rows.cells, ExampleFolder.at(path)
    if folder is None:
        fingerprints = row_fingerprints(cells, str(data.target))
    else:
        files = {file_name(file): file for file in folder.files}
        fingerprints = file_fingerprints(files[name] for name in data.rows.names)
    texts = [name for name, kind in kinds.items() if kind == "text"]
    command = apply_command(path, data.target, training, style)
    return Source(
        list(cells.columns), cells.to_numpy(object).tolist(), texts, data.target, fingerprints, command, data.notes
    )


def apply_command(path: Path, target: str | None, training: Training, style: Style) -> str:
    """It repeats the audit's options, so that the file is read and learned from in the same way."""
    options = [("--target", target), ("--task", training.task), ("--encoder", training.encoder)]
    options += [("--ignore", name) for name in training.ignore]
    options += [("--keep", name) for name in training.keep]
    options += [(f"--{name}", getattr(style, name)) for name in ("decimal", "dates", "encoding", "sheet")]
    options += [("--type", f"{name}={kind}") for name, kind in style.types.items()]
    named = path.resolve() if path.name in ("", "..") else path
    options.append(("--out", str(named.with_name(f"corrected-{named.name}"))))
    words = ["pathkernel", "apply", f"./{path}" if str(path).startswith("-") else str(path), "decisions.csv"]
    for option, value in options:
        if value is not None:
            words += [option, value]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def apply(
    path: Path, decisions: Path, out: Path, training: Training, style: Style, *, new_labels: bool, measure: bool
) -> Result:
    reading = LabelOptions(training.target, training.task, style, new_labels)
    done = correct(path, read_decisions(decisions), out, reading)
    counts = {"relabelled": len(done.relabelled), "dropped": len(done.dropped), "kept": len(done.kept)}
    message: list[Any] = [
        f"Wrote {out}: {counts['relabelled']:,} relabelled, {counts['dropped']:,} dropped, and all else as it was."
    ]
    gain = None
    if measure and (done.relabelled or done.dropped):
        try:
            data = read_training(path, training, style, all_splits=True)
            gain = gain_of(done, data, training)
            message += describe_gain(gain, data.task, done)
        except PathKernelError as error:  # the copy is written, and is right all the same
            message.append(f"What that gained could not be measured. {error}")
    return Result(counts | {"out": str(out), "gain": gain and dataclasses.asdict(gain)}, message)


def gain_of(done: Corrections, data: Dataset, training: Training) -> Gain:
    rows = data.rows.cells.index
    original = np.asarray(data.rows.labels)
    new = pd.Series(done.relabelled, dtype=object).reindex(rows).dropna()
    corrected = original.copy()
    is_regression = data.task == Task.REGRESSION
    corrected[rows.isin(new.index)] = new if is_regression else known_labels(new, sorted(set(original)))
    columns, seed = as_table(data.table), seed_from(training.seed)
    features = Features.fit(columns, keep=kept_columns(data, training), encoder=training.encoder, seed=seed)
    return measure_gain(Layout(features(columns), features), original, corrected, rows.isin(done.dropped), seed)


def describe_gain(gain: Gain, task: Task, done: Corrections) -> list[Any]:
    is_regression = task == Task.REGRESSION

    def figures(comparison: Comparison) -> list[str]:
        change = comparison.after - comparison.before
        if is_regression:
            return [
                number(comparison.before),
                number(comparison.after),
                f"{signed(change)} ± {number(comparison.margin)}",
            ]
        points = f"{100 * change:+.1f} ± {100 * comparison.margin:.1f} points"
        return [f"{comparison.before:.1%}", f"{comparison.after:.1%}", points]

    rows = [["your corrected labels", *figures(gain.corrected)]]
    if done.relabelled:
        rows.append(["the original labels", *figures(gain.original)])
    is_better = (gain.corrected.after > gain.corrected.before) != is_regression
    verdict = "That is within the margin of error, so it shows no clear gain or loss."
    if gain.corrected.is_clear:
        verdict = f"By your labels, the corrections made the model {'better' if is_better else 'worse'}."
    return [
        f"Trained without and with the corrections, and tested on the same {count(gain.rows, 'held-out example')}:",
        table([f"{'mean error' if is_regression else 'accuracy'} by", "before", "after", "change"], rows),
        verdict,
        "`pathkernel fit` on the copy can print a larger gain, since the doubtful examples have left its test too.",
    ]
