"""Reads the group of each training example from whatever a user passes to ``by_group``."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.examples import ExampleSource
from pathkernel.core.ids import Id

Grouping = Sequence[Hashable] | Mapping[Id, Hashable] | Callable[[Id], Hashable] | Tensor | np.ndarray | pd.Series


def groups_of(examples: ExampleSource, groups: Any) -> list[Hashable]:
    """One group for each of the ids."""
    if callable(groups):
        return [_plain(groups(id_)) for id_ in examples.ids]
    by_id = _by_id(examples, groups)
    for id_ in examples.ids:
        if id_ not in by_id:
            raise PathKernelError(f"There is no group for the example {id_!r}. Give one for each of the ids.")
    size = examples.dataset_size
    if size is not None and len(by_id) not in (len(examples.ids), size):
        raise PathKernelError(
            f"There are {len(by_id)} groups, but the ids are positions in a dataset of {size} examples. Give one for "
            "each of those. After random_split or Subset, that is groups[subset.indices]."
        )
    return [_plain(by_id[id_]) for id_ in examples.ids]


def _by_id(examples: ExampleSource, groups: Any) -> Mapping[Any, Any]:
    ids = examples.ids
    if isinstance(groups, pd.DataFrame):
        raise PathKernelError("The groups are a whole table. Pass one of its columns.")
    if isinstance(groups, pd.Series):
        could_be_positions = groups.index.name != "id" and isinstance(ids[-1], int) and ids[-1] < len(groups)
        if could_be_positions and not groups.index.equals(pd.RangeIndex(len(groups))):
            raise PathKernelError(
                "This Series could be read by its index or by position. Pass groups.to_numpy() if ids are positions "
                "in it, or groups.to_dict() if they are its index."
            )
        return groups.to_dict()
    if isinstance(groups, Mapping):
        return groups
    listed = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if len(listed) == len(ids):
        return dict(zip(ids, listed, strict=True))
    return dict(enumerate(listed))


def _plain(group: Any) -> Hashable:
    """Tensors compare by identity, so each would be a group of its own."""
    if isinstance(group, Tensor | np.ndarray):
        group = group.tolist()
    if isinstance(group, list) and len(group) == 1:
        return _plain(group[0])
    if isinstance(group, list | tuple):
        return tuple(map(_plain, group))
    return group
