"""The gradients of B examples for one parameter, each kind held in the form that is cheapest to use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathkernel.core.memory import SHARED_CACHE, how_many
from pathkernel.gradients.matmul import add_inner_products, inner_products

Metric = Tensor | float
"""An elementwise weight in the parameter's shape, or one number for all elements."""
Group = Callable[[Tensor, int], Tensor]
"""``group(tensor, k)`` sorts the rows in the first k dimensions by example: ``(B, rows each, *other dimensions)``."""
_CACHED_ELEMENTS = SHARED_CACHE // 16  # formed gradients share the cache with the directions
_DEVICE_ELEMENTS = 2**26
_UNITS_AT_ONCE = 256  # their weighted inputs stay in the cache


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums of gradients are never kept in half precision."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype))


def summed_rows(grouped: Tensor) -> Tensor:
    """The sum of each example's rows."""
    return grouped[:, 0] if grouped.shape[1] == 1 else grouped.sum(1)


class Gradient(ABC):
    """B gradients of one parameter."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The gradients, ``(B, *shape)``. Do not write to the result."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """What is held in memory."""

    def dot(self, directions: Tensor) -> Tensor:
        """Products with ``(Q, *shape)`` directions, ``(Q, B)``."""
        return inner_products(_rows(directions), _rows(self.dense()))

    def add_to(self, total: Tensor, rows: slice = slice(None), alpha: float = 1.0) -> None:
        """``total += alpha * self.dense()[rows]``, for a contiguous ``total``."""
        total.add_(self.dense()[rows], alpha=alpha)

    def gram(self, other: "Gradient", metric: Metric = 1.0) -> Tensor:
        """Products with ``other``'s gradients under ``metric``, ``(B, B')``."""
        if isinstance(metric, Tensor):
            return other.dot(self.dense() * metric)
        return other.dot(self.dense()) * metric

    def squared_norms(self, metric: Metric = 1.0) -> Tensor:
        """The diagonal of ``gram(self, metric)``, ``(B,)``."""
        squares = _rows(self.dense()).square()
        if isinstance(metric, Tensor):
            return squares @ metric.flatten()
        return squares.sum(1) * metric

    def reusable(self) -> "Gradient":
        """The same gradients, in a form that is cheap to use several times."""
        return self


@dataclass(frozen=True)
class Dense(Gradient):
    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def tensors(self) -> list[Tensor]:
        return [self.values]


@dataclass(frozen=True)
class Outer(Gradient):
    """``Σ_t left[b, t] ⊗ right[b, t]``: a weight matrix that example b met at T positions."""

    left: Tensor  # (B, T, m)
    right: Tensor  # (B, T, n)
    shape: torch.Size  # m * n elements

    @property
    def rank(self) -> int:
        return self.left.shape[1]

    def dense(self) -> Tensor:
        outer = self.left.mT * self.right if self.rank == 1 else torch.bmm(self.left.mT, self.right)
        return outer.view(-1, *self.shape)

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right]

    def dot(self, directions: Tensor) -> Tensor:
        count = len(directions)
        if count * self.rank > count + self.rank:  # forming the gradients first is the cheaper order
            return self._dot_in_bands(directions.reshape(count, self.left.shape[2], -1))
        batch, rank, height = self.left.shape
        right, stacked = self.right.flatten(0, 1), directions.reshape(count * height, -1)
        if count == 1:
            images = inner_products(right, stacked).view(batch, -1)
            return (images * self.left.reshape(batch, -1)).sum(1)[None]
        images = inner_products(stacked, right).view(count, height, -1)
        images *= self.left.flatten(0, 1).T.contiguous()
        return images.sum(1).view(count, batch, rank).sum(2)

    def _dot_in_bands(self, directions: Tensor) -> Tensor:
        """Forms a few rows of all B matrices at a time. Whole ones would not stay in the cache, or fit in memory."""
        most = _CACHED_ELEMENTS if directions.is_cpu else _DEVICE_ELEMENTS
        batch, _, width = self.right.shape
        band = max(16, most // (batch * width))
        formed = self.right.new_empty(0)
        total = directions.new_zeros(len(directions), batch)
        for part, left in zip(directions.split(band, 1), self.left.split(band, 2), strict=True):
            torch.bmm(left.mT, self.right, out=formed.resize_(batch, left.shape[2], width))
            add_inner_products(total, _rows(part), _rows(formed), 1.0)
        return total

    def add_to(self, total: Tensor, rows: slice = slice(None), alpha: float = 1.0) -> None:
        left, right = self.left[rows].mT, self.right[rows]
        total = total.view(len(left), left.shape[1], -1)
        if self.rank == 1:
            total.addcmul_(left, right, value=alpha)
        else:
            total.baddbmm_(left, right, alpha=alpha)

    def gram(self, other: Gradient, metric: Metric = 1.0) -> Tensor:
        if not isinstance(other, Outer):
            return super().gram(other, metric)
        if isinstance(metric, Tensor) and metric.is_cpu and self.rank == other.rank == 1:
            return self._gram_by_active_units(other, metric)
        if isinstance(metric, Tensor) or not self.cheaper_as_factors(other):
            return super().gram(other, metric)
        pairs = inner_products(self.left.flatten(0, 1) * metric, other.left.flatten(0, 1))
        pairs *= inner_products(self.right.flatten(0, 1), other.right.flatten(0, 1))
        if self.rank == other.rank == 1:
            return pairs
        return pairs.view(len(self.left), self.rank, -1, other.rank).sum((1, 3))

    def _gram_by_active_units(self, other: "Outer", metric: Tensor) -> Tensor:
        """Each unit of a linear layer has its own row of the metric. ReLU leaves about half of the units idle."""
        deltas, inputs = self.left[:, 0], self.right[:, 0]
        their_deltas, their_inputs = other.left[:, 0].T.contiguous(), other.right[:, 0].contiguous()
        metric = metric.reshape(deltas.shape[1], -1)
        total = deltas.new_zeros(len(deltas), len(their_inputs))
        for active in deltas.nonzero().split(_UNITS_AT_ONCE):
            rows, units = active.T
            weighted = inputs.index_select(0, rows).mul_(metric.index_select(0, units))
            products = inner_products(weighted, their_inputs)
            products *= their_deltas.index_select(0, units)
            products *= deltas[rows, units, None]
            total.index_add_(0, rows, products)
        return total

    def squared_norms(self, metric: Metric = 1.0) -> Tensor:
        if isinstance(metric, Tensor) and self.rank == 1:
            weighted = inner_products(self.right[:, 0].square(), metric.reshape(self.left.shape[2], -1))
            return (weighted * self.left[:, 0].square()).sum(1)
        if isinstance(metric, Tensor) or not self.cheaper_as_factors(self):
            return super().squared_norms(metric)
        return ((self.left @ self.left.mT) * (self.right @ self.right.mT)).sum((1, 2)) * metric

    def reusable(self) -> Gradient:
        return self if self.rank == 1 else Dense(self.dense())

    def cheaper_as_factors(self, other: "Outer") -> bool:
        """Whether products with ``other`` cost less factor by factor than once the gradients are formed."""
        return self.rank * other.rank * (self.left.shape[2] + self.right.shape[2]) <= math.prod(self.shape)


@dataclass(frozen=True)
class Lookup(Gradient):
    """``values[b, t]`` added to row ``indices[b, t]`` of an embedding table."""

    indices: Tensor  # (B, T)
    values: Tensor  # (B, T, width)
    shape: torch.Size

    def dense(self) -> Tensor:
        total = self.values.new_zeros(len(self.values), *self.shape)
        self.add_to(total)
        return total

    def tensors(self) -> list[Tensor]:
        return [self.indices, self.values]

    def dot(self, directions: Tensor) -> Tensor:
        batch, positions = self.indices.shape
        count, height = len(directions), self.shape[0]
        if height * (batch + count) < count * batch * positions:  # a small table moves less memory when formed
            return super().dot(directions)
        products = []
        for part in directions.split(how_many(2 * self.values.nbytes, SHARED_CACHE)):
            products.append((part[:, self.indices] * self.values).sum((2, 3)))
        return torch.cat(products)

    def add_to(self, total: Tensor, rows: slice = slice(None), alpha: float = 1.0) -> None:
        cells = self._cells(self.indices[rows])
        total.view(-1, self.shape[1]).index_add_(0, cells, self.values[rows].flatten(0, 1), alpha=alpha)

    def gram(self, other: Gradient, metric: Metric = 1.0) -> Tensor:
        if not isinstance(other, Lookup):
            return super().gram(other, metric)
        rows = self.indices.unique()
        shared = rows[torch.isin(rows, other.indices.contiguous())]
        weighted = self.values * (metric[self.indices] if isinstance(metric, Tensor) else metric)
        ours = Lookup(self.indices, weighted, self.shape)._only(shared)
        return other._only(shared).dot(ours.dense())

    def squared_norms(self, metric: Metric = 1.0) -> Tensor:
        height, width = self.shape
        cells, places = self._cells(self.indices).unique(return_inverse=True)  # a repeated token is one row
        squares = self.values.new_zeros(len(cells), width)
        squares.index_add_(0, places, self.values.flatten(0, 1)).square_()
        squares *= metric[cells % height] if isinstance(metric, Tensor) else metric
        return squares.new_zeros(len(self.indices)).index_add_(0, cells // height, squares.sum(1))

    def _cells(self, indices: Tensor) -> Tensor:
        """The row of each lookup, once the examples' tables are stacked."""
        starts = torch.arange(len(indices), device=indices.device) * self.shape[0]
        return (indices + starts[:, None]).flatten()

    def _only(self, rows: Tensor) -> "Lookup":
        """The gradients for a table of just those sorted ``rows``, with a last row of zeros."""
        values = self.values * torch.isin(self.indices.contiguous(), rows)[..., None]
        places = torch.searchsorted(rows, self.indices.contiguous())
        return Lookup(places, values, torch.Size((len(rows) + 1, self.shape[1])))


