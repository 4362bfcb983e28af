"""Chooses, for each parameter, between the two routes of docs/method.md: a layer rule, or the general route."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathkernel.gradients.factors import Dense, Gradient, combine, widened, working_dtype
from pathkernel.gradients.general import jacobian_rows
from pathkernel.gradients.graph import GraphSummary, summarize
from pathkernel.gradients.ownership import Ownership, grouping, output_gradients


@dataclass(frozen=True)
class Layerwise:
    """What one ordinary backward pass gives."""

    gradients: dict[str, Gradient]
    rest: list[str]  # parameters that the values depend on, and that need the general route
    totals: Sequence[Tensor | None]  # the ordinary gradients that were asked for


class ExampleGradients:
    """Per-example gradients with respect to ``parameters``. Keep one for a model: it remembers the model's routes.

    >>> model = torch.nn.Linear(3, 2)
    >>> gradients = ExampleGradients(dict(model.named_parameters()))(model(torch.ones(5, 3))[:, 0])
    >>> gradients["weight"].dense().shape
    torch.Size([5, 2, 3])
    """

    def __init__(self, parameters: Mapping[str, Tensor], *, fast: bool = True) -> None:
        self.parameters = parameters
        self._fast = fast
        self._ownership = Ownership()

    def __call__(self, values: Tensor, weights: Tensor | None = None) -> dict[str, Gradient]:
        """The gradient of ``(weights * values)[b].sum()`` for each b. Parameters that play no part are left out.

        The graph is kept, so it can serve several calls.
        """
        if weights is None:
            weights = torch.ones_like(values)
        found = self.layerwise(values, weights)
        gradients = dict(found.gradients)
        if found.rest:
            blocks = jacobian_rows(values, weights, [self.parameters[name] for name in found.rest])
            for name, parts in zip(found.rest, zip(*blocks, strict=True), strict=True):
                gradients[name] = Dense(widened(torch.cat(parts)))
        return gradients

    def layerwise(self, values: Tensor, weights: Tensor, totals: Sequence[Tensor] = ()) -> Layerwise:
        """The gradients that layer rules give and, from the same pass, the ordinary gradients of ``totals``."""
        graph = summarize(values, self.parameters)
        if not self._fast:
            graph = GraphSummary(uncovered=graph.uncovered | {use.name for use in graph.uses})
        deltas, ordinary = output_gradients(values, weights, graph.uses, totals)
        strides = self._ownership.strides(values, weights, graph, deltas)
        coupled = {use.name for use, stride in zip(graph.uses, strides, strict=True) if stride is None}
        live = {parameter.untyped_storage().data_ptr() for parameter in self.parameters.values()}
        parts = defaultdict(list)
        with torch.no_grad():
            for use, delta, stride in zip(graph.uses, deltas, strides, strict=True):
                if stride is None or delta is None or use.name in coupled:
                    continue
                group = grouping(len(values), stride, working_dtype(use.parameter.dtype), live)
                parts[use.name].append(use.gradient(delta, group))
        gradients = {name: combine(each) for name, each in parts.items()}
        return Layerwise(gradients, sorted(graph.uncovered | coupled), ordinary)
