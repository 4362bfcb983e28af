"""Opens a run folder for replay."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pathkernel.core.losses import Loss, Regularizer
from pathkernel.core.models import FlatModel, copy_model, unwrap
from pathkernel.replay.checks import check_same_model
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
) -> Replica:
    """A replica on a copy of ``model``. Its first step is replayed, to check that these are the recorded ones."""
    flat = FlatModel(unwrap(model))
    recording = Recording(Path(path).expanduser().absolute(), device=flat.device, data=data, steps=steps)
    check_same_model(recording.manifest["model"], flat)
    with torch.inference_mode(False):
        replica = Replica(recording, copy_model(flat.model), loss, regularizer)
    with replica.working():
        replica.flat.set_parameters(recording.checkpoint(0).parameters)
        replica.seek(0)
        replica.advance(min(1, recording.steps))
    if not recording.complete:
        message = f"Recording did not end cleanly, so {path} holds only the first {recording.steps} steps."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return replica
