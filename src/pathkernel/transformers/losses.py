"""The losses of Transformers' heads, before they are reduced to one number."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.models import unwrap
from pathkernel.transformers.layouts import IGNORED, STACKED, by_example, unfold

SMOOTHING = "label_smoothing"  # travels in the training batches, so that queries are scored without it
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"


def loss(model: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The loss of a Transformers head, for each example or token.

    Pass it to ``pk.record`` and ``pk.load`` for a loop of your own, or use it inside the Trainer's ``loss=``.

    Args:
        model: A model with a head for classification, regression, token classification or language modelling.
        batch: The model's inputs, with ``labels``.

    Returns:
        ``(losses, logits)``. The losses are ``(B,)``, or ``(B, tokens)`` with column t for an example's t-th token.

    Raises:
        PathKernelError: If the batch has no labels.

    Examples:
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
        >>> tokens = torch.tensor([[5, 6, 7]])
        >>> loss(model, {"input_ids": tokens, "labels": tokens})[0].shape
        torch.Size([1, 3])
    """
    if "labels" not in batch:
        raise PathKernelError("The batch has no `labels`. Add them, or pass the queries as text.")
    inputs = unfold(batch)
    logits = _widened(_outputs(model, inputs)["logits"])
    return by_example(losses_from(model, logits, inputs), batch), logits


def checked_loss(model: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """``loss``, compared with the model's own wherever that was computed."""
    inputs = unfold(batch)
    outputs = _outputs(model, inputs)
    logits, own = _widened(outputs["logits"]), outputs.get("loss")
    losses = losses_from(model, logits, inputs)
    if own is not None and not agree(losses.sum() / count(model, losses, inputs), own, own.dtype):
        raise RecordingError(
            f"{type(base_of(model)).__name__}'s loss is no longer the usual one for its logits. Give the Trainer "
            "`loss=`, a function loss(model, batch) that returns it."
        )
    return by_example(losses, batch), logits


def log_probability(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """``(B,)``: of each example's labels, whatever loss the model was trained with. In regression, minus the MSE."""
    labelled = {key: value for key, value in batch.items() if key != SMOOTHING}
    logits = logits_of(model, labelled)
    losses = losses_from(model, logits, labelled)
    if losses.ndim == 2:
        return -losses.sum(1)
    if problem(base_of(model).config, batch["labels"]) == MULTI_LABEL:
        return -losses * logits.shape[1]
    return -losses


def logits_of(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """What the model predicts. It is not shown the labels, unless it cannot do without."""
    parameters = inspect.signature(type(base_of(model)).forward).parameters
    has_names = "input_ids" in parameters
    inputs = {key: value for key, value in batch.items() if key in parameters or not has_names}
    needs_labels = "labels" in parameters and parameters["labels"].default is inspect.Parameter.empty
    return _widened(_called(model, inputs, with_labels=needs_labels)["logits"])


def losses_from(model: Any, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    model = unwrap(model)
    kind = problem(model.config, inputs["labels"]) if logits.ndim == 2 else SINGLE_LABEL
    if kind != SINGLE_LABEL:
        function = F.mse_loss if kind == "regression" else F.binary_cross_entropy_with_logits
        return function(logits, inputs["labels"].to(logits).view_as(logits), reduction="none").mean(1)
    targets, smoothing = _targets(model, inputs).flatten(), inputs.get(SMOOTHING, 0.0)
    losses = F.cross_entropy(logits.flatten(0, -2), targets, reduction="none", label_smoothing=smoothing)
    losses = losses.view(logits.shape[:-1])
    if losses.ndim == 1 or _is_seq2seq(model):
        return losses
    if _is_causal(model):  # the logits at a token predict the next one
        losses = losses.roll(1, 1)
    return padding_last(losses, inputs)


def count(model: Any, losses: Tensor, batch: Mapping[str, Any]) -> Tensor | int:
    """How many of ``losses`` the head's mean is taken over."""
    model = unwrap(model)
    if losses.ndim == 1 and problem(model.config, batch["labels"]) != SINGLE_LABEL:
        return len(losses)
    return _targets(model, batch).ne(IGNORED).sum()


def agree(ours: Tensor, theirs: Tensor, precision: torch.dtype) -> bool:
    tolerance = max(1e-5, 4 * torch.finfo(precision).eps)
    return torch.allclose(ours.float(), theirs.float(), rtol=tolerance, atol=1e-7, equal_nan=True)


def base_of(model: Any) -> Any:
    """The model inside DistributedDataParallel and PEFT."""
    model = unwrap(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_stock(model: Any) -> bool:
    """Whether its class is one of Transformers' own."""
    kind = type(base_of(model))
    return getattr(transformers, kind.__name__, None) is kind


def problem(config: Any, labels: Tensor) -> str:
    """Transformers' own rule, which its heads apply only once they have been given labels."""
    if config.problem_type is not None:
        return config.problem_type
    if config.num_labels == 1:
        return "regression"
    return MULTI_LABEL if labels.is_floating_point() else SINGLE_LABEL


def task_of(model: Any, batch: Mapping[str, Any]) -> str | None:
    """One of ``problem``'s, or causal, seq2seq, tokens, embedding or reward. None if the model reads no tokens."""
    if hasattr(model, "similarity_pairwise") and text_columns(batch):
        return "embedding"
    if STACKED in batch:
        return "causal" if _is_causal(model) else "reward"
    if not (hasattr(model, "config") and "input_ids" in batch and batch["input_ids"].ndim == 2 and "labels" in batch):
        return None
    if _is_causal(model):
        return "causal"
    if _is_seq2seq(model):
        return "seq2seq"
    labels = batch["labels"]
    if labels.shape == batch["input_ids"].shape and not labels.is_floating_point():
        return "tokens"
    return problem(model.config, labels)


def text_columns(batch: Mapping[str, Any]) -> list[str]:
    """The dataset's columns in a batch of Sentence Transformers, such as ``anchor`` and ``positive``."""
    return [key.removesuffix("_input_ids") for key in batch if key.endswith("_input_ids")]


def padding_last(values: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """Rolls ``(B, T)`` values past any padding on the left, which differs from batch to batch."""
    mask = inputs.get("attention_mask")
    if mask is None or mask.shape != values.shape:
        return values
    width = mask.shape[1]
    starts = mask.int().argmax(1, keepdim=True)
    return values.gather(1, (torch.arange(width, device=mask.device) + starts) % width)


def _outputs(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Labels would only make a stock head compute its loss too. Another class may need them, as for a margin."""
    with_labels = not (is_stock(model) or SMOOTHING in inputs)
    return _called(model, inputs, with_labels=with_labels)


def _called(model: Any, inputs: Mapping[str, Any], *, with_labels: bool) -> Any:
    given = {key: value for key, value in inputs.items() if key != SMOOTHING}
    labels = None if with_labels else given.pop("labels", None)
    inner: Any = unwrap(model)
    if labels is not None and _is_seq2seq(inner) and "decoder_input_ids" not in given:
        given["decoder_input_ids"] = inner.prepare_decoder_input_ids_from_labels(labels=labels)
    return model(**given)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _generates(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def _is_causal(model: Any) -> bool:
    return _generates(model) and not model.config.is_encoder_decoder


def _is_seq2seq(model: Any) -> bool:
    return _generates(model) and model.config.is_encoder_decoder


def _targets(model: Any, batch: Mapping[str, Any]) -> Tensor:
    labels = batch["labels"]
    if labels.ndim == 2 and _is_causal(model):
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels
