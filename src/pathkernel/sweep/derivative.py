"""The sweep that differentiates training: how each query's output depends on each example's weight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Literal

import torch
from torch import Tensor

from pathkernel.core import torch_private
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import losses_of
from pathkernel.core.memory import bytes_in
from pathkernel.gradients import ExampleGradients
from pathkernel.gradients.curvature import Curvature, GaussNewton, Hessian
from pathkernel.gradients.general import adds_up, pull_back
from pathkernel.gradients.graph import cancelled_biases
from pathkernel.gradients.jacobians import Formed
from pathkernel.gradients.logits import logits_of, module_results
from pathkernel.gradients.rewrites import Differentiable
from pathkernel.replay.queries import Queries, graph_bytes
from pathkernel.replay.replica import Move
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.backward import Plan, Sweep
from pathkernel.sweep.scaling import PARAMETER, Linearised
from pathkernel.sweep.tape import BackwardPass, Clipped, Entry, ForwardPass, Tape, TapeRecorder

CurvatureName = Literal["exact", "gauss-newton"]
_CHECKED_STEP = 2  # by then a layer that starts at zero has moved, and hides nothing
_CACHED_BYTES = 2**27  # on a CPU, larger groups of queries only wait for memory


class NoCurvatureError(PathKernelError):
    """This curvature cannot be formed for this model."""


class DerivativeSweep(Sweep):
    """Differentiates ``Σ_t sources[t] * output(θ_t)``, where t counts steps taken.

    ``group`` queries go through a batch's graph together.
    """

    def __init__(self, queries: Queries, curvature: CurvatureName, sources: Mapping[int, float], group: int) -> None:
        super().__init__(queries.replica, queries.count)
        self._queries, self._curvature, self._sources = queries, curvature, sources
        self.weights = {name: Scaled(self.zeros(parameter)) for name, parameter in self.parameters.items()}
        self._statistics: dict[str, Scaled] = {}
        self._scalings: dict[tuple[int, str], dict[str, Scaled]] = {}
        self._query_routes, self._logit_routes = ExampleGradients(self.parameters), ExampleGradients(self.parameters)
        self._room = 0  # for a formed Jacobian
        self._group, self._largest = group, torch.zeros((), device=self.replica.device)
        self.values = torch.zeros(
            len(self.replica.recording.ids), self.count, dtype=torch.float64, device=self.replica.device
        )

    @staticmethod
    def plan(queries: Queries, budget: int) -> tuple[Plan, int]:
        """The division of memory, and the size of a group."""
        replica, graph = queries.replica, queries.check()
        # ψ, two moments' adjoints, the gradient's and its image; then the query's own graph, and its result.
        query_bytes = 5 * bytes_in(replica.trained.values()) + graph + 8 * len(replica.recording.ids)
        plan = Plan.make(replica, budget // 2, queries.count, query_bytes, layerwise=False)
        replica.seek(0)
        batch = max(graph_bytes(replica, partial(replica.forward, each))[1] for each in replica.recording.forwards(0))
        room = min(budget // 2, _CACHED_BYTES) if replica.device.type == "cpu" else budget // 2
        group = max(1, min(plan.queries, room // (3 * batch + 1)))
        return replace(plan, memory=plan.memory + 3 * batch * (group + 1), budget=budget), group

    @staticmethod
    def keep(move: Move) -> Linearised:
        return Linearised.of(move)

    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        self._forget_faded_statistics()
        for tape in reversed(stretch):
            if share := self._sources.get(tape.step + 1):
                self._add_source(tape, share)
            yield tape

    def _add_source(self, tape: Tape, share: float) -> None:
        self.stand_at(tape.after)
        self.replica.evaluate()
        terms = self._queries.terms()
        while True:
            with Differentiable(self.replica.flat.buffers) as mode:
                values = next(terms, None)
            if values is None:
                return
            routes = ExampleGradients(self.parameters | mode.before) if mode.before else self._query_routes
            for name, gradient in routes(values).items():
                adjoint = self._adjoint(name, mode.before)
                gradient.add_to(adjoint.values, alpha=share / adjoint.scale)

    def update(self, optimizer: int, name: str, kept: Linearised) -> Scaled:
        weights, states, step = self.weights[name], self._scalings.setdefault((optimizer, name), {}), kept.filter
        undo_scaling = kept.undo(states, self.zeros)

        def then(rows: slice, total: Scaled, momentum: Scaled | None, direction: Tensor | None) -> None:
            undo_scaling(rows, total, momentum, direction)
            if self._curvature == "gauss-newton" and kept.damping is not None and direction is not None:
                direction.mul_(kept.damping)

        adjoint = self.undo_filter(optimizer, name, step, weights.__getitem__, then, own_memory=bool(kept.outputs))
        weights.multiply(1 - step.decay)
        if PARAMETER in kept.inputs:
            weights.add(states[PARAMETER])
        weights.add(adjoint, alpha=step.penalty)
        return adjoint.times(step.sign)

    def clip(self, entry: Clipped) -> None:
        factor, adjoints = entry.factor, self.gradient_adjoints
        if factor == 1:
            return
        gradients = [gradient.clone().requires_grad_() for gradient in entry.gradients.values()]
        order = entry.event.norm_type
        norm = torch.stack([torch.linalg.vector_norm(gradient, order) for gradient in gradients]).norm(order)
        slopes = torch.autograd.grad(entry.event.max_norm / (norm + 1e-6), gradients)
        along = torch.stack(
            [adjoints[name].dot(each) for name, each in entry.gradients.items() if name in adjoints]
            or [torch.zeros_like(self.values[0])]
        ).sum(0)
        for name, slope in zip(entry.gradients, slopes, strict=True):
            if name in adjoints or name in self.parameters:
                values = adjoints[name].times(factor).tensor() if name in adjoints else self.zeros(slope)
                adjoints[name] = Scaled(values.addcmul_(along.view(-1, *(1,) * slope.ndim).to(values), slope))

    def run(self, plan: Plan, advance: Callable[[], None]) -> None:
        """Checks the curvature on an early step first: the gradients of a saturated loss are mostly rounding."""
        self._room = plan.spare
        step = min(_CHECKED_STEP, self.replica.recording.steps - 1)
        self.replica.seek(step)
        (tape,) = TapeRecorder(self.replica, lambda move: None, None).run(step + 1)
        try:
            for entry in tape.entries:
                if isinstance(entry, BackwardPass) and entry.weights.isfinite().all():
                    self._check(tape, entry)
            del tape
            super().run(plan, advance)
        except RuntimeError as error:
            if "not implemented" not in str(error) and "differentiable" not in str(error):
                raise
            message = f"Effects need second derivatives, and torch says: {error} Replace that operation."
            raise NoCurvatureError(message) from error

    def taught(self, tape: Tape, entry: BackwardPass) -> None:
        curvature, losses, statistics = self._curvature_of(tape, entry)
        cancelled = cancelled_biases(losses)
        heard = (name for name, parameter in self.unfrozen().items() if id(parameter) not in cancelled)
        directions = {name: self.gradient_adjoints[name] for name in heard if name in self.gradient_adjoints}
        if curvature is not None and directions:
            scores = self._bend(curvature, directions, statistics)
            if entry.forward.ids is not None:
                columns = self.replica.recording.columns(entry.forward.ids, self.replica.device)
                self.values.index_add_(0, columns, scores.T.double())

    def undo(self, tape: Tape, entry: Entry) -> None:
        if type(entry) is ForwardPass and self._statistics:
            self._undo_statistics(tape, entry)
        else:
            super().undo(tape, entry)

    def _bend(self, curvature: Curvature, directions: dict[str, Scaled], statistics: dict[str, Tensor]) -> Tensor:
        """Adds the curvature's image of the gradient's adjoint to ψ, and returns the examples' scores."""
        parts = []
        # The largest adjoint's scale is taken out, so that it need not be copied.
        scale = max(directions.values(), key=lambda each: each.values.numel()).scale or 1.0
        for rows in self._queries.blocks(self.count if curvature.formed else self._group):
            scores, images = curvature({name: each[rows].in_units_of(scale) for name, each in directions.items()})
            parts.append(scores * scale)
            for name, image in images:
                adjoint = self._adjoint(name, statistics)
                image(adjoint.values[rows], scale / adjoint.scale)
        return torch.cat(parts)

    def _undo_statistics(self, tape: Tape, entry: ForwardPass) -> None:
        """BatchNorm's running statistics are averages of what the weights made of each batch."""
        with Differentiable(self.replica.flat.buffers) as mode:
            self.forward_again(tape, entry)
        moved = [name for name in self._statistics if mode.after.get(name) is not mode.before.get(name)]
        inputs = self.unfrozen() | mode.before
        later = [self._statistics.pop(name).tensor() for name in moved]
        for rows in self._queries.blocks(self._group) if moved else ():
            images = pull_back(
                [mode.after[name] for name in moved], list(inputs.values()), [each[rows] for each in later]
            )
            for name, image in zip(inputs, images, strict=True):
                if image is not None:
                    self._adjoint(name, mode.before)[rows].add(Scaled(image))
        if later:
            self._largest = torch.stack([self._largest, *torch_private.norms_of_each(later, torch.inf)]).max()

    def _forget_faded_statistics(self) -> None:
        """Each step keeps only a fraction of their adjoints, so those soon fall below rounding."""
        if self._statistics:
            sizes = torch.stack(
                torch_private.norms_of_each([each.values for each in self._statistics.values()], torch.inf)
            )
            faded = (sizes < torch.finfo(sizes.dtype).eps * self._largest).tolist()
            for name in compress(list(self._statistics), faded):
                del self._statistics[name]

    def _adjoint(self, name: str, statistics: Mapping[str, Tensor]) -> Scaled:
        if name in statistics and name not in self._statistics:
            self._statistics[name] = Scaled(self.zeros(statistics[name]))
        return self._statistics[name] if name in statistics else self.weights[name]

    def _curvature_of(self, tape: Tape, entry: BackwardPass) -> tuple[Curvature | None, Tensor, dict[str, Tensor]]:
        """Also the losses, and the leaves that stand for BatchNorm's statistics."""
        with Differentiable(self.replica.flat.buffers) as mode, module_results(self.replica.model) as returned:
            result = self.forward_again(tape, entry)
        losses, inputs = losses_of(result), self.unfrozen()
        if not inputs or not losses.requires_grad:
            return None, losses, mode.before
        if self._curvature == "exact" or entry.forward.ids is None:
            return Hessian(losses, entry.weights, inputs | mode.before), losses, mode.before
        outputs = logits_of(losses, returned if result is losses else result[1:], mode.squashed)
        if not outputs:
            raise NoCurvatureError("Gauss-Newton needs the logits. Return (losses, outputs) from the loss.")
        alone = len(outputs) == 1 and not mode.before
        formed = Formed.where_cheaper(outputs[0], self._logit_routes, self.count, self._room) if alone else None
        return GaussNewton(losses, entry.weights, inputs | mode.before, outputs, formed), losses, mode.before

    def _check(self, tape: Tape, entry: BackwardPass) -> None:
        """Along a random direction, since Adam can magnify the rounding in an adjoint."""
        curvature, losses, _ = self._curvature_of(tape, entry)
        if curvature is None:
            return
        inputs = self.unfrozen()
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(1, *p.shape, generator=generator).to(self.zeros(p, 1)) for p in inputs.values()]
        scores, images = curvature(dict(zip(inputs, directions, strict=True)))
        totals = torch.autograd.grad(losses, list(inputs.values()), entry.weights, materialize_grads=True)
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
