"""The ids that name training examples."""

from collections.abc import Iterable
from typing import Any

from pathkernel.core.errors import PathKernelError

Id = int | str


_ID_KINDS: tuple[set[type], ...] = {int}, {str}, set()


def as_ids(ids: Any) -> list[Id]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, Iterable) and not isinstance(values, str):
        values = list(values)
        if (kinds := set(map(type, values))) not in _ID_KINDS:
            values = [value.item() if hasattr(value, "item") else value for value in values]
            kinds = set(map(type, values))
        if kinds in _ID_KINDS:
            return values
        if kinds == {bool}:
            raise PathKernelError("ids cannot be a mask. Give the ids that it selects, such as mask.nonzero()[:, 0].")
    raise PathKernelError(f"ids must be a list, all integers or all strings, such as [3]. Got {ids!r:.80}.")
