"""Exact Bayesian prediction with a fixed kernel."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.batches import Batch, leaves, map_leaves, take
from pathkernel.core.data import blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import Size, how_many, memory_budget
from pathkernel.kernels.base import as_batch
from pathkernel.kernels.columns import Columns, columns_of, with_columns
from pathkernel.uncertainty.averaging import rows_at_once
from pathkernel.uncertainty.evidence import held_out_factor
from pathkernel.uncertainty.examples import checked
from pathkernel.uncertainty.likelihoods import Categorical, Gaussian
from pathkernel.uncertainty.predictions import NormalPrediction, Prediction, concatenate
from pathkernel.uncertainty.priors import check_positive
from pathkernel.uncertainty.solvers import Exact, Gram, Inducing, Solver, sample

_MOST_INDUCING_POINTS = 4096  # each example costs their square
_CALIBRATION_EXAMPLES = 2000
_USUAL_SHARPNESS = 5.0  # logits for each unit of a one-hot target; where the search for it is centred


@dataclass(frozen=True)
class _Fit:
    solver: Solver
    centre: Tensor  # of each column of targets
    spread: Tensor
    scale: float  # of the kernel and of the noise, as the solver sees them
    ridge: float
    columns: Columns


class GaussianProcess:
    """``y = mean(y) + f(x) + noise``, where f has the covariance ``scale · kernel``.

    Args:
        kernel: One of pathkernel's, or any function ``k(a, b=None)`` from tensors to their Gram matrix.
        task: ``"classification"`` regresses on one-hot labels, and turns the result into probabilities that are
            calibrated on leave-one-out predictions.
        noise: A standard deviation in the targets' units. By default the evidence sets it.
        scale: The factor on the kernel. By default the evidence sets it.
        inducing_points: Approximates the process with so many of the training inputs.
        memory: The bytes to work in, such as ``"2GB"``. Where the Gram matrix does not fit, `fit` warns and uses
            inducing points.

    Raises:
        PathKernelError: If ``kernel`` is a model, or an option is out of range.

    Examples:
        >>> import pathkernel as pk
        >>> kernel = pk.nngp(torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)))
        >>> x = torch.linspace(-3, 3, 60)[:, None]
        >>> process = GaussianProcess(kernel).fit(x, x.abs() + 0.1 * torch.randn(60, 1))
        >>> low, high = process.predict(torch.tensor([[2.0]])).interval(0.9)
        >>> bool(1.6 < low < 2 < high < 2.4)
        True
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        *,
        task: Literal["regression", "classification"] = "regression",
        noise: float | None = None,
        scale: float | None = None,
        inducing_points: int | None = None,
        memory: Size | None = None,
    ) -> None:
        if not callable(kernel) or isinstance(kernel, torch.nn.Module):
            raise PathKernelError("A Gaussian process takes a kernel, such as pathkernel.nngp(model), not a model.")
        if task not in ("regression", "classification"):
            raise PathKernelError(f"task must be 'regression' or 'classification', but got {task!r}.")
        check_positive(scale=scale, inducing_points=inducing_points)
        self.kernel, self.task, self._memory = kernel, task, memory_budget(memory)
        self._noise, self._scale, self._inducing_points = Gaussian(noise).stated_noise, scale, inducing_points
        self._state: _Fit | None = None

    def fit(self, inputs: Batch, targets: Any) -> Self:
        """Conditions on training data.

        Args:
            inputs: N examples, as a tensor, an array or a data frame. A frame's column names are kept.
            targets: Real numbers, ``(N,)`` or ``(N, outputs)``, or class indices ``(N,)``.

        Returns:
            This process.

        Raises:
            PathKernelError: If the lengths differ, a value is not finite, or the kernel is not positive semi-definite.
        """
        columns = columns_of(inputs)
        inputs, targets = checked(inputs, targets)
        inputs = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, inputs)
        targets = targets.cpu().reshape(len(targets), -1).double()
        targets = _one_hot(targets) if self.task == "classification" else targets
        if self._noise is None:
            inputs, targets = _without_copies(inputs, targets)
        centre, spread = targets.mean(0), self._spread(targets)
        solver = self._solver(inputs, (targets - centre) / spread)
        variance = float(spread[0]) ** 2
        stated = self._scale or (1.0 if len(targets) == 1 else None)  # one target is its own mean, and shows no scale
        scale = stated and stated * solver.gram.unit / variance
        if scale and self._noise is not None:
            ridge = max(self._noise / variance / scale, solver.gram.floor)
        else:
            scale, ridge = solver.spectrum().fit(scale=scale, noise=self._noise and self._noise / variance)
        self._state = _Fit(solver, centre, spread, scale, solver.solve(ridge), columns)
        if self.task == "classification":
            self._sharpness = self._fit_sharpness(targets.argmax(1))
        return self

    def predict(self, inputs: Batch) -> Prediction:
        """The predictive distribution.

        Args:
            inputs: M examples. If both they and the training inputs are data frames, columns are matched by name.

        Returns:
            A Normal, ``(M,)`` or ``(M, outputs)``, or a Categorical, in float64 on the CPU.

        Raises:
            PathKernelError: If the process is not fitted, or a column is missing.
        """
        fit = self._fit
        inputs = as_batch(with_columns(inputs, fit.columns))
        support = self.inducing_points or len(fit.solver.targets)
        rows = how_many(128 * support, self._memory, 2048)
        parts = [fit.solver.predict(block) for block in blocks(inputs, rows)]
        mean, variance = self._in_target_units(*map(torch.cat, zip(*parts, strict=True)))
        if self.task == "regression":
            return NormalPrediction.of(mean, self.noise.square(), variance)
        return concatenate(list(_class_predictions(mean, variance, self._sharpness)))

    @property
    def noise(self) -> Tensor:
        """The fitted standard deviation of the noise, for each output."""
        return (self._fit.spread * math.sqrt(self._fit.scale * self._fit.ridge)).squeeze()

    @property
    def scale(self) -> Tensor:
        """The fitted factor on the kernel, for each output."""
        return (self._fit.spread.square() * self._fit.scale / self._fit.solver.gram.unit).squeeze()

    @property
    def inducing_points(self) -> int | None:
        """How many the fit used, or None where it is exact."""
        solver = self._fit.solver
        return solver.count if isinstance(solver, Inducing) else None

    @property
    def _fit(self) -> _Fit:
        if self._state is None:
            raise PathKernelError("This Gaussian process has no data yet. Call fit(inputs, targets) first.")
        return self._state

    def _spread(self, targets: Tensor) -> Tensor:
        """The unit of each column. They share one where a given noise or scale, or the classes, tie them together."""
        spread = targets.std(0, correction=0)
        if self.task == "classification" or self._noise is not None or self._scale is not None:
            spread = spread.square().mean().sqrt().expand_as(spread)
        constant = spread <= 1e-14 * targets.abs().amax(0)
        return spread.where(~constant, math.sqrt(self._noise or 1.0))

    def _solver(self, inputs: Batch, targets: Tensor) -> Solver:
        gram, count = Gram(self.kernel, inputs), self._inducing_points
        if count is None and 3 * 8 * len(targets) ** 2 > self._memory:
            count = max(1, min(_MOST_INDUCING_POINTS, math.isqrt(self._memory // (8 * 8))))
            warnings.warn(
                f"An exact Gaussian process on {len(targets):,} examples does not fit in the memory budget, so this "
                f"one uses {count:,} inducing points. Raise `memory` to be exact, or give `inducing_points`.",
                stacklevel=3,
            )
        if count is None or count >= len(targets):
            return Exact(gram, inputs, targets)
        return Inducing(gram, inputs, targets, count)

    def _in_target_units(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        fit = self._fit
        return fit.centre + fit.spread * mean, fit.scale * fit.spread.square() * variance.clamp(min=0)[:, None]

    def _fit_sharpness(self, labels: Tensor) -> float:
        rows = sample(len(labels), _CALIBRATION_EXAMPLES)
        mean, variance = self._in_target_units(*self._fit.solver.leave_one_out(rows))
        parts = labels[rows].split(rows_at_once(mean.shape[1]))
        return _USUAL_SHARPNESS * held_out_factor(
            lambda factor: zip(_class_predictions(mean, variance, _USUAL_SHARPNESS * factor), parts, strict=True)
        )


def _class_predictions(mean: Tensor, variance: Tensor, sharpness: float) -> Iterator[Prediction]:
    for means, variances in blocks((mean, variance), rows_at_once(mean.shape[1])):
        yield Categorical().predict(sharpness * means, torch.diag_embed(sharpness**2 * variances), 1.0)


def _one_hot(labels: Tensor) -> Tensor:
    if labels.shape[1] != 1 or (labels < 0).any() or (labels != labels.long()).any():
        raise PathKernelError("Classification takes one class index for each input. Recode the labels as 0, 1, 2, ...")
    return F.one_hot(labels[:, 0].long(), max(2, int(labels.max()) + 1)).double()


def _without_copies(inputs: Batch, targets: Tensor) -> tuple[Batch, Tensor]:
    """Repeated inputs that never differ in their targets are copies. As measurements, they would prove zero noise."""
    parts = leaves(inputs)
    if not all(isinstance(part, Tensor) and part.shape[:1] == targets.shape[:1] for part in parts):
        return inputs, targets
    rows = torch.cat([part.cpu().reshape(len(targets), -1) for part in parts], 1)
    distinct, groups = rows.unique(dim=0, return_inverse=True)
    first = groups.new_empty(len(distinct)).scatter_reduce(
        0, groups, torch.arange(len(rows)), "amin", include_self=False
    )
    if len(distinct) == len(rows) or not torch.equal(targets[first][groups], targets):
        return inputs, targets
    return take((inputs, targets), first.sort().values.tolist(), len(rows))
