"""The real outcome of a what-if: the same run, replayed with some examples' losses reweighted or labels changed."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id, as_ids
from pathkernel.replay.relabelling import Relabelling
from pathkernel.replay.replica import Observer, Pass, Replica
from pathkernel.store.events import Buffers, Forward


class _Shifts(Observer):
    """How far passes that were not recorded moved the buffers. They cannot be run again, so the shifts are kept."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.found: deque[dict[str, Tensor]] = deque()

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        now = self._replica.flat.buffers()
        shifts = {}
        for name, value in event.values.items():
            if value.is_floating_point() and name in now and now[name].shape == value.shape:
                shifts[name] = value.to(now[name]) - now[name]
        self.found.append(shifts)
        return event.values


@dataclass
class _WhatIf(Observer):
    _replica: Replica
    _weights: Mapping[Id, float]
    _relabelling: Relabelling
    _shifts: deque[dict[str, Tensor]]

    def forward(self, event: Forward) -> Forward:
        return self._relabelling.apply(event)

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        now, shifts = self._replica.flat.buffers(), self._shifts.popleft()
        return event.values | {name: now[name] + shift for name, shift in shifts.items() if shift.isfinite().all()}

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        passes = [each.reweighted(lambda id_: self._weights.get(id_, 1.0)) for each in passes]
        return super().gradients(passes, parameters)


def by_id(values: Any, name: str) -> dict[Id, Any]:
    """The user's mapping or Series for the argument ``name``."""
    if values is None:
        return {}
    if not hasattr(values, "items") or getattr(values, "ndim", 1) != 1:
        raise PathKernelError(f"{name} is a {type(values).__name__}. Give a mapping from ids, such as {{3: 2}}.")
    items = dict(values.items())
    return dict(zip(as_ids(list(items)), items.values(), strict=True))


def checked_weights(drop: list[Id], reweight: Any) -> dict[Id, float]:
    """The factor for each example's loss that is not 1."""
    factors = by_id(reweight, "reweight")
    try:
        weights = {id_: float(factor) for id_, factor in factors.items()}
    except (TypeError, ValueError, RuntimeError):
        raise PathKernelError("A factor in `reweight` is not a number. Give one number for each id.") from None
    if not all(map(math.isfinite, weights.values())):
        raise PathKernelError("A factor in `reweight` is NaN or infinite. Give finite numbers.")
    if both := weights.keys() & drop:
        raise PathKernelError(f"The example {min(both)!r} is both dropped and reweighted. Choose one.")
    return weights | dict.fromkeys(drop, 0.0)


def retrain(
    replica: Replica,
    weights: Mapping[Id, float],
    advance: Callable[..., None] = lambda *_: None,
    relabelling: Relabelling | None = None,
) -> None:
    """Leaves ``replica`` at the retrained model. Steps before the first changed example are the recorded ones."""
    recording, shifts = replica.recording, _Shifts(replica)
    relabelling = relabelling or Relabelling({})
    changed = [*weights, *relabelling.labels]
    recording.columns(changed)
    if changed:
        recording.check_what_if()
    start = min((recording.firsts[id_].step for id_ in changed), default=recording.steps)
    for step in range(start, recording.steps) if replica.flat.buffers() else ():
        if any(isinstance(event, Buffers) for event in recording.step(step)):
            if not shifts.found or replica.position != step:
                replica.seek(step)
            replica.play(shifts)
    observer = _WhatIf(replica, weights, relabelling, shifts.found)
    replica.seek(start)
    advance(replica.position)
    while replica.position < recording.steps:
        try:
            replica.play(observer, check=False)
        except (IndexError, RuntimeError) as error:
            if not relabelling.labels:
                raise
            raise PathKernelError(f"The loss fails on a new label ({error}). Give labels that it takes.") from error
        advance()
    if not all(parameter.isfinite().all() for parameter in replica.trained.values()):
        raise PathKernelError(
            "With this change, training diverges to NaN. Change fewer examples, or lower the learning rate."
        )
