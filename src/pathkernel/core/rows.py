"""Tells by their content which example each row of a batch holds, after code that may have reordered them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data import default_collate

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, is_column, map_leaves

Source = np.ndarray | list[np.ndarray]
"""One field of the examples: a flat array for each. They may differ in length."""
Places = list[set[int]]
"""For each example, the rows that may hold it."""
_COMPARED = 512  # values of a long row


@dataclass(frozen=True)
class Column:
    leaf: Any
    values: np.ndarray  # (examples, width)


@dataclass(frozen=True)
class Match:
    order: list[int] | None  # the example in each row. None if rows were moved and it is unknown where
    evidence: int  # how many values of each example were found in the batch
    is_certain: Callable[[], bool]  # false where nothing tells all rows apart, and they are taken to be in place


def columns_of(batch: Batch, size: int) -> list[Column]:
    """The leaves that have something for each of ``size`` examples, on their first or their second axis."""
    found = []
    for leaf in _leaves(batch):
        values = _as_array(pad_packed_sequence(leaf, batch_first=True)[0] if _is_packed(leaf) else leaf)
        if values is None or not values.size:
            continue
        for axis in (0, 1):
            if values.shape[axis : axis + 1] == (size,):
                found.append(Column(leaf, values.swapaxes(0, axis).reshape(size, -1)))
                if values.ndim > 3:  # images are never time-first
                    break
    return found


def sources_of(samples: Sequence[Any]) -> list[Source]:
    """The fields of a dataset's samples."""
    fields = [[_as_array(leaf) for leaf in _leaves(sample, scalars_apart=True)] for sample in samples]
    if len(set(map(len, fields))) != 1:
        return []
    whole = (field for field in zip(*fields, strict=True) if all(values is not None for values in field))
    return [[values.reshape(-1) for values in field] for field in whole]


def match_rows(sources: Sequence[Source], columns: Sequence[Column], size: int) -> Match:
    """Finds the examples' fields among a batch's columns. They may have been padded, cut or cast."""
    kept: list[Callable[[], Places]] = []  # worked out only if they are needed
    moved: list[Places] = []
    kept_width = moved_width = 0
    for source in sources:
        same = next((column for column in columns if _is_same(source, column.values)), None)
        found = [] if same else [places for column in columns for places in _places(source, column.values)]
        in_place = [places for places in found if _allows_identity(places)]
        width = source.shape[1] if isinstance(source, np.ndarray) else max(map(len, source))
        if same or in_place:
            kept.append(partial(_own_places, same.values) if same else partial(list, in_place[0]))
            kept_width += width
        elif found:
            moved.append(found[0])
            moved_width += width
    identity = list(range(size))
    if not moved:
        return Match(identity, kept_width, lambda: _is_decisive(_intersect([each() for each in kept], size), sources))
    places = _intersect([each() for each in kept] + moved, size)
    order = _assign(places)
    if order is None and kept_width >= moved_width:  # a small field was shuffled for a purpose of its own
        return Match(identity, kept_width, lambda: True)
    certain = order is not None and _is_decisive(places, sources)
    return Match(order if certain else None, kept_width + moved_width, lambda: certain)


def collate_in_order(collate: Callable[[list[Any]], Batch], samples: Sequence[Any]) -> tuple[Batch, list[int] | None]:
    """The batch, and the sample that each of its rows holds. None if the rows were moved and it is unknown where."""
    if collate is default_collate:
        return collate(list(samples)), list(range(len(samples)))
    sources, spares = sources_of(samples), spare_copies(samples)
    batch = collate(list(samples))
    columns = columns_of(batch, len(samples))
    match = match_rows(sources, columns, len(samples))
    if not match.is_certain():
        match = match_collated_alone(collate, spares, sources, columns)
    return batch, match.order


def spare_copies(samples: Sequence[Any]) -> list[Any]:
    """Collate functions pop and replace the fields of their samples."""
    return [copy.copy(sample) if isinstance(sample, dict | list) else sample for sample in samples]


def match_collated_alone(
    collate: Callable[[list[Any]], Batch], samples: Sequence[Any], sources: Sequence[Source], columns: Sequence[Column]
) -> Match:
    """For samples that do not show in the batch as they are, such as texts that are tokenised."""
    try:
        with randomness.undisturbed(), randomness.own_generators_kept(collate):
            alone = sources_of([collate([sample]) for sample in copy.deepcopy(samples)])
    except Exception:  # a function that needs a whole batch
        alone = []
    return match_rows([*sources, *alone], columns, len(samples))


