"""The curvature at scale: diagonal in a Kronecker eigenbasis for each weight matrix.

This is EK-FAC (George et al. 2018, arXiv 1806.03884). It leaves out the correlations between parameters. For a plain
linear layer no per-example gradient is ever formed, in fitting or in predicting.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pathkernel.core.memory import accumulator_dtype
from pathkernel.gradients import Dense, Gradient, inner_products, working_dtype
from pathkernel.gradients.kronecker import Factor, add_to_factors, matrix_shape, rotate, transform
from pathkernel.uncertainty.curvature import Curvature, Tensors, in_float64
from pathkernel.uncertainty.network import Gradients, is_rank_one

_WIDEST_BASIS = 2048  # a longer side, such as a vocabulary, keeps its own axes


@dataclass(frozen=True)
class _Block:
    """One parameter, seen as an ``(m, n)`` matrix. A basis has its vectors as rows, or is empty."""

    left: Tensor
    right: Tensor
    values: Tensor  # (m, n)

    def add(self, gradient: Gradient) -> None:
        if is_rank_one(gradient):
            left, right = _rotate(gradient.left[:, 0], self.left), _rotate(gradient.right[:, 0], self.right)
            self.values.add_(inner_products(left.square().T, right.square().T))
        else:
            self.values.add_(self.rotated(gradient).square().sum(0))

    def rotated(self, gradient: Gradient) -> Tensor:
        return transform(gradient, _basis(self.left), _basis(self.right))

    def covariance(self, gradients: Sequence[Gradient], ridge: float) -> Tensor:
        inverse, outers = 1 / (self.values + ridge), [gradient for gradient in gradients if is_rank_one(gradient)]
        if len(outers) < len(gradients):
            rows = torch.stack([self.rotated(gradient).flatten(1) for gradient in gradients], 1)
            rows *= inverse.flatten().sqrt()
            return rows @ rows.mT
        # One factor is the layer's input. It is the same for all latent values, so it is contracted once.
        deltas, inputs = [outer.left for outer in outers], [outer.right for outer in outers]
        delta_basis, input_basis = self.left, self.right
        if not all(_same(each, inputs[0]) for each in inputs):  # the layer is `x @ weight`
            deltas, inputs, delta_basis, input_basis, inverse = inputs, deltas, input_basis, delta_basis, inverse.T
        weights = inner_products(_rotate(inputs[0][:, 0], input_basis).square(), inverse)
        rows = _rotate(torch.cat(deltas, 1), delta_basis).mul_(weights.sqrt()[:, None])
        return rows @ rows.mT


@dataclass(frozen=True)
class Kronecker(Curvature):
    form = "kronecker"
    blocks: dict[str, _Block]

    @classmethod
    def fit(cls, sample: Iterable[Gradients], rows: Iterable[Gradients], weights: Tensors) -> Self:
        """Takes the bases from a ``sample`` of the curvature's rows, and the eigenvalues from all ``rows``."""
        factors = {name: _empty_factors(weight) for name, weight in weights.items()}
        for gradients in sample:
            for name, gradient in gradients.items():
                add_to_factors(*factors[name], gradient, independent=True)
        blocks = {}
        for name, weight in weights.items():
            values = weight.new_zeros(matrix_shape(weight.shape), dtype=working_dtype(weight.dtype))
            left, right = factors.pop(name)
            blocks[name] = _Block(_eigenvectors(left, values), _eigenvectors(right, values), values)
        for gradients in rows:
            for name, gradient in gradients.items():
                blocks[name].add(gradient)
        return cls(blocks)

    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor]:
        rotated = [block.rotated(Dense(weights[name].to(block.values)[None])) for name, block in self.blocks.items()]
        values = in_float64(torch.cat([block.values.flatten() for block in self.blocks.values()]))
        return values, values * in_float64(torch.cat([part.flatten() for part in rotated])).square()

    def covariance(self, jacobian: Sequence[Gradients], ridge: float) -> Tensor:
        parts = (block.covariance([each[name] for each in jacobian], ridge) for name, block in self.blocks.items())
        return in_float64(sum(parts, start=next(parts)))

    def tensors(self) -> dict[str, Tensor]:
        return {f"{part}.{name}": tensor for name, block in self.blocks.items() for part, tensor in vars(block).items()}

    @classmethod
    def restore(cls, tensors: Tensors, weights: Tensors) -> Self:
        parts = ("left", "right", "values")
        return cls({name: _Block(*(tensors[f"{part}.{name}"] for part in parts)) for name in weights})


def _empty_factors(weight: Tensor) -> tuple[Factor | None, Factor | None]:
    def factor(side: int) -> Factor | None:
        if weight.ndim < 2 or side > _WIDEST_BASIS:
            return None
        return Factor(side, accumulator_dtype(weight.device), weight.device)

    height, width = matrix_shape(weight.shape)
    return factor(height), factor(width)


def _eigenvectors(factor: Factor | None, like: Tensor) -> Tensor:
    return like.new_zeros(0, 0) if factor is None else factor.eigen()[1].to(like)


def _basis(vectors: Tensor) -> Tensor | None:
    return vectors if len(vectors) else None


def _rotate(vectors: Tensor, basis: Tensor) -> Tensor:
    return rotate(vectors, _basis(basis))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or torch.equal(a, b)
