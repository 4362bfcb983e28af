"""Refuses a model that is not the recorded one."""

from typing import Any

from pathkernel.core.errors import PathKernelError
from pathkernel.core.models import FlatModel
from pathkernel.store.manifest import ModelDescription


def describe_model(flat: FlatModel) -> ModelDescription:
    parameters = {name: [list(tensor.shape), str(tensor.dtype)] for name, tensor in flat.parameters.items()}
    return ModelDescription(parameters, flat.buffer_names, len(flat.modules))


def check_same_model(recorded: ModelDescription, flat: FlatModel) -> None:
    given = describe_model(flat)
    differences = []
    for name in recorded.parameters | given.parameters:
        now, then = given.parameters.get(name), recorded.parameters.get(name)
        if now != then:
            differences.append(f"{name} is {_spelled(now)}, and was {_spelled(then)}")
    if list(given.parameters) != list(recorded.parameters):
        differences.append("its parameters come in another order")
    differences += [f"only one has the buffer {name}" for name in set(given.buffers) ^ set(recorded.buffers)]
    if given.modules != recorded.modules:
        differences.append(f"it has {given.modules} modules, and had {recorded.modules}")
    if differences:
        raise PathKernelError(
            f"The model differs from the recorded one: {differences[0]}. Build it as it was built for training."
        )


def _spelled(description: list[Any] | None) -> str:
    return "absent" if description is None else f"{tuple(description[0])} {description[1]}"