def _leaves(batch: Batch, *, scalars_apart: bool = False) -> list[Any]:
    found: list[Any] = []

    def is_leaf(value: Any) -> bool:
        is_record = scalars_apart and value is batch  # a sample such as (text, label)
        return _is_packed(value) or (is_column(value) and not (is_record and isinstance(value, tuple)))

    map_leaves(lambda leaf: found.append(leaf) or leaf, batch, is_leaf)  # type: ignore[func-returns-value]
    return found


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def _as_array(leaf: Any) -> np.ndarray | None:
    """Texts become numbers that differ where they do. None for what cannot be compared."""
    if isinstance(leaf, Tensor):
        if leaf.layout != torch.strided or leaf.is_nested:
            return None
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    if _is_packed(leaf):
        return _as_array(leaf.data)
    if isinstance(leaf, str):
        return np.array(hash(leaf))
    if isinstance(leaf, list | tuple) and leaf and isinstance(leaf[0], str):
        return np.array(list(map(hash, leaf)))
    if not isinstance(leaf, np.ndarray | np.generic | list | tuple | int | float):
        return None
    values = np.asarray(leaf)
    return values if values.dtype.kind in "biuf" else None


def _is_same(source: Source, column: np.ndarray) -> bool:
    if not isinstance(source, np.ndarray) or source.shape != column.shape:
        return False
    return np.array_equal(source[0], column[0]) and np.array_equal(source, column)


def _own_places(column: np.ndarray) -> Places:
    rows = column[:, :: column.shape[1] // _COMPARED | 1]
    return _find_at_start(rows, rows) or []


def _places(source: Source, column: np.ndarray) -> Iterator[Places]:
    """The ways in which ``column`` holds all of ``source``: whole, at the start of its rows, or at their end."""
    kinds = source[0].dtype.kind, column.dtype.kind
    if (kinds[0] == "f" and kinds[1] != "f") or (kinds[0] == "b") != (kinds[1] == "b"):
        return
    width = column.shape[1]
    lengths = {source.shape[1]} if isinstance(source, np.ndarray) else set(map(len, source))
    if lengths == {width}:
        stride = width // _COMPARED | 1
        ways = [(_each_part(source, slice(None, None, stride)), column[:, ::stride])]
    elif width > 1 and lengths != {1}:
        ways = [(source, column), (_each_part(source, slice(None, None, -1)), column[:, ::-1])]
    else:
        return
    for examples, rows in ways:
        places = _find_at_start(examples, rows)
        if places is None or _assign(places) is None:
            continue
        if width > 1 or _allows_identity(places) or not _is_relabelling(places, rows):
            yield places


def _each_part(source: Source, part: slice) -> Source:
    return source[:, part] if isinstance(source, np.ndarray) else [values[part] for values in source]


def _find_at_start(examples: Source, rows: np.ndarray) -> Places | None:
    first = examples[0][: rows.shape[1]].astype(rows.dtype)
    if not ((rows[:, : len(first)] == first) | (first != first)).all(1).any():  # most pairs end here
        return None
    tables: dict[int, dict[bytes, set[int]]] = {}
    places = []
    for example in examples:
        values = example[: rows.shape[1]].astype(rows.dtype)
        if len(values) not in tables:
            table = tables[len(values)] = defaultdict(set)
            for number, row in enumerate(rows[:, : len(values)]):
                table[row.tobytes()].add(number)
        holders = tables[len(values)].get(values.tobytes())
        if holders is None:
            return None
        places.append(holders)
    return places


def _is_relabelling(places: Places, rows: np.ndarray) -> bool:
    """Whether classes were renamed, as by ``1 - y``, which can look like a permutation."""
    renamed = {(min(holders), rows[example].tobytes()) for example, holders in enumerate(places)}
    classes = len({min(holders) for holders in places})
    return len(renamed) == classes and (classes < len(places) or classes < 4)


def _allows_identity(places: Places) -> bool:
    return all(example in rows for example, rows in enumerate(places))


def _intersect(evidence: Sequence[Places], size: int) -> Places:
    if not evidence:
        return [set(range(size))] * size
    return [set.intersection(*each) if len(each) > 1 else each[0] for each in zip(*evidence, strict=True)]


def _assign(places: Places) -> list[int] | None:
    """An example for each row. Those with the fewest places choose first."""
    order = [-1] * len(places)
    free: dict[int, Iterator[int]] = {}  # examples with the same places share one pass over them
    for example in sorted(range(len(places)), key=lambda number: len(places[number])):
        holders = places[example]
        if id(holders) not in free:
            free[id(holders)] = iter(sorted(holders))
        row = next((row for row in free[id(holders)] if order[row] < 0), None)
        if row is None:
            return None
        order[row] = example
    return order


def _is_decisive(places: Places, sources: Sequence[Source]) -> bool:
    """Whether all examples that could swap rows are copies of each other."""
    if not sources:
        return len(places) <= 1
    if all(len(rows) == 1 for rows in places):
        return True
    first_with: dict[frozenset[int], int] = {}
    for example, rows in enumerate(places):
        other = first_with.setdefault(frozenset(rows), example)
        if any(source[example].tobytes() != source[other].tobytes() for source in sources):
            return False
    return True
