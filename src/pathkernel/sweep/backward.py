"""The one backward sweep. It carries, for all queries at once, how each query depends on the parameters' gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pathkernel.core.memory import bytes_in
from pathkernel.gradients import ExampleGradients, working_dtype
from pathkernel.optimizers import Filter
from pathkernel.replay.replica import Move, Replica
from pathkernel.store.events import Clear, Scale
from pathkernel.sweep.adjoint import Scaled
from pathkernel.sweep.tape import BackwardPass, Clipped, Entry, ForwardPass, Moved, Point, Tape, TapeRecorder, backwards

_CACHED_ELEMENTS = 2**19
_SPILLED_SNAPSHOTS = 8


@dataclass(frozen=True)
class Plan:
    """How a sweep divides its memory. A budget too small for one query and one step gets just those."""

    queries: int
    tapes: int
    snapshots: int
    spill: bool
    memory: int  # the estimate of what it needs
    budget: int

    @property
    def spare(self) -> int:
        return max(0, self.budget - self.memory)

    @staticmethod
    def make(replica: Replica, budget: int, queries: int, query_bytes: int, *, layerwise: bool) -> "Plan":
        replica.seek(0)
        recorder = TapeRecorder(replica, lambda move: None, ExampleGradients(replica.trained) if layerwise else None)
        tape = sum(each.nbytes(3 if layerwise else 14) for each in recorder.run(min(1, replica.recording.steps))) + 1
        state = replica.state().nbytes + 1
        fixed = state + bytes_in(replica.flat.tensors) + tape  # the replica, and one step's graph
        spare = budget - fixed - tape
        block = max(1, min(queries, int(0.8 * spare) // max(1, query_bytes)))
        block = ceil(queries / ceil(queries / block))  # blocks of equal size
        spare = max(0, spare - block * query_bytes)
        longest = max((end - start for start, end in pairwise(replica.recording.bounds)), default=1)
        tapes = min(longest, 1 + spare // 2 // tape)
        useful = 2 * ((longest - 1) // tapes)
        snapshots = min(useful, (spare - (tapes - 1) * tape) // state)
        spill = snapshots < min(useful, _SPILLED_SNAPSHOTS // 2)  # with so few, steps would be replayed many times
        memory = fixed + block * query_bytes + tapes * tape + (0 if spill else snapshots * state)
        return Plan(block, tapes, min(useful, _SPILLED_SNAPSHOTS) if spill else snapshots, spill, memory, budget)


class Sweep(ABC):
    """Subclasses say what an update and a backward pass do to the adjoints."""

    routes: ExampleGradients | None = None

    def __init__(self, replica: Replica, count: int) -> None:
        self.replica, self.count = replica, count
        self.parameters = replica.trained
        self.shapes: Mapping[str, tuple[int, ...]] = {name: each.shape for name, each in self.parameters.items()}
        self.gradient_adjoints: dict[str, Scaled] = {}
        self.momenta: dict[tuple[int, str, str], tuple[Scaled, float]] = {}  # u, and the β that it has yet to get
        self._directions: dict[str, Tensor] = {}

    @staticmethod
    @abstractmethod
    def keep(move: Move) -> Any:
        """What ``update`` needs to know of one parameter's move."""

    @abstractmethod
    def enter(self, stretch: Sequence[Tape], plan: Plan) -> Iterator[Tape]:
        """The tapes, last first, each once all is ready for its entries to be undone."""

    @abstractmethod
    def update(self, optimizer: int, name: str, kept: Any) -> Scaled:
        """Undoes one parameter's move, and returns the adjoint of the gradient that it used."""

    @abstractmethod
    def taught(self, tape: Tape, entry: BackwardPass) -> None:
        """Reads ``gradient_adjoints`` at a backward pass."""

    def clip(self, entry: Clipped) -> None:
        """Undoes clipping, with its factor frozen."""
        self._scale(entry.event.parameters, entry.factor)

    def run(self, plan: Plan, advance: Callable[[], None]) -> None:
        recorder = TapeRecorder(self.replica, self.keep, self.routes)
        for stretch in backwards(recorder, tapes=plan.tapes, snapshots=plan.snapshots, spill=plan.spill):
            for tape in self.enter(stretch, plan):
                for entry in reversed(tape.entries):
                    self.undo(tape, entry)
                advance()

    def undo_filter(
        self,
        optimizer: int,
        name: str,
        step: Filter,
        totals: Callable[[slice], Scaled],
        then: Callable[[slice, Scaled, Scaled | None, Tensor | None], None],
        *,
        own_memory: bool = False,
    ) -> Scaled:
        """Runs a filter backwards, and returns the adjoint of its direction d.

        ``totals(rows)`` is the adjoint of Δ. ``then(rows, total, momentum, direction)`` is the caller's turn on the
        same rows, while they are in the cache. With plain momentum, d's adjoint is a multiple of the momentum's, and
        has no memory of its own unless that is asked for.
        """
        momentum, direction = None, None
        if step.buffer is not None:
            # The later step's β is applied only now, because until now its gradient's adjoint shared the memory.
            momentum, beta = self.momenta.get((optimizer, name, step.buffer)) or (Scaled(self.zeros_for(name)), 1.0)
            momentum.multiply(beta)
            self.momenta[optimizer, name, step.buffer] = momentum, step.momentum
        if own_memory or momentum is None or step.from_gradient or isinstance(step.gain, Tensor):
            if name not in self._directions:
                self._directions[name] = self.zeros_for(name)
            direction = self._directions[name]
        size = self.group_size(name)
        for rows in (slice(start, start + size) for start in range(0, self.count, size)):
            total, part = totals(rows), None if momentum is None else momentum[rows]
            if part is not None:
                part.add(total, step.rate, -step.from_momentum)
            if direction is not None and part is not None:
                torch.mul(part.values, step.gain * part.scale, out=direction[rows])
                Scaled(direction[rows]).add(total, step.rate, -step.from_gradient)
            elif direction is not None:
                torch.mul(total.values, step.rate * (-step.from_gradient * total.scale), out=direction[rows])
            then(rows, total, part, None if direction is None else direction[rows])
        if direction is not None:
            return Scaled(direction)
        assert momentum is not None
        return momentum.times(float(step.gain))

    def group_size(self, name: str) -> int:
        """How many queries go through the filter together. On a CPU, few enough to stay in the cache."""
        fit = max(1, _CACHED_ELEMENTS // max(1, prod(self.shapes[name])))
        return min(self.count, fit) if self.parameters[name].is_cpu else self.count

    def unfrozen(self) -> dict[str, Tensor]:
        """The trained parameters that were not frozen in the latest forward pass."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def zeros(self, like: Tensor, count: int | None = None) -> Tensor:
        shape = (count or self.count, *like.shape)
        return torch.zeros(shape, dtype=working_dtype(like.dtype), device=self.replica.device)

    def zeros_for(self, name: str, count: int | None = None) -> Tensor:
        """A parameter's adjoint."""
        return self.zeros(self.parameters[name].new_empty(()).expand(self.shapes[name]), count)

    def stand_at(self, point: Point) -> None:
        self.replica.flat.set_parameters(point.parameters)
        self.replica.flat.set_buffers(point.buffers)

    def forward_again(self, tape: Tape, entry: ForwardPass) -> Any:
        """Repeats a forward pass, with a graph that can be differentiated twice where torch allows it."""
        self.stand_at(Point(tape.before.parameters, entry.buffers))
        # Fused attention has no second derivative. On a GPU it also draws masks of its own, and then must stay.
        fused = entry.forward.random and self.replica.device.type != "cpu"
        with nullcontext() if fused else sdpa_kernel(SDPBackend.MATH), self.replica.plain_recurrence():
            return self.replica.forward(entry.forward)

    def undo(self, tape: Tape, entry: Entry) -> None:
        names, adjoints = self.replica.flat.names, self.gradient_adjoints
        match entry:
            case Moved(optimizer, kept):
                for name, each in kept.items():
                    # A gradient that was not cleared went into later updates too. Its adjoint may share their memory.
                    later = adjoints.pop(name).tensor() if name in adjoints else None
                    adjoint = self.update(optimizer, name, each)
                    adjoints[name] = (
                        adjoint if later is None else Scaled(later.add_(adjoint.values, alpha=adjoint.scale))
                    )
            case BackwardPass() if adjoints:  # without adjoints, the gradient was thrown away
                self.taught(tape, entry)
            case Clipped() if adjoints:
                self.clip(entry)
            case Scale(indices, factor):
                self._scale(indices, factor)
            case Clear(indices):
                for index in indices:
                    adjoints.pop(names[index], None)

    def _scale(self, indices: Sequence[int], factor: float) -> None:
        for name in self.gradient_adjoints.keys() & {self.replica.flat.names[index] for index in indices}:
            self.gradient_adjoints[name] = self.gradient_adjoints[name].times(factor)
