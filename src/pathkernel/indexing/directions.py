"""Splits an example's score into parts, such as its tokens.

A score is the product of the example's loss gradient with one direction among the weights. So the part of each token is
the derivative of that token's loss along the direction.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pathkernel.core.batches import Batch
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.path import ModelPath
from pathkernel.indexing.projection import Projector


@dataclass(frozen=True)
class Direction:
    """One query's direction. Use it inside ``path.working()``."""

    path: ModelPath
    weights: Mapping[str, Tensor]

    @staticmethod
    def of_effects(projector: Projector, inverse: Tensor, output: Evaluator, query: Batch) -> "Direction":
        """The one that gives effects, at each model of the path."""
        vector = output.sign * projector.averaged(output, query)[0]
        solved = -(inverse @ vector.cpu()).to(vector)
        return Direction(projector.path, projector.basis.expanded(solved))

    @staticmethod
    def of_similarity(projector: Projector, output: Evaluator, query: Batch) -> "Direction":
        """The one that gives cosines at the middle model, but for the lengths of the two gradients."""
        gradients, _ = next(projector.gradients(output, query, projector.path.middle))
        twice = projector.basis.whitened(projector.basis.whitened(gradients))
        return Direction(projector.path, {name: -output.sign * each.dense()[0] for name, each in twice.items()})

    def derivatives(self, compute: Callable[[nn.Module], Tensor], model: int) -> Tensor:
        """Of each element of ``compute(model)``. A gradient is linear in the elements' weights, which gives all."""
        self.path.go_to(model)
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            values = compute(self.path.model)
        shares = torch.ones_like(values, requires_grad=True)
        parameters = [self.path.trained[name] for name in self.weights]
        gradients = torch.autograd.grad(values, parameters, shares, create_graph=True, allow_unused=True)
        pairs = [pair for pair in zip(gradients, self.weights.values(), strict=True) if pair[0] is not None]
        used = [gradient for gradient, _ in pairs]
        along = [direction.reshape(gradient.shape).to(gradient) for gradient, direction in pairs]
        return torch.autograd.grad(used, shares, along)[0].cpu()
