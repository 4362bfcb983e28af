"""What a backward sweep needs from each step, and the replays that hand it over last step first."""

import math
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from torch import Tensor, nn

from pathkernel.core.memory import bytes_in
from pathkernel.core.models import State, clone
from pathkernel.gradients import ExampleGradients, Layerwise
from pathkernel.replay.replica import Move, Observer, Pass, Replica
from pathkernel.store.events import Clear, Clip, Event, Forward, Scale, Update
from pathkernel.store.folder import Folder


@dataclass(frozen=True)
class Point:
    """The trained parameters and the buffers between two steps."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


@dataclass(frozen=True)
class ForwardPass:
    """A forward pass."""

    forward: Forward
    buffers: dict[str, Tensor]  # as it found them


@dataclass(frozen=True)
class BackwardPass(ForwardPass):
    """A forward pass whose gradient was added to the parameters' gradients."""

    weights: Tensor
    layerwise: Layerwise | None


@dataclass
class Clipped:
    event: Clip
    gradients: dict[str, Tensor]  # before clipping, for a sweep that differentiates the factor
    factor: float = math.nan

    def set_factor(self, factor: Tensor) -> None:
        self.factor = float(factor)
        self.gradients = self.gradients if self.factor < 1 else {}


@dataclass(frozen=True)
class Moved:
    """One optimizer's update: for each parameter, what the sweep chose to keep of it."""

    optimizer: int
    kept: dict[str, Any]


Entry = ForwardPass | BackwardPass | Clipped | Moved | Clear | Scale


@dataclass(frozen=True)
class Tape:
    step: int
    before: Point
    after: Point
    entries: list[Entry]

    def nbytes(self, copies: int) -> int:
        """An estimate, where the step holds that many tensors of each parameter's size."""
        layerwise = (entry.layerwise for entry in self.entries if isinstance(entry, BackwardPass) and entry.layerwise)
        factors = (tensor for each in layerwise for found in each.gradients.values() for tensor in found.tensors())
        return copies * bytes_in(self.before.parameters.values()) + bytes_in([*self.before.buffers.values(), *factors])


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

    def run(self, stop: int) -> list[Tape]:
        """Replays up to ``stop``. The list is emptied by the next call."""
        spent, self._tapes, before = self._tapes, [], self._point()
        with self.replica.reads:
            while (step := self.replica.position) < stop:
                del spent[-1:]  # one at a time, so that the allocator reuses the memory instead of giving it back
                self._entries, self._buffers = [], {}
                self.replica.play(self)
                self._tapes.append(Tape(step, before, before := self._point(), self._entries))
        spent.clear()
        return self._tapes

    def before(self, event: Event) -> None:
        match event:
            case Forward():
                self._buffers[id(event)] = self.replica.flat.copy_buffers()
                self._entries.append(ForwardPass(event, self._buffers[id(event)]))
            case Clip():
                gradients = self.replica.gradients_of(event.parameters)
                wanted = gradients if self.routes is None else {}
                self._entries.append(entry := Clipped(event, {name: clone(g).to_dense() for name, g in wanted.items()}))
                self.replica.reads.later(clip_factor(event, gradients).to(self.replica.device)[None], entry.set_factor)
            case Update():
                self._entries.append(
                    Moved(event.optimizer, {move.name: self.keep(move) for move in self.replica.moves(event)})
                )
            case Clear() | Scale():
                self._entries.append(event)

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        totals = None
        for each in passes:
            layerwise = None
            if self.routes is not None and each.forward.ids is not None:
                found = self.routes.layerwise(each.losses, each.weights, parameters if len(passes) == 1 else ())
                layerwise, totals = Layerwise(found.gradients, found.rest, ()), found.totals
            self._entries.append(BackwardPass(each.forward, self._buffers[id(each.forward)], each.weights, layerwise))
        return totals or super().gradients(passes, parameters)

    def _point(self) -> Point:
        flat = self.replica.flat
        return Point(flat.copy_parameters(self.replica.recording.trained), flat.copy_buffers())


def clip_factor(event: Clip, gradients: dict[str, Tensor]) -> Tensor:
    norm = nn.utils.get_total_norm(list(gradients.values()), event.norm_type)
    return (event.max_norm / (norm + 1e-6)).nan_to_num(1.0).clamp(max=1)


def backwards(recorder: TapeRecorder, *, tapes: int, snapshots: int, spill: bool) -> Iterator[list[Tape]]:
    """The run's tapes in stretches, the last stretch first, holding at most that many tapes and snapshots at a time.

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
                replica.advance(end := end - tapes)
                yield recorder.run(end + tapes)
                continue
            held: list[tuple[int, Callable[[], State]]] = []
            for cut in cuts:
                replica.advance(cut)
                held.append((cut, _Spilled(replica) if spill else partial(_itself, replica.snapshot())))
            while held:
                cut, state = held.pop()
                yield from unwind(lambda: replica.restore(state(), cut), cut, end, spare - len(held) - 1)  # noqa: B023
                end = cut
        go_to_start()
        yield recorder.run(end)

    for start, end in reversed(list(pairwise(replica.recording.bounds))):
        yield from unwind(lambda: replica.seek(start), start, end, snapshots)  # noqa: B023


def _itself(state: State) -> State:
    return state


class _Spilled:
    """A snapshot on disk, which is deleted with this object."""

    def __init__(self, replica: Replica) -> None:
        self._folder = Folder(Path(mkdtemp(prefix="pathkernel-")))
        weakref.finalize(self, shutil.rmtree, self._folder.path, ignore_errors=True)
        self._entry = self._folder.write_state("snapshot", replica.state())

    def __call__(self) -> State:
        return self._folder.read_state(self._entry)
