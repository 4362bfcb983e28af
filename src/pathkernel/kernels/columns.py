"""The column names of data frames, which are lost once the frames are tensors."""

from typing import Any

import pandas as pd

from pathkernel.core.batches import Batch, leaves, map_leaves
from pathkernel.core.errors import PathKernelError

Columns = list[list[str]]
"""The names in each data frame of a batch."""


def columns_of(batch: Batch) -> Columns:
    return [list(map(str, leaf.columns)) for leaf in leaves(batch) if isinstance(leaf, pd.DataFrame)]


def with_columns(batch: Batch, fitted: Columns) -> Batch:
    """``batch`` with each frame's columns chosen and ordered as they were in fitting. Arrays go by position."""

    def arranged(leaf: Any) -> Any:
        if not isinstance(leaf, pd.DataFrame):
            return leaf
        (names,) = columns_of(leaf)
        if names in fitted:
            return leaf
        for wanted in sorted(fitted, key=len, reverse=True):
            if all(names.count(name) == wanted.count(name) == 1 for name in wanted):
                return leaf.iloc[:, list(map(names.index, wanted))]
        if _are_positions(names) or all(map(_are_positions, fitted)):
            return leaf
        raise PathKernelError(
            f"The data frame has the columns {names}, but fitting had {' and '.join(map(str, fitted))}. Give each of "
            "those once, under its name."
        )

    return map_leaves(arranged, batch) if fitted else batch


def check_same_columns(a: Batch, b: Batch) -> None:
    """A kernel cannot tell which of two orders its model takes."""
    ours, theirs = sorted(columns_of(a)), sorted(columns_of(b))
    for one, other in zip(ours, theirs, strict=False):
        unnamed = (_are_positions(one) or _are_positions(other)) and set(one) != set(other)
        if one != other and not unnamed:
            raise PathKernelError(
                f"One data frame has the columns {one}, and the other {other}. Give both the same columns, in the "
                "order that the model takes them."
            )


def _are_positions(names: list[str]) -> bool:
    """Those of a frame that was made from an array."""
    return names == list(map(str, range(len(names))))
