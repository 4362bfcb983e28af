"""Accelerate puts autocast inside the model that it prepares. A model that is built anew gets it here."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.batches import map_leaves

_HALVES = {"fp16": "float16", "bf16": "bfloat16"}


def accelerate_autocast(model: nn.Module, optimizer: Any) -> str | None:
    """The dtype that Accelerate runs the model's ``forward`` in. Its wrapper of the optimizer knows."""
    state = getattr(optimizer, "accelerator_state", None)
    if state is None or "forward" not in vars(model):
        return None
    return _HALVES.get(str(state.mixed_precision))


def autocast_inside(model: nn.Module, dtype: torch.dtype) -> None:
    if "forward" not in vars(model):
        model.forward = partial(_forward, model, dtype)


def _forward(model: nn.Module, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(next(model.parameters()).device.type, dtype):
        outputs = type(model).forward(model, *args, **kwargs)
    return map_leaves(_widened, outputs)


def _widened(leaf: Any) -> Any:
    is_half = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_half else leaf
