"""Opens the run of a recorded Trainer."""

import os
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn

from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.losses import Loss
from pathkernel.core.memory import Size, memory_budget
from pathkernel.core.models import unwrap
from pathkernel.replay.opening import open_replica
from pathkernel.store.recording import Recording
from pathkernel.transformers import losses as heads
from pathkernel.transformers import trl
from pathkernel.transformers.metadata import PASS_MODEL, RUN, Metadata
from pathkernel.transformers.precision import without_autocast
from pathkernel.transformers.run import TextRun
from pathkernel.transformers.trainer_loss import PROGRESS, TrainerLoss, model_loss, trained_module

_STORED_LOSSES: dict[str, Loss] = {
    "head": heads.loss,
    "fused": trl.patching_fused_loss,
    "model": model_loss,
    "reduced head": model_loss,
}


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    trainer: transformers.Trainer | None = None,
    loss: Loss | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    steps: int | None = None,
    memory: Size | None = None,
) -> TextRun:
    """Opens the run of a recorded Trainer. Nothing is downloaded, and no code from the folder is executed.

    The folder is enough for Transformers' own models under their usual loss, with or without LoRA, and for TRL's
    ``SFTTrainer``. Other code is passed again, and an error says which.

    Args:
        path: The trainer's ``output_dir``, or the ``run_dir`` that was given.
        model: For a class that is not Transformers' own. It is left untouched, and need not be trained.
        trainer: For a trainer with a loss of its own, such as ``DPOTrainer``. Build it as it was built for training.
            It gives the model and the tokenizer too, is left untouched, and need not be trained.
        loss: The ``loss=`` that was recorded, if there was one.
        tokenizer: For queries that are chats. Its chat template writes them out.
        device: Where to work. By default where ``model`` is, or else on the kind of device that trained the run, if
            this machine has one.
        steps: Opens only that many steps. By default all, or those up to the best model with
            ``load_best_model_at_end``.
        memory: The budget to work in, such as ``"2GB"``.

    Returns:
        The run, which takes text as queries.

    Raises:
        PathKernelError: If the folder is damaged, the code that trained the run is missing or is not the same, or the
            run drew its dropout masks on a kind of device that this machine lacks.

    Examples:
        >>> load("out").explain("A warm, funny film.").top(5)  # doctest: +SKIP
        >>> load("out", trainer=trainer).audit()  # doctest: +SKIP
    """
    if isinstance(model, transformers.Trainer):
        model, trainer = None, model
    folder = Path(path).expanduser()
    if (folder / RUN).is_dir():
        folder = folder / RUN
    metadata, recording = Metadata.read(folder), Recording(folder)
    loss = loss or _recorded_loss(metadata, recording, trainer)
    if trainer is not None:
        model = model or trained_module(trainer, unwrap(cast(nn.Module, trainer.model)))
        tokenizer = tokenizer or trainer.processing_class
    if steps is None and metadata.best_steps and recording.complete:
        steps = metadata.best_steps[-1]
    if model is None:
        twin = metadata.build().to(device or _training_device(recording))
    else:
        twin = without_autocast(model).to(device)
    try:
        replica = open_replica(
            folder, twin, loss, regularizer=None, data=None, steps=steps, optimizer=_optimizers_of(trainer)
        )
    except ReplayError as error:
        if model is None and twin.device.type == recording.manifest.environment["device"]:
            raise ReplayError(f"{error} The model was made from its configuration alone. {PASS_MODEL}") from error
        raise
    return TextRun(replica, memory_budget(memory, replica.device), metadata, trainer=trainer, tokenizer=tokenizer)


def _recorded_loss(metadata: Metadata, recording: Recording, trainer: Any) -> Loss:
    if metadata.objective in _STORED_LOSSES:
        return _STORED_LOSSES[metadata.objective]
    if metadata.objective == "own":
        raise PathKernelError("This run was trained with a loss of your own. Pass it again as `loss=`.")
    if trainer is None:
        raise PathKernelError(
            "This run's loss is code of its trainer, which a run does not keep. Build the trainer as it was built for "
            "training, without training it, and pass it: load(path, trainer=trainer)."
        )
    loss = TrainerLoss(trainer)
    if recording.steps:
        loss.progress = recording.example(recording.ids[0])[PROGRESS]
    return loss


def _training_device(recording: Recording) -> str:
    """The CPU where this machine has no such device. Opening then refuses a run whose masks would differ."""
    kind = recording.manifest.environment["device"]
    return kind if kind in ("cuda", "mps", "xpu") and getattr(torch, kind).is_available() else "cpu"


def _optimizers_of(trainer: Any) -> list[Any]:
    """The classes that a run may name beside torch's own."""
    found: list[Any] = [transformers.optimization.Adafactor]
    if trainer is not None and trainer.optimizer is not None:
        found.append(trainer.optimizer)
    elif trainer is not None:
        given = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
        found.append(given[0])
    return found
