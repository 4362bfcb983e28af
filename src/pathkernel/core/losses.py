"""What a user's loss returns, and the default output that is made of it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, take
from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, copy_model

Loss = Callable[[Any, Batch], Any]


Regularizer = Callable[[Any], Tensor]


def losses_of(result: Any) -> Tensor:
    """What a loss returned, without the outputs that it may have added."""
    return result[0] if isinstance(result, tuple | list) and result else result


def unsqueezed(values: Any, count: int) -> Any:
    """A batch of one loses its only axis to ``squeeze()``."""
    return values[None] if count == 1 and isinstance(values, Tensor) and values.ndim == 0 else values


def per_example(losses: Tensor) -> Tensor:
    return losses.sum(1) if losses.ndim == 2 else losses


Output = Callable[[Any, Batch], Tensor]


def log_likelihood(loss: Loss) -> Output:
    """The default output: minus the loss, summed over tokens."""
    return lambda model, batch: -per_example(losses_of(loss(model, batch)))


def check_not_broadcast(model: nn.Module, loss: Loss, batch: Batch, size: int) -> None:
    """A (B, B) loss may have B tokens. It is a broadcasting slip if its width follows the size of the batch."""
    shape = None
    twin = copy_model(model, share=model.parameters())
    with randomness.undisturbed(FlatModel(model).device), torch.no_grad(), contextlib.suppress(Exception):
        shape = losses_of(loss(twin, take(batch, [*range(size), 0], size))).shape
    if shape == (size + 1, size + 1):
        raise RecordingError(
            f"The loss has shape ({size}, {size}) for {size} examples: predictions (B, 1) were broadcast against "
            "targets (B,), or the reverse. Give both the same shape, for example with model(x).squeeze(-1)."
        )
