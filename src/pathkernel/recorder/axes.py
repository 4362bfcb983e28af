"""Finds the axis that holds the examples where a batch is square, by which reordering the losses follow."""

from typing import Any

import torch
from torch import Tensor

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, copy_batch
from pathkernel.core.errors import RecordingError
from pathkernel.core.layout import rows_of
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.models import FlatModel, copy_model
from pathkernel.core.reductions import unreduced


def probe_time_first(flat: FlatModel, loss: Loss, batch: Batch, size: int, *, was_collated: bool) -> bool:
    """Whether the examples are on the second axis. ``was_collated`` says that a loader put them on the first."""
    twin = copy_model(flat.model, share=flat.tensors).eval()
    order = [*range(1, size), 0]

    def losses(given: Batch, time_first: bool) -> Any:
        randomness.seed(flat.device)
        return losses_of(unreduced(loss, time_first=time_first)(twin, copy_batch(given)))

    followed = set()  # (whether the batch's second axis was reordered, the losses' axis that followed)
    with randomness.undisturbed(flat.device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for time_first in (False, True):
            try:
                before = losses(batch, time_first)
                after = losses(rows_of(batch, order, size, time_first), time_first)
                followed |= {(time_first, axis) for axis in range(before.ndim) if _follows(before, after, order, axis)}
            except Exception:  # the real call comes next, and raises what is really wrong
                continue
    by_rows = {time_first for time_first, axis in followed if axis == 0}
    by_columns = any(axis == 1 for _, axis in followed)
    if was_collated and False in by_rows:
        return False
    if by_columns and not by_rows:
        raise RecordingError("The losses are time-first, (tokens, B). Return them as (B, tokens): losses.T.")
    if by_columns and (False in by_rows):
        raise RecordingError(
            f"The first batch has {size} examples of {size} tokens, and the loss treats both axes alike, so it is "
            "unknown which one holds the examples. Return one loss for each example, or use another batch size."
        )
    return by_rows == {True}


def _follows(before: Tensor, after: Tensor, order: list[int], axis: int) -> bool:
    if before.shape != after.shape or before.shape[axis] != len(order):
        return False
    expected = before.movedim(axis, 0)[order].movedim(0, axis)
    moved = (expected - before).norm()
    rounding = 10 * torch.finfo(before.dtype).eps * before.norm()
    return bool(moved > 100 * rounding and (after - expected).norm() <= 1e-4 * moved + rounding)
