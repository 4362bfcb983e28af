"""Small subspaces that a query's gradient cannot leave, however the weights move.

Sums of such gradients are kept as coordinates, which are far fewer than the parameter's elements. See
docs/method.md, "Gradients that stay in a subspace".
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.gradients.factors import Gradient, Lookup, Metric, Outer
from pathkernel.gradients.matmul import inner_products

_ROUNDING = 32  # in units of the dtype's epsilon


class Subspace(ABC):
    """For each of Q queries, a subspace of one parameter, with orthonormal coordinates ``(Q, *coordinate_shape)``."""

    @staticmethod
    def around(gradient: Gradient | None) -> "Subspace | None":
        """Where these gradients would stay if the layer's input did not change."""
        if isinstance(gradient, Lookup):
            return Rows.used_by(gradient)
        if isinstance(gradient, Outer) and gradient.rank == 1:
            units = F.normalize(gradient.right[:, 0], dim=1, eps=1e-30)
            return Span(units, gradient.right, gradient.shape)
        return None

    @property
    @abstractmethod
    def coordinate_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def take(self, rows: Tensor) -> "Subspace":
        """Those queries' subspaces."""

    @abstractmethod
    def gradient(self, coordinates: Tensor) -> Gradient: ...

    @abstractmethod
    def project(self, tensor: Tensor) -> Tensor:
        """Each query's coordinates of one tensor in the parameter's shape."""

    @abstractmethod
    def restrict(self, factor: Metric) -> Metric:
        """What an elementwise factor does to the coordinates."""

    def coordinates(self, gradient: Gradient) -> tuple[Tensor, Tensor]:
        """Of each query's own gradient; and whether any of them lies outside."""
        dense = gradient.dense()
        found = self._project_each(dense)
        return found, _differ(dense, self.gradient(found).dense())

    def products(self, coordinates: Tensor, gradient: Gradient) -> Tensor:
        """With B other gradients, ``(Q, B)``."""
        return self.gradient(coordinates).dot(gradient.dense()).T

    @abstractmethod
    def _project_each(self, dense: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Span(Subspace):
    """The matrices ``a ⊗ x``, for a linear layer whose input ``x`` is data, or comes from frozen layers."""

    units: Tensor  # (Q, n)
    inputs: Tensor  # (Q, 1, n)
    shape: torch.Size

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return (self.shape.numel() // self.units.shape[1],)

    def take(self, rows: Tensor) -> "Span":
        return Span(self.units[rows], self.inputs[rows], self.shape)

    def gradient(self, coordinates: Tensor) -> Gradient:
        return Outer(coordinates[:, None], self.units[:, None], self.shape)

    def project(self, tensor: Tensor) -> Tensor:
        return inner_products(self.units, tensor.reshape(-1, self.units.shape[1]).to(self.units.dtype))

    def restrict(self, factor: Metric) -> Metric:
        assert not isinstance(factor, Tensor), "only a number keeps this subspace"
        return factor

    def coordinates(self, gradient: Gradient) -> tuple[Tensor, Tensor]:
        if not isinstance(gradient, Outer) or gradient.right.shape != self.inputs.shape:
            return super().coordinates(gradient)
        lengths = torch.linalg.vecdot(gradient.right, self.units[:, None])
        return gradient.left[:, 0] * lengths, _differ(self.inputs, gradient.right)

    def products(self, coordinates: Tensor, gradient: Gradient) -> Tensor:
        if not isinstance(gradient, Outer):
            return super().products(coordinates, gradient)
        return self.gradient(coordinates).gram(gradient)

    def _project_each(self, dense: Tensor) -> Tensor:
        return (dense.reshape(len(dense), -1, self.units.shape[1]) @ self.units[..., None])[..., 0]


@dataclass(frozen=True)
class Rows(Subspace):
    """The rows of an embedding table that each query looks up."""

    indices: Tensor  # (Q, T), as looked up
    slots: Tensor  # (Q, T): which of the query's distinct rows each of those is
    rows: Tensor  # (Q, U): the distinct rows, filled up with zeros
    real: Tensor  # (Q, U, 1): false for that filling
    places: Tensor  # each table row's number among the `count` that any query uses, or else `count`
    count: int
    shape: torch.Size

    @staticmethod
    def used_by(gradient: Lookup) -> "Rows":
        indices = gradient.indices.long()
        ordered, order = indices.sort(1)
        ranks = ordered.diff(dim=1, prepend=ordered[:, :1]).ne(0).cumsum(1)
        slots = torch.empty_like(ranks).scatter_(1, order, ranks)
        rows = indices.new_zeros(len(indices), int(ranks.max()) + 1).scatter_(1, slots, indices)
        real = torch.arange(rows.shape[1], device=rows.device) <= ranks[:, -1:]
        used = indices.unique()
        places = indices.new_full(gradient.shape[:1], len(used))
        places[used] = torch.arange(len(used), device=used.device)
        return Rows(indices, slots, rows, real[..., None], places, len(used), gradient.shape)

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return self.rows.shape[1], self.shape[1]

    def take(self, rows: Tensor) -> "Rows":
        return replace(
            self, indices=self.indices[rows], slots=self.slots[rows], rows=self.rows[rows], real=self.real[rows]
        )

    def gradient(self, coordinates: Tensor) -> Gradient:
        return Lookup(self.rows, coordinates, self.shape)

    def project(self, tensor: Tensor) -> Tensor:
        return F.embedding(self.rows, tensor) * self.real

    def restrict(self, factor: Metric) -> Metric:
        return F.embedding(self.rows, factor.expand(self.shape)) if isinstance(factor, Tensor) else factor

    def coordinates(self, gradient: Gradient) -> tuple[Tensor, Tensor]:
        if not isinstance(gradient, Lookup) or gradient.indices.shape != self.indices.shape:
            return super().coordinates(gradient)
        found = Lookup(self.slots, gradient.values, torch.Size(self.coordinate_shape)).dense()
        return found, gradient.indices.ne(self.indices).any()

    def products(self, coordinates: Tensor, gradient: Gradient) -> Tensor:
        if not isinstance(gradient, Lookup):
            return super().products(coordinates, gradient)
        shape = torch.Size((self.count + 1, self.shape[1]))
        own = Lookup(self.places[self.rows], coordinates, shape)
        other = Lookup(self.places[gradient.indices], gradient.values, shape)
        if len(coordinates) <= len(gradient.values):  # the smaller side is formed
            return other.dot(own.dense())
        return own.dot(other.dense()).T

    def _project_each(self, dense: Tensor) -> Tensor:
        return dense.take_along_dim(self.rows[..., None], 1) * self.real


def _differ(one: Tensor, other: Tensor) -> Tensor:
    """Whether any query's part differs by more than rounding."""
    gaps = torch.linalg.vector_norm((one - other).flatten(1), dim=1)
    sizes = torch.linalg.vector_norm(one.flatten(1), dim=1)
    return (gaps > _ROUNDING * torch.finfo(one.dtype).eps * sizes).any()
