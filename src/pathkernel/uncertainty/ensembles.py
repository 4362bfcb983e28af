"""Equal mixtures of networks, posteriors or Gaussian processes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from pathkernel.core.batches import Batch
from pathkernel.core.calling import snapshot
from pathkernel.core.data import blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.kernels.base import as_batch
from pathkernel.uncertainty.likelihoods import Likelihood, check_likelihood
from pathkernel.uncertainty.network import evaluate
from pathkernel.uncertainty.predictions import LabelPrediction, NormalPrediction, Prediction

_ROWS = 64  # inputs in one forward pass


@runtime_checkable
class Predictor(Protocol):
    def predict(self, inputs: Batch) -> Prediction: ...


@dataclass(frozen=True)
class _PointEstimate:
    model: nn.Module
    likelihood: Likelihood
    noise: float

    @torch.no_grad()
    def predict(self, inputs: Batch) -> Prediction:
        outputs = torch.cat([evaluate(self.model, block).cpu() for block in blocks(inputs, _ROWS)]).double()
        latents = self.likelihood.latent(outputs).shape[1]
        return self.likelihood.predict(
            outputs, outputs.new_zeros(()).expand(len(outputs), latents, latents), self.noise
        )


@dataclass(frozen=True)
class Ensemble:
    """`ensemble` makes it."""

    members: tuple[Predictor, ...]

    def predict(self, inputs: Batch) -> Prediction:
        """The mixture of the members' predictions. Their disagreement counts as model uncertainty."""
        inputs = as_batch(inputs)
        predictions: list[Any] = [member.predict(inputs) for member in self.members]
        mixable = all(isinstance(prediction, NormalPrediction | LabelPrediction) for prediction in predictions)
        if not mixable or len({(type(prediction), prediction.parts[0].shape) for prediction in predictions}) > 1:
            raise PathKernelError(
                "The members do not predict the same kind and number of targets. Give networks, posteriors or "
                "Gaussian processes that were fitted to one task."
            )
        return predictions[0].mix(predictions)


def ensemble(models: Iterable[nn.Module | Predictor], likelihood: Likelihood | None = None) -> Ensemble:
    """A deep ensemble (Lakshminarayanan et al. 2017, arXiv 1612.01474), or an ensemble of posteriors.

    ``models`` are networks trained from different seeds, which need their ``likelihood`` and are copied, or results of
    `posterior` and `GaussianProcess.fit`, which have their own.

    >>> from pathkernel.uncertainty.likelihoods import Gaussian
    >>> prediction = ensemble([nn.Linear(3, 1) for _ in range(5)], Gaussian(noise=0.5)).predict(torch.ones(2, 3))
    >>> prediction.noise
    tensor([0.2500, 0.2500], dtype=torch.float64)
    """
    if not isinstance(models, Iterable) or isinstance(models, nn.Sequential):
        raise PathKernelError("An ensemble takes a list of models, but got one. For one model, use posterior.")
    members = tuple(_member(model, likelihood) for model in models)
    if not members:
        raise PathKernelError("An ensemble needs at least one model, but the list is empty.")
    return Ensemble(members)


def _member(model: nn.Module | Predictor, likelihood: Likelihood | None) -> Predictor:
    if isinstance(model, Ensemble):
        raise PathKernelError("An ensemble cannot hold another. Give that one's `members` in its place.")
    if isinstance(model, Predictor) and not isinstance(model, nn.Module):
        return model
    model, likelihood = snapshot(model), check_likelihood(likelihood)
    if likelihood.stated_noise is None:
        raise PathKernelError(
            "Plain networks do not know their noise. Give Gaussian(noise=...), train with HeteroscedasticGaussian(), "
            "or let posteriors fit it: ensemble([posterior(model, data, Gaussian()) for model in models])."
        )
    return _PointEstimate(model, likelihood, likelihood.stated_noise)
