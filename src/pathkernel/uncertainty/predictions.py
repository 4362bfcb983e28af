"""Predictive distributions. Each is one of torch's, in float64 on the CPU, that also splits its uncertainty in two.

``noise`` is what more data would not remove, and ``model_uncertainty`` is what it would. For real targets they are
variances that add up to ``variance``. For classes they are in nats and add up to ``entropy()``: the expected entropy,
and the mutual information between the label and the weights.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, MixtureSameFamily, Normal

from pathkernel.core.errors import PathKernelError

_BISECTIONS = 60  # halve a bracket down to float64's last digit


class Prediction(Distribution):
    """What every predictor returns. Targets shaped ``(N, 1)`` count as ``(N,)``, and never broadcast to ``(N, N)``."""

    noise: Tensor
    model_uncertainty: Tensor

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(self.align(value))

    def cdf(self, value: Any) -> Tensor:
        return super().cdf(self.align(value))

    def align(self, targets: Any) -> Tensor:
        """``targets`` in this distribution's shape, type and device."""
        targets = targets if isinstance(targets, Tensor) else torch.from_numpy(np.array(targets))
        targets = targets.cpu().double()
        return targets[..., 0] if targets.shape == (*self.batch_shape, 1) else targets


class RealPrediction(Prediction):
    """A prediction of real numbers."""

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds the target with probability ``level``.

        Args:
            level: A probability between 0 and 1.

        Returns:
            Two tensors in the shape of ``mean``.
        """
        if not 0 < level < 1:
            raise PathKernelError(f"level is a probability between 0 and 1, such as 0.9, but got {level}.")
        tail = torch.tensor((1 - level) / 2, dtype=torch.float64)
        return self.icdf(tail), self.icdf(1 - tail)


class NormalPrediction(RealPrediction, Normal):
    @classmethod
    def of(cls, mean: Tensor, noise: Tensor, model_uncertainty: Tensor) -> Self:
        """From ``(N,)`` or ``(N, outputs)`` means and variances."""
        mean, noise, model_uncertainty = map(_single_as_vector, torch.broadcast_tensors(mean, noise, model_uncertainty))
        model_uncertainty = model_uncertainty.clamp(min=0)
        variance = noise + model_uncertainty
        rounding = torch.finfo(mean.dtype).eps * mean.abs().clamp(min=1)  # torch refuses a width of zero
        prediction = cls(mean, variance.sqrt().where(variance > 0, rounding))
        prediction.noise, prediction.model_uncertainty = noise, model_uncertainty
        return prediction

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.mean, self.noise, self.model_uncertainty

    @staticmethod
    def mix(members: Sequence[Any]) -> "MixturePrediction":
        mean, noise, model_uncertainty, width = (
            torch.stack(part, -1) for part in zip(*((*member.parts, member.scale) for member in members), strict=True)
        )
        mixture = MixturePrediction(Categorical(torch.ones_like(mean)), Normal(mean, width))
        mixture.noise = noise.mean(-1)
        mixture.model_uncertainty = model_uncertainty.mean(-1) + mean.var(-1, correction=0)
        return mixture


class MixturePrediction(RealPrediction, MixtureSameFamily):
    """An equal mixture of normal predictions."""

    def icdf(self, value: Any) -> Tensor:
        value = self.align(value)
        low, high = self.component_distribution.icdf(value[..., None]).aminmax(dim=-1)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = self.component_distribution.cdf(middle[..., None]).mean(-1) < value
            low, high = middle.where(below, low), high.where(below, middle)
        return high


class LabelPrediction(Prediction):
    """A prediction of labels. ``logit_variance`` grows away from the training data, and ranks unfamiliar inputs."""

    logit_variance: Tensor
    mean_logits: Tensor
    parts: tuple[Tensor, ...]

    @classmethod
    def of(cls, log_probs: Tensor, noise: Tensor, mean_logits: Tensor, logit_variance: Tensor) -> Self:
        """``log_probs`` has the outcomes on its last axis. ``noise`` is the expected entropy."""
        prediction = cls(logits=cls._logits(log_probs))  # type: ignore[call-arg]
        entropy = prediction.entropy()
        prediction.noise = _single_as_vector(noise).minimum(entropy)
        prediction.model_uncertainty = entropy - prediction.noise
        prediction.mean_logits = mean_logits
        prediction.logit_variance = logit_variance.mean(1)
        prediction.parts = log_probs, noise, mean_logits, logit_variance
        return prediction

    @classmethod
    def mix(cls, members: Sequence[Any]) -> Self:
        log_probs, noise, logits, variance = map(torch.stack, zip(*(member.parts for member in members), strict=True))
        variance = variance.mean(0) + logits.var(0, correction=0)
        return cls.of(log_probs.logsumexp(0) - math.log(len(members)), noise.mean(0), logits.mean(0), variance)

    @staticmethod
    def _logits(log_probs: Tensor) -> Tensor:
        return log_probs


class CategoricalPrediction(LabelPrediction, Categorical):
    pass


class BernoulliPrediction(LabelPrediction, Bernoulli):
    @staticmethod
    def _logits(log_probs: Tensor) -> Tensor:
        return _single_as_vector(log_probs[..., 1] - log_probs[..., 0])


def concatenate(blocks: Sequence[Any]) -> Any:
    """One prediction from those of consecutive blocks of inputs."""
    return blocks[0].of(*map(torch.cat, zip(*(block.parts for block in blocks), strict=True)))


def _single_as_vector(values: Tensor) -> Tensor:
    return values[:, 0] if values.shape[1:] == (1,) else values
