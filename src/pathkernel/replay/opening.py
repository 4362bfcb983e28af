"""Opens a run folder for replay."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.losses import Loss, Regularizer
from pathkernel.core.models import FlatModel, copy_model, unwrap
from pathkernel.replay.checks import check_same_model
from pathkernel.replay.drift import distance
from pathkernel.replay.matching import NormGaps
from pathkernel.replay.optimizers import classes_of
from pathkernel.replay.replica import Replica
from pathkernel.store.recording import Recording

_SAME_NORM = 1e-5  # norms round differently on another device


def open_replica(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss: Loss,
    *,
    regularizer: Regularizer | None,
    data: Any,
    steps: int | None,
    optimizer: Any = None,
    ema: bool | None = None,
) -> Replica:
    """A replica on a copy of ``model``. Its first step is replayed, to check that these are the recorded ones.

    Without ``steps``, the run ends at the step that the model's weights are from, if they are from one.
    """
    held = FlatModel(unwrap(model))
    folder = Path(path).expanduser().absolute()
    recording = Recording(folder, device=held.device, data=data, steps=steps)
    check_same_model(recording.manifest.model, held)
    device = _device_for(recording, held.device)
    if device != held.device:
        recording = Recording(folder, device=device, data=data, steps=steps)
    with torch.inference_mode(False):
        twin = copy_model(held.model).to(device)
        replica = Replica(recording, twin, loss, regularizer, classes_of(optimizer))
    if ema and not recording.has_average:
        raise PathKernelError("This run has no moving average. Record it with pk.record(..., ema=module).")
    with replica.working():
        replica.flat.set_parameters(recording.checkpoint(0).parameters)
        replica.seek(0)
        replica.advance(min(1, recording.steps))
        replica.deploys_average = _holds_the_average(replica, held) if ema is None else ema
        earlier = None if steps is not None or replica.deploys_average else _earlier_step(replica, held)
    if earlier is not None:
        replica.recording = Recording(folder, device=device, data=data, steps=earlier)
    elif not recording.complete:
        message = f"Recording did not end cleanly, so {path} holds only the first {recording.steps} steps."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return replica


def _device_for(recording: Recording, given: torch.device) -> torch.device:
    """Each kind of device draws its own random numbers, so a run with dropout replays only on its own kind."""
    recorded = recording.manifest.environment["device"]
    if recorded == given.type or not recording.steps:
        return given
    ends = [*recording.forwards(0), *recording.forwards(recording.steps - 1)]
    if not any(recorded in forward.random for forward in ends):
        return given
    if recorded not in ("cpu", "cuda", "mps", "xpu") or not getattr(torch, recorded).is_available():
        raise ReplayError(
            f"This run drew random numbers, such as dropout masks, on a {recorded} device, and no other draws the "
            f"same. Open it on a machine that has one."
        )
    return torch.empty(0, device=recorded).device


def _holds_the_average(replica: Replica, held: FlatModel) -> bool:
    """Whether the weights of ``held`` are the moving average at the end of the run."""
    if not replica.recording.has_average or any(weight.is_meta for weight in held.tensors):
        return False
    replica.seek(replica.recording.steps)
    weights = {name: held.parameters[name] for name in replica.recording.trained if name in replica.average}
    return distance(weights, replica.average) < 0.1 * distance(weights, replica.flat.parameters)


def _earlier_step(replica: Replica, held: FlatModel) -> int | None:
    """The step before the last that the weights of ``held`` are from, as after restoring the best ones."""
    recording = replica.recording
    weights = {name: held.parameters[name] for name in recording.trained}
    if not recording.steps or any(weight.is_meta for weight in weights.values()):
        return None
    gaps = NormGaps(recording, held)
    if gaps.after(recording.steps) == 0 and _same_as_last(recording, weights):
        return None
    from_start = distance(weights, recording.checkpoint(0).parameters)
    candidates = gaps.nearest(_SAME_NORM) if from_start else []
    if not candidates:
        return None
    found = {}
    for step in [recording.steps, *candidates]:
        replica.seek(step)
        found[step] = distance(weights, replica.flat.parameters)
        if not found[step]:
            break
    step = min(found, key=found.__getitem__)
    is_close = found[step] <= max(1e-3, 10 * replica.drift.worst) * from_start
    return step if is_close and step < recording.steps else None


def _same_as_last(recording: Recording, weights: dict[str, torch.Tensor]) -> bool:
    last = recording.checkpoint_if_kept(recording.steps)
    return last is not None and distance(weights, last.parameters) == 0
