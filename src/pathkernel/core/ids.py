"""The ids that name training examples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pathkernel.core.errors import PathKernelError

Id = int | str


_ID_KINDS: tuple[set[type], ...] = {int}, {str}, set()


def as_ids(ids: Any) -> list[Id]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    iterates_over_keys = isinstance(values, Mapping) or hasattr(values, "columns")
    if isinstance(values, Iterable) and not isinstance(values, str) and not iterates_over_keys:
        values = list(values)
        if (kinds := set(map(type, values))) not in _ID_KINDS:
            values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
            values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
            kinds = set(map(type, values))
        if kinds in _ID_KINDS:
            return values
        if kinds == {bool}:
            raise PathKernelError("ids cannot be a mask. Give the ids that it selects, such as mask.nonzero()[:, 0].")
    raise PathKernelError(f"ids must be a list, all integers or all strings, such as [3]. Got {ids!r:.80}.")


def selected_ids(selection: Any, ids: Sequence[Id]) -> list[Id]:
    """The examples among a run's ``ids`` that a user means by a list, or by a selection from a result's table."""
    if getattr(getattr(selection, "index", None), "name", None) == "id":
        return _from_indexed_table(selection, ids)
    if "id" in getattr(selection, "columns", ()):
        return as_ids(selection["id"])
    chosen = as_ids(selection)
    repeats = len(set(chosen)) < len(chosen)
    if repeats and (set(chosen) <= {0, 1} or len(chosen) == len(ids)):
        raise PathKernelError(
            f"These {len(chosen)} values look like a mask or like labels, not like ids. Give the ids themselves, such "
            "as [id for id, chosen in zip(run.ids, mask) if chosen]."
        )
    return chosen


def _from_indexed_table(table: Any, ids: Sequence[Id]) -> list[Id]:
    """A Series or DataFrame such as ``audit.flagged`` or ``effects.to_frame().nsmallest(10, 0)``."""
    kind = table.dtype.kind if table.ndim == 1 else None
    if kind == "b":
        return as_ids(table.index[table.to_numpy(bool)])
    if kind not in (None, "f") or len(table) == len(ids) > 1:
        raise PathKernelError(
            "It is not clear which examples this table stands for. Select its rows, and pass their `.index`."
        )
    return as_ids(table.index)
