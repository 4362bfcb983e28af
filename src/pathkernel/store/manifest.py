"""What a run's ``run.json`` says. A field with a default may be absent, as it is in format 1."""

from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypedDict

VERSION = 2
FIRST_INTERVAL = 16


class ListedFile(TypedDict):
    """A file of the run."""

    file: str
    size: int
    xxh3: str
    steps: NotRequired[int]  # in a log
    bytes: NotRequired[int]  # in a stretch of the pool of examples
    step: NotRequired[int]  # of a checkpoint


@dataclass(frozen=True)
class ModelDescription:
    """What a model must share with the recorded one."""

    parameters: dict[str, list[Any]]  # each one's shape and dtype, in order
    buffers: list[str]
    modules: int


@dataclass(frozen=True)
class OptimizerDescription:
    name: str
    defaults: dict[str, Any]
    parameters: list[int]
    attributes: dict[str, Any] = field(default_factory=dict)  # plain values on an optimizer that is not torch's


@dataclass
class Manifest:
    model: ModelDescription
    optimizers: list[OptimizerDescription]
    environment: dict[str, Any]  # the device, and all else that decides the rounding and cannot be set
    version: int = VERSION
    complete: bool = False
    steps: int = 0
    trained: list[int] = field(default_factory=list)  # the parameters that were updated or edited
    attributes: dict[str, list[Any]] = field(default_factory=dict)  # first and last values of numbers on modules

    # The files.
    logs: list[ListedFile] = field(default_factory=list)
    examples: list[ListedFile] = field(default_factory=list)
    checkpoints: list[ListedFile] = field(default_factory=list)
    table: list[Any] = field(default_factory=list)  # values that many events share

    # The writer's counters.
    files: int = 0
    interval: int = FIRST_INTERVAL
    view_bytes: int = 0

    # What the recorder found out about the loop.
    dataset_size: int | None = None  # where the ids are positions in one dataset
    time_first: bool = False  # whether the batches have their examples on the second axis
    states: list[list[int]] = field(default_factory=list)  # the layers and width of recurrent states, which do too
    reduced: bool = False  # whether the loss returns one number
    penalised: bool = False  # whether that has terms without examples
    nonlinear: bool = False  # whether it is no weighted sum of its terms
    unknown_partners: bool = False  # whether examples were mixed, and it is unknown with which
    mixed_views: bool = False  # whether some first views could not be unmixed
    unknown_edits: bool = False  # whether weights were overwritten in a way that cannot be repeated on others
    average: bool = False  # whether a moving average of the weights was followed
    forward_autocast: str | None = None  # the dtype, where Accelerate put autocast inside the model

    # How closely the run replays.
    backends: dict[str, Any] = field(default_factory=dict)  # torch's switches that decide the rounding
    noise: float = 0.0  # how far the first step's gradients replayed from the loop's, relative to their size
    horizon: int | None = None  # the steps in which that difference grew too large

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Manifest":
        optimizers = []
        for stored in values["optimizers"]:
            others = {key: value for key, value in stored.items() if key != "class"}
            optimizers.append(OptimizerDescription(stored["class"], **others))
        return Manifest(**{**values, "model": ModelDescription(**values["model"]), "optimizers": optimizers})

    def to_json(self) -> dict[str, Any]:
        optimizers = []
        for optimizer in self.optimizers:
            stored = dict(vars(optimizer))
            optimizers.append({"class": stored.pop("name"), **stored})
        return {**vars(self), "model": vars(self.model), "optimizers": optimizers}

    @property
    def processes(self) -> int:
        return self.environment.get("processes", 1)

    @property
    def entries(self) -> list[ListedFile]:
        return [*self.logs, *self.examples, *self.checkpoints]

    def cut(self, step: int) -> "Manifest":
        """The manifest of the first ``step`` steps."""
        logs: list[ListedFile] = []
        left = step
        for entry in self.logs:
            if left > 0:
                logs.append({**entry, "steps": min(left, entry["steps"])})
            left -= entry["steps"]
        checkpoints = [entry for entry in self.checkpoints if entry["step"] <= step]
        return replace(self, steps=step, logs=logs, checkpoints=checkpoints)

    def is_consistent(self) -> bool:
        counts = [entry["steps"] for entry in self.logs]
        return (
            all(type(count) is int and count > 0 for count in counts)
            and self.steps == sum(counts)
            and set(self.trained) <= set(range(len(self.model.parameters)))
            and (not self.checkpoints or self.checkpoints[0]["step"] == 0)
            and all(entry.keys() >= {"file", "size", "xxh3"} for entry in self.entries)
        )
