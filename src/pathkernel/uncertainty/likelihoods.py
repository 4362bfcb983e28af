"""Likelihoods, and the priors that penalties stand for.

A likelihood is a per-example loss, ``likelihood(model, (inputs, targets))``: the negative log-likelihood. So the object
that `pathkernel.record` trains with is the one that `pathkernel.posterior` and `pathkernel.ensemble` predict with.

>>> model = torch.nn.Linear(3, 4)
>>> Categorical()(model, (torch.zeros(5, 3), torch.tensor([0, 1, 2, 3, 0]))).shape
torch.Size([5])
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathkernel.core.batches import Batch
from pathkernel.core.calling import call
from pathkernel.core.errors import PathKernelError
from pathkernel.uncertainty.averaging import average, logit_draws
from pathkernel.uncertainty.examples import as_rows, as_targets, split
from pathkernel.uncertainty.predictions import BernoulliPrediction, CategoricalPrediction, NormalPrediction, Prediction
from pathkernel.uncertainty.priors import prior_std, ridge, weight_decay

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Likelihood",
    "prior_std",
    "ridge",
    "weight_decay",
]


class Likelihood(ABC):
    """How targets arise from a model's outputs ``(B, O)``, through the ``(B, C)`` latent values that are uncertain."""

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        """The negative log-likelihood of each example.

        Args:
            model: A module that returns ``(B,)`` or ``(B, outputs)``.
            batch: ``(*inputs, targets)``, or a mapping of keyword inputs with the key ``"labels"``.

        Returns:
            The losses, ``(B,)``.

        Raises:
            PathKernelError: If the targets do not suit this likelihood or the outputs' shape.
        """
        inputs, targets = split(batch)
        return self.nll(as_rows(call(model, inputs), inputs), as_targets(targets))

    @abstractmethod
    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of each row of ``outputs``."""

    def latent(self, outputs: Tensor) -> Tensor:
        return outputs

    def rank(self, outputs: Tensor) -> int:
        """The rank R of one example's Fisher information."""
        return self.latent(outputs).shape[1]

    @abstractmethod
    def fisher_root(self, outputs: Tensor, probe: Tensor) -> Tensor:
        """``S @ probe`` for each example, ``(B, R)`` to ``(B, C)``. ``S Sᵀ`` is its Fisher information."""

    @property
    def stated_noise(self) -> float | None:
        """The factor on the noise that the likelihood itself states, if any."""
        return 1.0

    @property
    def fits_noise(self) -> bool:
        """Whether a posterior fits that factor by the evidence."""
        return self.stated_noise is None

    @abstractmethod
    def predict(self, outputs: Tensor, covariance: Tensor, noise: Tensor | float) -> Prediction:
        """The prediction under a ``(B, C, C)`` covariance of the latent values.

        ``noise`` multiplies the variance of real targets, and is the temperature of a classifier.
        """


class Regression(Likelihood):
    """Real targets, with Gaussian noise around the latent values."""

    @abstractmethod
    def noise_shape(self, outputs: Tensor) -> Tensor:
        """The noise's standard deviation up to a factor, ``(B, C)``."""

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean = self.latent(outputs)
        return (_shaped_like(mean, targets) - mean) / self.noise_shape(outputs)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        variance = 1.0 if self.stated_noise is None else self.stated_noise
        if variance == 0:
            raise PathKernelError("A loss cannot have zero noise. Train with Gaussian(), or with a positive noise.")
        squares = self.residuals(outputs, targets).square() / variance
        return (0.5 * (squares + math.log(2 * math.pi * variance)) + self.noise_shape(outputs).log()).sum(1)

    def fisher_root(self, outputs: Tensor, probe: Tensor) -> Tensor:
        return probe / self.noise_shape(outputs)

    def predict(self, outputs: Tensor, covariance: Tensor, noise: Tensor | float) -> Prediction:
        variance = noise * self.noise_shape(outputs).square()
        return NormalPrediction.of(self.latent(outputs), variance, covariance.diagonal(dim1=1, dim2=2))


@dataclass(frozen=True)
class Gaussian(Regression):
    """``y ~ N(f(x), noise²)``, for a model that puts out one mean for each real target.

    Args:
        noise: The standard deviation, in the targets' units. Without it, the loss takes it as 1 and a posterior fits
            it for each output.

    Raises:
        PathKernelError: If ``noise`` is negative or not finite.

    Examples:
        >>> Gaussian(noise=1.0).nll(torch.zeros(2, 1), torch.tensor([0.0, 1.0]))
        tensor([0.9189, 1.4189])
    """

    noise: float | None = None

    def __post_init__(self) -> None:
        if self.noise is not None and not 0 <= self.noise < math.inf:
            raise PathKernelError(f"noise is a standard deviation, so it must be 0 or more, but got {self.noise}.")

    @property
    def stated_noise(self) -> float | None:
        return None if self.noise is None else float(self.noise) ** 2

    def noise_shape(self, outputs: Tensor) -> Tensor:
        return torch.ones_like(outputs)


