"""Sees mixup and CutMix in a batch, finds each row's partner, and rebuilds the batch without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.batches import Batch, map_leaves
from pathkernel.core.rows import Column

_COMPARED = 256  # values of a long row
_ROUNDING = 1e-4  # relative to the largest value


@dataclass(frozen=True)
class Mixing:
    partners: list[int] | None  # for each row, the row that was mixed into it. None if that is unknown
    shares: list[float] | None  # how much of each row is its own
    unmixed: Batch  # None if it cannot be rebuilt


UNKNOWN = Mixing(None, None, None)


def find_mixing(sources: Sequence[np.ndarray], batch: Batch, columns: Sequence[Column]) -> Mixing | None:
    """None for a batch whose rows each come from one example.

    ``sources`` are the examples' fields, ``(examples, width)``, and ``columns`` are those of ``batch``.
    """
    if not sources or len(sources[0]) < 2:
        return None
    inputs = max(sources, key=lambda source: source.shape[1])
    alike = [column for column in columns if column.values.shape == inputs.shape]
    if inputs.shape[1] < 2 or any(np.array_equal(column.values, inputs) for column in alike):
        return None
    labels = _unmixed_labels(sources, columns)
    for column in alike:
        for plain in _candidates(inputs, column, rescale=bool(labels)):
            found = _partners(plain, column.values, trusting=bool(labels))
            if found is None:
                continue
            partners, shares = found
            if min(shares) == 1:
                return None
            replacements = _unmixed_targets(sources, columns, partners) | labels | {id(column.leaf): plain}
            return Mixing(partners, shares, _replaced(batch, replacements))
    return UNKNOWN if labels and inputs.shape[1] > 2 and _is_numeric_input(inputs) else None


def _is_numeric_input(inputs: np.ndarray) -> bool:
    return inputs.dtype.kind == "f" or inputs.dtype == np.uint8


def _candidates(inputs: np.ndarray, column: Column, *, rescale: bool) -> list[np.ndarray]:
    """What the inputs may have been when they were mixed: as they came, or normalised by channel."""
    if not rescale or column.values.dtype.kind != "f":
        return [inputs]
    # Mixing with a permutation of the batch keeps its mean, so the means give the map.
    channels = column.leaf.shape[1] if column.leaf.ndim == 4 else 1
    before = inputs.mean(0, dtype=np.float64).reshape(channels, -1)
    after = column.values.mean(0, dtype=np.float64).reshape(channels, -1)
    centred = before - before.mean(1, keepdims=True)
    slope = (centred * after).sum(1, keepdims=True) / np.maximum(np.square(centred).sum(1, keepdims=True), 1e-30)
    shift = (after - slope * before).mean(1, keepdims=True)
    dtype = column.values.dtype
    scaled = inputs.reshape(len(inputs), channels, -1) * slope.astype(dtype) + shift.astype(dtype)
    return [inputs, scaled.reshape(inputs.shape)]


def _partners(plain: np.ndarray, mixed: np.ndarray, *, trusting: bool) -> tuple[list[int], list[float]] | None:
    """Each row's partner and its own share, if every row lies between itself and another, or is patched from one."""
    epsilon = np.finfo(mixed.dtype).eps if mixed.dtype.kind == "f" else 0.0
    tolerance = max(_ROUNDING, 4 * float(epsilon)) * float(np.abs(mixed[0], dtype=np.float64).max())
    partners, shares = list(range(len(plain))), [1.0] * len(plain)
    touched, changes = None, 0
    for row in range(len(plain)):
        changed = np.abs(np.subtract(mixed[row], plain[row], dtype=np.float32)) > tolerance
        if not changed.any():
            continue
        changes += int(changed.sum())
        errors, amounts = _fits(plain, mixed, row, _spread(changed))
        fitting = np.flatnonzero(errors <= 2 * tolerance)
        if not len(fitting):
            return None
        if len(fitting) > 1:  # a plain patch could be from many rows, but all rows were patched in one place
            if touched is None:
                touched = _spread((np.abs(np.subtract(mixed, plain, dtype=np.float32)) > tolerance).any(0))
            errors = _fits(plain, mixed, row, touched)[0]
            fitting = fitting[errors[fitting] <= errors[fitting].min() * 1.01]
        partner = _likeliest(fitting, row, len(plain))
        partners[row] = partner
        shares[row] = _share(plain[row], plain[partner], changed, float(amounts[partner]), tolerance)
    others = [partner for row, partner in enumerate(partners) if partner != row]
    # Erasing can look like patching from a blank row, and one or two values fit by chance.
    is_convincing = len(set(others)) >= max(2, 0.9 * len(others)) and changes >= 3 * len(others)
    return (partners, shares) if trusting or is_convincing or not others else None


