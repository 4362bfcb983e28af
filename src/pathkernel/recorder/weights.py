"""Notices weights that a loop changes outside ``optimizer.step()``, and works out what it did to them."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from pathkernel.core import torch_private
from pathkernel.core.memory import bytes_in
from pathkernel.core.models import FlatModel, norms
from pathkernel.replay.edits import BLENDS
from pathkernel.store.events import Edit

Bounds = tuple[float | None, float | None]
Blend = tuple[str, float, str]


class WeightChanges:
    """Knows each parameter's norm as the recorded events leave it. Writes through ``.data`` show in nothing else.

    In the first steps, and for good once there has been an edit, it also keeps copies to compare with.
    """

    def __init__(self, flat: FlatModel, owned: Collection[int]) -> None:
        self._flat = flat
        self._floating = [index for index, tensor in enumerate(flat.tensors) if tensor.is_floating_point()]
        self.norms = dict.fromkeys(range(len(flat.tensors)), 0.0)
        self.copies: dict[int, Tensor] = {}
        self.has_edits = False
        self._versions: dict[int, int] = {}
        self._bounds: dict[int, Bounds] = {}
        self._blends: dict[int, Blend] = {}
        self._checked: list[int] = []
        self._owned = set(owned)
        self._unbounded: set[int] = set()  # parameters that have been seen beyond the bound of others
        self.set_owned(owned)
        self.copies = {index: flat.tensors[index].detach().clone() for index in self._checked}
        self.accept(self._floating)

    def set_owned(self, owned: Collection[int]) -> None:
        """Reading a large frozen model at each step would cost too much. Its version counters are read instead."""
        checked = {*owned, *self._checked}
        others = [index for index in self._floating if index not in checked]
        if self._bytes(others) <= 2 * self._bytes(checked):
            checked.update(others)
        self._checked = sorted(checked)
        self._versions = {index: self._version(index) for index in others if index not in checked}

    def accept(self, indices: Sequence[int]) -> None:
        """Takes these parameters' values as accounted for."""
        self.norms.update(zip(indices, norms([self._flat.tensors[index] for index in indices]), strict=True))
        copied = [index for index in indices if index in self.copies] if self.copies else []
        if copied:
            with torch.no_grad():
                torch_private.copy_each([self.copies[i] for i in copied], [self._flat.tensors[i] for i in copied])

    def drop_copies(self) -> None:
        if not self.has_edits:
            self.copies = {}

    def changed(self, *, thorough: bool = False) -> list[int]:
        """The parameters that differ from their accepted values. ``thorough`` reads the large frozen ones too."""
        touched = [index for index, version in self._versions.items() if thorough or self._version(index) != version]
        self._versions.update({index: self._version(index) for index in touched})
        indices = self._checked + touched
        now = norms([self._flat.tensors[index] for index in indices])
        if not self.copies and now == [self.norms[index] for index in indices]:
            return []
        return [index for index, norm in zip(indices, now, strict=True) if self._differs(index, norm)]

    def edit(self, changed: list[int], *, may_overwrite: bool) -> Edit | None:
        """What was done to the ``changed`` parameters, which are then accepted.

        None if nothing was, or if it takes their whole values to say and ``may_overwrite`` is false.
        """
        names = self._flat.names
        clamps: dict[str, Bounds] = {}
        blends: dict[str, Blend] = {}
        values: dict[str, Tensor] = {}
        for index in sorted({*changed, *self._bounds}):
            bounds = self._as_clamp(index, has_changed=index in changed)
            if bounds is not None:
                clamps[names[index]] = bounds
                continue
            self._bounds.pop(index, None)
            blend = self._as_blend(index, changed) if index in changed else None
            if blend is not None:
                blends[names[index]] = self._blends[index] = blend
            elif index in changed:
                values[names[index]] = self._flat.tensors[index].detach().clone()
        if not (clamps or blends or values) or (values and not may_overwrite):
            return None
        self._bounds = {self._flat.names.index(name): bounds for name, bounds in clamps.items()}
        clamps = self._with_implied(clamps, untouched=blends.keys() | values.keys())
        self._accept_edit(changed)
        return Edit(clamps, blends, values, math.hypot(*self.norms.values()))

    def _with_implied(self, clamps: dict[str, Bounds], untouched: Collection[str]) -> dict[str, Bounds]:
        """Loops clamp many parameters to ±b, and only some reach it. All that have stayed within it are taken to be."""
        limits = {abs(bound) for bounds in clamps.values() for bound in bounds if bound is not None}
        if len(limits) != 1:
            return clamps
        limit, implied = limits.pop(), dict(clamps)
        for index in sorted(self._owned - self._unbounded):
            name, tensor = self._flat.names[index], self._flat.tensors[index]
            if name not in untouched and float(tensor.detach().abs().max()) <= limit and limit:
                implied[name] = -limit, limit
            else:
                self._unbounded.add(index)
        return implied

    def _accept_edit(self, changed: list[int]) -> None:
        self.has_edits = True
        if not set(changed) <= set(self._checked):
            self.set_owned(changed)
        for index in self._checked:
            if index not in self.copies:
                self.copies[index] = self._flat.tensors[index].detach().clone()
        self.accept(changed)

    def _differs(self, index: int, norm: float) -> bool:
        if math.isnan(norm):
            return not math.isnan(self.norms[index])
        if norm != self.norms[index]:
            return True
        return index in self.copies and not torch.equal(self.copies[index], self._flat.tensors[index])

    def _as_clamp(self, index: int, *, has_changed: bool) -> Bounds | None:
        """Bounds are remembered through the steps in which no weight reaches them, since a retraining's may."""
        new, old = self._flat.tensors[index].detach(), self.copies.get(index)
        least, most = float(new.min()), float(new.max())
        if old is None:  # the first edit, long after the start: people clamp to round numbers
            low, high = (bound if _is_round(bound, new.dtype) else None for bound in (least, most))
            is_clamp = (low, high) != (None, None) and least < most and norms([new])[0] < self.norms[index]
            return (low, high) if is_clamp and _is_nearly(norms([new])[0], self.norms[index]) else None
        low, high = self._bounds.get(index, (None, None))
        if has_changed:
            low = least if bool((old < new).any()) else low
            high = most if bool((old > new).any()) else high
        if least == most and new.numel() > 1 and not torch.equal(old.sign(), new.sign()):
            return None  # filled with one value
        return (low, high) if torch.equal(old.clamp(low, high), new) else None

    def _as_blend(self, index: int, changed: list[int]) -> Blend | None:
        """As a target network follows the one that is trained."""
        new, old = self._flat.tensors[index].detach(), self.copies.get(index)
        nearest = None
        for source, rate, formula in self._possible_blends(index, changed):
            found = BLENDS[formula](new if old is None else old, self._flat.parameters[source].detach(), rate)
            if torch.equal(found, new):
                return source, rate, formula
            if old is not None and is_rounding(found - new, new, new - old):
                nearest = nearest or (source, rate, formula)
        return nearest

    def _possible_blends(self, index: int, changed: list[int]) -> Iterator[Blend]:
        if index in self._blends:
            yield self._blends[index]
        new, old = self._flat.tensors[index].detach(), self.copies.get(index)
        for other, source in enumerate(self._flat.tensors):
            if other in changed or source.shape != new.shape or source.dtype != new.dtype:
                continue
            name = self._flat.names[other]
            yield name, 1.0, "copy"
            if old is None:
                continue
            rate = best_multiple([source.detach() - old], [new - old])
            if 0 < rate < 1 and is_rounding(old.lerp(source.detach(), rate) - new, new, new - old):
                for rounded in roundings(rate):
                    yield from ((name, rounded, formula) for formula in ("lerp", "products", "add"))

    def _bytes(self, indices: Collection[int]) -> int:
        return bytes_in(self._flat.tensors[index] for index in indices)

    def _version(self, index: int) -> int:
        return torch_private.version(self._flat.tensors[index])


