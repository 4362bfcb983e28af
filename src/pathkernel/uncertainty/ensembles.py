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
from pathkernel.core.evaluation import Evaluation, without_autocast
from pathkernel.kernels.base import as_batch
from pathkernel.uncertainty.likelihoods import Likelihood, check_likelihood
from pathkernel.uncertainty.network import check_logits, output_rows
from pathkernel.uncertainty.predictions import LabelPrediction, NormalPrediction, Prediction

_ROWS = 64  # inputs in one forward pass


@runtime_checkable
class Predictor(Protocol):
    def predict(self, inputs: Batch) -> Prediction: ...


@dataclass(frozen=True)
class _PointEstimate:
    evaluate: Evaluation
    likelihood: Likelihood
    noise: float

    @torch.no_grad()
    @without_autocast()
    def predict(self, inputs: Batch) -> Prediction:
        check_logits(self.evaluate, as_batch(inputs), self.likelihood)
        outputs = torch.cat([self.evaluate(block).cpu() for block in blocks(as_batch(inputs), _ROWS)]).double()
        latents = self.likelihood.latent(outputs).shape[1]
        certain = outputs.new_zeros(()).expand(len(outputs), latents, latents)
        return self.likelihood.predict(outputs, certain, self.noise)


@dataclass(frozen=True)
class Ensemble:
    """An equal mixture of its ``members``. `ensemble` makes it."""

    members: tuple[Predictor, ...]

    def predict(self, inputs: Batch) -> Prediction:
        """The mixture of the members' predictions. Their disagreement counts as model uncertainty.

        Args:
            inputs: N inputs, in the form that the members take.

        Returns:
            A mixture of Normals, a Categorical or a Bernoulli, with one marginal for each input.

        Raises:
            PathKernelError: If the members predict different kinds or numbers of targets.
        """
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

    Args:
        models: Networks trained from different seeds, which are copied and evaluated without dropout. Or results of
            `posterior` and `GaussianProcess.fit`.
        likelihood: What plain networks were trained with. The other kinds of member have their own.

    Returns:
        An `Ensemble`, whose ``predict(inputs)`` gives a ``torch.distributions`` object.

    Raises:
        PathKernelError: If there is no member, or plain networks come without a likelihood that states its noise.

    Examples:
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
    return _PointEstimate(Evaluation(model, output_rows), likelihood, likelihood.stated_noise)
