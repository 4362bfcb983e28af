"""What a backward sweep needs from each step, and the replays that hand it over last step first."""

import math
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.memory import bytes_in
from pathkernel.core.models import clone
from pathkernel.gradients import ExampleGradients, Layerwise
from pathkernel.replay.edits import edited
from pathkernel.replay.replica import Move, Observer, Pass, Replica
from pathkernel.store.events import Average, Backward, Clear, Clip, Edit, Event, Forward, Scale, Update
from pathkernel.store.folder import Folder

_CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_


@dataclass(frozen=True)
class Point:
    """The trained parameters and the buffers between two steps."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]

    @staticmethod
    def of(replica: Replica) -> "Point":
        return Point(replica.flat.copy_parameters(replica.recording.trained), replica.flat.copy_buffers())

    def put_into(self, replica: Replica) -> None:
        replica.flat.set_parameters(self.parameters)
        replica.flat.set_buffers(self.buffers)


@dataclass(frozen=True)
class ForwardPass:
    forward: Forward
    buffers: dict[str, Tensor]  # as it found them


@dataclass(frozen=True)
class BackwardPass(ForwardPass):
    """A forward pass whose gradient was added to the parameters' gradients."""

    weights: Tensor
    layerwise: Layerwise | None
    loss_scale: float  # a power of two that brings the weights' sum down to about 1, where GradScaler has raised it


@dataclass
class Clipped:
    event: Clip
    gradients: dict[str, Tensor]  # before clipping, for a sweep that differentiates the factor
    factor: float = math.nan

    def set_factor(self, factor: Tensor) -> None:
        self.factor = float(factor)
        self.gradients = self.gradients if self.factor < 1 else {}

    def factor_gradient(self) -> dict[str, Tensor]:
        """The derivative of the factor by each gradient."""
        gradients = {name: gradient.clone().requires_grad_() for name, gradient in self.gradients.items()}
        order = self.event.norm_type
        norms = torch.stack([torch.linalg.vector_norm(gradient, order) for gradient in gradients.values()])
        factor = self.event.max_norm / (norms.norm(order) + _CLIP_EPS)
        return dict(zip(gradients, torch.autograd.grad(factor, list(gradients.values())), strict=True))


@dataclass(frozen=True)
class Updated:
    """One optimizer's update: for each parameter, what the sweep chose to keep of it."""

    optimizer: int
    kept: dict[str, Any]


@dataclass(frozen=True)
class Edited:
    """The loop's own change to some weights, after the step's updates."""

    event: Edit
    changes: dict[str, Tensor]


Entry = ForwardPass | BackwardPass | Clipped | Updated | Edited | Average | Clear | Scale


@dataclass(frozen=True)
class Tape:
    step: int
    before: Point  # where the step's passes ran
    # The model that questions are about, which may be a moving average: before the step, before its edits, and after.
    start: Point
    unedited: Point
    end: Point
    entries: list[Entry]

    def nbytes(self, copies: int) -> int:
        """An estimate, where the step holds that many tensors of each parameter's size."""
        copies += self.start is not self.before
        size = copies * bytes_in(self.before.parameters.values()) + bytes_in(self.before.buffers.values())
        for entry in self.entries:
            if isinstance(entry, BackwardPass) and entry.layerwise is not None:
                size += sum(bytes_in(gradient.tensors()) for gradient in entry.layerwise.gradients.values())
        return size


