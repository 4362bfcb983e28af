"""The ways to get, from what a trainer trains on, a loss that can be recorded."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.calling import results_of
from pathkernel.core.errors import RecordingError
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.models import copy_model, unwrap
from pathkernel.transformers import losses as heads
from pathkernel.transformers import trl
from pathkernel.transformers.layouts import STACKED, unfold
from pathkernel.transformers.trainer_loss import ITEMS, PROGRESS, TrainerLoss, model_loss, progress_of
from pathkernel.transformers.wrapping import own_method


@dataclass(frozen=True)
class LossCall:
    """One call of ``compute_loss`` in training."""

    trainer: Any
    model: nn.Module
    batch: dict[str, Any]  # with a row for each example
    items: Any  # the labels in all accumulated batches, if the trainer has counted them

    def scaled(self, loss: Tensor) -> Tensor:
        """As the stock Trainer does it: DistributedDataParallel averages what was divided by all processes' items."""
        trainer = self.trainer
        is_shared = trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs
        return loss * trainer.accelerator.num_processes if is_shared and self.items is not None else loss


class Objective(ABC):
    kind: ClassVar[str]  # is stored, and tells `load` which loss to replay with
    loss: Loss

    @abstractmethod
    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        """What ``compute_loss`` returns. ``recorded(batch)`` calls ``loss``, and records that."""


def objective_for(call: LossCall, own_loss: Loss | None) -> Objective:
    """A head's usual loss is preferred: it is quicker to split, has a term for each token, and is loaded as data."""
    trainer = call.trainer
    if own_loss is not None:
        return OwnObjective(own_loss)
    compute_loss = getattr(own_method(trainer, "compute_loss"), "__func__", None)
    if trl.has_fused_loss(trainer, compute_loss) and "shift_labels" not in call.batch and "labels" in call.batch:
        return FusedObjective()
    if compute_loss is not transformers.Trainer.compute_loss or trainer.compute_loss_func is not None:
        return TrainerObjective(trainer)
    head = HeadObjective.if_usual(call)
    if head is None:
        return TrainerObjective(trainer) if trainer.label_smoother else ModelObjective()
    return head if head.is_exact else ReducedHeadObjective()


class OwnObjective(Objective):
    """The user's ``loss=``."""

    kind = "own"

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        losses = losses_of(recorded(call.batch))
        return losses.mean() if losses.ndim else losses


class TrainerObjective(Objective):
    """Whatever the trainer's ``compute_loss`` does."""

    kind = "trainer"
    loss: TrainerLoss

    def __init__(self, trainer: Any) -> None:
        self.loss = TrainerLoss(trainer)

    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        self.loss.live_model = call.model
        try:
            return losses_of(recorded(call.batch | {ITEMS: call.items, PROGRESS: progress_of(call.trainer)}))
        finally:
            self.loss.live_model = None


class ModelObjective(Objective):
    """Whatever the model's ``forward`` does."""

    kind = "model"
    loss = staticmethod(model_loss)

    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        takes_items = call.trainer.model_accepts_loss_kwargs and call.items is not None
        batch = call.batch | {ITEMS: call.items} if takes_items else call.batch
        return call.scaled(losses_of(recorded(batch)))


class ReducedHeadObjective(ModelObjective):
    """A head's usual loss, where its terms would round otherwise if they were added up apart."""

    kind = "reduced head"


class FusedObjective(Objective):
    """SFTTrainer's usual loss. The trainer still reduces it, and logs its metrics."""

    kind = "fused"

    def __init__(self) -> None:
        self.loss = self._loss
        self._live_model: nn.Module | None = None
        self._outputs: list[Any] = []

    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        inputs = unfold(call.batch)
        expected = {*inputs, *trl.FUSED_OPTIONS}

        def recorded_model(**given: Any) -> Any:
            if set(given) != expected:
                raise RecordingError(
                    f"This release of TRL calls the model with {sorted(set(given) ^ expected)} changed. Override "
                    "compute_loss with a call of super().compute_loss, which is recorded whatever it does."
                )
            losses = losses_of(recorded(call.batch))
            return replace(self._outputs.pop(), log_probs=-losses)  # the trainer only sums them, in any layout

        self._live_model = call.model
        return own_method(call.trainer, "compute_loss")(recorded_model, inputs, num_items_in_batch=call.items)

    def _loss(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        """Keeps the live model's outputs for the trainer's metrics. The recorder's checks call this on copies too."""
        with results_of([unwrap(model)]) as results:
            losses = trl.fused_loss(model, batch)
        if model is self._live_model:
            self._outputs = results
        return losses


@dataclass
class HeadObjective(Objective):
    """The usual loss of one of Transformers' heads."""

    kind = "head"
    loss = staticmethod(heads.checked_loss)
    smoothing: dict[str, float]
    divides_by_items: bool  # some heads divide by the labels in all accumulated batches, and some by those in one
    is_exact: bool  # whether the model's own loss would train no more closely to the stock Trainer

    @staticmethod
    def if_usual(call: LossCall) -> "HeadObjective | None":
        """Checks our losses against the stock Trainer's on one batch, and so learns what the head divides by."""
        trainer, model = call.trainer, call.trainer.model
        if "labels" not in call.batch or STACKED in call.batch or not hasattr(model, "config"):
            return None
        task = heads.task_of(model, call.batch)
        smoothing = {heads.SMOOTHING: trainer.args.label_smoothing_factor} if trainer.label_smoother else {}
        if not (heads.is_stock(model) or smoothing or task in ("causal", "seq2seq")):
            return None  # a classifier's own class weights cancel in some batches
        twin: Any = copy_model(model, share=model.parameters())
        if call.items is not None:  # a count that no head would arrive at by itself
            call = replace(call, items=torch.tensor(2 * call.batch["labels"].numel(), device=trainer.args.device))
        inputs = unfold(call.batch)
        with torch.no_grad(), randomness.undisturbed(trainer.args.device):
            stock, outputs = transformers.Trainer.compute_loss(trainer, twin, dict(inputs), True, call.items)
        try:
            logits = outputs["logits"]
            losses = heads.losses_from(twin, logits.float(), inputs | smoothing)
        except (KeyError, TypeError, ValueError, RuntimeError):
            return None
        if getattr(twin.config, "problem_type", None):  # heads note it once they see labels, and `pipeline` reads it
            model.config.problem_type = twin.config.problem_type
        # A causal head widens its logits, so a router's small term shows in bfloat16 too.
        precision = stock.dtype if task == "causal" and not smoothing else logits.dtype
        is_cross_entropy = logits.ndim > 2 or heads.problem(twin.config, inputs["labels"]) == heads.SINGLE_LABEL
        is_exact = bool(smoothing) or (is_cross_entropy and (logits.ndim > 2 or logits.dtype.itemsize > 2))
        for divides_by_items in (False,) if call.items is None else (True, False):
            objective = HeadObjective(smoothing, divides_by_items, is_exact)
            if heads.agree(objective._reduced(losses, call), stock, precision):
                return objective
        return None

    def compute(self, call: LossCall, recorded: Callable[[dict[str, Any]], Any]) -> Tensor:
        return self._reduced(losses_of(recorded(call.batch | self.smoothing)), call)

    def _reduced(self, losses: Tensor, call: LossCall) -> Tensor:
        if self.divides_by_items:
            return call.scaled(losses.sum() / call.items)
        return call.scaled(losses.sum() / heads.count(call.trainer.model, losses, unfold(call.batch)))
