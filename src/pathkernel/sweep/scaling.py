"""The derivative of an optimizer's scaling, such as Adam's second moment, which contributions hold frozen."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathkernel.core.models import clone
from pathkernel.gradients.general import pull_back
from pathkernel.optimizers import ELEMENTWISE, Filter
from pathkernel.replay.replica import Move
from pathkernel.sweep.adjoint import Scaled

GRADIENT, PARAMETER, RATE, GAIN = "<gradient>", "<parameter>", "<rate>", "<gain>"

MOST_RATE, _SAMPLE = 10, 2039


def damping(step: Filter, gradient: Tensor) -> Tensor | None:
    """The factor that brings each element's rate down to at most ten times the median. None for a plain rate.

    Where an adaptive optimizer has seen almost no gradient, as in Adam's first steps, its rate is huge, and so is the
    derivative. The step itself is bounded, so dropping an example does far less than that derivative says.
    """
    metric = step.metric
    if not isinstance(metric, Tensor) or metric.shape != gradient.shape or not metric.numel():
        return None
    stride = metric.numel() // _SAMPLE | 1
    median = torch.where(gradient.flatten()[::stride] != 0, metric.flatten()[::stride], torch.nan).nanmedian()
    return (MOST_RATE * median / metric).nan_to_num_(1.0).clamp_(max=1)


@dataclass(frozen=True)
class Linearised:
    """A move's filter, with the graph from ``inputs`` to ``outputs``.

    The outputs are the new scaling state, and the parts of Δ and of the momentum that the scaling multiplies.
    """

    filter: Filter
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    elementwise: bool
    damping: Tensor | None

    @staticmethod
    def of(move: Move) -> "Linearised":
        step = move.filter()
        elementwise = move.rule in ELEMENTWISE
        if elementwise and not step.scaling:
            return Linearised(step, {}, {}, elementwise, None)
        inputs = {key: move.state[key] for key in step.scaling if key in move.state}
        inputs = {key: clone(value).requires_grad_() for key, value in {GRADIENT: move.gradient, **inputs}.items()}
        parameter = (
            move.parameter if elementwise else inputs.setdefault(PARAMETER, clone(move.parameter).requires_grad_())
        )
        traced = move.rule(move.settings, {**move.state, **inputs}, parameter, inputs[GRADIENT])
        direction, scaled = step.direction(move.parameter, move.gradient), {}
        if isinstance(traced.rate, Tensor):
            scaled[RATE] = traced.rate * step.mix(direction, move.state.get(step.buffer or ""))[0].neg_()
        if isinstance(traced.gain, Tensor):
            scaled[GAIN] = traced.gain * direction.clone()
        return Linearised(
            replace(step, scaling={}), inputs, {**traced.scaling, **scaled}, elementwise, damping(step, move.gradient)
        )

    def undo(self, states: dict[str, Scaled], zeros: Callable[[Tensor], Tensor]) -> Callable[..., None]:
        """Turns ``states``, the adjoints of the scaling after the move, into those before it.

        Returns the work for each group of rows, which also adds to the direction's adjoint. Where the scaling
        depends on the parameter itself, ``states[PARAMETER]`` is left with that part of the parameter's adjoint.
        """
        after = {key: replace(states[key]) for key in self.outputs if key in states}
        for key in self.inputs.keys() - states.keys() - {GRADIENT}:
            states[key] = Scaled(zeros(self.inputs[key]))
        undo_rows = self._diagonal(states, after) if self.elementwise else self._general(states)

        def then(rows: slice, total: Scaled, momentum: Scaled | None, direction: Tensor | None) -> None:
            if self.outputs and direction is not None:
                later = {key: each[rows] for key, each in after.items()} | {RATE: total}
                undo_rows(
                    rows, later if momentum is None else later | {GAIN: momentum}, Scaled(direction, self.filter.sign)
                )

        return then

    def _diagonal(self, states: dict[str, Scaled], after: dict[str, Scaled]) -> Callable[..., None]:
        """Each derivative is one factor for each element, found once for all queries."""
        slopes: dict[str, dict[str, Tensor]] = {key: {} for key in self.inputs}
        for name, output in self.outputs.items():
            if output.requires_grad:
                ones = torch.ones_like(output)
                found = torch.autograd.grad(output, list(self.inputs.values()), ones, True, allow_unused=True)
                for key, slope in zip(self.inputs, found, strict=True):
                    slopes[key] |= {} if slope is None else {name: slope}

        def undo_rows(rows: slice, later: dict[str, Scaled], gradient: Scaled) -> None:
            # In the order of the inputs, each state is overwritten only after those that are computed from it.
            for key, by_output in slopes.items():
                adjoint = gradient if key == GRADIENT else states[key][rows]
                if key in after:
                    adjoint.values.mul_(by_output[key])
                for name, slope in by_output.items():
                    if name != key and name in later:
                        adjoint.add(later[name], slope)

        return undo_rows

    def _general(self, states: dict[str, Scaled]) -> Callable[..., None]:
        def undo_rows(rows: slice, later: dict[str, Scaled], gradient: Scaled) -> None:
            names = [name for name in self.outputs if name in later]
            outputs, cotangents = [self.outputs[name] for name in names], [later[name].tensor() for name in names]
            found = pull_back(outputs, list(self.inputs.values()), cotangents) if names else [None] * len(self.inputs)
            for key, image in zip(self.inputs, found, strict=True):
                adjoint = gradient if key == GRADIENT else states[key][rows]
                if key != GRADIENT:
                    adjoint.values.zero_()
                if image is not None:
                    adjoint.add(Scaled(image))
            if found[0] is not None:  # the sweep applies the penalty to all of d's adjoint, and this part has had it
                states[PARAMETER][rows].add(Scaled(found[0], self.filter.sign), alpha=-self.filter.penalty)

        return undo_rows
