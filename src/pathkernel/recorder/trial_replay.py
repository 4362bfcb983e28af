"""Replays the first steps while they are recorded, so that a loop that cannot be followed fails in seconds.

It also finds out how closely the run replays: exactly, exactly once torch is asked to be deterministic, or with
a difference that grows.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.errors import RecordingError, ReplayError
from pathkernel.core.memory import bytes_in
from pathkernel.core.models import FlatModel, State, copy_model
from pathkernel.core.rows import columns_of
from pathkernel.optimizers import find_rule
from pathkernel.recorder.attributes import PlainAttributes
from pathkernel.recorder.mixing import find_mixing
from pathkernel.replay import backends
from pathkernel.replay.drift import CAUSES, distance
from pathkernel.replay.replica import Observer, Replica
from pathkernel.store.events import Edit, Event, Forward, Update
from pathkernel.store.recording import Recording

STEPS = 2
_STEPS_ON_A_GPU = 8  # atomics may add in one order several times running
_MEASURED_STEPS = 64  # for the growth of a difference
_TOO_FAR = 0.01  # of the way that the weights have come
_REPEATS = 3
Gradients = dict[str, Tensor]


@dataclass
class Findings:
    noise: float = 0.0
    horizon: int | None = None
    repeatable: dict[str, Any] | None = None  # the switches with which the steps come out the same each time
    slowdown: float = 1.0  # with those
    mixes_in_the_loss: bool = False


class TrialReplay:
    """Stands where the live model stands, on a twin."""

    def __init__(self, build: Callable[[Recording, nn.Module], Replica], flat: FlatModel, recording: Recording) -> None:
        self.findings = Findings()
        self._build, self._flat = build, flat
        self._shared = _worth_sharing(flat)
        twin = copy_model(flat.model, share=[flat.parameters[name] for name in self._shared])
        self._attributes = PlainAttributes(twin)
        self._replica = build(recording, twin)
        self._gradients: list[Gradients] = []
        self._first = self._checked_until = 0
        self._origin: Mapping[str, Tensor] = {}
        self._gaps: list[float] = []

    def start(self, state: State, step: int) -> None:
        self._replica.restore(state, step)
        self._first = step
        self._checked_until = step + (STEPS if self._flat.device.type == "cpu" else _STEPS_ON_A_GPU)

    @property
    def position(self) -> int:
        return self._replica.position

    def saw_gradients(self, gradients: Gradients, factor: float) -> None:
        """The real loop is about to update parameters with these gradients, times ``factor``."""
        if self.position < self._checked_until:
            self._gradients.append({name: gradient.detach() * factor for name, gradient in gradients.items()})

    def follow(self, recording: Recording, live: State | None, *, buffers_intact: bool) -> bool:
        """Replays the next step, and compares it with ``live`` if the loop has left that. Returns whether to go on."""
        if self._shared.intersection(recording.trained):  # the twin would write to the user's weights
            return False
        self._replica.recording = recording
        with self._replica.working():
            if self.position >= self._checked_until:
                return live is not None and self._measure_growth(live)
            is_exact = self._check_step(live, buffers_intact=buffers_intact)
            if live is not None:
                self._replica.restore(live if buffers_intact else self._with_own_buffers(live), self.position)
        if self.position < self._checked_until:
            return True
        self._origin = self._replica.flat.copy_parameters(recording.trained)
        return live is not None and not is_exact

    def release(self) -> None:
        self._replica.recording.release()

    def _with_own_buffers(self, live: State) -> State:
        return replace(live, buffers=self._replica.flat.copy_buffers())

    def _check_step(self, live: State | None, *, buffers_intact: bool) -> bool:
        """Returns whether the replay had the loop's own bits."""
        step, start = self.position, self._replica.snapshot()
        updates = len(self._replica.recording.events(step, Update))
        real = _joined(self._gradients[:updates])
        del self._gradients[:updates]
        seen = self._play(start, step, noise=math.inf)
        gap = _relative_gap(real, seen.used_gradients)
        if gap == 0 and self._replica.drift.worst == 0:
            self._replica.drift.noise = 0.0
            self._replica.drift.restart()
        else:
            # Without the loop's own weights to start from, only the first step's gradients can be compared.
            is_comparable = step == self._first or live is not None
            seen = self._judge(start, step, gap if is_comparable else 0.0, seen.used_gradients)
        replica = self._replica
        if live is not None:
            replica.check_state(live if buffers_intact else replace(live, buffers={}), lambda: start)
        if live is not None or gap > 100 * replica.drift.eps:
            self.findings.noise = max(self.findings.noise, gap or replica.drift.worst)
        seen.check_rules(start, replica.drift.eps)
        self.findings.mixes_in_the_loss |= seen.mixes
        is_exact = gap == 0 and replica.drift.worst == 0
        if replica.recording.manifest.reduced and step == self._first:
            self._check_split(start, step, seen.used_gradients)
        return is_exact

    def _play(self, start: State, step: int, *, noise: float, check: bool = True) -> "_Step":
        """Starts afresh, as a replay from a checkpoint does. What the model keeps in plain attributes is gone."""
        self._attributes.reset()
        replica = self._replica = self._build(self._replica.recording, self._replica.model)
        replica.restore(start, step)
        replica.drift.restart()
        replica.drift.noise = noise
        seen = _Step(replica)
        try:
            with replica.model.register_forward_pre_hook(seen.note_inputs):
                replica.play(seen, check=check)
        except (AttributeError, TypeError, RuntimeError) as error:
            raise RecordingError(
                f"The first steps cannot be replayed: {error!r}. A replayed batch has its data, but not the methods "
                "of its class, and gradient checkpointing needs use_reentrant=False."
            ) from error
        return seen

    def _judge(self, start: State, step: int, gap: float, replayed: Gradients) -> "_Step":
        """Raises unless the replay differs from the loop by no more than rounding can."""
        own_noise = self._noise_of_repeats(start, step, replayed)
        if own_noise and self.findings.repeatable is None:
            self._try_determinism(start, step)
        if "compiler" in self._replica.recording.manifest.environment:
            own_noise = max(own_noise, self._noise_of_precision(start, step, replayed))
        is_rounding = gap <= max(100 * self._replica.drift.eps, min(0.5, 10 * own_noise))
        try:
            seen = self._play(start, step, noise=max(gap, own_noise) if is_rounding else 0.0)
            if not is_rounding:
                raise ReplayError(
                    f"Step {step} replays with gradients that differ from the loop's by {gap:.2g} of their size. "
                    f"{CAUSES['gradients']} The loss must also use the model that it is given."
                )
        except ReplayError as error:
            carried = self._attributes.changed_in(self._flat.model)
            if not carried or step == self._first:
                raise
            raise RecordingError(
                f"The model carries {carried[0]} from one step to the next in a plain attribute, which a checkpoint "
                "does not hold. Let the loss take that state in the batch and return the new one: "
                "losses, state = rec.loss((x, y, state))."
            ) from error
        return seen

    def _noise_of_repeats(self, start: State, step: int, replayed: Gradients) -> float:
        """How far one replay is from another, as when a kernel adds with atomics."""
        for _ in range(_REPEATS):
            gap = _relative_gap(replayed, self._play(start, step, noise=math.inf).used_gradients)
            if gap:
                return gap
        return 0.0

    def _noise_of_precision(self, start: State, step: int, replayed: Gradients) -> float:
        """A compiler fuses operations, and so rounds at other places. That matters as much as the last bit does."""
        eps = math.sqrt(self._replica.drift.eps) if self._is_autocast(step) else self._replica.drift.eps
        nudged = {}
        for name, value in start.parameters.items():
            signs = torch.arange(value.numel(), device=value.device).view_as(value) % 2 * 2 - 1
            nudged[name] = value + value * signs * (eps / 2)
        other = self._play(replace(start, parameters=nudged), step, noise=math.inf)
        return _relative_gap(replayed, other.used_gradients)

    def _is_autocast(self, step: int) -> bool:
        recording = self._replica.recording
        return bool(recording.manifest.forward_autocast or any(each.mode.autocast for each in recording.forwards(step)))

    def _try_determinism(self, start: State, step: int) -> None:
        def timed() -> tuple[Gradients, float]:
            began = time.perf_counter()
            gradients = self._play(start, step, noise=math.inf).used_gradients
            distance(gradients)  # waits for the device
            return gradients, time.perf_counter() - began

        usual = min(timed()[1] for _ in range(2))
        for switches in (backends.REPEATABLE, backends.STRICTLY_REPEATABLE):
            try:
                with self._replaying_with(switches):
                    repeats = [timed() for _ in range(_REPEATS)]
            except (RecordingError, UserWarning):  # an operation has no deterministic form
                return
            if not any(_relative_gap(repeats[0][0], gradients) for gradients, _ in repeats[1:]):
                self.findings.repeatable = switches
                self.findings.slowdown = min(seconds for _, seconds in repeats) / usual
                return

    @contextmanager
    def _replaying_with(self, switches: dict[str, Any]) -> Iterator[None]:
        manifest = self._replica.recording.manifest
        recorded = manifest.backends
        manifest.backends = recorded | switches
        try:
            yield
        finally:
            manifest.backends = recorded

    def _check_split(self, start: State, step: int, replayed: Gradients) -> None:
        """The examples' parts of a reduced loss must add up to its gradient."""
        end = self._replica.snapshot()
        eps, noise = self._replica.drift.eps, self.findings.noise
        gap = _relative_gap(replayed, self._play(start, step, noise=math.inf, check=False).used_gradients)
        self._replica.restore(end, step + 1)
        if not gap <= max(10 * math.sqrt(eps), 10 * noise):
            raise RecordingError(
                f"The loss is one number, and its examples' parts miss its gradient by {gap:.2g} of its size. Return "
                'one loss for each example (reduction="none"), and reduce in the loop: rec.loss(batch).mean().'
            )

    def _measure_growth(self, live: State) -> bool:
        """Lets the twin run on beside the loop, until it is too far off or the trend is known."""
        self._replica.play(check=False)
        gap = distance(live.parameters, self._replica.flat.parameters)
        self._gaps.append(gap / (distance(live.parameters, self._origin) or 1))
        steps = len(self._gaps)
        if not self._gaps[-1] <= _TOO_FAR:
            self.findings.horizon = max(1, steps - 1)
            return False
        if steps < _MEASURED_STEPS:
            return True
        halfway, last = self._gaps[steps // 2 - 1], self._gaps[-1]
        if 0 < halfway < last:
            growth = math.log(last / halfway) / (steps // 2)
            self.findings.horizon = steps + int(math.log(_TOO_FAR / last) / growth)
        return False


class _Step(Observer):
    """Keeps the gradients that a replayed step's updates used, and what the optimizers' rules make of them."""

    def __init__(self, replica: Replica) -> None:
        self.mixes = False
        self._replica = replica
        self._used: list[Gradients] = []
        self._predicted: dict[str, Tensor] = {}
        self._unedited: dict[str, Tensor] | None = None
        self._pass: Forward | None = None

    @property
    def used_gradients(self) -> Gradients:
        return _joined(self._used)

    def before(self, event: Event) -> None:
        if isinstance(event, Forward):
            self._pass = event if event.ids else None
        if isinstance(event, Edit):
            self._unedited = self._replica.flat.copy_parameters(self._predicted)
        if not isinstance(event, Update):
            return
        moves = list(self._replica.moves(event))
        self._used.append({move.name: move.gradient.clone() for move in moves})
        with torch.no_grad():
            for move in moves:
                if find_rule(move.kind) is not None:
                    stated = move.filter()
                    step, _ = stated.step(move.parameter, move.gradient, move.state.get(stated.buffer or ""))
                    self._predicted[move.name] = move.parameter + step

    def note_inputs(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Sees whether the loss has mixed the batch's rows before it calls the model."""
        forward, self._pass = self._pass, None
        if forward is not None:
            size = len(forward.losses)
            sources = [column.values for column in columns_of(forward.batch(), size)]
            mixing = find_mixing(sources, inputs, columns_of(inputs, size))
            shares = (mixing and mixing.shares) or ()
            self.mixes |= any(0.001 < share < 0.999 for share in shares)  # rows that are only reordered have 0 or 1

    def check_rules(self, start: State, eps: float) -> None:
        after = self._unedited or {name: self._replica.flat.parameters[name] for name in self._predicted}
        allowed = 0.01 * distance(after, start.parameters) + 10 * eps * distance(after)
        if not distance(after, self._predicted) <= allowed:
            raise RecordingError(
                "The optimizer's step is not the one that its rule states. Correct the rule that was given to "
                "pk.register_optimizer, or use a stock optimizer."
            )


def _worth_sharing(flat: FlatModel) -> set[str]:
    """The frozen parameters, if they are most of the model. A few are copied, as they may be a target network."""
    frozen = {name for name, parameter in flat.parameters.items() if not parameter.requires_grad}
    is_most = 3 * bytes_in(flat.parameters[name] for name in frozen) > 2 * bytes_in(flat.tensors)
    return frozen if is_most else set()


def _joined(updates: Sequence[Gradients]) -> Gradients:
    return {f"{number}/{name}": each for number, update in enumerate(updates) for name, each in update.items()}


def _relative_gap(one: Gradients, other: Gradients) -> float:
    gap = distance(one, other)
    return gap and gap / (distance(one) or 1)