def best_multiple(directions: Sequence[Tensor], changes: Sequence[Tensor]) -> float:
    """The factor that takes ``directions`` closest to ``changes``. NaN if they are all zero."""
    pairs = [(one.cpu().double(), other.cpu().double()) for one, other in zip(directions, changes, strict=True)]
    along = sum(float((direction * change).sum()) for direction, change in pairs)
    length = sum(float(direction.square().sum()) for direction, _ in pairs)
    return along / length if length else math.nan


def roundings(value: float) -> list[float]:
    """The numbers that a person may have typed for ``value``, the shortest first, and at last ``value`` itself."""
    return list(dict.fromkeys([*(float(f"{value:.{digits}g}") for digits in range(1, 10)), value]))


def is_rounding(error: Tensor, values: Tensor, change: Tensor) -> bool:
    """Whether ``error`` is within the rounding of ``values``, after an operation that moved them by ``change``."""
    eps = torch.finfo(values.dtype).eps
    return bool(error.norm() <= 2 * eps * (values.norm() + change.norm()))


def _is_round(value: float, dtype: torch.dtype) -> bool:
    return float(torch.tensor(float(f"{value:.3g}"), dtype=dtype)) == value and torch.finfo(dtype).bits >= 32


def _is_nearly(one: float, other: float) -> bool:
    """A clamp that has only just begun to bind moves few weights, and those by one step."""
    return math.isclose(one, other, rel_tol=0.05)
