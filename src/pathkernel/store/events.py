"""What a training loop did, as a list of events for each step. Parameters are named by their index in the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.core.models import Mode


@dataclass(frozen=True)
class Mixture:
    """Mixup or CutMix: row r is ``shares[r]`` of its own example, and the rest is the example ``partners[r]``."""

    partners: list[Id]
    shares: list[float]


@dataclass(frozen=True)
class Forward:
    """A call of the loss whose result was later backpropagated. For the regulariser, ``ids`` is None."""

    ids: list[Id] | None
    batch: Callable[[], Any]  # reads the batch
    mode: Mode
    random: dict[str, bytes]  # the states of the generators that the call drew from
    losses: Tensor  # one for each example, summed over tokens
    attributes: dict[str, Any]  # numbers on modules that differ from the start, such as a scheduled dropout rate
    keeps_buffers: bool = True  # false for other ranks than the first, whose buffers are overwritten
    mixture: Mixture | None = None
    unmixed: Callable[[], Any] | None = None  # reads the batch as it would be without mixing, if it has new examples


@dataclass(frozen=True)
class Backward:
    """One backward pass: the weight that each loss had, for each of the step's forward passes that took part."""

    forwards: list[int]  # counted among the step's Forward events
    weights: list[Tensor]
    reduced_weights: list[Tensor | None] | None = None
    """The weight of each loss that was one number, where a pass through its examples' losses rounds otherwise."""


@dataclass(frozen=True)
class Clear:
    parameters: tuple[int, ...]
    to_none: bool


@dataclass(frozen=True)
class Scale:
    """Gradients multiplied by a constant, as ``GradScaler`` unscales them."""

    parameters: tuple[int, ...]
    factor: float


@dataclass(frozen=True)
class Clip:
    parameters: tuple[int, ...]
    max_norm: float
    norm_type: float


@dataclass(frozen=True)
class Buffers:
    """Buffers moved by something that was not recorded, such as a validation pass in train mode."""

    values: dict[str, Tensor]


@dataclass(frozen=True)
class Update:
    optimizer: int
    groups: tuple[tuple[int, ...], ...]
    settings: list[dict[str, Any]]  # for each group
    gradient_norm: float  # before the update, to check replays
    weight_norm: float  # after it, to find the step that some weights are from
    random: dict[str, Any] | None = None  # the states of the generators that the optimizer drew from


@dataclass(frozen=True)
class Edit:
    """Parameters that the loop changed itself, by name. It comes after the step's updates."""

    clamps: dict[str, tuple[float | None, float | None]]  # the least and the greatest value
    blends: dict[str, tuple[str, float, str]]  # moved towards another parameter: its name, how far, the formula
    values: dict[str, Tensor]  # overwritten
    weight_norm: float  # of all parameters, after it


@dataclass(frozen=True)
class Average:
    """The moving average's update, at the end of a step: ``e = decay * e + (1 - decay) * θ``."""

    decay: float
    buffer_decay: float


Event = Forward | Backward | Clear | Scale | Clip | Buffers | Update | Edit | Average
Step = list[Event]
KINDS: dict[str, type] = {kind.__name__: kind for kind in Event.__args__}


def example_passes(step: Step) -> list[Forward]:
    return [event for event in step if isinstance(event, Forward) and event.ids is not None]
