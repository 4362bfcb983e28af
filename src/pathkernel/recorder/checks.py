"""Refuses, by name, the models, optimizers and losses that a recording could not be right about."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core.batches import Batch, batch_size
from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel
from pathkernel.optimizers import rule_for


def check_setup(flat: FlatModel, optimizers: Sequence[Optimizer]) -> None:
    if not optimizers:
        raise RecordingError("There is no optimizer to follow. Pass one, or a list of them.")
    for optimizer in optimizers:
        rule_for(type(optimizer))
    for name, module in flat.model.named_modules():
        if any("FSDP" in kind.__name__ or "FullySharded" in kind.__name__ for kind in type(module).__mro__):
            raise RecordingError("FSDP's sharded parameters cannot be recorded. Use DistributedDataParallel.")
        if isinstance(module, nn.SyncBatchNorm):
            raise RecordingError(f"{name} is a SyncBatchNorm, which one process cannot replay. Use BatchNorm.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise RecordingError(
                f"{name or 'The model'} rewrites its weights in the forward pass. Remove its max_norm."
            )
    for name, parameter in flat.parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise RecordingError(f"{name} is lazy and has no values yet. Call the model once before recording.")
        if type(parameter.data) is not Tensor:
            kind = type(parameter.data).__name__
            raise RecordingError(f"{name} is a {kind}. Sharded (FSDP) or quantised parameters cannot be recorded.")
        if parameter.is_complex():
            raise RecordingError(f"{name} is complex. Store its real and imaginary flat, and use view_as_complex.")
        if parameter.device != flat.device:
            raise RecordingError(f"{name} is on {parameter.device}, not {flat.device}. Put the model on one device.")


def group_indices(flat: FlatModel, optimizer: Optimizer) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple(tuple(flat.index[id(p)] for p in group["params"]) for group in optimizer.param_groups)
    except KeyError:
        raise RecordingError(
            "The optimizer has a parameter that is not in the model. Pass the model that it trains; to train several "
            "modules, put them in one nn.ModuleDict."
        ) from None


def check_losses(losses: Any, batch: Batch, ids: Sequence[Any] | None) -> None:
    if not isinstance(losses, Tensor):
        raise RecordingError(f"The loss returned a {type(losses).__name__}. Return losses, or (losses, outputs).")
    if losses.ndim == 0:
        raise RecordingError(
            'The loss is already reduced to one number. Return one loss for each example (reduction="none"), and '
            "reduce in the loop: rec.loss(batch).mean()."
        )
    size = batch_size(batch) if ids is None else len(ids)
    if losses.ndim > 2 or (ids is not None and len(losses) != size):
        raise RecordingError(
            f"The loss has shape {tuple(losses.shape)} for {size} examples' ids. Return (B,) or (B, tokens), with one "
            "id for each row. If the loop splits batches, pass the matching part of rec.ids as `ids=`."
        )
