"""Class probabilities averaged over Gaussian logits.

The average runs over fixed quasi-random draws, so an input's answer is repeatable and does not depend on its batch.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from pathkernel.core.memory import CORE_CACHE, how_many

_DRAWS = 256


def logit_draws(mean: Tensor, covariance: Tensor) -> Tensor:
    """``(B, draws, C)`` logits, from a mean ``(B, C)`` and a covariance ``(B, C, C)`` that may be singular."""
    if not covariance.any():
        return mean[:, None]
    return mean[:, None] + _standard_normals(mean.shape[1]) @ _square_roots(covariance).mT


def average(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean softmax, and the mean entropy. Draws are on the last axis but one."""
    log_probs = logits.log_softmax(-1)
    probs = log_probs.exp()
    least = log_probs[..., 0, :] - math.log(logits.shape[-2])  # stays finite where the probabilities underflow
    return probs.mean(-2).log().maximum(least), -probs.mul_(log_probs).sum(-1).mean(-1)


def rows_at_once(classes: int) -> int:
    """How many inputs' draws and covariances fit in a processor's cache."""
    return how_many(8 * classes * (_DRAWS + classes), CORE_CACHE)


@lru_cache(maxsize=8)
def _standard_normals(size: int) -> Tensor:
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(_DRAWS // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    half /= half.square().mean(0).sqrt()
    return torch.cat([half, -half])


def _square_roots(covariance: Tensor) -> Tensor:
    jitter = 1e-6 * covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] * torch.eye(covariance.shape[1])
    roots, failures = torch.linalg.cholesky_ex(covariance + jitter)
    failed = failures > 0
    values, vectors = torch.linalg.eigh(covariance[failed])
    roots[failed] = vectors * values.clamp(min=0).sqrt()[:, None]
    return roots