def _spread(mask: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(mask)
    return positions[:: 1 + len(positions) // _COMPARED]


def _fits(plain: np.ndarray, mixed: np.ndarray, row: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each possible partner, the largest error of the best blend with it, and how much of it that takes."""
    own = plain[row, positions].astype(np.float64)
    change = mixed[row, positions] - own
    directions = plain[:, positions] - own
    amounts = (directions @ change / np.maximum(np.square(directions).sum(1), 1e-300)).clip(0, 1)
    return np.abs(change - amounts[:, None] * directions).max(1), amounts


def _likeliest(fitting: np.ndarray, row: int, size: int) -> int:
    """Libraries pair a batch with its reverse, or with itself rolled by one."""
    for usual in (size - 1 - row, (row - 1) % size):
        if usual in fitting:
            return usual
    return int(fitting[0])


def _share(own: np.ndarray, partner: np.ndarray, changed: np.ndarray, amount: float, tolerance: float) -> float:
    if amount < 0.999:
        return 1 - amount
    differing = np.abs(np.subtract(partner, own, dtype=np.float32)) > tolerance
    return max(0.0, 1 - float(changed.sum() / max(1, differing.sum())))


def _unmixed_labels(sources: Sequence[np.ndarray], columns: Sequence[Column]) -> dict[int, np.ndarray]:
    """For each leaf that states a second class for some rows, by its id, the values that state each row's own."""
    found = {}
    for source in sources:
        if source.shape[1] != 1 or source.dtype.kind not in "iu":
            continue
        is_kept = any(np.array_equal(column.values, source) for column in columns)
        for column in columns:
            values = column.values
            if any(np.array_equal(values, other) for other in sources):
                continue
            if is_kept and values.shape == source.shape and np.array_equal(np.sort(values, 0), np.sort(source, 0)):
                found[id(column.leaf)] = source
            elif values.dtype.kind == "f" and source.min() >= 0 and values.shape[1] > max(1, source.max()):
                own = _own_classes(values, source[:, 0])
                if own is not None:
                    found[id(column.leaf)] = own
    return found


def _own_classes(soft: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """One-hot labels with the smoothing of ``soft``, if that is a blend of two such in each row and differs."""
    if not np.allclose(soft.sum(1, dtype=np.float64), 1, atol=1e-2):
        return None
    classes = soft.shape[1]
    floor = soft.min() if classes > 2 else 0.0
    own = np.full_like(soft, floor)
    own[np.arange(len(labels)), labels] = 1 - (classes - 1) * floor
    others = (soft - own > _ROUNDING).sum(1)
    if others.max() != 1 or (classes == 2 and (soft.argmax(1) == labels).all() and np.ptp(soft.max(1)) < _ROUNDING):
        return None
    return own


def _unmixed_targets(
    sources: Sequence[np.ndarray], columns: Sequence[Column], partners: list[int]
) -> dict[int, np.ndarray]:
    """The leaves whose every value lies between a field's own and the partner's, such as blended real targets."""
    found = {}
    for column in columns:
        alike = [source for source in sources if source.shape == column.values.shape and source.dtype != bool]
        if any(np.array_equal(column.values, source) for source in alike):
            continue
        for source in alike:
            slack = _ROUNDING * np.abs(source).max()
            low, high = np.minimum(source, source[partners]), np.maximum(source, source[partners])
            if ((low - slack <= column.values) & (column.values <= high + slack)).all():
                found[id(column.leaf)] = source
    return found


def _replaced(batch: Batch, replacements: dict[int, np.ndarray]) -> Batch:
    def replace(leaf: Any) -> Any:
        if id(leaf) not in replacements:
            return leaf
        values = replacements[id(leaf)]
        if isinstance(leaf, Tensor):
            return torch.tensor(values).to(leaf).reshape(leaf.shape)
        return values.astype(leaf.dtype).reshape(leaf.shape) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(replace, batch)