@dataclass(frozen=True)
class Sum(Gradient):
    """A parameter that is used in several places."""

    parts: Sequence[Gradient]

    def dense(self) -> Tensor:
        total = self.parts[0].dense().clone(memory_format=torch.contiguous_format)
        for part in self.parts[1:]:
            part.add_to(total)
        return total

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def dot(self, directions: Tensor) -> Tensor:
        return torch.stack([part.dot(directions) for part in self.parts]).sum(0)

    def add_to(self, total: Tensor, rows: slice = slice(None), alpha: float = 1.0) -> None:
        for part in self.parts:
            part.add_to(total, rows, alpha)

    def reusable(self) -> Gradient:
        return Sum([part.reusable() for part in self.parts])


def combine(parts: Sequence[Gradient]) -> Gradient:
    """The sum of one parameter's gradients over its uses."""
    outers = [part for part in parts if isinstance(part, Outer)]
    if len(outers) > 1:  # as in a recurrent layer: one product serves all uses
        left = torch.cat([part.left for part in outers], 1)
        right = torch.cat([part.right for part in outers], 1)
        others = [part for part in parts if not isinstance(part, Outer)]
        parts = [Outer(left, right, outers[0].shape), *others]
    return parts[0] if len(parts) == 1 else Sum(parts)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)