@dataclass(frozen=True)
class HeteroscedasticGaussian(Regression):
    """``y ~ N(mean(x), softplus(s(x))²)``, for a model that puts out its means and then as many values ``s``.

    Outputs are ``(B, 2 T)`` for targets ``(B, T)``, or ``(B, 2)`` for ``(B,)``. A posterior fits a factor on the noise.

    Examples:
        >>> HeteroscedasticGaussian()(nn.Linear(3, 2), (torch.zeros(5, 3), torch.zeros(5))).shape
        torch.Size([5])
    """

    @property
    def fits_noise(self) -> bool:
        return True  # a network learns the size of its training errors, which is less than the noise

    def latent(self, outputs: Tensor) -> Tensor:
        if outputs.shape[1] % 2:
            raise PathKernelError(
                f"HeteroscedasticGaussian needs a mean and a width for each target, but the model has "
                f"{outputs.shape[1]} outputs. Double the last layer, or use Gaussian()."
            )
        return outputs.chunk(2, 1)[0]

    def noise_shape(self, outputs: Tensor) -> Tensor:
        return F.softplus(outputs.chunk(2, 1)[1]) + 1e-6  # keeps the loss finite on targets that are fitted exactly


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """``P(y = 1) = sigmoid(f(x))``, with one logit for each label.

    Outputs are ``(B, labels)``, and targets lie between 0 and 1, in that shape or as ``(B,)`` for one label.

    Examples:
        >>> Bernoulli().nll(torch.zeros(2, 1), torch.tensor([0, 1]))
        tensor([0.6931, 0.6931])
    """

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = _shaped_like(outputs, targets)
        if ((targets < 0) | (targets > 1)).any():
            raise PathKernelError("Bernoulli takes targets between 0 and 1. Recode the labels as 0 and 1.")
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def fisher_root(self, outputs: Tensor, probe: Tensor) -> Tensor:
        return probe * (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()

    def predict(self, outputs: Tensor, covariance: Tensor, noise: Tensor | float) -> Prediction:
        mean, variance = outputs / noise, covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        draws = logit_draws(mean.reshape(-1, 1), variance.reshape(-1, 1, 1)).view(*mean.shape, -1, 1)
        return BernoulliPrediction.of(*average(F.pad(draws, (1, 0))), mean, variance)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """``P(y = c) = softmax(f(x))[c]``, for logits ``(B, classes)`` and class indices ``(B,)``.

    Examples:
        >>> Categorical().nll(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor([1.3863, 1.3863])
    """

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes, targets = self.rank(outputs) + 1, targets.to(outputs.device)
        if (
            targets.numel() != len(outputs)
            or ((targets < 0) | (targets >= classes) | (targets != targets.long())).any()
        ):
            raise PathKernelError(
                f"Categorical takes one class index from 0 to {classes - 1} for each example, but got targets of shape "
                f"{tuple(targets.shape)} from {targets.min()} to {targets.max()}. Recode the labels as such indices."
            )
        return F.cross_entropy(outputs, targets.reshape(-1).long(), reduction="none")

    def latent(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(1, keepdim=True)  # no data can pin down a shift of all logits

    def rank(self, outputs: Tensor) -> int:
        if outputs.shape[1] < 2:
            raise PathKernelError("Categorical needs a logit for each class. For a single logit, use Bernoulli().")
        return outputs.shape[1] - 1

    def fisher_root(self, outputs: Tensor, probe: Tensor) -> Tensor:
        # The information is diag(s) (I - s sᵀ) diag(s) with s² the probabilities. A Householder reflection gives
        # a basis of the C - 1 directions that are orthogonal to s.
        roots = (0.5 * outputs.log_softmax(1)).exp()
        mirror = torch.cat([roots[:, :-1], 1 + roots[:, -1:]], 1)
        probe = F.pad(probe, (0, 1))
        return roots * (probe - mirror * (probe * mirror).sum(1, keepdim=True) / mirror[:, -1:])

    def predict(self, outputs: Tensor, covariance: Tensor, noise: Tensor | float) -> Prediction:
        self.rank(outputs)
        mean, variance = self.latent(outputs) / noise, covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        return CategoricalPrediction.of(*average(logit_draws(mean, covariance)), mean, variance)


def check_likelihood(likelihood: object) -> Likelihood:
    if not isinstance(likelihood, Likelihood):
        raise PathKernelError(
            f"{likelihood!r} is not a likelihood. Give one from pathkernel.likelihoods: Gaussian(), "
            "HeteroscedasticGaussian(), Bernoulli() or Categorical()."
        )
    return likelihood


def _shaped_like(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.shape != outputs.shape and (*targets.shape, 1) != outputs.shape:
        raise PathKernelError(
            f"The model predicts {tuple(outputs.shape)} values, but the targets have shape {tuple(targets.shape)}. "
            "Give one target for each value, or use the likelihood that the model was trained with."
        )
    return targets.to(outputs).reshape(outputs.shape)