@dataclass
class TapeRecorder(Observer):
    """``keep(move)`` picks what to hold of each update. With ``routes``, layer factors come from the replay's own
    backward pass."""

    replica: Replica
    keep: Callable[[Move], Any]
    routes: ExampleGradients | None
    _tapes: list[Tape] = field(default_factory=list)
    _entries: list[Entry] = field(default_factory=list)
    _buffers: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    _loss_scale: float = 1.0
    _unedited: dict[str, Tensor] | None = None

    def run(self, stop: int) -> list[Tape]:
        """Replays up to ``stop``. The list is emptied by the next call."""
        spent, self._tapes = self._tapes, []
        before = Point.of(self.replica)
        start = self._deployed(before)
        with self.replica.reads:
            for step in range(self.replica.position, stop):
                del spent[-1:]  # one at a time, so that the allocator reuses the memory instead of giving it back
                self._entries, self._buffers, self._unedited = [], {}, None
                self.replica.play(self)
                after = Point.of(self.replica)
                end = self._deployed(after)
                unedited = end if self._unedited is None else Point(self._unedited, end.buffers)
                self._tapes.append(Tape(step, before, start, unedited, end, self._entries))
                before, start = after, end
        spent.clear()
        return self._tapes

    def before(self, event: Event) -> None:
        match event:
            case Forward():
                self._buffers[id(event)] = self.replica.flat.copy_buffers()
                self._entries.append(ForwardPass(event, self._buffers[id(event)]))
            case Backward():
                self._loss_scale = _loss_scale(event)
            case Clip():
                self._entries.append(self._clipped(event))
            case Update():
                kept = {move.name: self.keep(move) for move in self.replica.moves(event)}
                self._entries.append(Updated(event.optimizer, kept))
            case Edit():
                self._entries.append(self._edited(event))
            case Average() if self.replica.deploys_average:
                self._entries.append(event)
            case Clear() | Scale():
                self._entries.append(event)

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        totals = None
        for each in passes:
            layerwise = None
            if self.routes is not None and each.forward.ids is not None:
                # A lone pass gives the step's own gradient in the same backward pass.
                found = self.routes.layerwise(each.losses, each.weights, parameters if len(passes) == 1 else ())
                layerwise, totals = replace(found, totals=()), found.totals
            buffers = self._buffers[id(each.forward)]
            self._entries.append(BackwardPass(each.forward, buffers, each.weights, layerwise, self._loss_scale))
        return totals or super().gradients(passes, parameters)

    def _clipped(self, event: Clip) -> Clipped:
        gradients = self.replica.gradients_of(event.parameters)
        entry = Clipped(event, {})
        if self.routes is None:
            entry.gradients = {name: clone(gradient).to_dense() for name, gradient in gradients.items()}
        factor = clip_factor(event, gradients).to(self.replica.device)
        self.replica.reads.later(factor[None], entry.set_factor)
        return entry

    def _edited(self, event: Edit) -> Edited:
        old = Point.of(self.replica).parameters
        if self._unedited is None and not self.replica.deploys_average:
            self._unedited = old
        with torch.no_grad():
            new = edited(event, self.replica.flat.parameters)
        return Edited(event, {name: value - old[name] for name, value in new.items()})

    def _deployed(self, live: Point) -> Point:
        if not self.replica.deploys_average:
            return live
        average = self.replica.average
        parameters = {name: average.get(name, value) for name, value in live.parameters.items()}
        return Point(parameters, {name: average.get(name, value) for name, value in live.buffers.items()})


def _loss_scale(event: Backward) -> float:
    """Recorded weights are on the CPU, so this does not wait for the device."""
    total = max(float(weights.abs().sum()) for weights in event.weights)
    return 2.0 ** math.floor(math.log2(total)) if 2 <= total < math.inf else 1.0


def clip_factor(event: Clip, gradients: dict[str, Tensor]) -> Tensor:
    norm = nn.utils.get_total_norm(list(gradients.values()), event.norm_type)
    return (event.max_norm / (norm + _CLIP_EPS)).nan_to_num(1.0).clamp(max=1)


def backwards(recorder: TapeRecorder, steps: range, *, tapes: int, snapshots: int, spill: bool) -> Iterator[list[Tape]]:
    """The tapes of ``steps`` in stretches, last first, holding at most that many tapes and snapshots at a time.

    The consumer may move the replica: each replay starts from a checkpoint or a snapshot. With ``spill``, snapshots
    are kept in temporary files.
    """
    replica = recorder.replica

    def unwind(go_to_start: Callable[[], None], start: int, end: int, spare: int) -> Iterator[list[Tape]]:
        while end - start > tapes:
            # Half of the spare snapshots cut this stretch, and leave the other half to its pieces.
            pieces = min(math.ceil((end - start) / tapes), math.ceil(spare / 2) + 1)
            cuts = [start + (end - start) * piece // pieces for piece in range(1, pieces)]
            go_to_start()
            if not cuts:
                replica.advance(end - tapes)
                yield recorder.run(end)
                end -= tapes
                continue
            held = []
            for cut in cuts:
                replica.advance(cut)
                held.append(_Snapshot(replica, spill))
            while held:
                snapshot = held.pop()
                yield from unwind(snapshot.restore, snapshot.step, end, spare - len(held) - 1)
                end = snapshot.step
        go_to_start()
        yield recorder.run(end)

    bounds = [steps.start, *(bound for bound in replica.recording.bounds if bound in steps[1:]), steps.stop]
    for start, end in reversed(list(pairwise(bounds))):
        yield from unwind(partial(replica.seek, start), start, end, snapshots)


class _Snapshot:
    """The replica's present state, in memory or in a temporary file that is deleted with this object."""

    def __init__(self, replica: Replica, spill: bool) -> None:
        self._replica, self.step = replica, replica.position
        self._state = None if spill else replica.snapshot()
        if spill:
            self._folder = Folder(Path(mkdtemp(prefix="pathkernel-")))
            weakref.finalize(self, shutil.rmtree, self._folder.path, ignore_errors=True)
            self._entry = self._folder.write_state("snapshot", replica.state())

    def restore(self) -> None:
        self._replica.restore(self._state or self._folder.read_state(self._entry), self.step)
