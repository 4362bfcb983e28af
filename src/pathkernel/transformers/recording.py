"""Records a trainer of any class, by wrapping a few of its methods."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from pathkernel.core.errors import RecordingError
from pathkernel.core.losses import Loss
from pathkernel.core.memory import Size
from pathkernel.recorder import recorder
from pathkernel.replay.optimizers import unwrap_optimizer
from pathkernel.store.folder import MANIFEST
from pathkernel.transformers import private, trl
from pathkernel.transformers.ids import IDS, carry_ids, ids_and_batch, without_ids
from pathkernel.transformers.losses import task_of
from pathkernel.transformers.metadata import FILE, RUN, Metadata
from pathkernel.transformers.objectives import LossCall, Objective, objective_for
from pathkernel.transformers.refusals import check_arguments, check_not_uploaded, check_trainer
from pathkernel.transformers.trainer_loss import trained_module
from pathkernel.transformers.wrapping import is_wrapped, wrap_method

AnyTrainer = TypeVar("AnyTrainer", bound=transformers.Trainer)
Method = Callable[..., Any]


def record(
    trainer: AnyTrainer,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    loss: Loss | None = None,
    disk: Size | None = None,
) -> AnyTrainer:
    """Makes ``trainer.train()`` record its run, without changing the training.

    The trainer may be of any subclass of ``transformers.Trainer``, such as ``Seq2SeqTrainer``, TRL's ``SFTTrainer``
    and ``DPOTrainer``, ``SentenceTransformerTrainer``, or one with a ``compute_loss`` of your own.

    Args:
        trainer: A trainer that has not yet started.
        run_dir: Where to record. By default ``output_dir/_run``. The folder contains the training data.
        loss: ``loss(model, batch)``, to train on in place of the trainer's loss. It returns one number, or one for
            each example or token, of which the mean is taken.
        disk: The budget for the recording's checkpoints, such as ``"5GB"``.

    Returns:
        The same trainer.

    Raises:
        PathKernelError: If a setting cannot be recorded, such as DeepSpeed, or the trainer is recorded already.

    Examples:
        >>> trainer = SFTTrainer(model, SFTConfig("out"), train_dataset=chats)  # doctest: +SKIP
        >>> record(trainer).train()  # doctest: +SKIP
    """
    if not isinstance(trainer, transformers.Trainer):
        raise RecordingError(f"{type(trainer).__name__} is not a Trainer. For a loop of your own, use pk.record.")
    if is_wrapped(trainer):
        raise RecordingError("This trainer is recorded already. Call record once, or use pathkernel's Trainer.")
    check_arguments(trainer.args)
    recording = _TrainerRecording(trainer, run_dir, loss, disk)
    if trainer.args.push_to_hub:
        check_not_uploaded(recording.folder, trainer.args)
    if loss is not None:
        trainer.loss_is_scaled_for_ga = False
    for name, wrapper in recording.wrappers().items():
        wrap_method(trainer, name, wrapper)
    return trainer


def run_folder(args: Any, run_dir: str | os.PathLike[str] | None) -> Path:
    return Path(run_dir or Path(args.output_dir or "", RUN)).expanduser().absolute()


class _TrainerRecording:
    """Each wrapper is given the method that it wraps."""

    def __init__(self, trainer: Any, run_dir: Any, loss: Loss | None, disk: Size | None) -> None:
        self._trainer, self._run_dir = trainer, run_dir
        self._own_loss, self._disk = loss, disk
        self._recorder: recorder.Recorder | None = None
        self._objective: Objective
        self._metadata: Metadata
        self._training = self._resuming = False

    @property
    def folder(self) -> Path:
        return run_folder(self._trainer.args, self._run_dir)

    def wrappers(self) -> dict[str, Method]:
        return {
            "train": self._train,
            "get_train_dataloader": self._get_train_dataloader,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
            "init_hf_repo": self._before_upload,
            private.SAVE_CHECKPOINT: self._save_checkpoint,
            private.LOAD_BEST_MODEL: self._load_best_model,
        }

    def _train(self, train: Method, *args: Any, **options: Any) -> Any:
        given = dict(zip(("resume_from_checkpoint", "trial"), args, strict=False)) | options
        if given.get("trial") is not None:
            raise RecordingError(
                "hyperparameter_search cannot be recorded. Search first, and record the last training."
            )
        self._training, self._resuming = True, bool(given.get("resume_from_checkpoint"))
        complete = False
        try:
            result = train(*args, **options)
            complete = True
            return result
        finally:
            self._training = False
            self._close(complete=complete)

    def _get_train_dataloader(self, get_loader: Method) -> Any:
        loader = get_loader()
        if self._training:
            carry_ids(loader, trl.users_rows(self._trainer))
        return loader

    def _training_step(self, training_step: Method, *args: Any, **options: Any) -> Any:
        loss = training_step(*args, **options)
        if self._training and self._recorder is None:
            name = type(self._trainer).__name__
            raise RecordingError(f"{name}.training_step does not call compute_loss. Move its loss into that method.")
        return loss

    def _compute_loss(
        self,
        compute_loss: Method,
        model: nn.Module,
        inputs: dict[str, Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        trainer = self._trainer
        if not (self._training and torch.is_grad_enabled()):
            return compute_loss(model, without_ids(inputs) if IDS in inputs else inputs, *args, **options)
        if IDS not in inputs:
            raise RecordingError(
                f"{type(trainer).__name__} trains on batches that are not those of its loader, as trainers do that "
                "generate their own data, so the examples in them are unknown. Record a loop with pk.record and ids=."
            )
        if options.get("return_outputs") or (args and args[0]):
            raise RecordingError("training_step asks compute_loss for its outputs. Use them inside compute_loss.")
        ids, batch = ids_and_batch(inputs)
        items = args[1] if len(args) > 1 else options.get("num_items_in_batch")
        call = LossCall(trainer, model, batch, items)
        is_first = self._recorder is None
        opened = self._recorder or self._open(call)

        def recorded(batch: dict[str, Any]) -> Any:
            with trainer.accelerator.autocast():  # see precision.py
                return opened.loss(batch, ids=ids)

        try:
            return self._objective.compute(call, recorded)
        except RecordingError as error:
            if not is_first:
                raise
            raise RecordingError(
                f"{type(trainer).__name__}'s loss cannot be recorded. It must be a sum or a mean of terms for single "
                f"examples, so choose another, or pass one as `loss=`. {error}"
            ) from None

    def _before_upload(self, init_repo: Method, *args: Any, **options: Any) -> None:
        check_not_uploaded(self.folder, self._trainer.args)
        init_repo(*args, **options)

    def _save_checkpoint(self, save: Method, *args: Any, **options: Any) -> None:
        if self._recorder is not None:  # in every process, or a job that is killed could not resume from here
            self._recorder.flush()
        save(*args, **options)
        state = self._trainer.state
        is_best = self._trainer.args.load_best_model_at_end and state.best_global_step == state.global_step
        if is_best and self._recorder is not None:
            self._keep(replace(self._metadata, best_steps=[*self._metadata.best_steps, self._recorder.steps]))

    def _load_best_model(self, load_best: Method) -> None:
        self._close(complete=True)
        load_best()

    def _open(self, call: LossCall) -> recorder.Recorder:
        """At the first batch, when checkpoints have been loaded and callbacks have had their say."""
        trainer, folder = self._trainer, self.folder
        check_trainer(trainer)
        if not self._resuming and (folder / MANIFEST).exists():
            raise RecordingError(
                f"{folder} holds a run, and recording never overwrites. Delete it, choose another output_dir or "
                "run_dir, or go on with it: train(resume_from_checkpoint=True)."
            )
        self._objective = objective_for(call, self._own_loss)
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        metadata = Metadata.of(trainer.model, tokenizer, task_of(trainer.model, call.batch), self._objective.kind)
        had_best = self._resuming and trainer.args.load_best_model_at_end and (folder / FILE).exists()
        best_steps = Metadata.read(folder).best_steps if had_best else ()
        optimizer = unwrap_optimizer(trainer.optimizer)  # Accelerate's wrapper would put queries in half precision
        module, loss = trained_module(trainer, call.model), self._objective.loss
        self._recorder = recorder.record(folder, module, optimizer, loss, resume=self._resuming, disk=self._disk)
        self._keep(replace(metadata, best_steps=[step for step in best_steps if step <= self._recorder.steps]))
        return self._recorder

    def _close(self, *, complete: bool) -> None:
        opened, self._recorder = self._recorder, None
        if opened is None:
            return
        try:
            opened.close(complete=complete)
        finally:
            if not (self.folder / MANIFEST).exists():  # a loop that failed at once leaves the folder free
                (self.folder / FILE).unlink(missing_ok=True)

    def _keep(self, metadata: Metadata) -> None:
        assert self._recorder is not None
        self._metadata = metadata
        try:
            if self._trainer.is_world_process_zero():
                metadata.write(self.folder)
        except OSError as error:
            self._recorder.close(complete=False)
            warnings.warn(f"Recording stopped, and training goes on. {error}", RuntimeWarning, stacklevel=2)
