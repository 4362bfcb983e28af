"""The sweep of shares, equation (4) of docs/method.md: how far each gradient's share of the weights moved a query."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathkernel.core.memory import accumulated, bytes_in
from pathkernel.core.queries import Queries
from pathkernel.gradients import Dense, ExampleGradients, Gradient, Products
from pathkernel.gradients.graph import cancelled_biases
from pathkernel.optimizers import Filter
from pathkernel.replay.replica import Move, Replica
from pathkernel.store.events import Average
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.backward import Sweep
from pathkernel.sweep.blocks import in_blocks
from pathkernel.sweep.filters import FilterAdjoint
from pathkernel.sweep.plan import Plan
from pathkernel.sweep.quadrature import DEFAULT, MeanGradient, MeanGradients, Quadrature
from pathkernel.sweep.subspaces import LeftSubspaceError, Subspaces, parameters_with_subspaces
from pathkernel.sweep.tape import BackwardPass, Edited, Tape

_COPIES = 3  # of the parameters for each query: ψ, u and the φ of a split step


@dataclass(frozen=True)
class Question:
    """Queries about some steps of a run, with how to take them through sweeps of shares."""

    replica: Replica
    queries: Queries
    steps: range
    in_subspaces: Collection[str]  # the parameters whose adjoints are held as coordinates
    plan: Plan

    @staticmethod
    def of(
        replica: Replica, queries: Queries, budget: int, *, steps: range | None = None, result_bytes: int = 0
    ) -> "Question":
        """``result_bytes`` is what a sweep gathers for each query."""
        in_subspaces = parameters_with_subspaces(replica, queries)
        query_bytes = queries.graph_bytes + result_bytes
        for name, parameter in replica.trained.items():
            # An adjoint in a subspace is held in full only for a moment, by the general route.
            query_bytes += bytes_in([parameter]) * (1 if name in in_subspaces else _COPIES)
        plan = Plan.make(replica, budget, queries.count, query_bytes, layerwise=True)
        return Question(replica, queries, steps or range(replica.recording.steps), in_subspaces, plan)

    def answer(self, description: str, start: Callable[["Question"], "ShareSweep"]) -> dict[str, Tensor]:
        """The results, for all queries, of the sweeps that ``start`` makes for blocks of them."""

        def sweep(question: Question, advance: Callable[[], None]) -> dict[str, Tensor]:
            made = start(question)
            made.run(self.plan, advance)
            return made.results()

        def work(block: Queries, advance: Callable[[], None]) -> dict[str, Tensor]:
            with suppress(LeftSubspaceError):
                return sweep(replace(self, queries=block), advance)
            smaller = block.blocks(max(1, self.plan.queries // _COPIES))
            parts = [sweep(replace(self, queries=block[rows], in_subspaces=()), advance) for rows in smaller]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        return in_blocks(description, self.replica, self.queries, self.steps, self.plan, work)


class ShareSweep(Sweep):
    """In the method's notation, ``_weights`` is ψ and ``filters`` hold u. Subclasses take the examples' scores."""

    def __init__(self, question: Question, *, fast: bool = True, quadrature: Quadrature = DEFAULT) -> None:
        replica, queries = question.replica, question.queries
        super().__init__(replica, queries.count, question.steps)
        self.queries = queries
        self._subspaces = Subspaces.of(replica, queries, question.in_subspaces)
        self.shapes = self._subspaces.shapes
        self.routes = ExampleGradients(self.parameters, fast=fast)
        self._products = Products()
        query_routes = ExampleGradients(self.parameters, fast=fast)
        self.means = MeanGradients(replica, queries, self.steps, query_routes, quadrature, self._subspaces)
        self.regularization = self.accumulator(self.count)
        self.unattributed = self.accumulator(self.count)
        self._weights: dict[str, Tensor] = {}
        self._averages: dict[str, Tensor] = {}  # χ, the adjoint of the moving average
        self._scratch: dict[tuple[tuple[int, ...], int, torch.dtype], Tensor] = {}
        self._mean: MeanGradient  # φ of the step that is being undone

    @abstractmethod
    def score(self, tape: Tape, entry: BackwardPass) -> None:
        """Takes the scores of one batch."""

    @abstractmethod
    def results(self) -> dict[str, Tensor]:
        """Once the sweep has ended: tensors with a row for each query."""

    @staticmethod
    def keep(move: Move) -> Filter:
        return replace(move.filter(), scaling={})

    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        self._products.recheck()
        for tape, mean in self.means.backwards(stretch, plan.spare):
            self._mean = mean
            yield tape
        del self._mean

    def run(self, plan: Plan, advance: Callable[[], None]) -> None:
        super().run(plan, advance)
        self._book_the_start()

    def group_size(self, name: str) -> int:
        return self.count if name in self._subspaces else super().group_size(name)

    def undo_update(self, name: str, kept: Filter, filter_: FilterAdjoint) -> Scaled:
        step = self._subspaces.restrict(name, kept)
        if name not in self._weights and (step.decay or step.penalty or self.replica.deploys_average):
            self._weights[name] = self.zeros_for(name)
        weights = self._weights.get(name)
        filter_.begin(step)
        for rows in self.groups(name):
            change = self._adjoint_of_change(name, rows)
            filter_.undo(rows, change)  # u = β u − η P e
            if weights is not None:
                Scaled(weights[rows]).add(change, alpha=-step.decay)  # ψ = ψ − η λ e
            if step.offset is not None:
                self.unattributed[rows] += self._dot(name, change, step.offset)
        if weights is not None:
            Scaled(weights).add(filter_.direction, alpha=step.penalty)  # a coupled decay
        return filter_.direction.times(step.sign)

    def undo_edit(self, entry: Edited) -> None:
        """The output's own jump is booked with φ. This is what decay or averaging later made of the edit."""
        for name in entry.changes.keys() & self._weights.keys():
            self.unattributed += self._dot(name, Scaled(self._weights[name]), entry.changes[name])

    def undo_average(self, event: Average) -> None:
        """The average a moves by (1 − decay)(θ − a), so e = φ + χ goes to ψ, and with the other sign to χ."""
        for name in self.parameters:
            for adjoints in (self._averages, self._weights):
                if name not in adjoints:
                    adjoints[name] = self.zeros_for(name)
            for rows in self.groups(name):
                change = self._with_mean_gradient(name, rows, self._averages[name][rows])
                self._weights[name][rows].add_(change, alpha=1 - event.decay)
                self._averages[name][rows].sub_(change, alpha=1 - event.decay)

    def undo_backward(self, tape: Tape, entry: BackwardPass) -> None:
        if entry.forward.ids is not None:
            self.score(tape, entry)
            return
        penalty = self.forward_again(tape, entry)
        for share in self.total_scores(penalty, entry.weights, self.with_adjoints(self.unfrozen())).values():
            self.regularization += share

    def with_adjoints(self, names: Iterable[str]) -> list[str]:
        """Those of ``names`` whose gradient went into an update."""
        return [name for name in names if name in self.gradient_adjoints]

    def layerwise_scores(self, gradients: Mapping[str, Gradient]) -> dict[str, Tensor]:
        """The ``(Q, B)`` scores that came through each parameter."""
        scores = {}
        for name in self.with_adjoints(gradients):
            adjoint = self.gradient_adjoints[name]
            scores[name] = self._subspaces.products(name, adjoint.values, gradients[name]) * adjoint.scale
        return scores

    def total_scores(self, values: Tensor, weights: Tensor, names: list[str]) -> dict[str, Tensor]:
        """The ``(Q,)`` scores of all ``values`` together, through each parameter."""
        inputs = [self.parameters[name] for name in names]
        gradients = torch.autograd.grad(values, inputs, weights, retain_graph=True, allow_unused=True) if names else ()
        scores = {}
        for name, gradient in zip(names, gradients, strict=True):
            if gradient is not None:
                scores[name] = self._dot(name, self.gradient_adjoints[name], gradient)
        return scores

    def general_scores(self, values: Tensor, weights: Tensor, names: list[str]) -> Tensor:
        """The ``(Q, B)`` scores that came through all of those parameters, by the general route."""
        cancelled = cancelled_biases(values)
        names = [name for name in names if id(self.parameters[name]) not in cancelled]
        if not names:
            return self.accumulator(self.count, len(values))
        directions = [self._subspaces.expand(name, self.gradient_adjoints[name].tensor()) for name in names]
        return self._products(values, weights, [self.parameters[name] for name in names], directions)

    def _adjoint_of_change(self, name: str, rows: slice) -> Scaled:
        """e = φ + ψ. Where questions are about a moving average, φ is that average's, and has gone into ψ."""
        weights = self._weights[name][rows] if name in self._weights else None
        if weights is not None and self.replica.deploys_average:
            return Scaled(weights.clone())
        return Scaled(self._with_mean_gradient(name, rows, weights))

    def _with_mean_gradient(self, name: str, rows: slice, adjoint: Tensor | None) -> Tensor:
        """Their sum, in memory that the next call reuses."""
        size = self.group_size(name)
        kind = self.shapes[name], size, self.parameters[name].dtype
        if kind not in self._scratch:
            self._scratch[kind] = self.zeros_for(name, size)
        out = self._scratch[kind][: rows.stop - rows.start]
        return self._mean.write(name, rows, out, adjoint)

    def _book_the_start(self) -> None:
        """What decay took from the weights that the steps began with, and what earlier gradients added."""
        self.replica.seek(self.steps.start)
        start = self.replica.state()
        for name, adjoint in self._averages.items():  # the average's lag behind the weights is from earlier steps
            lag = start.average.get(name, start.parameters[name]) - start.parameters[name]
            self.unattributed += self._dot(name, Scaled(adjoint), lag)
            self._weights[name] += adjoint
        for name, adjoint in self._weights.items():
            self.regularization += self._dot(name, Scaled(adjoint), start.parameters[name])
        for (optimizer, name), filter_ in self.filters.items():
            momentum = start.optimizers[optimizer].get(name, {}).get(filter_.buffer or "")
            if momentum is not None:
                self.unattributed += self._dot(name, filter_.earlier_momentum(), momentum)
        for name in self.with_adjoints(start.gradients):
            self.unattributed += self._dot(name, self.gradient_adjoints[name], start.gradients[name])
        self.unattributed += self.means.jumps

    def _dot(self, name: str, adjoint: Scaled, tensor: Tensor) -> Tensor:
        if name not in self._subspaces:
            return adjoint.dot(tensor)
        projected = self._subspaces.project({name: tensor.to_dense().to(adjoint.values)})
        return accumulated(self._subspaces.dot({name: Dense(adjoint.values)}, projected)) * adjoint.scale
