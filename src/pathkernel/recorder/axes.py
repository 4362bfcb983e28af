"""Reorders the first batch, and sees how the losses follow: which axis holds the examples, and in which order."""

from typing import Any

import torch
from torch import Tensor

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, copy_batch
from pathkernel.core.errors import RecordingError
from pathkernel.core.layout import is_time_first, rows_of, state_shapes
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.models import FlatModel, copy_model
from pathkernel.core.reductions import unreduced


def probe_time_first(flat: FlatModel, loss: Loss, batch: Batch, size: int, *, was_collated: bool) -> bool:
    """Whether the examples are on the second axis. ``was_collated`` says that a loader put them on the first."""
    by_shape = is_time_first(batch, size)
    order = [*range(1, size), 0]
    candidates = (False, True) if by_shape is None else (by_shape,)
    found = _losses_before_and_after(flat, loss, batch, order, candidates)
    by_rows = {time_first for time_first, pair in found.items() if _follows(*pair, order, 0)}
    by_columns = any(_follows(*pair, order, 1) for pair in found.values())
    if was_collated and False in by_rows:
        return False
    if by_columns and not by_rows:
        raise RecordingError("The losses are time-first, (tokens, B). Return them as (B, tokens): losses.T.")
    if by_shape is None and by_columns and False in by_rows:
        raise RecordingError(
            f"The first batch has {size} examples of {size} tokens, and the loss treats both axes alike, so it is "
            "unknown which one holds the examples. Return one loss for each example, or use another batch size."
        )
    if not by_rows and found and _is_shuffled(*next(iter(found.values())), size):
        raise RecordingError(
            "The loss reorders the examples, so its losses are not in the order of the batch's rows. Put them back in "
            "that order, as with losses[order.argsort()]."
        )
    return by_rows == {True} if by_shape is None else by_shape


def _losses_before_and_after(
    flat: FlatModel, loss: Loss, batch: Batch, order: list[int], candidates: tuple[bool, ...]
) -> dict[bool, tuple[Tensor, Tensor]]:
    twin = copy_model(flat.model, share=flat.tensors).eval()

    def losses(given: Batch, time_first: bool) -> Any:
        randomness.seed(flat.device)
        return losses_of(unreduced(loss, time_first=time_first)(twin, copy_batch(given)))

    found = {}
    with randomness.undisturbed(flat.device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for time_first in candidates:
            try:
                before = losses(batch, time_first)
                after = losses(rows_of(batch, order, len(order), time_first, state_shapes(twin)), time_first)
                if before.shape == after.shape:
                    found[time_first] = before, after
            except Exception:  # the real call comes next, and raises what is really wrong
                continue
    return found


def _follows(before: Tensor, after: Tensor, order: list[int], axis: int) -> bool:
    if before.shape[axis : axis + 1] != (len(order),):
        return False
    expected = before.movedim(axis, 0)[order].movedim(0, axis)
    return _is_close(after, expected, (expected - before).norm())


def _is_shuffled(before: Tensor, after: Tensor, size: int) -> bool:
    """Whether the same losses came back, although they did not follow their rows."""
    if before.ndim not in (1, 2) or len(before) != size or size < 3:
        return False
    one, other = (each.reshape(len(each), -1).sum(1) for each in (before, after))
    spread = (one - one.roll(-1)).norm()
    return _is_close(other.sort().values, one.sort().values, spread) and not _is_close(other, one.roll(-1), spread)


def _is_close(found: Tensor, expected: Tensor, spread: Tensor) -> bool:
    """False where the losses differ too little among themselves to tell."""
    rounding = 10 * torch.finfo(expected.dtype).eps * expected.norm()
    return bool(spread > 100 * rounding and (found - expected).norm() <= 1e-4 * spread + rounding)
