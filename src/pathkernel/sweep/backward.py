"""The one backward sweep. It carries, for all queries at once, how each query depends on the parameters' gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.batches import to_device
from pathkernel.core.memory import CORE_CACHE, accumulated, accumulator_dtype, how_many
from pathkernel.gradients import ExampleGradients, working_dtype
from pathkernel.replay.attention import differentiable_attention
from pathkernel.replay.replica import Move, Replica
from pathkernel.store.events import Average, Clear, Forward, Scale
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.filters import FilterAdjoint
from pathkernel.sweep.plan import Plan
from pathkernel.sweep.tape import (
    BackwardPass,
    Clipped,
    Edited,
    Entry,
    ForwardPass,
    Point,
    Tape,
    TapeRecorder,
    Updated,
    backwards,
)


class Sweep(ABC):
    """Undoes each event of ``steps``, last first. Subclasses say what an update and a backward pass do."""

    routes: ExampleGradients | None = None  # if set, tapes hold the examples' gradients

    def __init__(self, replica: Replica, count: int, steps: range) -> None:
        self.replica, self.count, self.steps = replica, count, steps
        self.parameters = replica.trained
        self.shapes: Mapping[str, tuple[int, ...]] = {name: each.shape for name, each in self.parameters.items()}
        self.gradient_adjoints: dict[str, Scaled] = {}
        self.filters: dict[tuple[int, str], FilterAdjoint] = {}  # by optimizer and parameter

    @staticmethod
    @abstractmethod
    def keep(move: Move) -> Any:
        """What ``undo_update`` needs to know of one parameter's move."""

    @abstractmethod
    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        """The tapes, last first, each once all is ready for its entries to be undone."""

    @abstractmethod
    def undo_update(self, name: str, kept: Any, filter_: FilterAdjoint) -> Scaled:
        """Undoes one parameter's move, and returns the adjoint of the gradient that it used."""

    @abstractmethod
    def undo_backward(self, tape: Tape, entry: BackwardPass) -> None:
        """Multiplies ``gradient_adjoints`` with the examples' gradients, which gives their scores."""

    @abstractmethod
    def undo_edit(self, entry: Edited) -> None:
        """Undoes the loop's own change to the weights."""

    @abstractmethod
    def undo_average(self, event: Average) -> None:
        """Passes the moving average's adjoint on to the weights."""

    def undo_forward(self, tape: Tape, entry: ForwardPass) -> None:  # noqa: B027
        """Follows what the pass did to the buffers."""

    def undo_clip(self, entry: Clipped) -> None:
        """With the factor frozen."""
        self._scale(entry.event.parameters, entry.factor)

    def run(self, plan: Plan, advance: Callable[[], None]) -> None:
        recorder = TapeRecorder(self.replica, self.keep, self.routes)
        for stretch in backwards(recorder, self.steps, tapes=plan.tapes, snapshots=plan.snapshots, spill=plan.spill):
            for tape in self.enter(stretch, plan):
                for entry in reversed(tape.entries):
                    self._undo(tape, entry)
                advance()

    def group_size(self, name: str) -> int:
        """How many queries go through a parameter's filter together. On a CPU, few enough to stay in the cache."""
        parameter = self.parameters[name]
        if not parameter.is_cpu:
            return self.count
        row_bytes = prod(self.shapes[name]) * working_dtype(parameter.dtype).itemsize
        return how_many(row_bytes, CORE_CACHE, most=self.count)

    def groups(self, name: str) -> list[slice]:
        size = self.group_size(name)
        return [slice(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def unfrozen(self) -> dict[str, Tensor]:
        """The trained parameters that were not frozen in the latest forward pass."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def zeros_like(self, like: Tensor, count: int | None = None) -> Tensor:
        """An adjoint of that tensor, for each query."""
        shape = (count or self.count, *like.shape)
        return torch.zeros(shape, dtype=working_dtype(like.dtype), device=self.replica.device)

    def zeros_for(self, name: str, count: int | None = None) -> Tensor:
        """An adjoint of that parameter, in the shape in which this sweep holds it."""
        return self.zeros_like(self.parameters[name].new_empty(()).expand(self.shapes[name]), count)

    def accumulator(self, *shape: int) -> Tensor:
        """Zeros for a sum over many steps."""
        return torch.zeros(shape, dtype=accumulator_dtype(self.replica.device), device=self.replica.device)

    def credit(self, totals: Tensor, forward: Forward, scores: Tensor, *, in_full: bool = False) -> None:
        """Adds a batch's ``(Q, B)`` scores to its examples' rows of the ``(N, Q)`` totals.

        A row in which two examples are mixed is shared between them or, with ``in_full``, counts for both.
        """
        recording, device = self.replica.recording, self.replica.device
        ids, mixture, scores = forward.ids or [], forward.mixture, accumulated(scores.T)
        if mixture is None:
            totals.index_add_(0, recording.columns(ids, device), scores)
            return
        if in_full:
            parts = [[1.0] * len(ids), [float(own != other) for own, other in zip(ids, mixture.partners, strict=True)]]
        else:
            parts = [mixture.shares, [1 - share for share in mixture.shares]]
        factors = to_device(torch.tensor(parts, dtype=scores.dtype), device)
        for examples, factor in zip((ids, mixture.partners), factors, strict=True):
            totals.index_add_(0, recording.columns(examples, device), scores * factor[:, None])

    def forward_again(self, tape: Tape, entry: ForwardPass) -> Any:
        """Repeats a forward pass, with a graph that can be differentiated twice where torch allows it."""
        Point(tape.before.parameters, entry.buffers).put_into(self.replica)
        recurrence = nullcontext() if self.replica.cudnn_draws_masks else self.replica.plain_recurrence()
        with differentiable_attention(self.replica.device), recurrence:
            return self.replica.forward(entry.forward)

    def _undo(self, tape: Tape, entry: Entry) -> None:
        match entry:
            case Updated(optimizer, kept):
                for name, each in kept.items():
                    self._undo_move(optimizer, name, each)
            case BackwardPass():
                if self.gradient_adjoints:  # without adjoints, the gradient was thrown away
                    self.undo_backward(tape, entry)
            case ForwardPass():
                self.undo_forward(tape, entry)
            case Clipped() if self.gradient_adjoints:
                self.undo_clip(entry)
            case Edited():
                self.undo_edit(entry)
            case Average():
                self.undo_average(entry)
            case Scale(indices, factor):
                self._scale(indices, factor)
            case Clear(indices):
                for name in self._with_adjoints(indices):
                    del self.gradient_adjoints[name]

    def _undo_move(self, optimizer: int, name: str, kept: Any) -> None:
        if (optimizer, name) not in self.filters:
            self.filters[optimizer, name] = FilterAdjoint(partial(self.zeros_for, name))
        # A gradient that was not cleared went into later updates too. Its adjoint may share their memory.
        later = self.gradient_adjoints.pop(name, None)
        total = None if later is None else Scaled(later.tensor())
        adjoint = self.undo_update(name, kept, self.filters[optimizer, name])
        if total is not None:
            total.add(adjoint)
        self.gradient_adjoints[name] = adjoint if total is None else total

    def _scale(self, indices: Sequence[int], factor: float) -> None:
        for name in self._with_adjoints(indices):
            self.gradient_adjoints[name] = self.gradient_adjoints[name].times(factor)

    def _with_adjoints(self, indices: Sequence[int]) -> set[str]:
        return self.gradient_adjoints.keys() & {self.replica.flat.names[index] for index in indices}
