"""What a training loop did, as a list of events for each step. Parameters are named by their index in the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    is_penalty_in_loss: bool = False  # for a regulariser: whether it is the loss's terms that hold no example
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


def with_penalties_apart(step: Step) -> Step:
    """Gives the terms without examples in a reduced loss a pass of their own, as the regulariser has."""
    penalised = set()
    for event in step:
        if isinstance(event, Backward) and event.reduced_weights is not None:
            pairs = zip(event.forwards, event.reduced_weights, strict=True)
            penalised |= {number for number, weight in pairs if weight is not None}
    events: Step = []
    numbers: list[int] = []  # the new number of each forward pass
    for event in step:
        if isinstance(event, Forward):
            has_penalty = len(numbers) in penalised
            if has_penalty:  # it comes first, to find the buffers as the loss did
                zero = event.losses.new_zeros(())
                events.append(
                    replace(event, ids=None, losses=zero, mixture=None, keeps_buffers=False, is_penalty_in_loss=True)
                )
            numbers.append((numbers[-1] + 1 if numbers else 0) + has_penalty)
        events.append(_with_penalties(event, numbers) if isinstance(event, Backward) else event)
    return events


def _with_penalties(event: Backward, numbers: list[int]) -> Backward:
    forwards, weights = [numbers[number] for number in event.forwards], list(event.weights)
    if event.reduced_weights is None:
        return Backward(forwards, weights)
    added = [
        (number - 1, weight)
        for number, weight in zip(forwards, event.reduced_weights, strict=True)
        if weight is not None
    ]
    return Backward(
        [*(number for number, _ in added), *forwards],
        [*(weight for _, weight in added), *weights],
        [*(None for _ in added), *event.reduced_weights],
    )
