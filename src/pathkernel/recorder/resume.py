"""Finds the recorded step that a restored model stands at."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, State
from pathkernel.optimizers import optimizer_name
from pathkernel.replay.drift import distance
from pathkernel.replay.matching import NormGaps
from pathkernel.replay.replica import Replica
from pathkernel.store.recording import Recording

_SAME = 1e-6


def matching_step(
    recording: Recording, build: Callable[[Recording], Replica], flat: FlatModel, optimizers: Sequence[Optimizer]
) -> int:
    """The step that the weights and the optimizers' state match."""
    recorded = recording.optimizer_names
    if recorded != [optimizer_name(type(optimizer)) for optimizer in optimizers]:
        raise RecordingError(f"This run was trained with {', '.join(recorded)}. Resume with the same optimizers.")
    replica = build(recording)
    live, gaps = flat.state(flat.names, optimizers), {}
    with replica.working():
        replica.flat.set_parameters(recording.checkpoint(0).parameters)
        for step in [*NormGaps(recording, flat).nearest(), 0]:
            replica.seek(step)
            gaps[step] = distance(live.parameters, replica.flat.parameters), _state_gap(live, replica.state())
            if gaps[step] == (0, 0):
                break
    step = min(gaps, key=gaps.__getitem__)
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


def _state_gap(one: State, other: State) -> float:
    """The largest relative difference between the tensors that the optimizers hold."""
    ours, theirs = _optimizer_tensors(one), _optimizer_tensors(other)
    if ours.keys() != theirs.keys():
        return math.inf
    gaps = [distance({key: ours[key]}, theirs) / (distance({key: theirs[key]}) or 1) for key in ours]
    return max(gaps, default=0)


def _optimizer_tensors(state: State) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for number, states in enumerate(state.optimizers):
        for name, held in states.items():
            found |= {f"{number}/{name}/{key}": value for key, value in held.items() if isinstance(value, Tensor)}
    return found
