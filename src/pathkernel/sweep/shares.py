"""The optimizer's filter run backwards: how much each gradient's share of the weights moved each query."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathkernel.core.memory import bytes_in
from pathkernel.gradients import Dense, ExampleGradients, Gradient, Products
from pathkernel.gradients.graph import cancelled_biases
from pathkernel.optimizers import Filter
from pathkernel.replay.queries import Queries
from pathkernel.replay.replica import Move
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.backward import Plan, Sweep
from pathkernel.sweep.blocks import in_blocks
from pathkernel.sweep.quadrature import DEFAULT, MeanGradient, MeanGradients, Quadrature
from pathkernel.sweep.subspaces import StrayedError, Subspaces, confined_parameters
from pathkernel.sweep.tape import BackwardPass, Tape

_COPIES = 3  # ψ, u and the φ of a split step


@dataclass(frozen=True)
class Question:
    """Queries, with how to take them through sweeps of shares."""

    queries: Queries
    confined: Collection[str]
    plan: Plan

    @staticmethod
    def of(queries: Queries, budget: int, result_bytes: int = 0) -> "Question":
        """``result_bytes`` is what a sweep gathers for each query."""
        replica, graph, confined = queries.replica, queries.check(), confined_parameters(queries)
        # A confined parameter is held in full only for a moment, by the general route.
        held = sum(bytes_in([each]) * (1 if name in confined else _COPIES) for name, each in replica.trained.items())
        plan = Plan.make(replica, budget, queries.count, held + graph + result_bytes, layerwise=True)
        return Question(queries, confined, plan)

    def answer(self, description: str, start: Callable[[Queries, Collection[str]], "ShareSweep"]) -> dict[str, Tensor]:
        """The results of the sweeps that ``start(block, confined)`` makes, for all queries."""

        def sweep(block: Queries, confined: Collection[str], advance: Callable[[], None]) -> dict[str, Tensor]:
            (made := start(block, confined)).run(self.plan, advance)
            return made.results()

        def work(block: Queries, advance: Callable[[], None]) -> dict[str, Tensor]:
            with suppress(StrayedError):
                return sweep(block, self.confined, advance)
            parts = [sweep(block[rows], (), advance) for rows in block.blocks(max(1, self.plan.queries // _COPIES))]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        return in_blocks(description, self.queries, self.plan, work)


class ShareSweep(Sweep):
    """In the method's notation, ``_weights`` is ψ and ``momenta`` is u. Subclasses take the examples' scores."""

    def __init__(
        self, queries: Queries, confined: Collection[str], *, fast: bool = True, quadrature: Quadrature = DEFAULT
    ) -> None:
        super().__init__(queries.replica, queries.count)
        self.queries, self._products = queries, Products()
        self._subspaces = Subspaces.of(queries, confined)
        self.shapes = self._subspaces.shapes
        self.routes = ExampleGradients(self.parameters, fast=fast)
        self.lines = MeanGradients(queries, ExampleGradients(self.parameters, fast=fast), quadrature, self._subspaces)
        self.regularization = torch.zeros_like(self.lines.closed)
        self._weights: dict[str, Tensor] = {}
        self._scratch: dict[tuple[tuple[int, ...], int, torch.dtype], Tensor] = {}
        self._mean: MeanGradient

    @staticmethod
    def keep(move: Move) -> Filter:
        return replace(move.filter(), scaling={})

    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        self._products.doubt()
        for tape, mean in self.lines.backwards(stretch, plan.spare):
            self._mean = mean
            yield tape
        del self._mean

    def group_size(self, name: str) -> int:
        return self.count if name in self._subspaces else super().group_size(name)

    def update(self, optimizer: int, name: str, kept: Filter) -> Scaled:
        kept, weights = self._subspaces.restrict(name, kept), self._weights.get(name)
        if weights is None and (kept.decay or kept.penalty):
            weights = self._weights[name] = self.zeros_for(name)
        if (kind := (self.shapes[name], self.group_size(name), self.parameters[name].dtype)) not in self._scratch:
            self._scratch[kind] = self.zeros_for(name, self.group_size(name))
        scratch = self._scratch[kind]

        def totals(rows: slice) -> Scaled:
            base = None if weights is None else weights[rows]
            return Scaled(self._mean.write(name, rows, scratch[: self.count - rows.start], base))

        def decay(rows: slice, total: Scaled, *_: object) -> None:
            if weights is not None:
                Scaled(weights[rows]).add(total, alpha=-kept.decay)

        adjoint = self.undo_filter(optimizer, name, kept, totals, decay)
        if weights is not None:
            Scaled(weights).add(adjoint, alpha=kept.penalty)
        return adjoint.times(kept.sign)

    def taught(self, tape: Tape, entry: BackwardPass) -> None:
        if entry.forward.ids is None:
            self.regularization += self._penalty_share(tape, entry)
        else:
            self.score(tape, entry)

    @abstractmethod
    def score(self, tape: Tape, entry: BackwardPass) -> None:
        """Takes the scores of one batch."""

    @abstractmethod
    def results(self) -> dict[str, Tensor]:
        """Once the sweep has ended: tensors with a row for each query."""

    def layerwise_scores(self, gradients: Mapping[str, Gradient]) -> dict[str, Tensor]:
        """The ``(Q, B)`` scores that came through each parameter."""
        pairs = ((name, self.gradient_adjoints[name]) for name in self.listening(gradients))
        return {name: self._subspaces.products(name, u.values, gradients[name]) * u.scale for name, u in pairs}

    def listening(self, names: Iterable[str]) -> list[str]:
        """Those of ``names`` whose gradient went into an update."""
        return [name for name in names if name in self.gradient_adjoints]

    def total_scores(self, values: Tensor, weights: Tensor, names: list[str]) -> dict[str, Tensor]:
        """The ``(Q,)`` scores of all ``values`` together, through each parameter."""
        inputs = [self.parameters[name] for name in names]
        found = zip(names, torch.autograd.grad(values, inputs, weights, True, allow_unused=True), strict=True)
        return {name: self._dot(name, self.gradient_adjoints[name], each) for name, each in found if each is not None}

    def general_scores(self, values: Tensor, weights: Tensor, names: list[str]) -> Tensor:
        cancelled = cancelled_biases(values)
        if not (names := [name for name in names if id(self.parameters[name]) not in cancelled]):
            return self.regularization.new_zeros(self.count, len(values))
        directions = [self._subspaces.expand(name, self.gradient_adjoints[name].tensor()) for name in names]
        return self._products(values, weights, [self.parameters[name] for name in names], directions)

    def from_the_start(self) -> tuple[Tensor, Tensor]:
        """Once the sweep has ended: what decay took from the initial weights, and what earlier momentum added."""
        start = self.replica.recording.checkpoint(0)
        decayed, inherited = torch.zeros_like(self.regularization), torch.zeros_like(self.regularization)
        for name, adjoint in self._weights.items():
            decayed += self._dot(name, Scaled(adjoint), start.parameters[name])
        for (optimizer, name, buffer), (momentum, beta) in self.momenta.items():
            if (held := start.optimizers[optimizer].get(name, {}).get(buffer)) is not None:
                inherited += self._dot(name, momentum.times(beta), held)
        for name in self.gradient_adjoints.keys() & start.gradients.keys():
            inherited += self._dot(name, self.gradient_adjoints[name], start.gradients[name])
        return decayed, inherited

    def _dot(self, name: str, adjoint: Scaled, tensor: Tensor) -> Tensor:
        if name not in self._subspaces:
            return adjoint.dot(tensor)
        projected = self._subspaces.project({name: tensor.to_dense().to(adjoint.values)})
        return self._subspaces.dot({name: Dense(adjoint.values)}, projected).double() * adjoint.scale

    def _penalty_share(self, tape: Tape, entry: BackwardPass) -> Tensor:
        penalty = self.forward_again(tape, entry)
        names = [name for name in self.gradient_adjoints if self.parameters[name].requires_grad]
        shares = self.total_scores(penalty, entry.weights, names).values() if names else ()
        return sum(shares, torch.zeros_like(self.regularization))
