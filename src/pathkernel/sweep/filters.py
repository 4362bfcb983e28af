"""An optimizer's filter, equation (3) of docs/method.md, run backwards for one parameter."""

from collections.abc import Callable

import torch
from torch import Tensor

from pathkernel.optimizers import Filter
from pathkernel.sweep.adjoint import Scaled


class FilterAdjoint:
    """Turns the adjoint of each step's Δ into the adjoint of its direction d, and carries u from step to step.

    For each step, call ``begin``, then ``undo`` on each group of queries, and read ``direction``.
    """

    def __init__(self, zeros: Callable[[], Tensor]) -> None:
        self._zeros = zeros
        self._momentum: Scaled | None = None  # u
        self._own_direction: Tensor | None = None
        self._direction: Tensor | None = None
        self._step = Filter(rate=0.0)
        self._beta: Tensor | float = 1.0
        self.buffer: str | None = None  # the key of the momentum in the optimizer's state

    def begin(self, step: Filter, *, own_memory: bool = False) -> None:
        """With plain momentum, d's adjoint is a multiple of u, and has no memory of its own unless that is asked."""
        self._step = step
        if step.buffer is not None:
            if self._momentum is None:
                self._momentum = Scaled(self._zeros())
            # The later step's β is applied only now, because until now its gradient's adjoint shared u's memory.
            self._momentum.multiply(self._beta)
            self._beta, self.buffer = step.momentum, step.buffer
        shared = step.buffer is not None and not step.from_gradient and not isinstance(step.gain, Tensor)
        if shared and not own_memory:
            self._direction = None
            return
        if self._own_direction is None:
            self._own_direction = self._zeros()
        self._direction = self._own_direction

    def undo(self, rows: slice, change: Scaled) -> tuple[Scaled | None, Tensor | None]:
        """From those queries' adjoint of Δ to theirs of the momentum, and of d if that has its own memory."""
        step = self._step
        change = Scaled(step.precondition(change.values), change.scale)
        direction = None if self._direction is None else self._direction[rows]
        if self._momentum is None or step.buffer is None:
            assert direction is not None
            torch.mul(change.values, step.rate * (-step.from_gradient * change.scale), out=direction)
            return None, direction
        momentum = self._momentum[rows]
        momentum.add(change, step.rate, -step.from_momentum)
        if direction is not None:
            torch.mul(momentum.values, step.gain * momentum.scale, out=direction)
            Scaled(direction).add(change, step.rate, -step.from_gradient)
        return momentum, direction

    @property
    def direction(self) -> Scaled:
        """For all queries. It is valid until the next ``begin``."""
        if self._direction is not None:
            return Scaled(self._direction)
        assert self._momentum is not None
        return self._momentum.times(float(self._step.gain))

    def earlier_momentum(self) -> Scaled:
        """The adjoint of the momentum that the optimizer held before the step that was undone last."""
        assert self._momentum is not None
        if isinstance(self._beta, Tensor):
            return Scaled(self._momentum.values * self._beta, self._momentum.scale)
        return self._momentum.times(self._beta)
