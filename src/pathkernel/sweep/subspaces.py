"""The parameters for which each query's gradient stays in a small subspace, and is held as coordinates in it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pathkernel.core.models import stacked_norms
from pathkernel.gradients import Dense, ExampleGradients, Gradient, working_dtype
from pathkernel.gradients.subspaces import Rows, Subspace
from pathkernel.optimizers import SCALAR, Filter, optimizer_class, rule_for
from pathkernel.replay.queries import Queries

_SAMPLE = 4


class StrayedError(Exception):
    """A gradient left its subspace, as when a table's rows are chosen by trained weights."""


def confined_parameters(queries: Queries) -> list[str]:
    """Those whose layer gets the same input at both ends of the run, under an optimizer that keeps the subspace."""
    replica = queries.replica
    if queries.rows is not None:
        return []
    rules = {rule_for(optimizer_class(name)) for name in replica.recording.optimizer_names}
    sample = queries[[row % queries.count for row in range(_SAMPLE)]]  # one row alone has other layer rules
    replica.seek(replica.recording.steps)
    replica.evaluate()
    if queries.count == 1 and not sample.can_split():  # an output or a model that is written for one example
        return []
    last = Subspaces.of(sample, replica.trained).subspaces
    last = {name: each for name, each in last.items() if rules <= SCALAR or isinstance(each, Rows)}
    if not last:
        return []
    replica.seek(0)
    return [name for name, each in _gradients(sample).items() if name in last and not last[name].coordinates(each)[1]]


@dataclass(frozen=True)
class Subspaces:
    """Holds what belongs to a confined parameter as coordinates, and leaves the rest as it is."""

    parameters: Mapping[str, Tensor]
    subspaces: Mapping[str, Subspace]
    count: int

    @staticmethod
    def of(queries: Queries, names: Collection[str]) -> "Subspaces":
        """Around the queries' gradients at the replica's present weights."""
        gradients = _gradients(queries) if names else {}
        found = {name: subspace for name in names if (subspace := Subspace.around(gradients.get(name)))}
        return Subspaces(queries.replica.trained, found, queries.count)

    def __contains__(self, name: str) -> bool:
        return name in self.subspaces

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of what one query holds for each parameter."""
        whole = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        return whole | {name: subspace.coordinate_shape for name, subspace in self.subspaces.items()}

    @cached_property
    def query_bytes(self) -> int:
        sizes = {name: working_dtype(parameter.dtype).itemsize for name, parameter in self.parameters.items()}
        return sum(math.prod(shape) * sizes[name] for name, shape in self.shapes.items())

    def take(self, rows: Tensor) -> "Subspaces":
        return Subspaces(self.parameters, {name: each.take(rows) for name, each in self.subspaces.items()}, len(rows))

    def coordinates(self, gradients: Mapping[str, Gradient]) -> tuple[dict[str, Gradient], list[Tensor]]:
        """The queries' gradients; and for each confined parameter, whether one of them lies outside."""
        found = {name: each.coordinates(gradients[name]) for name, each in self.subspaces.items() if name in gradients}
        held = {name: Dense(values) for name, (values, _) in found.items()}
        return {**gradients, **held}, [outside for _, outside in found.values()]

    def project(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors in the parameters' shapes. A confined one gets a row for each query."""
        return {name: self.subspaces[name].project(each) if name in self else each for name, each in tensors.items()}

    def restrict(self, name: str, step: Filter) -> Filter:
        if name not in self:
            return step
        subspace = self.subspaces[name]
        return replace(step, rate=subspace.restrict(step.rate), gain=subspace.restrict(step.gain))

    def dot(self, gradients: Mapping[str, Gradient], projected: Mapping[str, Tensor]) -> Tensor:
        """``(Q,)`` products, summed over the parameters."""
        parts = [
            (each.dense() * projected[name]).flatten(1).sum(1) if name in self else each.dot(projected[name][None])[0]
            for name, each in gradients.items()
        ]
        return torch.stack(parts).sum(0) if parts else next(iter(projected.values())).new_zeros(self.count)

    def squared_norms(self, projected: Mapping[str, Tensor]) -> Tensor:
        """``(Q,)``, summed over the parameters."""
        shared = [each for name, each in projected.items() if name not in self]
        own = (projected[name].flatten(1).square().sum(1) for name in self.subspaces)
        total = sum(own, stacked_norms(shared).square().sum() if shared else 0)
        return total.expand(self.count)  # type: ignore[union-attr]

    def products(self, name: str, held: Tensor, gradient: Gradient) -> Tensor:
        """With B examples' gradients, ``(Q, B)``."""
        return self.subspaces[name].products(held, gradient) if name in self else gradient.dot(held)

    def expand(self, name: str, held: Tensor) -> Tensor:
        """In the parameter's own shape."""
        return self.subspaces[name].gradient(held).dense() if name in self else held


def _gradients(queries: Queries) -> dict[str, Gradient]:
    queries.replica.evaluate()
    values = queries()
    return ExampleGradients(queries.replica.trained).layerwise(values, torch.ones_like(values)).gradients
