"""The derivative of an optimizer's scaling, such as Adam's second moment, which contributions hold frozen."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathkernel.core.models import clone
from pathkernel.gradients.general import pull_back
from pathkernel.optimizers import ELEMENTWISE, Filter, rate_cap
from pathkernel.replay.replica import Move
from pathkernel.sweep.adjoint import Scaled

GRADIENT, PARAMETER, RATE, GAIN = "<gradient>", "<parameter>", "<rate>", "<gain>"


@dataclass(frozen=True)
class TracedMove:
    """A move's filter, with the graph of its rule from ``inputs`` to ``outputs``.

    The inputs are the gradient and the old scaling state. The outputs are the new state, the part of Δ that the rate
    multiplies, and the part of the momentum that the gain multiplies.
    """

    filter: Filter
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    elementwise: bool
    rate_cap: Tensor | None

    @staticmethod
    def of(move: Move) -> "TracedMove":
        step = move.filter()
        elementwise = move.rule in ELEMENTWISE
        if elementwise and not step.scaling:
            return TracedMove(step, {}, {}, elementwise, None)
        values = {GRADIENT: move.gradient} | {key: move.state[key] for key in step.scaling if key in move.state}
        if not elementwise:
            values[PARAMETER] = move.parameter
        inputs = {key: clone(value).requires_grad_() for key, value in values.items()}
        parameter = inputs.get(PARAMETER, move.parameter)
        traced = replace(move, state=move.state | inputs, parameter=parameter, gradient=inputs[GRADIENT]).filter()

        outputs = dict(traced.scaling)
        direction = step.direction(move.parameter, move.gradient)
        if isinstance(traced.rate, Tensor) or traced.preconditioner is not None:
            mixed, _ = step.mix(direction, move.state.get(step.buffer or ""))
            outputs[RATE] = traced.rate * traced.precondition(mixed.neg_())
        if isinstance(traced.gain, Tensor):
            outputs[GAIN] = traced.gain * direction.clone()
        return TracedMove(replace(step, scaling={}), inputs, outputs, elementwise, rate_cap(step, move.gradient))


class ScalingAdjoint:
    """Turns ``states``, the adjoints of the scaling state after one move, into those before it.

    Where the scaling depends on the parameter itself, ``states[PARAMETER]`` is left with that part of ψ.
    """

    def __init__(self, move: TracedMove, states: dict[str, Scaled], zeros_like: Callable[[Tensor], Tensor]) -> None:
        self._move, self._states = move, states
        self._later = [key for key in move.outputs if key in states]
        for key in move.inputs.keys() - states.keys() - {GRADIENT}:
            states[key] = Scaled(zeros_like(move.inputs[key]))
        self._slopes = self._find_slopes() if move.elementwise else {}

    def undo(self, rows: slice, change: Scaled, momentum: Scaled | None, direction: Tensor) -> None:
        """For those queries: reads their adjoints of Δ and of the momentum, and adds to that of the direction."""
        of_outputs = {key: self._states[key][rows] for key in self._later}
        of_outputs[RATE] = change
        if momentum is not None:
            of_outputs[GAIN] = momentum
        of_inputs = {key: self._states[key][rows] for key in self._move.inputs if key != GRADIENT}
        of_inputs[GRADIENT] = Scaled(direction, self._move.filter.sign)
        if self._move.elementwise:
            self._by_slopes(of_outputs, of_inputs)
        else:
            self._by_autograd(of_outputs, of_inputs)

    def _find_slopes(self) -> dict[str, dict[str, Tensor]]:
        """By input and output. Each derivative is one factor for each element, found once for all queries."""
        inputs = self._move.inputs
        slopes: dict[str, dict[str, Tensor]] = {key: {} for key in inputs}
        for name, output in self._move.outputs.items():
            if not output.requires_grad:
                continue
            ones = torch.ones_like(output)
            found = torch.autograd.grad(output, list(inputs.values()), ones, retain_graph=True, allow_unused=True)
            for key, slope in zip(inputs, found, strict=True):
                if slope is not None:
                    slopes[key][name] = slope
        return slopes

    def _by_slopes(self, of_outputs: dict[str, Scaled], of_inputs: dict[str, Scaled]) -> None:
        # In the order of the inputs, each state is overwritten only after those that are computed from it.
        for key, by_output in self._slopes.items():
            adjoint = of_inputs[key]
            if key in self._later:
                adjoint.values.mul_(by_output[key])
            for name, slope in by_output.items():
                if name != key and name in of_outputs:
                    adjoint.add(of_outputs[name], slope)

    def _by_autograd(self, of_outputs: dict[str, Scaled], of_inputs: dict[str, Scaled]) -> None:
        move = self._move
        names = [name for name in move.outputs if name in of_outputs]
        images: dict[str, Tensor | None] = dict.fromkeys(move.inputs)
        if names:
            outputs = [move.outputs[name] for name in names]
            cotangents = [of_outputs[name].tensor() for name in names]
            images = dict(zip(move.inputs, pull_back(outputs, list(move.inputs.values()), cotangents), strict=True))
        for key, image in images.items():
            if key != GRADIENT:
                of_inputs[key].values.zero_()
            if image is not None:
                of_inputs[key].add(Scaled(image))
        through_gradient = images[GRADIENT]
        if (
            through_gradient is not None
        ):  # the sweep applies the penalty to all of d's adjoint, and this part has had it
            of_inputs[PARAMETER].add(Scaled(through_gradient, move.filter.sign), alpha=-move.filter.penalty)
