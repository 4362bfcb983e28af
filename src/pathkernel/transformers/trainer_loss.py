"""A trainer's own ``compute_loss``, as a function of any copy of its model and a recorded batch."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pathkernel.core.calling import device_of, results_of
from pathkernel.core.models import unwrap
from pathkernel.transformers import private, trl
from pathkernel.transformers.layouts import STACKED, unfold
from pathkernel.transformers.precision import autocast_inside
from pathkernel.transformers.wrapping import own_method, unwrap_methods, wrapped_forward

ITEMS = "num_items_in_batch"
PROGRESS = "trainer_state"  # travels in the training batches, since a loss may follow a schedule
_DATA = ("train_dataset", "eval_dataset")


class ModelAndLoss(nn.Module):
    """What is recorded where the loss has weights of its own, as Sentence Transformers' ``SoftmaxLoss``."""

    def __init__(self, model: nn.Module, losses: list[nn.Module]) -> None:
        super().__init__()
        self.model = model
        self.losses = nn.ModuleList(losses)


def trained_module(trainer: Any, model: nn.Module) -> nn.Module:
    """``model``, or a module that also holds the losses whose weights are trained with it."""
    given = getattr(trainer, "loss", None)
    candidates = given.values() if isinstance(given, dict) else [given]
    known = set(model.parameters())
    losses = []
    for loss in candidates:
        if isinstance(loss, nn.Module) and any(each.requires_grad for each in set(loss.parameters()) - known):
            losses.append(loss)
    return ModelAndLoss(model, losses) if losses else model


def model_in(module: nn.Module) -> nn.Module:
    return module.model if isinstance(module, ModelAndLoss) else module


def progress_of(trainer: Any) -> dict[str, Any]:
    state = trainer.state
    return {
        "global_step": state.global_step,
        "epoch": state.epoch,
        "max_steps": state.max_steps,
        "processes": trainer.accelerator.num_processes,
        "accumulated": trainer.current_gradient_accumulation_steps,
    }


def model_loss(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """The one number that the model itself makes of a batch, which is what the stock Trainer trains on."""
    with autocast_inside(unwrap(model)):
        outputs = model(**unfold(batch))
    if not isinstance(outputs, Mapping):
        return outputs[0]
    return (outputs["loss"], outputs["logits"]) if "logits" in outputs else outputs["loss"]


class TrainerLoss:
    """``loss(model, batch)``: one number, with the model's outputs where those are known.

    The trainer itself computes the batches that it trains on. For all others, a stand-in does, so that a replay adds
    nothing to the trainer's logs and waits for no other process.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.live_model: nn.Module | None = None  # set for a call that is a part of training
        self.progress: dict[str, Any] | None = None  # for queries, which have none of their own
        self._modules = list(trained_module(trainer, unwrap(trainer.model)).modules())

    def __call__(self, module: nn.Module, batch: Mapping[str, Any]) -> Any:
        inputs = unfold(batch)
        items, progress = inputs.pop(ITEMS, None), inputs.pop(PROGRESS, self.progress)
        model = unwrap(model_in(module))
        is_live = self.live_model is not None and model is unwrap(self.live_model)
        trainer = self.trainer if is_live else self._stand_in(unwrap(module), progress)
        called = self.live_model if is_live else model
        with ExitStack() as stack:
            if not is_live and trl.must_form_logits(model):
                stack.enter_context(wrapped_forward(model, trl.unfused))
            stack.enter_context(autocast_inside(model))
            results = stack.enter_context(results_of([model]))
            loss = own_method(trainer, "compute_loss")(called, inputs, num_items_in_batch=items)
        outputs = _outputs_in(results, batch)
        return loss if outputs is None else (loss, outputs)

    def _stand_in(self, module: nn.Module, progress: dict[str, Any] | None) -> Any:
        twins = dict(zip(map(id, self._modules), module.modules(), strict=True))
        twins[id(self.trainer.model_wrapped)] = model_in(module)
        is_mixed = torch.is_autocast_enabled(device_of(module).type)
        stand_in = copy.copy(self.trainer)
        unwrap_methods(stand_in)
        for name, value in vars(self.trainer).items():
            if name not in _DATA and isinstance(value, nn.Module | dict | list):
                vars(stand_in)[name] = _redirected(value, twins, is_mixed)
        stand_in.log = lambda *_, **__: None
        state = dict(progress or {})
        stand_in.accelerator = _OneProcess(self.trainer.accelerator, state.pop("processes", 1))
        stand_in.current_gradient_accumulation_steps = state.pop("accumulated", 1)
        stand_in.state = replace(self.trainer.state, **state)
        return stand_in


class _OneProcess:
    """An Accelerator that gathers nothing."""

    def __init__(self, accelerator: Any, processes: int) -> None:
        self._accelerator = accelerator
        self.num_processes = processes

    def gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    gather_for_metrics = reduce = pad_across_processes = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _outputs_in(results: list[Any], batch: Mapping[str, Any]) -> Any:
    """What the loss is a convex function of, in the model's first result. For a preference, the log-probabilities."""
    if not results:
        return None
    if STACKED in batch:
        return getattr(results[0], "log_probs", None)
    return results[0].get("logits") if len(results) == 1 and isinstance(results[0], Mapping) else None


def _redirected(value: Any, twins: dict[int, Any], is_mixed: bool) -> Any:
    """A trainer's attribute, with ``twins`` for the modules that they copy, and with containers of its own."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, list):
        return list(value)
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _redirected(item, twins, is_mixed)
        return copied
    if not isinstance(value, nn.Module):
        return value
    memo = dict(twins)
    if _holds_twin(value, memo):  # a loss that keeps the model
        return copy.deepcopy(value, memo)
    forward = private.forward_without_autocast(value)
    if is_mixed or forward is None:
        return value
    reference = copy.copy(value)  # a reference model or a teacher. Queries need all its digits too
    reference.forward = forward
    return reference


def _holds_twin(module: nn.Module, memo: dict[int, Any]) -> bool:
    """Notes in ``memo`` that the parts which hold none are shared."""
    if id(module) in memo:
        return memo[id(module)] is not module
    found = [_holds_twin(child, memo) for child in module.children()]
    if not any(found):
        memo[id(module)] = module
    return any(found)
