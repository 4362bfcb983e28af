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
from pathkernel.replay.held import place_of
from pathkernel.replay.optimizers import classes_of
from pathkernel.replay.replica import Replica
from pathkernel.store.recording import Recording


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
    folder = Path(path).expanduser().absolute()
    held = FlatModel(unwrap(model))
    recording = Recording(folder, device=held.device, data=data, steps=steps)
    if recording.has_average:
        held = _inside_wrapper(held, recording.names)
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
        place = place_of(replica, held) if steps is None or (ema is None and recording.has_average) else None
    replica.deploys_average = (place is not None and place.is_average) if ema is None else ema
    if steps is None and place is not None and place.step < recording.steps:
        replica.recording = Recording(folder, device=device, data=data, steps=place.step)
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


def _inside_wrapper(held: FlatModel, names: list[str]) -> FlatModel:
    """AveragedModel and its like hold the model as a submodule."""
    for module in held.modules:
        if [name for name, _ in module.named_parameters()] == names:
            return FlatModel(module)
    return held
