"""Finds the recorded step that a restored model stands at, and cuts the manifest back to it."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, State, norms
from pathkernel.optimizers import optimizer_name
from pathkernel.replay.drift import distance
from pathkernel.replay.replica import Replica
from pathkernel.store.events import Update

_SAME = 1e-6


def matching_step(replica: Replica, flat: FlatModel, optimizers: Sequence[Optimizer]) -> int:
    """The step that the weights and the optimizers' state match. Leaves ``replica`` there."""
    recording = replica.recording
    recorded = [description["class"] for description in recording.manifest["optimizers"]]
    if recorded != [optimizer_name(type(optimizer)) for optimizer in optimizers]:
        raise RecordingError(f"This run was trained with {', '.join(recorded)}. Resume with the same optimizers.")
    live, gaps = flat.state(flat.names, optimizers), {}
    for step in _candidates(replica, flat):
        replica.seek(step)
        gaps[step] = distance(live.parameters, replica.flat.parameters), _state_gap(live, replica.snapshot())
        if gaps[step] == (0, 0):
            break
    step = min(gaps, key=gaps.__getitem__)
    replica.seek(step)
    allowed = _SAME if replica.drift.worst == 0 else max(_SAME, 10 * replica.drift.worst)
    if gaps[step][0] > allowed * distance(live.parameters):
        raise RecordingError(
            f"The model's weights match none of the {recording.steps} steps recorded in {recording.path}. Load a "
            "checkpoint of that training before pk.record, or record into a new folder."
        )
    if gaps[step][1] > math.sqrt(allowed):
        raise RecordingError(
            f"The weights match step {step}, but the optimizer's state does not. Load it from the same checkpoint "
            "with optimizer.load_state_dict."
        )
    if step == 0 and recording.complete and recording.steps:
        raise RecordingError(
            f"The model is untrained, so resuming would erase the finished run in {recording.path}. Load a checkpoint "
            "of that training, or record into a new folder."
        )
    return step


def _candidates(replica: Replica, flat: FlatModel) -> list[int]:
    """The few steps whose weights' norm is nearest the model's, and the start."""
    recording, sizes = replica.recording, norms(flat.tensors)

    def gap(step: int) -> float:
        update = [event for event in recording.step(step - 1) if isinstance(event, Update)][-1]
        return abs(update.weight_norm - math.hypot(*(sizes[index] for group in update.groups for index in group)))

    return [*sorted(range(recording.steps, 0, -1), key=gap)[:4], 0]


def _state_gap(one: State, other: State) -> float:
    def flat(state: State) -> dict[str, Tensor]:
        return {
            f"{number}/{name}/{key}": value
            for number, states in enumerate(state.optimizers)
            for name, held in states.items()
            for key, value in held.items()
            if isinstance(value, Tensor)
        }

    ours, theirs = flat(one), flat(other)
    if ours.keys() != theirs.keys():
        return math.inf
    return max((distance({key: ours[key]}, theirs) / (distance({key: theirs[key]}) or 1) for key in ours), default=0)
