"""Refuses a model that is not the recorded one."""

from typing import Any

from pathkernel.core.errors import PathKernelError
from pathkernel.core.models import FlatModel


def check_same_model(recorded: dict[str, Any], flat: FlatModel) -> None:
    given = flat.describe()
    differences = [
        f"{name} is {_spelled(given['parameters'].get(name))}, and was {_spelled(recorded['parameters'].get(name))}"
        for name in {**recorded["parameters"], **given["parameters"]}
        if given["parameters"].get(name) != recorded["parameters"].get(name)
    ]
    if list(given["parameters"]) != list(recorded["parameters"]):
        differences.append("its parameters come in another order")
    differences += [f"only one has the buffer {name}" for name in set(given["buffers"]) ^ set(recorded["buffers"])]
    if given["modules"] != recorded["modules"]:
        differences.append(f"it has {given['modules']} modules, and had {recorded['modules']}")
    if differences:
        raise PathKernelError(
            f"The model differs from the recorded one: {differences[0]}. Build it as it was built for training."
        )


def _spelled(description: list[Any] | None) -> str:
    return "absent" if description is None else f"{tuple(description[0])} {description[1]}"
