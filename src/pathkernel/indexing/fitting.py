"""Finds the basis of an index from a sample of the curvature's rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.gradients import working_dtype
from pathkernel.gradients.kronecker import Factor, LowRankFactor, add_to_factors, matrix_shape
from pathkernel.indexing.basis import SKETCH_SIDE, SKETCH_WIDTH, Basis, Block, Gradients, Side

_MOST_RANK, _LEAST_RANK = 512, 32  # eigenvectors that are kept of a long side
_THIN = 16  # a two-sided sketch of a matrix with fewer rows or columns would waste most of its entries
# How far parameters are brought to one scale, from 0 for not at all to 1 for equal variances. Examples leave their
# mark on layers with small gradients too. This is how Adam scales them, and it served as well for plain SGD.
_EVENNESS = 0.5
_FAINT = 1e-3  # of the mean variance of all weights; a parameter with less holds mostly rounding, and is not amplified


class Whitening(NamedTuple):
    """A direction is scaled by ``(eigenvalue / mean eigenvalue + damping) ** -power``."""

    damping: float
    power: float


PLAIN = Whitening(0.1, 0.5)
RARE_FIRST = Whitening(0.01, 1.0)
"""For texts. Each holds many things, and what it shares with others would outweigh the fact that sets it apart."""


class BasisFit:
    """Sums the Kronecker factors of ``parameters`` within ``memory`` bytes."""

    def __init__(self, parameters: Mapping[str, Tensor], memory: int) -> None:
        shapes = {name: matrix_shape(parameter.shape) for name, parameter in parameters.items()}
        rank = _rank([side for shape in shapes.values() for side in shape], memory)
        self._factors = {
            name: (_factor(height, rank, parameters[name]), _factor(width, rank, parameters[name]))
            for name, (height, width) in shapes.items()
        }

    def add(self, gradients: Gradients) -> None:
        for name, gradient in gradients.items():
            add_to_factors(*self._factors[name], gradient)

    @property
    def needs_rough_pass(self) -> bool:
        """Whether some factors are of low rank. Those gain from a first look at a part of the sample."""
        return any(isinstance(factor, LowRankFactor) for pair in self._factors.values() for factor in pair)

    def restart(self) -> None:
        """Forgets the sums, but not which directions were large in them."""
        self._check_finite()
        for pair in self._factors.values():
            for factor in pair:
                factor.restart()

    def basis(self, dimensions: int, whitening: Whitening = PLAIN) -> Basis:
        """Keeps the ``dimensions`` directions, over all parameters, whose products of eigenvalues are largest."""
        self._check_finite()
        traces = {name: max(left.trace(), right.trace()) for name, (left, right) in self._factors.items()}
        sizes = {name: left.side * right.side for name, (left, right) in self._factors.items()}
        mean_variance = sum(traces.values()) / sum(sizes.values())
        if not mean_variance > 0:
            raise PathKernelError(
                "The loss has no gradient on any example. Check that the examples have labels, and that the loss "
                "does not ignore or mask all of them."
            )
        sides, gains, products = {}, {}, {}
        for name, (left, right) in self._factors.items():
            # The sample may never have reached a parameter, such as a rare expert.
            variance = (traces[name] / sizes[name] or mean_variance) + _FAINT * mean_variance
            left_shares, left_side = _side(left, whitening, 1 / math.sqrt(variance))
            right_shares, right_side = _side(right, whitening, 1.0)
            sides[name] = left_side, right_side
            gains[name] = variance ** -(_EVENNESS / 2)
            products[name] = gains[name] ** 2 * traces[name] * torch.outer(left_shares, right_shares).cpu().double()
        counts = _leading_counts(products, dimensions)
        generator = torch.Generator().manual_seed(0)
        blocks = {}
        for name, (left_side, right_side) in sides.items():
            like = left_side.scales
            sketchers = _sketchers(left_side, right_side, generator)
            gain = like.new_tensor(gains[name])
            blocks[name] = Block(left_side, right_side, counts[name].to(like.device), gain, sketchers)
        return Basis(blocks)

    def _check_finite(self) -> None:
        if not all(math.isfinite(factor.trace()) for pair in self._factors.values() for factor in pair):
            raise nan_gradient()


def nan_gradient() -> PathKernelError:
    return PathKernelError(
        "Some examples' gradients are NaN or infinite, although their losses are finite. Look for a square root, a "
        "norm or a logarithm at zero in the model and the loss."
    )


def basis_bytes(parameters: Mapping[str, Tensor], memory: int) -> int:
    """About the size of the basis that `BasisFit` will give."""
    sides = [side for parameter in parameters.values() for side in matrix_shape(parameter.shape)]
    rank = _rank(sides, memory)
    return sum(4 * side * (SKETCH_SIDE + (side if side <= 2 * rank else rank)) for side in sides)


def _rank(sides: list[int], memory: int) -> int:
    """The most eigenvectors for each side with which all factors take half of ``memory``."""
    rank = _MOST_RANK
    while rank > _LEAST_RANK and sum(12 * side * min(side, rank) for side in sides) > memory / 2:
        rank //= 2
    return rank


def _factor(side: int, rank: int, parameter: Tensor) -> Factor:
    dtype = working_dtype(parameter.dtype)
    if side <= 2 * rank:
        return Factor(side, dtype, parameter.device)
    return LowRankFactor(side, rank, dtype, parameter.device)


def _side(factor: Factor, whitening: Whitening, gain: float) -> tuple[Tensor, Side]:
    """Each eigenvalue's share of the trace, and the side. Whitening multiplies the total variance by ``gain``²."""
    values, vectors = factor.eigen()
    shares = values / (factor.trace() or 1.0)
    rest = (1 - shares.sum()).clamp(min=0)[None]
    relative = torch.cat([shares, rest / max(1, factor.side - len(shares))]) * factor.side
    scales = (relative + whitening.damping) ** -whitening.power
    variance = torch.cat([shares, rest]) @ scales.square()
    return shares, Side(vectors, gain * scales / variance.sqrt())


