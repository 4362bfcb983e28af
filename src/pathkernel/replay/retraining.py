"""The real outcome of leaving examples out: the same run, replayed with their losses weighted zero."""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.replay.replica import Observer, Pass, Replica
from pathkernel.store.events import Buffers


class _Shifts(Observer):
    """How far passes that were not recorded moved the buffers. They cannot be run again, so the shifts are kept."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.found: deque[dict[str, Tensor]] = deque()

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        now = self._replica.flat.buffers()
        pairs = ((name, value, now.get(name)) for name, value in event.values.items() if value.is_floating_point())
        self.found.append({n: new.to(old) - old for n, new, old in pairs if old is not None and old.shape == new.shape})
        return event.values


class _Dropping(Observer):
    def __init__(self, replica: Replica, ids: set[Id], weight: float, shifts: deque[dict[str, Tensor]]) -> None:
        self._replica, self._ids, self._weight, self._shifts = replica, ids, weight, shifts

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        now, shifts = self._replica.flat.buffers(), self._shifts.popleft()
        return event.values | {name: now[name] + shift for name, shift in shifts.items() if shift.isfinite().all()}

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        passes = [each.reweighted(lambda id_: self._weight if id_ in self._ids else 1.0) for each in passes]
        return super().gradients(passes, parameters)


def retrain(replica: Replica, drop: list[Id], advance: Callable[..., None], weight: float = 0.0) -> None:
    """Leaves ``replica`` at the retrained model. Steps before the first dropped example are the recorded ones."""
    recording, shifts = replica.recording, _Shifts(replica)
    recording.columns(drop)
    start = min((recording.firsts[id_].step for id_ in drop), default=recording.steps)
    for step in range(start, recording.steps) if replica.flat.buffers() else ():
        if any(isinstance(event, Buffers) for event in recording.step(step)):
            if not shifts.found or replica.position != step:
                replica.seek(step)
            replica.play(shifts)
    observer = _Dropping(replica, set(drop), weight, shifts.found)
    replica.seek(start)
    advance(replica.position)
    while replica.position < recording.steps:
        replica.play(observer, check=False)
        advance()
    if not all(parameter.isfinite().all() for parameter in replica.trained.values()):
        raise PathKernelError(
            "Without these examples, training diverges to NaN. Drop fewer, or lower the learning rate."
        )
