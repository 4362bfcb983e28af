"""How alike two kernels are."""

from typing import Any

import numpy as np
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.kernels.base import as_batch


def alignment(a: Any, b: Any, *, centered: bool = True) -> float:
    """The cosine between two Gram matrices, ``⟨A, B⟩ / (|A| |B|)``: 1 where they agree up to scale.

    See Cortes, Mohri and Rostamizadeh, "Algorithms for Learning Kernels Based on Centered Alignment" (2012).

    Args:
        a: A Gram matrix, ``(N, N)``.
        b: Another, or targets ``(N,)`` or ``(N, 1)``. Integers and strings are classes. Other numbers are values
            ``y``, which stand for ``y yᵀ``.
        centered: Whether to centre both kernels' features first. A shared constant makes any two kernels look alike.

    Returns:
        A number from -1 to 1.

    Raises:
        PathKernelError: If the shapes differ, or a kernel is constant or not finite.

    Examples:
        >>> x = torch.tensor([[1.0], [1.0], [-1.0]])
        >>> round(alignment(x @ x.T, torch.tensor([7, 7, 2])), 6)
        1.0
    """
    left, right = torch.as_tensor(as_batch(a), device="cpu"), as_batch(b)
    if not isinstance(right, torch.Tensor):
        right = np.unique(right, return_inverse=True)[1]
    right = torch.as_tensor(right, device="cpu")
    if right.shape[1:] in ((), (1,)):
        right = _of_targets(right.flatten(), centered)
    if left.shape != right.shape or left.shape != (len(left), len(left)):
        raise PathKernelError(
            f"Cannot align shapes {tuple(left.shape)} and {tuple(right.shape)}. "
            "Give two Gram matrices of the same examples, or one and a vector of their targets."
        )
    return float(_direction(left, centered).dot(_direction(right, centered)).clamp(-1, 1))


def _of_targets(targets: torch.Tensor, centered: bool) -> torch.Tensor:
    if not targets.is_floating_point():
        return targets[:, None] == targets
    targets = targets.double()
    targets = targets - targets.mean() if centered else targets  # a large mean would swamp the products
    return torch.outer(targets, targets)


def _direction(gram: torch.Tensor, centered: bool) -> torch.Tensor:
    precision = torch.finfo(gram.dtype if gram.is_floating_point() else torch.float64).eps
    gram = gram.to(torch.float64, copy=True)
    rounding = 4 * precision * gram.norm()
    if centered:
        gram -= gram.mean(0)
        gram -= gram.mean(1, keepdim=True)
    if not gram.norm() > rounding:
        raise PathKernelError("A kernel is constant or not finite on these examples. Give examples that differ.")
    return gram.div_(gram.norm()).flatten()