def _leading_counts(products: dict[str, Tensor], dimensions: int) -> dict[str, Tensor]:
    """For each parameter, how many directions each row of its ``products`` has among the largest of all."""
    candidates = [each.flatten().topk(min(dimensions + 1, each.numel())).values for each in products.values()]
    ranked = torch.cat(candidates).sort(descending=True).values
    if sum(each.numel() for each in products.values()) <= dimensions:
        threshold = -1.0
    else:
        threshold = float(ranked[min(dimensions, len(ranked) - 1)])
    counts = {name: (each > threshold).sum(1) for name, each in products.items()}
    return {name: each[each > 0] for name, each in counts.items()}


def _sketchers(left: Side, right: Side, generator: torch.Generator) -> tuple[Tensor, ...]:
    height, width = left.vectors.shape[1], right.vectors.shape[1]
    if min(height, width) <= _THIN or height * width <= SKETCH_WIDTH:
        signs = torch.randint(2, (height * width,), generator=generator, dtype=torch.int8) * 2 - 1
        return (signs.to(left.scales.device),)
    return tuple(side.whiten(_isometry(side.vectors.shape[1], generator).to(side.scales)) for side in (left, right))


def _isometry(side: int, generator: torch.Generator) -> Tensor:
    """A random ``(SKETCH_SIDE, side)`` matrix that keeps dot products: on average, or exactly for a short side."""
    normal = torch.randn(max(side, SKETCH_SIDE), min(side, SKETCH_SIDE), generator=generator)
    orthonormal = torch.linalg.qr(normal).Q
    if side <= SKETCH_SIDE:
        return orthonormal.contiguous()
    return orthonormal.T.contiguous() * math.sqrt(side / SKETCH_SIDE)
