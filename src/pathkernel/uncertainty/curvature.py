"""The Gauss-Newton curvature ``H = Σ Jᵀ S Sᵀ J`` of a network's loss, exactly: in weight space or in function space."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from pathkernel.core.memory import accumulator_dtype
from pathkernel.gradients import Dense, Gradient
from pathkernel.gradients.factors import Outer
from pathkernel.uncertainty.network import Gradients, is_rank_one

Tensors = Mapping[str, Tensor]


class Curvature(ABC):
    """``H``, in its eigenbasis."""

    form: ClassVar[str]

    @abstractmethod
    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor]:
        """The eigenvalues λ, and ``λ (v · weights)²`` for their eigenvectors v."""

    @abstractmethod
    def covariance(self, jacobian: Sequence[Gradients], ridge: float) -> Tensor:
        """``J (H + ridge)⁻¹ Jᵀ`` for each example, ``(B, C, C)``, from the gradients of its C latent values."""

    @property
    def workspace(self) -> int:
        """Numbers that `covariance` needs for each gradient, beside the gradient."""
        return 0

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]: ...

    @classmethod
    @abstractmethod
    def restore(cls, tensors: Tensors, weights: Tensors) -> Self:
        """The inverse of `tensors`."""


@dataclass(frozen=True)
class WeightSpace(Curvature):
    """``H`` itself, for few weights."""

    form = "weight space"
    values: Tensor
    vectors: Tensor

    @classmethod
    def fit(cls, rows: Iterable[Gradients], count: int, device: torch.device) -> Self:
        total = torch.zeros(count, count, dtype=torch.float64, device=float64_device(device))
        for block in map(_flat, rows):
            total.addmm_(block.T, block)
        return cls(*eigen(total))

    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor]:
        flat = in_float64(torch.cat([weight.flatten() for weight in weights.values()]))
        return self.values, self.values * (flat @ self.vectors).square()

    def covariance(self, jacobian: Sequence[Gradients], ridge: float) -> Tensor:
        rotated = torch.stack([_flat(gradients) for gradients in jacobian], 1) @ self.vectors
        return rotated / (self.values + ridge) @ rotated.mT

    @property
    def workspace(self) -> int:
        return len(self.values)

    def tensors(self) -> dict[str, Tensor]:
        return {"values": self.values, "vectors": self.vectors}

    @classmethod
    def restore(cls, tensors: Tensors, weights: Tensors) -> Self:
        return cls(tensors["values"], tensors["vectors"])


@dataclass(frozen=True)
class FunctionSpace(Curvature):
    """``H = RᵀR``, through the Gram matrix ``R Rᵀ`` of its rows, for few examples."""

    form = "function space"
    values: Tensor
    vectors: Tensor
    rows: Gradients

    @classmethod
    def fit(cls, rows: Iterable[Gradients]) -> Self:
        joined = _join(list(rows))
        return cls(*eigen(_gram(joined, joined)), joined)

    def spectrum(self, weights: Tensors) -> tuple[Tensor, Tensor]:
        images = torch.cat([self.rows[name].dot(in_float64(weight)[None]) for name, weight in weights.items()]).sum(0)
        return self.values, (images @ self.vectors).square()

    def covariance(self, jacobian: Sequence[Gradients], ridge: float) -> Tensor:
        joined, latents = _join(jacobian), len(jacobian)
        rotated = (_gram(joined, self.rows) @ self.vectors).unflatten(0, (latents, -1)).transpose(0, 1)
        prior = torch.stack([_within_examples(gradient, latents) for gradient in joined.values()]).sum(0)
        return (prior - rotated / (self.values + ridge) @ rotated.mT) / ridge

    @property
    def workspace(self) -> int:
        return len(self.values)

    def tensors(self) -> dict[str, Tensor]:
        parts = {f"{i}.{name}": part for name, rows in self.rows.items() for i, part in enumerate(rows.tensors())}
        return {"values": self.values, "vectors": self.vectors, **parts}

    @classmethod
    def restore(cls, tensors: Tensors, weights: Tensors) -> Self:
        def rows(name: str) -> Gradient:
            first, second = tensors[f"0.{name}"], tensors.get(f"1.{name}")
            return Dense(first) if second is None else Outer(first, second, weights[name].shape)

        return cls(tensors["values"], tensors["vectors"], {name: rows(name) for name in weights})


def float64_device(device: torch.device) -> torch.device:
    """``device``, or the CPU where that has no float64."""
    return device if accumulator_dtype(device) == torch.float64 else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors of a positive semi-definite matrix."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp(min=0), vectors


def _flat(gradients: Gradients) -> Tensor:
    matrices = [gradient.dense() for gradient in gradients.values()]
    return in_float64(torch.cat([matrix.reshape(len(matrix), -1) for matrix in matrices], 1))


def _join(blocks: Sequence[Gradients]) -> Gradients:
    """All blocks as one, in float64, because the variance is a small difference of two large numbers."""

    def join(parts: list[Gradient]) -> Gradient:
        outers = [part for part in parts if is_rank_one(part)]
        if len(outers) < len(parts):
            return Dense(in_float64(torch.cat([part.dense() for part in parts])))
        left, right = torch.cat([part.left for part in outers]), torch.cat([part.right for part in outers])
        return Outer(in_float64(left), in_float64(right), outers[0].shape)

    return {name: join([block[name] for block in blocks]) for name in blocks[0]}


def _gram(a: Gradients, b: Gradients) -> Tensor:
    return reduce(Tensor.add_, (a[name].gram(b[name]) for name in a))


def _within_examples(gradient: Gradient, latents: int) -> Tensor:
    """Products between the gradients of one example's latent values, ``(B, C, C)``."""
    factors = [part.reshape(latents, len(part) // latents, -1).transpose(0, 1) for part in gradient.tensors()]
    return torch.stack([factor @ factor.mT for factor in factors]).prod(0)
