"""What is particular to TRL: a fused head that never forms the logits, and datasets that it filters and shuffles."""

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from pathkernel.core.errors import PathKernelError
from pathkernel.replay.attention import needs_second_derivative
from pathkernel.transformers import losses as heads
from pathkernel.transformers import private
from pathkernel.transformers.layouts import IGNORED, by_example, unfold
from pathkernel.transformers.wrapping import forward_restored

FUSED_OPTIONS = {"use_cache": False, "fused_lm_head": True}


def trainer_class(trainer: Any, name: str) -> Any:
    """TRL's class of that name, if ``trainer`` is one. TRL is not imported for those who do not use it."""
    for kind in type(trainer).__mro__:
        if kind.__name__ == name and kind.__module__.startswith("trl."):
            return kind
    return None


def learns_preferences(trainer: Any) -> bool:
    return any(trainer_class(trainer, name) for name in ("DPOTrainer", "RewardTrainer"))


def has_fused_loss(trainer: Any, compute_loss: Any) -> bool:
    """Whether this is an SFTTrainer whose loss is the mean of the fused head's negative log-probabilities."""
    kind = trainer_class(trainer, "SFTTrainer")
    if kind is None or compute_loss is not kind.compute_loss:
        return False
    if not hasattr(sys.modules[kind.__module__], "add_fused_lm_head"):
        return False
    is_altered = trainer.compute_loss_func or trainer.label_smoother or trainer.aux_loss_enabled
    return trainer.args.loss_type == "nll" and not is_altered


def must_form_logits(model: nn.Module) -> bool:
    """The fused head has no second derivative, and hides its layer. It is kept for what must round as training did."""
    return needs_second_derivative() or not model.training


def fused_loss(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """``(B, tokens)`` losses as ``pathkernel.transformers.loss`` gives them, to SFTTrainer's last bit."""
    if must_form_logits(model):
        return heads.loss(model, {**batch, "use_cache": False})
    inputs = unfold(batch)
    log_probabilities = model(**inputs | FUSED_OPTIONS).log_probs
    losses = F.pad(-log_probabilities, (1, 0))
    return by_example(heads.padding_last(losses, inputs), batch)


def patching_fused_loss(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """``fused_loss`` for a model that SFTTrainer has not patched. Users get it back without the patch."""
    try:
        from trl.trainer import add_fused_lm_head
    except ImportError as error:
        raise PathKernelError("This run replays with the fused head that TRL trained it with. Install trl.") from error
    base = heads.base_of(model)
    with forward_restored(base):
        add_fused_lm_head(base)
        return fused_loss(model, batch)


def unfused(forward: Callable[..., Any], *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
    """Calls a model's ``forward``. What is asked of the fused head is computed from the logits."""
    if not fused_lm_head:
        return forward(*args, **inputs)
    labels = inputs.pop("labels")[:, 1:]
    outputs = forward(*args, **inputs)
    logits = outputs.logits[:, :-1].to(torch.promote_types(outputs.logits.dtype, torch.float32))
    every, mask = logits.log_softmax(2), labels != IGNORED
    log_probabilities = every.gather(2, labels.clamp(min=0)[..., None])[..., 0] * mask
    return SimpleNamespace(
        loss=-log_probabilities.sum() / mask.sum().clamp(min=1),
        log_probs=log_probabilities,
        entropy=-(every.exp() * every).sum(2) * mask,
        log_sum_sq_probs=(2 * every.detach()).logsumexp(2) * mask,
        mean_logits=logits.detach().mean(2) * mask,
        is_top1=logits.argmax(2) == labels,
        label_mask=mask,
        aux_loss=outputs.get("aux_loss"),
    )


def users_rows(trainer: Any) -> list[int] | None:
    """For each row of ``trainer.train_dataset``, its number in the dataset that the user gave. None if it is the same.

    TRL drops the examples that truncation leaves without an answer, which would shift all later ids.
    """
    dataset, args = trainer.train_dataset, trainer.args
    is_supervised = trainer_class(trainer, "SFTTrainer") is not None
    if not (is_supervised or learns_preferences(trainer)) or not hasattr(dataset, "flatten_indices"):
        return None
    if is_supervised and (args.packing or (args.dataset_kwargs or {}).get("skip_prepare_dataset")):
        return None
    if is_supervised and args.max_length is None:  # nothing is dropped, and no `map` need have come before the shuffle
        numbers = type(dataset).from_dict({"row": range(len(dataset))})
        return list(numbers.shuffle(seed=args.seed)["row"]) if args.shuffle_dataset else None
    rows = private.rows_before_filtering(dataset)
    if rows and trainer_class(trainer, "RewardTrainer") and not _only_lacks_long_pairs(dataset, rows, args.max_length):
        return None  # it was given tokenised rows, so no `map` has come since the user's own selection
    return rows


def _only_lacks_long_pairs(dataset: Any, rows: list[int], longest: int | None) -> bool:
    lengths = [dataset.data[key].combine_chunks().value_lengths().to_numpy() for key in ("chosen_ids", "rejected_ids")]
    return longest is not None and rows == np.flatnonzero(np.maximum(*lengths) <= longest).tolist()
