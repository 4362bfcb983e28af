"""``pathkernel fit``."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd

from pathkernel.cli.models import ESTIMATORS, describe, facts_about, kept_columns, read_training, report_quality, save
from pathkernel.cli.options import Task, Training
from pathkernel.cli.terminal import Result
from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.dataset import Dataset
from pathkernel.tabular.spelling import column_named, spelling
from pathkernel.tabular.style import Style


def fit(
    path: Path,
    out: Path,
    training: Training,
    style: Style,
    *,
    group: str | None = None,
    time: str | None = None,
    weight: str | None = None,
    balance: bool = False,
) -> Result:
    roles = {role: name for role, name in (("group", group), ("time", time), ("weight", weight)) if name is not None}
    with new_folder(out) as draft:
        data, roles = read_with_roles(path, training, style, roles)
        arguments = fit_arguments(data, roles)
        ignored = [column_named(name, data.rows.cells.columns) for name in training.ignore if roles]
        unused = {*ignored, roles.get("group"), roles.get("weight")}
        data = dataclasses.replace(data, table=data.table[[name for name in data.table if name not in unused]])
        if data.table.columns.empty:
            raise PathKernelError(f"{path} has no column left to learn from. Add one.")
        model = ESTIMATORS[data.task](encoder=training.encoder, keep=kept_columns(data, training))
        model.set_params(random_state=training.seed)
        if balance and data.task == Task.REGRESSION:
            raise PathKernelError("--balance is for classes. Leave it out, or pass --task classification.")
        if balance:
            model.set_params(class_weight="balanced")
        model.fit(data.table, data.rows.labels, **arguments)
        facts = facts_about(path, data, training, model.columns_, model.ignored_)
        facts |= roles | {"balanced": balance, "held_out": model.held_out_}
        save(draft, model, data, facts)
    closing = f"Trained on all examples, and wrote {out}. It contains the training data."
    return Result(facts | {"folder": str(out)}, [*describe(facts), *report_quality(facts), closing])


def read_with_roles(
    path: Path, training: Training, style: Style, roles: dict[str, str]
) -> tuple[Dataset, dict[str, str]]:
    """The data, with the columns that have ``roles`` even if they are ignored, and the file's own names for those."""
    needed = set(map(spelling, roles.values()))
    ignore = [name for name in training.ignore if spelling(name) not in needed]
    data = read_training(path, dataclasses.replace(training, ignore=ignore), style)
    if roles and data.target is None:
        raise PathKernelError(
            f"--{next(iter(roles))} names a column, and a folder has none. List its files in a table."
        )
    roles = {role: column_named(name, data.rows.cells.columns) for role, name in roles.items()}
    for role, name in roles.items():
        if name == data.target:
            raise PathKernelError(f"--{role} names the target, {name!r}. Give another column.")
    return data, roles


def fit_arguments(data: Dataset, roles: dict[str, str]) -> dict[str, Any]:
    arguments = {}
    if "group" in roles:
        names = data.rows.cells[roles["group"]].str.strip()
        arguments["groups"] = names.where(names != "")
    if "time" in roles:
        arguments["time"] = times = data.table[roles["time"]]
        if not (pd.api.types.is_float_dtype(times) or pd.api.types.infer_dtype(times).startswith("date")):
            raise PathKernelError(f"--time needs dates or numbers, and {roles['time']!r} has neither. Give another.")
    if "weight" in roles:
        arguments["sample_weight"] = weights = data.table[roles["weight"]]
        usable = pd.to_numeric(weights, errors="coerce") >= 0
        if not usable.all():
            raise PathKernelError(
                f"Row {usable.idxmin()} has no weight of zero or more in {roles['weight']!r}. Correct that cell."
            )
    return arguments
