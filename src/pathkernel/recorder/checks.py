"""Refuses, by name, the models, optimizers and losses that a recording could not be right about."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import torch_private
from pathkernel.core.batches import Batch, batch_size, leaves
from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel
from pathkernel.optimizers import NEED_A_RULE, find_rule
from pathkernel.replay.replica import has_inner_dropout


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise RecordingError("There is no optimizer to follow. Pass one, a list of them, or None for SGD by hand.")
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, torch.optim.LBFGS):
            raise RecordingError(
                "LBFGS cannot be recorded: it moves the weights between the losses of one step. Train with another "
                "optimizer, or index the trained model."
            )
        if find_rule(type(optimizer)) is None:
            warnings.warn(
                f"{name} has no rule, so this run will lack {NEED_A_RULE}. All else works. To have those, call "
                f"pk.register_optimizer({name}, rule) before you load the run.",
                stacklevel=3,
            )


def check_model(flat: FlatModel) -> None:
    for name, module in flat.model.named_modules():
        if torch_private.is_torchscript(module):
            raise RecordingError(
                f"{name or 'The model'} is compiled with TorchScript, which hides its layers and rounds differently "
                "once it has warmed up. Record the module that it was made from, and script that afterwards."
            )
        if any("FSDP" in kind.__name__ or "FullySharded" in kind.__name__ for kind in type(module).__mro__):
            raise RecordingError("FSDP's sharded parameters cannot be recorded. Use DistributedDataParallel.")
        if isinstance(module, nn.SyncBatchNorm):
            raise RecordingError(f"{name} is a SyncBatchNorm, which one process cannot replay. Use BatchNorm.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise RecordingError(
                f"{name or 'The model'} rewrites its weights in the forward pass. Remove its max_norm."
            )
    if flat.device.type == "cuda" and any(map(has_inner_dropout, flat.modules)):
        warnings.warn(
            "cuDNN's dropout inside a recurrent layer has a hidden state, so recording seeds it anew for each pass. "
            "Its masks are as random as ever, but not those of an unrecorded training with the same seed.",
            stacklevel=3,
        )
    for name, parameter in flat.parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise RecordingError(f"{name} is lazy and has no values yet. Call the model once before recording.")
        if type(parameter.data) is not Tensor:
            kind = type(parameter.data).__name__
            raise RecordingError(f"{name} is a {kind}. Sharded (FSDP) or quantised parameters cannot be recorded.")
        if parameter.is_complex():
            raise RecordingError(f"{name} is complex. Store its real and imaginary parts, and use view_as_complex.")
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


def check_losses(losses: Any, ids: Sequence[Any] | None) -> None:
    if not isinstance(losses, Tensor):
        raise RecordingError(f"The loss returned a {type(losses).__name__}. Return losses, or (losses, outputs).")
    if ids is None:  # it is refused if it is trained on
        return
    size = len(ids)
    if losses.ndim not in (1, 2) or len(losses) != size:
        raise RecordingError(
            f"The loss has shape {tuple(losses.shape)} for {size} examples' ids. Return (B,), (B, tokens), or always "
            "one number. If rows are split off or filtered out, pass the matching part of rec.ids as `ids=`."
        )


def check_not_masked(batch: Batch, size: int) -> None:
    """A reduced loss is split among a batch's rows, and here the examples are only some of them."""
    for leaf in leaves(batch):
        is_mask = isinstance(leaf, Tensor) and leaf.dtype == torch.bool and leaf.ndim == 1
        if is_mask and len(leaf) != size and len(leaf) == batch_size(batch) and int(leaf.sum()) == size:
            raise RecordingError(
                f"The batch has {len(leaf)} rows, and a mask picks the {size} examples among them. Make the batch the "
                "examples' numbers, nodes = mask.nonzero()[:, 0], and let the loss look them up: model(graph)[nodes]."
            )
