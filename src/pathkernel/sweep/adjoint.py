"""An adjoint for each query, ``(Q, *shape)``, whose passes over memory are most of a sweep's time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pathkernel.core.memory import accumulated

_SMALLEST_SCALE = 1e-4


@dataclass
class Scaled:
    """``scale * values``. Multiplying by a number, as momentum does at each step, then touches no memory."""

    values: Tensor
    scale: float = 1.0

    def multiply(self, factor: Tensor | float) -> None:
        if isinstance(factor, Tensor):
            self.values.mul_(factor)
            return
        self.scale *= factor
        if not _SMALLEST_SCALE <= abs(self.scale) <= 1 / _SMALLEST_SCALE:
            self.values.mul_(self.scale)
            self.scale = 1.0
            # Sums that only decay would reach the denormal numbers, where arithmetic is many times slower.
            torch.hardshrink(self.values, torch.finfo(self.values.dtype).tiny ** 0.75, out=self.values)

    def add(self, other: "Scaled", coefficient: Tensor | float = 1.0, alpha: float = 1.0) -> None:
        """``self += alpha * coefficient * other``."""
        alpha *= other.scale / self.scale
        if alpha and isinstance(coefficient, Tensor):
            self.values.addcmul_(other.values, coefficient, value=alpha)
        elif alpha:
            self.values.add_(other.values, alpha=alpha * float(coefficient))

    def dot(self, tensor: Tensor) -> Tensor:
        """``(Q,)`` products."""
        rows = self.values.reshape(len(self.values), -1)
        return accumulated(rows @ tensor.to_dense().to(rows).flatten()) * self.scale

    def __getitem__(self, rows: slice) -> "Scaled":
        return Scaled(self.values[rows], self.scale)

    def times(self, factor: float) -> "Scaled":
        """Shares the values."""
        return Scaled(self.values, self.scale * factor)

    def in_units_of(self, scale: float) -> Tensor:
        """``self / scale``, without a copy where that is the values."""
        return self.values if scale == self.scale else self.values * (self.scale / scale)

    def tensor(self) -> Tensor:
        """A copy."""
        return self.values * self.scale
