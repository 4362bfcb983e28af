"""Which axis of a batch holds its examples: the first or, in a time-first batch, the second."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pathkernel.core.batches import Batch, leaves, map_leaves, take


def matrices(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim > 1]


def is_time_first(batch: Batch, size: int) -> bool | None:
    """What the shapes of a batch of ``size`` examples say. None where they leave it open."""
    holding = [matrix for matrix in matrices(batch) if size in matrix.shape[:2]]
    second_only = any(matrix.shape[0] != size for matrix in holding)
    first_only = any(matrix.shape[1] != size for matrix in holding)
    if first_only or not holding:
        return False
    return True if second_only else None


def state_shapes(model: nn.Module) -> list[list[int]]:
    """The layers and the width of each state that the model's recurrent layers take."""
    shapes = []
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            layers = module.num_layers * (2 if module.bidirectional else 1)
            shapes += [[layers, width] for width in (module.hidden_size, module.proj_size) if width]
    return shapes


def rows_of(
    batch: Batch, rows: slice | Sequence[int], size: int, time_first: bool, states: Sequence[Any] = ()
) -> Batch:
    """Some of a batch's ``size`` examples.

    Where both axes have that length, ``time_first`` settles it, and so do the model's ``states``, as
    ``state_shapes`` gives them.
    """
    time_first = time_first or bool(is_time_first(batch, size))
    index = rows if isinstance(rows, slice) else list(rows)

    def is_second(leaf: Any) -> bool:
        """A recurrent state, (layers, B, width), has them second in any batch."""
        if not isinstance(leaf, Tensor) or leaf.shape[1:2] != (size,):
            return False
        return time_first or (leaf.ndim == 3 and (len(leaf) != size or [len(leaf), leaf.shape[2]] in states))

    if not any(map(is_second, leaves(batch))):
        return take(batch, rows, size)
    return map_leaves(lambda leaf: leaf[:, index] if is_second(leaf) else take(leaf, rows, size), batch)
