"""Chooses, for each parameter, between the layer rules and the general route."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathkernel.gradients.factors import Dense, Gradient, combine, working_dtype
from pathkernel.gradients.general import jacobian_rows
from pathkernel.gradients.graph import Survey, survey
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
        weights = torch.ones_like(values) if weights is None else weights
        found = self.layerwise(values, weights)
        if not found.rest:
            return found.gradients
        blocks = jacobian_rows(values, weights, [self.parameters[name] for name in found.rest])
        joined = [torch.cat(parts) for parts in zip(*blocks, strict=True)]
        rest = {name: Dense(rows.to(working_dtype(rows.dtype))) for name, rows in zip(found.rest, joined, strict=True)}
        return {**found.gradients, **rest}

    def layerwise(self, values: Tensor, weights: Tensor, totals: Sequence[Tensor] = ()) -> Layerwise:
        """The gradients that layer rules give and, from the same pass, the ordinary gradients of ``totals``."""
        found = survey(values, self.parameters)
        if not self._fast:
            found = Survey(uncovered=found.uncovered | {site.name for site in found.sites})
        sites, rest = found.sites, found.uncovered
        deltas, ordinary = output_gradients(values, weights, sites, totals)
        strides = self._ownership.strides(values, weights, found, deltas)
        rest |= {site.name for site, stride in zip(sites, strides, strict=True) if stride is None}
        parts, live = defaultdict(list), {each.untyped_storage().data_ptr() for each in self.parameters.values()}
        with torch.no_grad():
            for site, delta, stride in zip(sites, deltas, strides, strict=True):
                if stride is not None and delta is not None and site.name not in rest:
                    group = grouping(len(values), stride, working_dtype(site.parameter.dtype), live)
                    parts[site.name].append(site.gradient(delta, group))
        return Layerwise({name: combine(uses) for name, uses in parts.items()}, sorted(rest), ordinary)
