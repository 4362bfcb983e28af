"""How alike two kernels are."""

from typing import Any

import numpy as np
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.kernels.base import as_batch


def alignment(a: Any, b: Any, *, centered: bool = True) -> float:
    """The cosine between two Gram matrices, ``⟨A, B⟩ / (|A| |B|)``: 1 where they agree up to scale.

    ``a`` is ``(N, N)``. So is ``b``, or it is ``(N,)`` or ``(N, 1)`` targets: integers and strings are classes, and
    other numbers are values ``y``, which stand for ``y yᵀ``. By default both kernels' features are centred first, since
    a shared constant makes any two kernels look alike. Cortes, Mohri and Rostamizadeh (2012).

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
