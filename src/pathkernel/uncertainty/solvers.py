"""The linear algebra of a Gaussian process with covariance ``K + ridge``, by float64 Cholesky.

K is scaled to a mean diagonal of one, so that no choice here depends on the units of the inputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.batches import Batch, batch_size, take
from pathkernel.core.data import blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.uncertainty.evidence import SMALLEST_RIDGE, Spectrum

_EVIDENCE_EXAMPLES = 3000  # their eigendecomposition takes seconds
_LARGEST_JITTER = 1e-2
_NOT_A_KERNEL = "The kernel's Gram matrix is not positive semi-definite. Give a kernel such as pathkernel.nngp(model)."


class Gram:
    """A kernel's values in float64, divided by their mean diagonal on ``inputs``."""

    def __init__(self, kernel: Callable[..., Any], inputs: Batch) -> None:
        self._kernel = kernel
        diagonal = self._diagonal(inputs)
        if diagonal.shape != (batch_size(inputs),):
            raise PathKernelError(
                f"The kernel gives {len(diagonal)} rows for {batch_size(inputs)} examples, and a Gaussian process "
                "needs one for each. Use output='trace', or one output."
            )
        self.unit = float(_finite(diagonal).mean()) or 1.0
        if self.unit < 0:
            raise PathKernelError(_NOT_A_KERNEL)
        # A ridge below the kernel's own rounding would fit that rounding.
        self.floor = max(SMALLEST_RIDGE, 4 * torch.finfo(diagonal.dtype).eps * math.sqrt(len(diagonal)))

    def __call__(self, *batches: Batch) -> Tensor:
        return _finite(torch.as_tensor(self._kernel(*batches))) / self.unit

    def diagonal(self, inputs: Batch) -> Tensor:
        return _finite(self._diagonal(inputs)) / self.unit

    def _diagonal(self, inputs: Batch) -> Tensor:
        if hasattr(self._kernel, "diagonal"):
            diagonal = torch.as_tensor(self._kernel.diagonal(inputs))
        else:
            diagonal = torch.cat([torch.as_tensor(self._kernel(block)).diagonal() for block in blocks(inputs, 128)])
        return diagonal if diagonal.is_floating_point() else diagonal.double()


@dataclass
class Solver(ABC):
    """Training data, to be solved once `spectrum` has given the ridge."""

    gram: Gram
    inputs: Batch
    targets: Tensor

    @abstractmethod
    def spectrum(self) -> Spectrum: ...

    @abstractmethod
    def solve(self, ridge: float) -> float:
        """Makes ready to predict. Gives the ridge that it used, which rounding may have forced up."""

    @abstractmethod
    def predict(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Means ``(B, outputs)`` and noise-free variances ``(B,)``."""

    @abstractmethod
    def leave_one_out(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """What `predict` would give for each of these training examples without it."""


class Exact(Solver):
    def spectrum(self) -> Spectrum:
        rows = sample(len(self.targets), _EVIDENCE_EXAMPLES)
        values, vectors = torch.linalg.eigh(self.gram(take(self.inputs, rows)))
        if values[0] < -_LARGEST_JITTER:
            raise PathKernelError(_NOT_A_KERNEL)
        energies = (vectors.T @ self.targets[rows]).square().sum(1)
        floor = max(self.gram.floor, -2 * float(values[0]))
        return Spectrum(values.clamp(min=0), energies, len(rows), self.targets.shape[1], floor)

    def solve(self, ridge: float) -> float:
        self._factor, self._ridge = cholesky(self.gram(self.inputs), ridge)
        self._weights = _solve(self._factor, self.targets)
        return self._ridge

    def predict(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        cross = self.gram(inputs, self.inputs)
        return cross @ self._weights, self.gram.diagonal(inputs) - _whiten(self._factor, cross).square().sum(1)

    def leave_one_out(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        units = torch.zeros(len(rows), len(self.targets), dtype=torch.float64)
        units[range(len(rows)), rows] = 1
        precision = _whiten(self._factor, units).square().sum(1)
        return self.targets[rows] - self._weights[rows] / precision[:, None], 1 / precision - self._ridge


class Inducing(Solver):
    """The variational approximation (Titsias 2009), on ``count`` of the inputs. It holds no array of N by ``count``."""

    def __init__(self, gram: Gram, inputs: Batch, targets: Tensor, count: int) -> None:
        super().__init__(gram, inputs, targets)
        self.count, self._points = count, take(inputs, sample(len(targets), count))
        self._basis, _ = cholesky(gram(self._points), gram.floor)
        self._moments, self._images = torch.zeros_like(self._basis), targets.new_zeros(count, targets.shape[1])
        for block, values in blocks((inputs, targets), count):
            features = self._features(block)
            self._moments.addmm_(features.T, features)
            self._images.addmm_(features.T, values)

    def spectrum(self) -> Spectrum:
        values, vectors = torch.linalg.eigh(self._moments)
        kept = values > self.gram.floor
        energies = (vectors.T @ self._images).square().sum(1)[kept] / values[kept]
        missed = float(self.targets.square().sum() - energies.sum()), len(self.targets) - float(values.sum())
        examples, outputs = self.targets.shape
        return Spectrum(values[kept], energies, examples, outputs, self.gram.floor, *(max(0, part) for part in missed))

    def solve(self, ridge: float) -> float:
        self._factor, self._ridge = cholesky(self._moments.clone(), ridge)
        self._weights = _solve(self._factor, self._images)
        return self._ridge

    def predict(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        mean, leverage, missed = self._parts(inputs)
        return mean, self._ridge * leverage + missed

    def leave_one_out(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        mean, leverage, missed = self._parts(take(self.inputs, rows))
        targets, rest = self.targets[rows], (1 - leverage).clamp(min=SMALLEST_RIDGE)
        return targets - (targets - mean) / rest[:, None], self._ridge * leverage / rest + missed

    def _features(self, inputs: Batch) -> Tensor:
        return _whiten(self._basis, self.gram(inputs, self._points))

    def _parts(self, inputs: Batch) -> tuple[Tensor, Tensor, Tensor]:
        features = self._features(inputs)
        missed = self.gram.diagonal(inputs) - features.square().sum(1)
        return features @ self._weights, _whiten(self._factor, features).square().sum(1), missed


def sample(count: int, most: int) -> list[int]:
    """At most ``most`` of ``count`` rows, at random but always the same."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most].sort().values.tolist()


def cholesky(matrix: Tensor, ridge: float) -> tuple[Tensor, float]:
    """The factor of ``matrix + ridge``, and the ridge, raised until the factor exists. Overwrites ``matrix``."""
    diagonal = matrix.diagonal().clone()
    while True:
        matrix.diagonal().copy_(diagonal + ridge)
        factor, failure = torch.linalg.cholesky_ex(matrix)
        if not failure:
            return factor, ridge
        if ridge > _LARGEST_JITTER:
            raise PathKernelError(_NOT_A_KERNEL)
        del factor  # before the next one is allocated
        ridge *= 10


def _whiten(factor: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, rows.T, upper=False).T


def _solve(factor: Tensor, columns: Tensor) -> Tensor:
    """As ``torch.cholesky_solve``, which would copy the factor."""
    return torch.linalg.solve_triangular(factor.T, _whiten(factor, columns.T).T, upper=True)


def _finite(values: Tensor) -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise PathKernelError("The kernel's values are NaN or infinite. Look for missing values in the inputs.")
    return values.detach().cpu().double()
