"""Kronecker factors of per-example gradients, and the gradients in the factors' eigenbases.

Each parameter is seen as an ``(m, n)`` matrix G. The second moment of its gradients is approximated by the Kronecker
product of an ``(m, m)`` and an ``(n, n)`` factor.
"""

import math

import torch
from torch import Tensor

from pathkernel.gradients.factors import Gradient, Lookup, Outer, Sum, combine
from pathkernel.gradients.matmul import inner_products

_NEGLIGIBLE = 1e-6  # of the largest eigenvalue; float32 sums say nothing about less


def matrix_shape(shape: torch.Size) -> tuple[int, int]:
    """The sides of a parameter as a matrix. A vector is one column."""
    height = shape[0] if shape else 1
    return height, math.prod(shape[1:])


def as_matrices(gradient: Gradient) -> Tensor:
    """The gradients, ``(B, m, n)``."""
    dense = gradient.dense()
    return dense.reshape(len(dense), *matrix_shape(dense.shape[1:]))


def as_outer(gradient: Gradient) -> Outer | None:
    """The gradients as two thin factors, or None if they are held in full."""
    if isinstance(gradient, Lookup):
        rows = gradient.values.new_zeros(*gradient.indices.shape, gradient.shape[0])
        return Outer(rows.scatter_(2, gradient.indices[..., None].long(), 1.0), gradient.values, gradient.shape)
    if isinstance(gradient, Sum):
        parts = [outer for outer in map(as_outer, gradient.parts) if outer is not None]
        return as_outer(combine(parts)) if len(parts) == len(gradient.parts) else None
    return gradient if isinstance(gradient, Outer) else None


def rotate(vectors: Tensor, basis: Tensor | None) -> Tensor:
    """The coordinates of ``(..., m)`` vectors along the rows of ``basis``. None keeps the axes as they are."""
    if basis is None:
        return vectors
    flat = inner_products(vectors.reshape(-1, vectors.shape[-1]), basis)
    return flat.view(*vectors.shape[:-1], len(basis))


def transform(gradient: Gradient, left: Tensor | None, right: Tensor | None) -> Tensor:
    """``left @ G @ right.T`` for each gradient, ``(B, a, b)``, in the order that costs least."""
    if isinstance(gradient, Sum):
        return torch.stack([transform(part, left, right) for part in gradient.parts]).sum(0)
    if isinstance(gradient, Lookup) and left is not None:
        return rotate(left.T[gradient.indices].mT @ gradient.values, right)
    if isinstance(gradient, Outer):
        return _transform_factors(gradient, left, right)
    matrices = as_matrices(gradient)
    if left is not None and right is not None and len(left) < len(right):
        return rotate(rotate(matrices.mT, left).mT, right)
    return rotate(rotate(matrices, right).mT, left).mT


def _transform_factors(gradient: Outer, left: Tensor | None, right: Tensor | None) -> Tensor:
    """A basis that is applied after the sum over positions is applied once for each row of the other basis."""
    if left is not None and right is not None:
        if 2 * len(left) < min(gradient.rank, len(right)):
            return rotate(rotate(gradient.left, left).mT @ gradient.right, right)
        if 2 * len(right) < min(gradient.rank, len(left)):
            return rotate(rotate(gradient.right, right).mT @ gradient.left, left).mT
    return rotate(gradient.left, left).mT @ rotate(gradient.right, right)


class Factor:
    """A sum of outer products of vectors with ``side`` entries, in full."""

    def __init__(self, side: int, dtype: torch.dtype, device: torch.device) -> None:
        self.side = side
        self._total = torch.zeros(side, side, dtype=dtype, device=device)

    def add(self, first: Tensor, second: Tensor) -> None:
        """Adds ``first.T @ second``, which must be symmetric. Both are ``(rows, side)``."""
        self._total += inner_products(first.T, second.T)

    def restart(self) -> None:
        self._total.zero_()

    def trace(self) -> float:
        return float(self._total.trace())

    def eigen(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues, largest first, and the eigenvectors as rows."""
        return _descending(self._total)


class LowRankFactor(Factor):
    """The same sum, known only by its products with ``rank`` vectors. Memory and time grow linearly with the side.

    This is the Nyström approximation (Tropp et al. 2017, arXiv 1706.05736).
    """

    def __init__(self, side: int, rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self.side = side
        probes = torch.randn(rank, side, generator=torch.Generator().manual_seed(side))
        self._probes = probes.to(device, dtype) / math.sqrt(side)
        self._total = torch.zeros_like(self._probes)
        self._trace = self._probes.new_zeros(())

    def add(self, first: Tensor, second: Tensor) -> None:
        self._total += inner_products(inner_products(self._probes, first), second.T)
        self._trace += (first * second).sum()

    def restart(self) -> None:
        """The eigenvectors so far become the probes, which is one step of the power method."""
        if not self.trace():
            return
        vectors = self.eigen()[1]
        self._probes.mul_(0.1)[: len(vectors)] += vectors
        self._total.zero_()
        self._trace.zero_()

    def trace(self) -> float:
        return float(self._trace)

    def eigen(self) -> tuple[Tensor, Tensor]:
        core = inner_products(self._total, self._probes)
        root = _whitened_rows(core + core.T, self._total)[1] * math.sqrt(2)
        return _whitened_rows(inner_products(root, root), root)


def add_to_factors(left: Factor | None, right: Factor | None, gradient: Gradient, *, independent: bool = False) -> None:
    """Adds ``G Gᵀ`` to ``left`` and ``Gᵀ G`` to ``right``, summed over the examples.

    With ``independent``, a layer's inputs and its outputs' gradients are each summed on their own, as in K-FAC.
    """
    if left is None and right is None:
        return
    if not independent:
        gradient = as_outer(gradient) or gradient
    if isinstance(gradient, Outer) and (independent or gradient.rank <= max(matrix_shape(gradient.shape))):
        for factor, own, other in ((left, gradient.left, gradient.right), (right, gradient.right, gradient.left)):
            if factor is not None:
                weighted = own if independent else other @ other.mT @ own
                factor.add(own.flatten(0, 1), weighted.flatten(0, 1))
        return
    matrices = as_matrices(gradient)
    for factor, rows in ((left, matrices.mT), (right, matrices)):
        if factor is not None:
            factor.add(rows.flatten(0, 1), rows.flatten(0, 1))


def _descending(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """In float64 on the CPU, since single precision may fail to converge on the many equal eigenvalues of a factor."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.flip(0).clamp(min=0).to(matrix), vectors.T.flip(0).to(matrix).contiguous()


def _whitened_rows(gram: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of ``gram`` that count, and ``rows`` in its eigenbasis, divided by their square roots."""
    values, vectors = _descending(gram)
    kept = values > _NEGLIGIBLE * values[:1]
    return values[kept], inner_products(vectors[kept] / values[kept, None].sqrt(), rows.T)
