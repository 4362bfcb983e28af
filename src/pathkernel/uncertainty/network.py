"""A trained network, frozen in time, as a linear function of its weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch, leaves, take
from pathkernel.core.calling import call_on_any, results_of, snapshot
from pathkernel.core.errors import PathKernelError
from pathkernel.core.evaluation import Evaluation
from pathkernel.core.memory import SHARED_CACHE, bytes_in, how_many, saved_bytes
from pathkernel.gradients import Dense, ExampleGradients, Gradient, widened
from pathkernel.gradients.factors import Outer
from pathkernel.gradients.rewrites import Differentiable
from pathkernel.uncertainty.examples import as_rows
from pathkernel.uncertainty.likelihoods import Likelihood, Regression

Gradients = dict[str, Gradient]
"""The gradients of B values, by parameter."""

_BLOCK_BYTES = 8 * SHARED_CACHE  # larger blocks are no faster


def is_rank_one(gradient: Gradient) -> TypeGuard[Outer]:
    return isinstance(gradient, Outer) and gradient.rank == 1


def output_rows(model: nn.Module, inputs: Batch) -> Tensor:
    """The model's outputs, ``(B, O)``."""
    return widened(as_rows(call_on_any(model, inputs), inputs))


def check_logits(evaluate: Evaluation, inputs: Batch, likelihood: Likelihood) -> None:
    """A classifier's likelihood would apply a softmax or a sigmoid to probabilities a second time."""
    if isinstance(likelihood, Regression):
        return
    with torch.no_grad(), Differentiable(dict) as mode:
        outputs = evaluate(take(inputs, slice(2)))
    for _, result in mode.squashed:
        if result.min() >= 0 and torch.equal(widened(result).flatten(), outputs.flatten()):
            raise PathKernelError(
                "The model ends in a softmax or a sigmoid, and the likelihood takes logits. Pass the model without "
                "that last step."
            )


@dataclass(frozen=True)
class Sizes:
    """What one example costs."""

    latents: int  # values whose covariance is predicted
    rank: int  # rows that it adds to the curvature
    width: int  # numbers that hold one gradient
    activations: int  # bytes of one forward pass
    rows: int  # the most examples that one pass should take

    def block(self, gradients: int, memory: int, extra: int = 0) -> int:
        """Examples to take at once, if each has so many gradients and each of those ``extra`` more numbers."""
        each = 2 * self.activations + 3 * 8 * gradients * (self.width + extra)
        return how_many(each, min(memory // 4, _BLOCK_BYTES), self.rows)


class LinearisedNetwork:
    """The weights that require gradients are the uncertain ones. Where none does, all are."""

    def __init__(self, model: nn.Module, likelihood: Likelihood) -> None:
        self.model, self.likelihood = snapshot(model), likelihood
        floating = {name: weight for name, weight in self.model.named_parameters() if weight.is_floating_point()}
        if not floating:
            raise PathKernelError("The model has no weights, so it has no posterior. Give a trained network.")
        trainable: dict[str, Tensor] = {name: weight for name, weight in floating.items() if weight.requires_grad}
        if not trainable:
            trainable = {name: weight.requires_grad_() for name, weight in floating.items()}
        self._evaluate = Evaluation(self.model, output_rows)
        self._gradients = ExampleGradients(trainable)
        self.weights = {name: weight.detach() for name, weight in trainable.items()}
        self.count = sum(weight.numel() for weight in self.weights.values())
        self.device = next(iter(self.weights.values())).device

    @torch.no_grad()
    def outputs(self, inputs: Batch) -> Tensor:
        return self._evaluate(inputs)

    def sizes(self, inputs: Batch) -> Sizes:
        check_logits(self._evaluate, inputs, self.likelihood)
        sample = take(inputs, slice(2))
        outputs, gradients = self.jacobian(sample, first=1)
        activations = self._activation_bytes(sample) // len(outputs)
        width, factored = 0, True
        for name, gradient in gradients[0].items():
            weight = self.weights[name]
            width += gradient.left.shape[2] + gradient.right.shape[2] if is_rank_one(gradient) else weight.numel()
            factored &= is_rank_one(gradient) or weight.ndim < 2
        latents = self.likelihood.latent(outputs).shape[1]
        return Sizes(latents, self.likelihood.rank(outputs), width, activations, rows=1024 if factored else 32)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _activation_bytes(self, inputs: Batch) -> int:
        """Frozen layers leave nothing in the graph, so the modules' results are counted too."""
        with results_of(self.model.modules()) as results:
            _, saved = saved_bytes(partial(self._evaluate, inputs), self.model.parameters())
        return max(saved, bytes_in(leaf for leaf in leaves(results) if isinstance(leaf, Tensor)))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def jacobian(self, inputs: Batch, first: int | None = None) -> tuple[Tensor, list[Gradients]]:
        """The outputs, and the gradients of each latent value."""
        outputs = self._evaluate(inputs)
        latent = self.likelihood.latent(outputs)
        units = torch.eye(latent.shape[1], dtype=latent.dtype, device=latent.device)[:first]
        return outputs.detach(), [self._pull(latent, unit.expand_as(latent)) for unit in units]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fisher_rows(self, inputs: Batch, probes: Iterable[Tensor]) -> list[Gradients]:
        """``Jᵀ S probe`` for each of ``probes``, ``(R,)`` or ``(B, R)``, where ``S Sᵀ`` is the Fisher information."""
        outputs = self._evaluate(inputs)
        latent, outputs = self.likelihood.latent(outputs), outputs.detach()
        roots = (self.likelihood.fisher_root(outputs, probe.to(outputs).expand(len(outputs), -1)) for probe in probes)
        return [self._pull(latent, root) for root in roots]

    def _pull(self, latent: Tensor, cotangent: Tensor) -> Gradients:
        found = self._gradients(latent, cotangent)
        return {
            name: found.get(name) or Dense(latent.new_zeros(()).expand(len(latent), *weight.shape))
            for name, weight in self.weights.items()
        }
