"""Turns what the recorder's hooks see into steps of events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, clone
from pathkernel.recorder.changes import Fingerprint, GradientChanges
from pathkernel.recorder.checks import group_indices
from pathkernel.store.codec import NUMBERS
from pathkernel.store.events import Backward, Buffers, Clear, Clip, Event, Forward, Scale, Step, Update
from pathkernel.store.origin import Origin


class NotFiniteError(RecordingError):
    """Training has diverged."""


@dataclass
class Slot:
    """The place of a forward pass among a step's events. It stays empty unless a backward pass follows."""

    step: int
    disturbs_buffers: bool = False
    events: Sequence[Event] = ()
    origin: Origin | None = None
    stand_in: Buffers | None = None  # a later event that is needed only if this slot stays empty


class Journal:
    def __init__(self, flat: FlatModel, optimizers: Sequence[Optimizer], step: int, trained: Sequence[int]) -> None:
        self.step = step
        self.trained = set(trained)
        self.updated: set[int] = set()  # the optimizers that have taken part in this step
        self._flat, self._optimizers = flat, optimizers
        self._groups = [group_indices(flat, optimizer) for optimizer in optimizers]
        self._entries: list[Any] = []
        self._last_slot: Slot | None = None
        self._gradients = GradientChanges(flat)
        self._sort_parameters()
        self._weights = [Fingerprint(tensors) for tensors in self._owned_tensors]
        self._buffers: Fingerprint | None = None
        self.accept_buffers()

    def owned(self, number: int) -> list[int]:
        return self._owned[number]

    def accept_buffers(self) -> None:
        self._buffers = Fingerprint(list(self._flat.buffers().values()))

    def resume(self) -> None:
        """A restored model lacks the gradients that the recording ended with, and may have other buffers."""
        absent = tuple(index for index in range(len(self._flat.names)) if index not in self._gradients.norms)
        self._entries.append(Clear(absent, to_none=True))
        if self._flat.buffers():
            self._buffers = None

    def buffers_changed(self) -> bool:
        if self._buffers is None or not self._flat.has_buffers:
            return self._buffers is None
        buffers = list(self._flat.buffers().values())
        return not (self._buffers.untouched(buffers) and self._buffers.same_norms(buffers))

    def unrecorded_buffers(self) -> list[Event]:
        """An event with the buffers' values, if a replay of the events so far might not arrive at them."""
        slot, changed = self._last_slot, self.buffers_changed()
        if not changed and not (slot is not None and slot.disturbs_buffers and not slot.events):
            return []
        self.accept_buffers()
        self._last_slot, event = None, Buffers(self._flat.copy_buffers())
        if slot is not None and not changed:  # that pass may yet be backpropagated, and then replay covers it
            slot.stand_in = event
        return [event]

    def open_slot(self, disturbed: bool) -> Slot:
        """Called after a forward pass. ``disturbed`` says that buffers had moved before it."""
        moved = self.buffers_changed()
        if moved:
            self.accept_buffers()
        slot = self._last_slot = Slot(self.step, disturbed or moved)
        self._entries.append(slot)
        return slot

    def before_backward(self) -> None:
        self._entries += self._gradients.changes(self._owned)
        self.check_bystanders()
        if not self.weights_intact():
            raise RecordingError(
                "The weights were changed outside optimizer.step(), which no example can account for. Use a "
                "parametrization for constraints, and restore other weights after the `with` block."
            )

    def after_backward(self, reached: list[tuple[Slot, Sequence[Event], Tensor]]) -> None:
        if not self._gradients.accept():  # a gradient with respect to the inputs, as in adversarial training
            return
        for slot, events, _ in reached:
            if slot.step != self.step:
                raise RecordingError(
                    "A loss from before the last optimizer step was backpropagated after it. Call rec.loss again."
                )
            slot.events = events
        self._entries.append([(slot, weights) for slot, _, weights in reached])

    def before_clip(self, event: Clip) -> None:
        self._entries += [*self._gradients.changes(self._owned), event]

    def accept_gradients(self) -> None:
        self._gradients.accept()

    def before_update(self, number: int, unscale: float | None) -> Update:
        """``unscale`` is the factor that a fused optimizer is about to apply itself."""
        optimizer = self._optimizers[number]
        if (groups := group_indices(self._flat, optimizer)) != self._groups[number]:
            self._groups[number] = groups
            self._sort_parameters()
        self._entries += [*self._gradients.changes(self._owned), *self.unrecorded_buffers()]
        sizes = {index: self._gradients.norms[index] for index in self._owned[number] if index in self._gradients.norms}
        if not math.isfinite(size := math.hypot(*sizes.values())):
            broken = next(index for index in sizes if not math.isfinite(sizes[index]))
            raise NotFiniteError(
                f"The gradient of {self._flat.names[broken]} is NaN or infinite at step {self.step}. The step was "
                "not taken, and the run is kept up to there. Look for NaN in the data, or lower the learning rate."
            )
        if unscale is not None:
            self._entries.append(Scale(tuple(sizes), unscale))
        self.trained.update(sizes)
        settings = [
            {
                key: value if type(value) in NUMBERS else _copied(value)
                for key, value in group.items()
                if key in optimizer.defaults
            }
            for group in optimizer.param_groups
        ]
        return Update(number, groups, settings, size * (unscale or 1), math.nan)

    def after_update(self, event: Update) -> None:
        for number, tensors in enumerate(self._owned_tensors):
            if number == event.optimizer or not self._weights[number].untouched(tensors):
                self._weights[number] = Fingerprint(tensors)
        size = math.hypot(*self._weights[event.optimizer].norms)
        if not math.isfinite(size):
            raise NotFiniteError(
                f"The weights are NaN or infinite after step {self.step}. The run is kept up to there. Lower the "
                "learning rate."
            )
        if any(group.get("fused") or group.get("nesterov") for group in event.settings):
            self._gradients.accept()  # these may write to the gradients
        self._entries.append(Update(event.optimizer, event.groups, event.settings, event.gradient_norm, size))
        self.updated.add(event.optimizer)

    def weights_intact(self, *, thorough: bool = False) -> bool:
        """Weights that were swapped out and back, as for a moving average, count as intact."""
        pairs = zip(self._weights, self._owned_tensors, strict=True)
        return all((not thorough and watch.untouched(tensors)) or watch.same_norms(tensors) for watch, tensors in pairs)

    def check_bystanders(self, *, thorough: bool = False) -> None:
        """Parameters that no optimizer owns are stored once."""
        tensors, watch = self._bystanders
        if (thorough or not watch.untouched(tensors)) and not watch.same_norms(tensors):
            raise RecordingError(
                "Parameters that no recorded optimizer owns were changed. Pass all optimizers as a list, and keep a "
                "moving average or a target network outside the model, or in buffers."
            )

    def _sort_parameters(self) -> None:
        """Into each optimizer's, and the bystanders."""
        self._owned = [[index for group in groups for index in group] for groups in self._groups]
        self._owned_tensors = [[self._flat.tensors[index] for index in owned] for owned in self._owned]
        owned = {index for indices in self._owned for index in indices}
        tensors = [tensor for index, tensor in enumerate(self._flat.tensors) if index not in owned]
        self._bystanders = tensors, Fingerprint(tensors)

    def is_at_rest(self) -> bool:
        """Whether the model is as the last step left it."""
        moved = self._last_slot is not None and self._last_slot.step == self.step and self._last_slot.disturbs_buffers
        return not moved and not self.buffers_changed() and self.weights_intact(thorough=True)

    def end_step(self, trailing: Sequence[Event] = ()) -> tuple[Step, list[Origin | None]]:
        """The step's events, and the origin of each forward pass."""
        events: Step = []
        numbers: dict[int, int] = {}
        origins: list[Origin | None] = []
        for entry in self._entries:
            if isinstance(entry, list):
                events.append(Backward([numbers[id(slot)] for slot, _ in entry], [weights for _, weights in entry]))
            elif not isinstance(entry, Slot):
                events.append(entry)
            elif any(isinstance(event, Forward) for event in entry.events):
                numbers[id(entry)] = len(origins)
                origins.append(entry.origin)
                events += entry.events
        needless = {id(entry.stand_in) for entry in self._entries if isinstance(entry, Slot) and entry.events}
        self._entries, self.updated = [], set()
        self.step += 1
        return [event for event in [*events, *trailing] if id(event) not in needless], origins


def _copied(value: Any) -> Any:
    """Schedulers write into learning rates that are tensors."""
    if isinstance(value, tuple | list):
        return type(value)(map(_copied, value))
    return clone(value) if isinstance(value, Tensor) else value
