"""Notices what a loop does to gradients, buffers and optimizers between the calls that the recorder sees."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core import torch_private
from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, norms
from pathkernel.store.events import Clear, Scale

_ROUNDING = 1e-5


def _marks(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Change with any write that autograd knows of, and when a tensor is replaced."""
    return [(id(tensor), torch_private.version(tensor)) for tensor in tensors]


class GradientChanges:
    def __init__(self, flat: FlatModel) -> None:
        self._flat = flat
        self.norms: dict[int, float] = {}
        self._marks: dict[int, tuple[int, int]] = {}
        self.accept()

    def accept(self) -> bool:
        """Takes the gradients as they are now as accounted for. Returns whether any had been written to."""
        everything = enumerate([parameter.grad for parameter in self._flat.tensors])
        present = {index: gradient for index, gradient in everything if gradient is not None}
        earlier, gradients = self._marks, list(present.values())
        self.norms = dict(zip(present, norms(gradients), strict=True))
        self._marks = dict(zip(present, _marks(gradients), strict=True))
        return self._marks != earlier

    def changes(self, owners: Sequence[Sequence[int]]) -> list[Clear | Scale]:
        """What happened since ``accept``. ``owners`` has each optimizer's parameters."""
        before, marks = self.norms, self._marks
        if not self.accept() and self.norms == before:
            return []
        if not self.norms:
            return [Clear(tuple(before), to_none=True)]
        gone = tuple(index for index in before if index not in self.norms)
        events: list[Clear | Scale] = [Clear(gone, to_none=True)] if gone else []
        written = [index for index in self.norms if self._marks[index] != marks.get(index)]
        for index in written:
            if self.norms[index] != 0 or index not in before:
                raise self._edited(index)
        if written:
            events.append(Clear(tuple(written), to_none=False))
        kept = {index: norm for index, norm in before.items() if index in self.norms and index not in written}
        if any(norm != self.norms[index] for index, norm in kept.items()):
            events += self._rescalings(kept, owners)
        return events

    def _rescalings(self, before: dict[int, float], owners: Sequence[Sequence[int]]) -> Iterator[Clear | Scale]:
        """GradScaler multiplies all of an optimizer's gradients by one factor, and leaves their versions alone."""
        for owned in owners:
            indices = tuple(index for index in owned if index in before)
            known = {index: before.pop(index) for index in indices}
            usable = {index: norm for index, norm in known.items() if 0 < norm < math.inf}
            if not usable:
                continue
            largest = max(usable, key=usable.__getitem__)
            factor = _tidy(self.norms[largest] / usable[largest])
            for index, norm in usable.items():
                if not abs(self.norms[index] - factor * norm) <= _ROUNDING * factor * usable[largest]:
                    raise self._edited(index)
            if factor != 1:
                yield Scale(indices, factor) if factor else Clear(indices, to_none=False)

    def _edited(self, index: int) -> RecordingError:
        return RecordingError(
            f"The gradient of {self._flat.names[index]} was edited by hand, or by a backward pass that did not go "
            "through rec.loss. Clip by norm, scale the loss instead of the gradients, and "
            "put other terms in the loss or in `regularizer=`."
        )


def _tidy(ratio: float) -> float:
    """The inverse of a round loss scale, where ``ratio`` is that to within rounding."""
    if not 0 < ratio < math.inf:
        return ratio
    mantissa, exponent = math.frexp(1 / ratio)
    rounded = 1 / math.ldexp(round(mantissa * 2**12), exponent - 12)
    return rounded if math.isclose(rounded, ratio, rel_tol=_ROUNDING) else ratio


class OptimizerState:
    """Notices a state that is cleared or rewritten between steps, by one parameter's and the number of them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.accept()

    def accept(self) -> None:
        self._count, self._tensors = len(self._optimizer.state), self._first_tensors()
        self._versions = list(map(torch_private.version, self._tensors))

    def check(self) -> None:
        """A state that was saved and loaded again has other tensors with the same values."""
        now = self._first_tensors()
        is_kept = len(self._optimizer.state) >= self._count and len(now) == len(self._tensors)
        is_kept = is_kept and list(map(torch_private.version, self._tensors)) == self._versions
        if not is_kept or not all(
            old is new or torch.equal(old, new.to(old)) for old, new in zip(self._tensors, now, strict=True)
        ):
            raise RecordingError(
                "The optimizer's state was cleared or replaced between steps. For a restart, pass a new optimizer "
                "for each phase to pk.record, all in one list."
            )

    def _first_tensors(self) -> list[Tensor]:
        held: Any = next(iter(self._optimizer.state.values()), {})
        return [value for value in held.values() if isinstance(value, Tensor)] if isinstance(held, dict) else []


class Fingerprint:
    """Whether some tensors still hold the values that they had."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._marks = _marks(tensors)
        self.norms = norms([tensor for tensor in tensors if tensor.is_floating_point()])

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Version counters miss writes through ``.data`` and BatchNorm's, and norms miss those to integers."""
        return _marks(tensors) == self._marks and _comparable(Fingerprint(tensors).norms) == _comparable(self.norms)


def _comparable(values: list[float]) -> list[Any]:
    return [None if math.isnan(value) else value for value in values]
