"""Gives some examples of a recorded batch other labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.report.views import LABEL_NAMES
from pathkernel.store.events import Forward


@dataclass(frozen=True)
class Relabelling:
    """``labels`` has the new label of each of some examples, and ``key`` is where a batch holds its labels."""

    labels: Mapping[Id, Any]
    key: int | str | None = None

    def apply(self, forward: Forward) -> Forward:
        rows = {row: self.labels[id_] for row, id_ in enumerate(forward.ids or ()) if id_ in self.labels}
        if not rows:
            return forward
        if forward.mixture is not None:
            raise PathKernelError("This run mixed its examples' labels, so they cannot be replaced. Drop them instead.")
        batch = forward.batch()
        column = self._column(batch, len(forward.losses))
        for row, label in rows.items():
            column[row] = _as_label(label, column[row])
        return replace(forward, batch=lambda: batch)

    def _column(self, batch: Batch, size: int) -> Tensor:
        key = _usual_key(batch) if self.key is None else self.key
        try:
            column = batch[key]
        except (LookupError, TypeError):
            column = None
        if not isinstance(column, Tensor) or column.shape[:1] != (size,):
            raise PathKernelError(
                f"batch[{key!r}] is not a tensor with a label for each example. Say which is, with `label_key=`."
            )
        return column


def _usual_key(batch: Batch) -> int | str:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return 1
    named = [name for name in LABEL_NAMES if name in batch] if isinstance(batch, Mapping) else []
    if len(named) != 1:
        raise PathKernelError(
            "It is not clear which part of a batch holds the labels. Give its position or its name as `label_key=`."
        )
    return named[0]


def _as_label(label: Any, old: Tensor) -> Tensor:
    try:
        new = torch.as_tensor(label, device=old.device)
    except (TypeError, ValueError, RuntimeError):
        new = None
    fits = new is not None and new.numel() == old.numel()
    if new is None or not fits or (not old.is_floating_point() and not new.to(old.dtype).eq(new).all()):
        raise PathKernelError(
            f"{label!r:.60} is not a label in the form that the loss takes, which is {tuple(old.shape)} {old.dtype}. "
            "Give each new label as the batch would hold it."
        )
    return torch.as_tensor(label, dtype=old.dtype, device=old.device).reshape(old.shape)
