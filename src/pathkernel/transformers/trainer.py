"""A ``transformers.Trainer`` that records what it does."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.errors import RecordingError
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.memory import Size
from pathkernel.core.models import copy_model
from pathkernel.recorder.recorder import Recorder, record
from pathkernel.store.folder import MANIFEST
from pathkernel.transformers import losses as heads
from pathkernel.transformers.ids import IDS, carry_ids
from pathkernel.transformers.losses import OWN_LOSS
from pathkernel.transformers.metadata import FILE, RUN, Metadata
from pathkernel.transformers.refusals import check_arguments, check_trainer


class Trainer(transformers.Trainer):
    """Trains as ``transformers.Trainer`` does, and records into ``run_dir``, by default ``output_dir/_run``.

    ``loss(model, batch)`` returns one loss for each example, and its mean is trained on in place of the model's own
    loss. ``disk`` is the budget for the recording's checkpoints. The folder contains the training data.
    """

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        run_dir: str | os.PathLike[str] | None = None,
        loss: Loss | None = None,
        disk: Size | None = None,
        **options: Any,
    ) -> None:
        if args is not None:
            check_arguments(args)
        self._run_dir = run_dir
        super().__init__(model, args, *others, **options)
        if self.compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss:
            name = "compute_loss_func" if self.compute_loss_func else f"{type(self).__name__}.compute_loss"
            raise RecordingError(f"{name} cannot be recorded: it returns one number for a whole batch. {OWN_LOSS}")
        self._own_loss, self._disk = loss, disk
        self._recorder: Recorder | None = None
        if loss is not None:
            self.loss_is_scaled_for_ga = False

    @property
    def run_dir(self) -> Path:
        return Path(self._run_dir or Path(self.args.output_dir or "", RUN)).expanduser().absolute()

    def init_hf_repo(self, *others: Any, **options: Any) -> None:
        """Comes before every upload."""
        run, output = self.run_dir.resolve(), Path(self.args.output_dir or "").resolve()
        if run.is_relative_to(output) and not str(run.relative_to(output)).startswith("_"):
            raise RecordingError(
                f"push_to_hub would upload {run}, which contains the training data. Put run_dir outside output_dir, "
                "or begin its name with an underscore."
            )
        super().init_hf_repo(*others, **options)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any) -> Any:
        if trial is not None:
            raise RecordingError("hyperparameter_search cannot be recorded. Search with transformers.Trainer.")
        self._resuming, complete = bool(resume_from_checkpoint), False
        try:
            result = super().train(resume_from_checkpoint, trial, *others, **options)
            complete = True
            return result
        finally:
            self._close(complete=complete)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self.is_in_train:
            carry_ids(loader)
        return loader

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        batch = {key: value for key, value in inputs.items() if key != IDS}
        if IDS not in inputs or not torch.is_grad_enabled():
            if torch.is_grad_enabled() and self.is_in_train:
                raise RecordingError("The examples in this batch are unknown. Do not override get_train_dataloader.")
            return super().compute_loss(model, batch, return_outputs, num_items_in_batch)
        recorder = self._recorder or self._open(model, batch, num_items_in_batch)
        with self.accelerator.autocast():  # Accelerate's own is inside the model, where a replay would not find it
            losses = losses_of(recorder.loss(batch | self._smoothing(), ids=inputs[IDS]))
        return losses.mean() if self._own_loss else self._reduce(losses, batch, num_items_in_batch, self._by_items)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        assert self._recorder is not None
        self.accelerator.unscale_gradients()
        return self._recorder.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The stock one measures by clipping at infinity, which writes to the gradients."""
        if grad_norm is not None:
            return grad_norm
        self.accelerator.unscale_gradients()
        return nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._recorder is not None:  # in every process, or a job that is killed could not resume from here
            self._recorder.flush()
        super()._save_checkpoint(model, trial)
        is_best = self.args.load_best_model_at_end and self.state.best_global_step == self.state.global_step
        if is_best and self._recorder is not None:
            self._keep(replace(self._metadata, best_steps=[*self._metadata.best_steps, self._recorder.steps]))

    def _load_best_model(self) -> None:
        self._close(complete=True)
        super()._load_best_model()

    def _open(self, model: nn.Module, batch: dict[str, Any], items: Any) -> Recorder:
        """At the first batch, when checkpoints have been loaded and callbacks have had their say."""
        check_trainer(self)
        if not self._resuming and (self.run_dir / MANIFEST).exists():
            raise RecordingError(
                f"{self.run_dir} holds a run, and recording never overwrites. Delete it, choose another output_dir or "
                "run_dir, or go on with it: train(resume_from_checkpoint=True)."
            )
        self._by_items = self._own_loss is None and self._divides_by_items(batch, counted=items is not None)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        task = heads.task_of(self.model, batch)
        metadata = Metadata.of(self.model, tokenizer, task, own_loss=self._own_loss is not None)
        had_best = self._resuming and self.args.load_best_model_at_end and (self.run_dir / FILE).exists()
        best_steps = Metadata.read(self.run_dir).best_steps if had_best else ()
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate wraps it again at each call of train
            optimizer = optimizer.optimizer
        loss = self._own_loss or heads.checked_loss
        self._recorder = record(self.run_dir, model, optimizer, loss, resume=self._resuming, disk=self._disk)
        self._keep(replace(metadata, best_steps=[step for step in best_steps if step <= self._recorder.steps]))
        return self._recorder

    def _close(self, *, complete: bool) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return
        try:
            recorder.close(complete=complete)
        finally:
            if not (self.run_dir / MANIFEST).exists():  # a loop that failed at once leaves the folder free
                (self.run_dir / FILE).unlink(missing_ok=True)

    def _keep(self, metadata: Metadata) -> None:
        self._metadata = metadata
        try:
            if self.is_world_process_zero():
                metadata.write(self.run_dir)
        except OSError as error:
            self._recorder.close(complete=False)  # type: ignore[union-attr]
            warnings.warn(f"Recording stopped, and training goes on. {error}", RuntimeWarning, stacklevel=2)

    def _smoothing(self) -> dict[str, float]:
        smooths = self.label_smoother is not None and self._own_loss is None
        return {heads.SMOOTHING: self.args.label_smoothing_factor} if smooths else {}

    def _reduce(self, losses: Tensor, batch: dict[str, Any], items: Any, by_items: bool) -> Tensor:
        loss = losses.sum() / (items if by_items else heads.count(self.model, losses, batch))
        shared = self.args.average_tokens_across_devices and self.model_accepts_loss_kwargs and items is not None
        return loss * self.accelerator.num_processes if shared else loss

    def _divides_by_items(self, batch: dict[str, Any], *, counted: bool) -> bool:
        """Checks our losses against the stock Trainer's on one batch, and so learns what this model divides by.

        Some heads divide by the number of labels in all accumulated batches, and some by those in one.
        """
        model: Any = self.model
        name = type(model).__name__
        if "labels" not in batch or not hasattr(model, "config"):
            raise RecordingError(f"{name} is not a Transformers model that is trained on `labels`. {OWN_LOSS}")
        twin: Any = copy_model(model, share=model.parameters())
        items = torch.tensor(2 * batch["labels"].numel(), device=self.args.device) if counted else None
        with torch.no_grad(), randomness.undisturbed(self.args.device):
            stock, outputs = super().compute_loss(twin, dict(batch), True, items)
        try:
            logits = outputs["logits"]
            losses = heads.losses_from(twin, logits.float(), batch | self._smoothing())
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise RecordingError(f"{name}'s logits do not give one loss for each label. {OWN_LOSS}") from error
        if getattr(twin.config, "problem_type", None):  # heads note it once they see labels, and `pipeline` reads it
            model.config.problem_type = twin.config.problem_type
        widens = heads.task_of(twin, batch) == "causal" and not self._smoothing()  # so a router's small term shows
        for by_items in (True, False) if counted else (False,):
            if heads.agree(self._reduce(losses, batch, items, by_items), stock, (stock if widens else logits).dtype):
                return by_items
        raise heads.unusual(model)
