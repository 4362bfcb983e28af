"""Labelled data in the forms that people hold it, and a model's outputs for it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.batches import Batch, batch_size
from pathkernel.core.data import Batches, Data, blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.kernels.base import as_batch
from pathkernel.kernels.columns import Columns, columns_of, with_columns


def split(batch: Batch) -> tuple[Batch, Any]:
    """The inputs and targets of ``(*inputs, targets)``, or of a mapping with the key ``"labels"``."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch[0], batch[1]
    if isinstance(batch, list | tuple) and len(batch) > 2:
        return tuple(batch[:-1]), batch[-1]
    raise PathKernelError(
        f"A batch must be (inputs, targets) or a mapping with the key 'labels', but got {type(batch).__name__}."
    )


def as_targets(targets: Any) -> Tensor:
    if isinstance(targets, Tensor):
        return targets
    array = np.array(targets)
    if array.dtype.kind not in "biuf":
        raise PathKernelError(f"Targets must be numbers, but got {array.dtype}. Recode classes as 0, 1, 2 and so on.")
    return torch.from_numpy(array)


def checked(inputs: Batch, targets: Any) -> tuple[Batch, Tensor]:
    """Inputs and targets as tensors, with one finite target for each input."""
    inputs, targets = as_batch(inputs), as_targets(targets).detach()
    if targets.shape[:1] != (batch_size(inputs),):
        raise PathKernelError(
            f"There are {batch_size(inputs)} inputs, but the targets have shape {tuple(targets.shape)}. "
            "Give one row of targets for each input. Single examples go in a Dataset or a DataLoader."
        )
    if not targets.isfinite().all():
        raise PathKernelError("Some targets are NaN or infinite. Leave those examples out.")
    return inputs, targets


def as_rows(outputs: Any, inputs: Batch) -> Tensor:
    """A model's outputs for ``inputs`` as ``(B, O)``."""
    count = batch_size(inputs)
    if isinstance(outputs, Tensor) and count == 1 and outputs.shape[:1] != (1,):  # the model squeezed a batch of one
        outputs = outputs[None]
    if not isinstance(outputs, Tensor) or outputs.ndim > 2 or outputs.shape[:1] != (count,):
        got = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise PathKernelError(
            f"The model must return a tensor of shape ({count},) or ({count}, outputs), but returned {got}. "
            "Wrap it in a module that returns one row for each example."
        )
    return outputs.reshape(len(outputs), -1)


class LabelledData:
    """Inputs and their targets, which can be read several times.

    ``columns`` has the names in the inputs' data frames, and those in the targets'. By default they are the first
    batch's.
    """

    def __init__(self, data: Data, columns: Sequence[Columns] = ()) -> None:
        self._batches, self.columns = Batches(data), columns

    def blocks(self, rows: int, stride: int = 1) -> Iterator[tuple[Batch, Tensor]]:
        empty = True
        for batch in self._batches:
            parts = split(batch)
            self.columns = self.columns or list(map(columns_of, parts))
            inputs, targets = checked(*map(with_columns, parts, self.columns))
            yield from zip(blocks(inputs, rows, stride), blocks(targets, rows, stride), strict=True)
            empty = False
        if empty:
            raise PathKernelError("The data holds no examples. Give (inputs, targets), a Dataset or a DataLoader.")
