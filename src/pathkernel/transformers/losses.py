"""The losses of Transformers' heads, before they are reduced to one number."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.models import unwrap

IGNORED = -100
SMOOTHING = "label_smoothing"  # travels in the training batches, so that queries are scored without it
OWN_LOSS = "Give the Trainer `loss=`, a function loss(model, batch) that returns one loss for each example."


def loss(model: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """``(losses, logits)``. Losses are ``(B,)``, or ``(B, tokens)`` with column t for an example's t-th token."""
    if "labels" not in batch:
        raise PathKernelError("The batch has no `labels`. Add them, or pass the queries as text.")
    logits = logits_of(model, batch)
    return losses_from(model, logits, batch), logits


def checked_loss(model: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """:func:`loss`, compared with the model's own wherever that was computed. Class weights cancel in some batches."""
    outputs = _outputs(model, batch)
    logits, own = _widened(outputs["logits"]), outputs.get("loss")
    losses = losses_from(model, logits, batch)
    if own is not None and not agree(losses.sum() / count(model, losses, batch), own, own.dtype):
        raise unusual(model)
    return losses, logits


def agree(ours: Tensor, theirs: Tensor, precision: torch.dtype) -> bool:
    tolerance = max(1e-5, 4 * torch.finfo(precision).eps)
    return torch.allclose(ours.double(), theirs.double(), rtol=tolerance, atol=1e-7, equal_nan=True)


def unusual(model: Any) -> RecordingError:
    name = type(base_of(model)).__name__
    return RecordingError(
        f"{name}'s loss is not the usual one for its logits: it may weigh classes or add a term. {OWN_LOSS}"
    )


def base_of(model: Any) -> Any:
    """The model inside DistributedDataParallel and PEFT."""
    model = unwrap(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_stock(model: Any) -> bool:
    """Whether its class is one of Transformers' own."""
    kind = type(base_of(model))
    return getattr(transformers, kind.__name__, None) is kind


def logits_of(model: Any, batch: Mapping[str, Any]) -> Tensor:
    return _widened(_outputs(model, batch)["logits"])


def _outputs(model: Any, batch: Mapping[str, Any]) -> Any:
    """Labels would only make a stock head compute its loss too. Another class may need them, as for a margin."""
    withheld = ("labels", SMOOTHING) if is_stock(model) or SMOOTHING in batch else ()
    inputs = {key: value for key, value in batch.items() if key not in withheld}
    inner: Any = unwrap(model)
    if _is_seq2seq(inner) and "decoder_input_ids" not in inputs and "labels" not in inputs:
        inputs["decoder_input_ids"] = inner.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
    return model(**inputs)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def losses_from(model: Any, logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
    model, smoothing = unwrap(model), batch.get(SMOOTHING, 0.0)
    if logits.ndim == 2 and (kind := problem(model.config, batch["labels"])) != "single_label_classification":
        function = F.mse_loss if kind == "regression" else F.binary_cross_entropy_with_logits
        return function(logits, batch["labels"].to(logits).view_as(logits), reduction="none").mean(1)
    targets = _targets(model, batch).flatten()
    losses = F.cross_entropy(logits.flatten(0, -2), targets, reduction="none", label_smoothing=smoothing)
    losses = losses.view(logits.shape[:-1])
    if losses.ndim == 1 or _is_seq2seq(model):
        return losses
    return _padding_last(losses.roll(1, 1) if _is_causal(model) else losses, batch)


def count(model: Any, losses: Tensor, batch: Mapping[str, Any]) -> Tensor | int:
    """How many of ``losses`` the head's mean is taken over."""
    model = unwrap(model)
    if losses.ndim == 1 and problem(model.config, batch["labels"]) != "single_label_classification":
        return len(losses)
    return _targets(model, batch).ne(IGNORED).sum()


def problem(config: Any, labels: Tensor) -> str:
    """Transformers' own rule, which its heads apply only once they have been given labels."""
    if config.problem_type is not None:
        return config.problem_type
    if config.num_labels == 1:
        return "regression"
    return "multi_label_classification" if labels.is_floating_point() else "single_label_classification"


def task_of(model: Any, batch: Mapping[str, Any]) -> str | None:
    """``"causal"``, ``"seq2seq"``, ``"tokens"`` or one of :func:`problem`'s; None for what does not read text."""
    if not (hasattr(model, "config") and "input_ids" in batch and batch["input_ids"].ndim == 2 and "labels" in batch):
        return None
    if _is_causal(model) or _is_seq2seq(model):
        return "causal" if _is_causal(model) else "seq2seq"
    labels = batch["labels"]
    per_token = labels.shape == batch["input_ids"].shape and not labels.is_floating_point()
    return "tokens" if per_token else problem(model.config, labels)


def _is_causal(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def _padding_last(values: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Rolls ``(B, T)`` values past any padding on the left, which differs from batch to batch."""
    mask = batch.get("attention_mask")
    if mask is None or mask.shape != values.shape:
        return values
    width = mask.shape[1]
    columns = (torch.arange(width, device=mask.device) + mask.int().argmax(1, keepdim=True)) % width
    return values.gather(1, columns)


def _is_seq2seq(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and model.config.is_encoder_decoder


def _targets(model: Any, batch: Mapping[str, Any]) -> Tensor:
    labels = batch["labels"]
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED) if labels.ndim == 2 and _is_causal(model) else labels
