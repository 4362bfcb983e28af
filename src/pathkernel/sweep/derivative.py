"""The sweep that differentiates training, equation (6) of docs/method.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Literal

import torch
from torch import Tensor

from pathkernel.core import torch_private
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import losses_of
from pathkernel.core.memory import SHARED_CACHE, bytes_in, how_many, saved_bytes, within_cache
from pathkernel.core.models import stacked_norms
from pathkernel.core.queries import Queries
from pathkernel.gradients import ExampleGradients
from pathkernel.gradients.curvature import CurvatureProduct, GaussNewton, Hessian
from pathkernel.gradients.detached import ThroughDetach
from pathkernel.gradients.general import adds_up, pull_back
from pathkernel.gradients.graph import cancelled_biases, nodes_behind
from pathkernel.gradients.jacobians import Formed
from pathkernel.gradients.logits import logits_of, module_results
from pathkernel.gradients.rewrites import Differentiable
from pathkernel.replay.replica import Move, Replica
from pathkernel.store.events import Average
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.backward import Sweep
from pathkernel.sweep.filters import FilterAdjoint
from pathkernel.sweep.plan import Plan
from pathkernel.sweep.scaling import PARAMETER, ScalingAdjoint, TracedMove
from pathkernel.sweep.tape import BackwardPass, Clipped, Edited, ForwardPass, Tape, TapeRecorder

CurvatureName = Literal["exact", "gauss-newton"]
_CHECKED_STEP = 2  # by then a layer that starts at zero has moved, and hides nothing
_COPIES = 5  # of the parameters for each query: ψ, two moments' adjoints, the gradient's adjoint and its image
# In units of a batch's saved activations: its graph with that of its gradient, and one query's pass through both.
_GRAPHS, _PASS = 6, 6


class NoCurvatureError(PathKernelError):
    """This curvature cannot be formed for this model."""


class UntracedValuesError(NoCurvatureError):
    """The loss holds values constant in a way that the exact derivative cannot follow."""


class DerivativeSweep(Sweep):
    """Differentiates ``Σ_t sources[t] * output(θ_t)`` by each example's weight, where t counts steps taken.

    ``group`` queries go through a batch's graph together.
    """

    def __init__(
        self, replica: Replica, queries: Queries, curvature: CurvatureName, sources: Mapping[int, float], group: int
    ) -> None:
        super().__init__(replica, queries.count, range(replica.recording.steps))
        self._queries, self._curvature, self._sources, self._group = queries, curvature, sources, group
        self._weights = {name: Scaled(self.zeros_for(name)) for name in self.parameters}  # ψ
        self._statistics: dict[str, Scaled] = {}  # the adjoints of BatchNorm's running statistics
        self._averages: dict[str, Scaled] = {}  # χ, the adjoint of the moving average of both
        self._largest_statistic = torch.zeros((), device=replica.device)
        self._scalings: dict[FilterAdjoint, dict[str, Scaled]] = {}
        self._query_routes = ExampleGradients(self.parameters)
        self._logit_routes = ExampleGradients(self.parameters)
        self._room = 0  # for a formed Jacobian
        self.values = self.accumulator(len(replica.recording.ids), self.count)

    @staticmethod
    def plan(replica: Replica, queries: Queries, budget: int) -> tuple[Plan, int]:
        """The division of memory, and the size of a group."""
        replica.seek(0)
        passes = [partial(replica.forward, forward) for forward in replica.recording.forwards(0)]
        batch = max(saved_bytes(each, replica.flat.tensors)[1] for each in passes)
        spare = max(0, budget - _GRAPHS * batch)
        room = within_cache(spare // 2, 8 * SHARED_CACHE, replica.device)  # larger groups only wait for memory
        group = how_many(_PASS * batch, room, most=queries.count)
        graphs = (_GRAPHS + _PASS * group) * batch
        query_bytes = (
            _COPIES * bytes_in(replica.trained.values()) + queries.graph_bytes + 8 * len(replica.recording.ids)
        )
        # If one batch's graphs outgrow the budget, a sweep for each query would cost much time and save little.
        left = min(budget // 2, max(budget // 8, budget - graphs))
        plan = Plan.make(replica, left, queries.count, query_bytes, layerwise=False)
        return replace(plan, memory=plan.memory + graphs, budget=budget), group

    @staticmethod
    def keep(move: Move) -> TracedMove:
        return TracedMove.of(move)

    def run(self, plan: Plan, advance: Callable[[], None]) -> None:
        self._room = plan.spare
        try:
            self._check_early_step()
            super().run(plan, advance)
        except RuntimeError as error:
            if "not implemented" not in str(error) and "differentiable" not in str(error):
                raise
            message = f"Effects need second derivatives, and torch says: {error} Replace that operation."
            raise NoCurvatureError(message) from error

    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        self._forget_faded_statistics()
        for tape in reversed(stretch):
            if tape.step + 1 in self._sources:
                self._add_source(tape, self._sources[tape.step + 1])
            yield tape

    def undo_update(self, name: str, kept: TracedMove, filter_: FilterAdjoint) -> Scaled:
        weights, step = self._weights[name], kept.filter
        states = self._scalings.setdefault(filter_, {})
        scaling = ScalingAdjoint(kept, states, self.zeros_like)
        filter_.begin(step, own_memory=bool(kept.outputs))
        for rows in self.groups(name):
            momentum, direction = filter_.undo(rows, weights[rows])  # u = β u − η P ψ
            if direction is not None and kept.outputs:
                scaling.undo(rows, weights[rows], momentum, direction)
            if direction is not None and kept.rate_cap is not None and self._curvature == "gauss-newton":
                direction.mul_(kept.rate_cap)
        weights.multiply(1 - step.decay)
        weights.add(filter_.direction, alpha=step.penalty)
        if PARAMETER in kept.inputs:
            weights.add(states[PARAMETER])
        return filter_.direction.times(step.sign)

    def undo_clip(self, entry: Clipped) -> None:
        """The clipped gradient is c(g) g, so the adjoint a becomes c a + (a · g) ∇c."""
        if entry.factor == 1:
            return
        adjoints = self.gradient_adjoints
        along = self.accumulator(self.count)
        for name in entry.gradients.keys() & adjoints.keys():
            along += adjoints[name].dot(entry.gradients[name])
        for name, slope in entry.factor_gradient().items():
            if name not in self.parameters:
                continue
            values = adjoints[name].times(entry.factor).tensor() if name in adjoints else self.zeros_like(slope)
            values.addcmul_(along.view(-1, *(1,) * slope.ndim).to(values), slope)
            adjoints[name] = Scaled(values)

    def undo_backward(self, tape: Tape, entry: BackwardPass) -> None:
        # GradScaler's scale would overflow a second derivative in half precision, so it moves into the adjoints.
        unit = entry.loss_scale
        curvature, losses, statistics = self._curvature_of(tape, entry)
        cancelled = cancelled_biases(losses)
        directions = {}
        for name, parameter in self.unfrozen().items():
            if name in self.gradient_adjoints and id(parameter) not in cancelled:
                directions[name] = self.gradient_adjoints[name].times(unit)
        if curvature is None or not directions:
            return
        scores = self._apply_curvature(curvature, directions, statistics)
        if entry.forward.ids is not None:
            self.credit(self.values, entry.forward, scores, in_full=True)

    def undo_edit(self, entry: Edited) -> None:
        """A weight that is held at a bound does not respond to any example."""
        if entry.event.blends:
            raise PathKernelError(
                "This run has a target network, whose pull on the loss has no gradient, so the derivative of its "
                "training cannot be formed. Ask run.index(), or try examples with run.retrain(drop=ids)."
            )
        for name, change in entry.changes.items():
            self._weights[name].multiply(change == 0)

    def undo_average(self, event: Average) -> None:
        for name, average in self._averages.items():
            is_weight = name in self.parameters
            decay = event.decay if is_weight else event.buffer_decay
            live = self._adjoint(name, {} if is_weight else {name: average.values[0]})
            live.add(average, alpha=1 - decay)
            average.multiply(decay)

    def undo_forward(self, tape: Tape, entry: ForwardPass) -> None:
        """BatchNorm's running statistics are averages of what the weights made of each batch."""
        if not self._statistics or not entry.forward.keeps_buffers:
            return
        with Differentiable(self.replica.flat.buffers) as mode:
            self.forward_again(tape, entry)
        moved = [name for name in self._statistics if mode.after.get(name) is not mode.before.get(name)]
        if not moved:
            return
        inputs = self.unfrozen() | mode.before
        outputs = [mode.after[name] for name in moved]
        later = [self._statistics.pop(name).tensor() for name in moved]
        for rows in self._queries.blocks(self._group):
            images = pull_back(outputs, list(inputs.values()), [adjoint[rows] for adjoint in later])
            for name, image in zip(inputs, images, strict=True):
                if image is not None:
                    self._adjoint(name, mode.before)[rows].add(Scaled(image))
        peaks = torch_private.norms_of_each(later, torch.inf)
        self._largest_statistic = torch.stack([self._largest_statistic, *peaks]).max()

    def _add_source(self, tape: Tape, share: float) -> None:
        """ψ = ψ + share ∇f, at the end of the step."""
        tape.end.put_into(self.replica)
        self.replica.evaluate()
        terms = self._queries.terms()
        while True:
            with Differentiable(self.replica.flat.buffers) as mode, self._through_detach():
                values = next(terms, None)
            if values is None:
                return
            routes = ExampleGradients(self.parameters | mode.before) if mode.before else self._query_routes
            for name, gradient in routes(values).items():
                adjoint = self._source_adjoint(name, mode.before)
                gradient.add_to(adjoint.values, alpha=share / adjoint.scale)
            values = gradient = None  # type: ignore[assignment]  # frees this graph before the next is made

    def _apply_curvature(
        self, curvature: CurvatureProduct, directions: dict[str, Scaled], statistics: dict[str, Tensor]
    ) -> Tensor:
        """ψ = ψ + H u. Returns the ``(Q, B)`` products of u with the examples' gradients."""
        # The largest adjoint's scale is taken out, so that it need not be copied.
        largest = max(directions.values(), key=lambda direction: direction.values.numel())
        scale = largest.scale or 1.0
        scores = []
        for rows in self._queries.blocks(self.count if curvature.formed else self._group):
            products, images = curvature({name: each[rows].in_units_of(scale) for name, each in directions.items()})
            scores.append(products * scale)
            for name, add_image in images:
                adjoint = self._adjoint(name, statistics)
                add_image(adjoint.values[rows], scale / adjoint.scale)
            del images  # before the next group's are made
        return torch.cat(scores)

    def _forget_faded_statistics(self) -> None:
        """Each step keeps only a fraction of their adjoints, so those soon fall below rounding."""
        if not self._statistics:
            return
        adjoints = [adjoint.values for adjoint in self._statistics.values()]
        peaks = torch.stack(list(torch_private.norms_of_each(adjoints, torch.inf)))
        faded = peaks < torch.finfo(peaks.dtype).eps * self._largest_statistic
        for name in compress(list(self._statistics), faded.tolist()):
            del self._statistics[name]

    def _adjoint(self, name: str, statistics: Mapping[str, Tensor]) -> Scaled:
        """Of a parameter, or of one of those running ``statistics``."""
        if name not in statistics:
            return self._weights[name]
        if name not in self._statistics:
            self._statistics[name] = Scaled(self.zeros_like(statistics[name]))
        return self._statistics[name]

    def _source_adjoint(self, name: str, statistics: Mapping[str, Tensor]) -> Scaled:
        """Of that tensor in the model that questions are about."""
        if not (self.replica.deploys_average and name in self.replica.average):
            return self._adjoint(name, statistics)
        if name not in self._averages:
            self._averages[name] = Scaled(self.zeros_like(self.replica.average[name]))
        return self._averages[name]

    def _curvature_of(
        self, tape: Tape, entry: BackwardPass
    ) -> tuple[CurvatureProduct | None, Tensor, dict[str, Tensor]]:
        """Without the loss scale. Also the losses, and the leaves that stand for BatchNorm's statistics."""
        with (
            Differentiable(self.replica.flat.buffers) as mode,
            self._through_detach(),
            module_results(self.replica.model) as returned,
        ):
            result = self.forward_again(tape, entry)
        losses, statistics = losses_of(result), mode.before
        if not self.unfrozen() or not losses.requires_grad:
            return None, losses, statistics
        inputs, weights = self.unfrozen() | statistics, entry.weights / entry.loss_scale
        if self._curvature == "exact" or entry.forward.ids is None:
            return Hessian(losses, weights, inputs), losses, statistics
        outputs = logits_of(losses, returned if result is losses else result[1:], mode.squashed)
        if not outputs:
            raise NoCurvatureError("Gauss-Newton needs the logits. Return (losses, outputs) from the loss.")
        formed = None
        if len(outputs) == 1 and not statistics:
            formed = Formed.where_cheaper(outputs[0], self._logit_routes, self.count, self._room)
        return GaussNewton(losses, weights, inputs, outputs, formed), losses, statistics

    @contextmanager
    def _through_detach(self) -> Iterator[None]:
        """The exact derivative also follows the values that a loss holds constant."""
        if self._curvature != "exact":
            yield
            return
        with ThroughDetach(self.replica.flat.buffers) as mode:
            yield
        if mode.lost:
            raise UntracedValuesError(
                "The loss uses values that were computed from trained weights under no_grad or from .data, and exact "
                'effects cannot follow them. Use .detach() in its place, or curvature="gauss-newton".'
            )

    def _check_early_step(self) -> None:
        """Early, because the gradients of a saturated loss are mostly rounding."""
        step = min(_CHECKED_STEP, self.steps.stop - 1)
        self.replica.seek(step)
        (tape,) = TapeRecorder(self.replica, lambda move: None, None).run(step + 1)
        for entry in tape.entries:
            if isinstance(entry, BackwardPass) and entry.weights.isfinite().all():
                self._check_curvature(tape, entry)
                if self._curvature == "exact":
                    self._check_custom_functions(tape, entry)

    def _check_custom_functions(self, tape: Tape, entry: BackwardPass) -> None:
        """Gradient reversal and straight-through estimators state a backward pass that is not their derivative."""
        losses = losses_of(self.forward_again(tape, entry))
        if entry.forward.mode.autocast or not any(map(_is_custom_function, nodes_behind([losses]))):
            return
        weights, inputs = entry.weights / entry.loss_scale, self.unfrozen()
        gradients = torch.autograd.grad(losses, list(inputs.values()), weights, materialize_grads=True)
        directions = {name: gradient.to_dense() for name, gradient in zip(inputs, gradients, strict=True)}
        norm = float(stacked_norms(list(directions.values())).norm())
        length = self.replica.drift.eps ** (1 / 3)
        totals = []
        for step in (length, -length):
            moved = {
                name: tape.before.parameters[name] + step / (norm or 1) * each for name, each in directions.items()
            }
            there = replace(tape, before=replace(tape.before, parameters=tape.before.parameters | moved))
            totals.append(float((losses_of(self.forward_again(there, entry)).detach() * weights).sum()))
        rounding = 10 * length**2 * abs(totals[0])
        if abs((totals[0] - totals[1]) / (2 * length) - norm) > 0.02 * norm + rounding:
            raise UntracedValuesError(
                "A custom autograd function's backward is not the derivative of its forward, as in gradient reversal, "
                'and exact effects cannot follow that. Use curvature="gauss-newton".'
            )

    def _check_curvature(self, tape: Tape, entry: BackwardPass) -> None:
        """Along a random direction, since Adam can magnify the rounding in an adjoint."""
        curvature, losses, _ = self._curvature_of(tape, entry)
        if curvature is None:
            return
        inputs = self.unfrozen()
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(1, *p.shape, generator=generator).to(self.zeros_like(p, 1)) for p in inputs.values()]
        scores, images = curvature(dict(zip(inputs, directions, strict=True)))
        weights = entry.weights / entry.loss_scale
        totals = torch.autograd.grad(losses, list(inputs.values()), weights, create_graph=True, materialize_grads=True)
        if not adds_up(scores.to(directions[0].dtype), directions, totals, self.replica.drift.eps):
            raise NoCurvatureError(
                f"The {self._curvature} curvature misses part of the loss. Every custom autograd function must be "
                "differentiable twice, and `outputs` must have all that the loss takes from the model."
            )
        if self._curvature == "gauss-newton" and entry.forward.ids is not None and not images:
            raise NoCurvatureError(
                "The loss is linear in the model's outputs, so it has no Gauss-Newton curvature. Return "
                '(losses, logits) from the loss, or use curvature="exact".'
            )


def _is_custom_function(node: object) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx)
