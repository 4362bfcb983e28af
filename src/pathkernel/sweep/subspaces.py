"""The parameters for which each query's gradient stays in a small subspace, and is held as coordinates in it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pathkernel.core.asking import can_split
from pathkernel.core.models import stacked_norms
from pathkernel.core.queries import SAMPLE, Queries
from pathkernel.gradients import Dense, ExampleGradients, Gradient, working_dtype
from pathkernel.gradients.subspaces import Rows, Subspace
from pathkernel.optimizers import SCALAR, Filter, Rule, optimizer_class, rule_for
from pathkernel.replay.replica import Replica


class LeftSubspaceError(Exception):
    """A gradient left its subspace, as when a table's rows are chosen by trained weights."""


def rules_of(replica: Replica) -> set[Rule]:
    return {rule_for(optimizer_class(name)) for name in replica.recording.optimizer_names}


def parameters_with_subspaces(replica: Replica, queries: Queries) -> list[str]:
    """Those whose layer gets the same input at both ends of the run, under an optimizer that keeps the subspace."""
    if any(part.rows is not None for part in queries.parts):
        return []
    first = queries.parts[0]
    sample = first[[row % first.count for row in range(SAMPLE)]]  # one row alone has other layer rules
    replica.seek(replica.recording.steps)
    replica.evaluate()
    if first.count == 1 and not can_split(sample):  # an output or a model that is written for one example
        return []
    at_the_end = Subspaces.of(replica, sample, replica.trained).subspaces
    if not rules_of(replica) <= SCALAR:
        at_the_end = {name: subspace for name, subspace in at_the_end.items() if isinstance(subspace, Rows)}
    if not at_the_end:
        return []
    replica.seek(0)
    names = []
    for name, gradient in _gradients(replica, sample).items():
        if name in at_the_end:
            _, outside = at_the_end[name].coordinates(gradient)
            names += [] if outside else [name]
    return names


@dataclass(frozen=True)
class Subspaces:
    """Holds what belongs to a parameter with a subspace as coordinates in it, and leaves the rest as it is."""

    parameters: Mapping[str, Tensor]
    subspaces: Mapping[str, Subspace]
    count: int

    @staticmethod
    def of(replica: Replica, queries: Queries, names: Collection[str]) -> "Subspaces":
        """Around the queries' gradients at the replica's present weights."""
        gradients = _gradients(replica, queries) if names else {}
        found = {name: subspace for name in names if (subspace := Subspace.around(gradients.get(name)))}
        return Subspaces(replica.trained, found, queries.count)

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
        """The queries' gradients; and for each subspace, whether one of them lies outside."""
        found = {name: each.coordinates(gradients[name]) for name, each in self.subspaces.items() if name in gradients}
        held = {name: Dense(values) for name, (values, _) in found.items()}
        return {**gradients, **held}, [outside for _, outside in found.values()]

    def project(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors in the parameters' shapes. One with a subspace gets a row for each query."""
        return {name: self.subspaces[name].project(each) if name in self else each for name, each in tensors.items()}

    def restrict(self, name: str, step: Filter) -> Filter:
        if name not in self:
            return step
        subspace = self.subspaces[name]
        if step.preconditioner is not None:
            raise LeftSubspaceError
        rate, gain, momentum = map(subspace.restrict, (step.rate, step.gain, step.momentum))
        return replace(step, rate=rate, gain=gain, momentum=momentum)

    def dot(self, gradients: Mapping[str, Gradient], projected: Mapping[str, Tensor]) -> Tensor:
        """``(Q,)`` products, summed over the parameters."""
        total = next(iter(projected.values())).new_zeros(self.count)
        for name, gradient in gradients.items():
            if name in self:
                total += (gradient.dense() * projected[name]).flatten(1).sum(1)
            else:
                total += gradient.dot(projected[name][None])[0]
        return total

    def squared_norms(self, projected: Mapping[str, Tensor]) -> Tensor:
        """``(Q,)``, summed over the parameters."""
        total = next(iter(projected.values())).new_zeros(self.count)
        shared = [tensor for name, tensor in projected.items() if name not in self]
        if shared:
            total += stacked_norms(shared).square().sum()
        for name in self.subspaces:
            total += projected[name].flatten(1).square().sum(1)
        return total

    def products(self, name: str, held: Tensor, gradient: Gradient) -> Tensor:
        """With B examples' gradients, ``(Q, B)``."""
        return self.subspaces[name].products(held, gradient) if name in self else gradient.dot(held)

    def expand(self, name: str, held: Tensor) -> Tensor:
        """In the parameter's own shape."""
        return self.subspaces[name].gradient(held).dense() if name in self else held


def _gradients(replica: Replica, queries: Queries) -> dict[str, Gradient]:
    replica.evaluate()
    values = queries()
    return ExampleGradients(replica.trained).layerwise(values, torch.ones_like(values)).gradients
