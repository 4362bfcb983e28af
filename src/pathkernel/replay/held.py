"""Finds where on the recorded path the model stands that the user holds, such as the best one that was restored."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pathkernel.core.models import FlatModel, State
from pathkernel.replay.drift import distance
from pathkernel.replay.matching import NormGaps
from pathkernel.replay.replica import Replica

_SAME_NORM = 1e-5  # norms round differently on another device
_RELATED = 0.5  # of the way from the start


@dataclass(frozen=True)
class Place:
    step: int
    is_average: bool  # whether it is the moving average after that step
    gap: float = 0.0
    buffer_gap: float = 0.0


def place_of(replica: Replica, held: FlatModel) -> Place | None:
    """None for a model that is untrained, or is on no step. Warns if it seems to come from this run all the same."""
    recording = replica.recording
    weights = {name: held.parameters[name].detach() for name in recording.trained}
    if not recording.steps or any(weight.is_meta for weight in weights.values()):
        return None
    initial = recording.checkpoint(0).parameters
    from_start = distance(weights, initial)
    rounding = _rounding_of(weights)
    if from_start <= rounding:
        return None
    best = None
    for place in _places(replica, held, weights, from_start):
        if best is None or place.gap < best.gap:
            best = place
        if not place.gap:
            break
    if best is None:
        return None
    is_there = best.gap <= rounding + max(1e-3, 10 * replica.drift.worst) * from_start
    if is_there and best.is_average and best.buffer_gap > 0.01:
        _warn("The model's buffers are not the recorded average's, as after update_bn. Answers use the recorded ones.")
    if not is_there and recording.complete and best.gap < _RELATED * from_start:
        _warn(
            "The model's weights are near this run's but are those of none of its steps, so answers are about the last "
            "step and not about this model. Record a moving average with pk.record(..., ema=), or choose with `steps=`."
        )
    return best if is_there else None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _places(replica: Replica, held: FlatModel, weights: dict[str, Tensor], from_start: float) -> Iterator[Place]:
    """The likeliest first, since each costs more than the one before."""
    recording = replica.recording

    def places_in(state: State, step: int) -> Iterator[Place]:
        parameters = (
            recording.checkpoint(0).parameters | state.parameters if _lacks(state, weights) else state.parameters
        )
        yield Place(step, False, distance(weights, parameters))
        if state.average:
            buffers = {name: value for name, value in held.buffers().items() if value.is_floating_point()}
            buffers = {name: value for name, value in buffers.items() if name in state.average}
            buffer_gap = distance(buffers, state.average) / (distance(buffers) or 1)
            yield Place(step, True, distance(weights, parameters | state.average), buffer_gap)

    last = recording.checkpoint_if_kept(recording.steps)
    if last is None:
        replica.seek(recording.steps)
        last = replica.snapshot()
    yield from places_in(last, recording.steps)
    for step in NormGaps(recording, held).nearest(_SAME_NORM):
        replica.seek(step)
        yield from places_in(replica.state(), step)
    # Weights that were rounded or averaged have another norm. They lie beside the checkpoint that is nearest.
    gaps = {0: from_start, recording.steps: min(place.gap for place in places_in(last, recording.steps))}
    if not _leads_the_same_way(weights, last.parameters, recording.checkpoint(0).parameters, from_start):
        return
    for step in [step for step in recording.checkpoints if step not in gaps]:
        state = recording.checkpoint_if_kept(step)
        gaps[step] = math.inf if state is None else min(place.gap for place in places_in(state, step))
    steps = sorted(gaps)
    nearest = steps.index(min(gaps, key=gaps.__getitem__))
    replica.seek(steps[max(0, nearest - 1)])
    while replica.position < steps[min(nearest + 1, len(steps) - 1)]:
        replica.play()
        yield from places_in(replica.state(), replica.position)


def _lacks(state: State, weights: dict[str, Tensor]) -> bool:
    """A checkpoint leaves out the parameters that had not been trained by then."""
    return not weights.keys() <= state.parameters.keys()


def _leads_the_same_way(
    weights: dict[str, Tensor], last: dict[str, Tensor], initial: dict[str, Tensor], from_start: float
) -> bool:
    """Whether the model lies in the direction that training took. One that was initialised anew does not."""
    trained = {name: last[name] for name in weights if name in last}
    way, left = distance(trained, initial), distance(weights, initial | last)
    cosine = (from_start**2 + way**2 - left**2) / (2 * from_start * way or 1)
    return cosine > 0.3 and from_start < 1.5 * way


def _rounding_of(weights: dict[str, Tensor]) -> float:
    """How far the weights may have moved by being saved in half precision, if they fit it."""
    for dtype in (torch.bfloat16, torch.float16):
        wider = [weight for weight in weights.values() if weight.dtype.itemsize > 2]
        if wider and all(torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in wider):
            return torch.finfo(dtype).eps / 2 * distance(weights)
    return 0.0
