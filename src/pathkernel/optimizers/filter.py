"""What one optimizer step does to one parameter, with its scaling frozen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Settings = Mapping[str, Any]
State = Mapping[str, Any]
SPARSE_ROWS = "<sparse rows>"
"""For a sparse gradient, the key in the state that a rule is given of the indices that the gradient lists."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """One step as a linear map of the parameter θ, its gradient g and its momentum m::

        d = sign * g + penalty * θ
        m = momentum * m + gain * d                          # only where `buffer` names m
        Δ = -decay * θ - rate * (from_momentum * m + from_gradient * d)

    ``rate``, ``momentum`` and ``gain`` are numbers, or tensors that broadcast to the parameter's shape.

    >>> import torch
    >>> Filter(rate=0.5, decay=0.125).step(torch.ones(1), torch.ones(1), None)[0]
    tensor([-0.6250])
    """

    rate: Tensor | float
    """The learning rate times any preconditioner."""
    buffer: str | None = None
    """The key of m in the optimizer's state. None for a step without momentum."""
    momentum: Tensor | float = 0.0
    gain: Tensor | float = 1.0
    from_momentum: float = 0.0
    from_gradient: float = 1.0
    decay: float = 0.0
    penalty: float = 0.0
    sign: float = 1.0
    preconditioner: Tensor | None = None
    """For a weight matrix: a symmetric matrix that multiplies the bracket in Δ along its shorter side, as in Muon."""
    offset: Tensor | None = None
    """A further term of Δ that no gradient accounts for. It is booked as ``unattributed``."""
    scaling: Mapping[str, Tensor] = field(default_factory=dict)
    """New values of the state that ``rate`` and ``gain`` are made of, by key. Effects differentiate through them."""

    def step(self, parameter: Tensor, gradient: Tensor, momentum: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Δ and the new momentum. A momentum of None counts as zero."""
        mixed, momentum = self.mix(self.direction(parameter, gradient), momentum)
        change = (parameter * -self.decay).sub_(self.rate * self.precondition(mixed))
        return change if self.offset is None else change + self.offset, momentum

    def direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """d, which may be ``gradient`` itself."""
        signed = gradient if self.sign == 1 else self.sign * gradient
        return signed.add(parameter, alpha=self.penalty) if self.penalty else signed

    def mix(self, direction: Tensor, momentum: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What ``rate`` multiplies, and the new momentum."""
        if self.buffer is None:
            return self.from_gradient * direction, momentum
        gained = self.gain * direction
        momentum = gained if momentum is None else gained.add_(self.momentum * momentum)
        mixed = self.from_momentum * momentum
        if self.from_gradient:
            mixed.add_(direction, alpha=self.from_gradient)
        return mixed, momentum

    def precondition(self, matrices: Tensor) -> Tensor:
        """Applies ``preconditioner`` to the last two axes."""
        if self.preconditioner is None:
            return matrices
        rows, columns = matrices.shape[-2:]
        matrix = self.preconditioner.to(matrices.dtype)
        return matrix @ matrices if rows <= columns else matrices @ matrix

    @property
    def metric(self) -> Tensor | float:
        """How far a unit of gradient moves the parameter in all, if later steps had this step's scaling."""
        carried: Tensor | float = self.from_momentum
        if isinstance(self.momentum, Tensor):
            carried = carried / (1 - self.momentum).where(self.momentum < 1, 1)
        elif self.buffer and self.momentum < 1:
            carried = carried / (1 - self.momentum)
        metric = self.rate * (self.from_gradient + carried * self.gain)
        return metric if self.preconditioner is None else metric * self.preconditioner.diagonal().mean()


Rule = Callable[[Settings, State, Tensor, Tensor], Filter]
"""``rule(settings, state, parameter, gradient)``: the parameter group and the parameter's state before the step."""
