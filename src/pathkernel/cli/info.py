"""``pathkernel info``. It needs neither the model's code nor the data."""

from pathlib import Path

from rich.filesize import decimal

import pathkernel as pk
from pathkernel.cli.models import SOURCE, describe, read_source, report_quality
from pathkernel.cli.terminal import Result
from pathkernel.sklearn.storage import RUN, reading


def info(folder: Path) -> Result:
    holds_run = (folder / RUN).is_dir()
    with reading(folder):
        run = pk.describe(folder / RUN if holds_run else folder)
        model = read_source(folder)["facts"] if (folder / SOURCE).exists() else None
        lines = [] if model is None else [*describe(model), *report_quality(model)]
    state = "A complete run" if run["complete"] else "A run that did not end cleanly"
    lines += [
        f"{state}: {run['steps']:,} steps of {' and '.join(run['optimizers'])} on {run['examples']:,} examples.",
        f"The model has {run['parameters']:,} parameters, of which {run['trained_parameters']:,} were trained.",
        f"Recorded with torch {run['environment']['torch']} on {run['environment']['device']}, in format "
        f"{run['format']}: {run['checkpoints']:,} checkpoints and the training data, {decimal(run['bytes'])} in all.",
    ]
    return Result({"run": run, "model": model}, lines)
