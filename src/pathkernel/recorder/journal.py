"""Turns what the recorder's hooks see into steps of events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel, clone
from pathkernel.recorder.by_hand import learning_rate
from pathkernel.recorder.changes import Fingerprint, GradientChanges, OptimizerState
from pathkernel.recorder.checks import group_indices
from pathkernel.recorder.weights import WeightChanges
from pathkernel.replay.optimizers import is_plain, is_stock
from pathkernel.store.codec import NUMBERS
from pathkernel.store.events import Backward, Buffers, Clear, Clip, Edit, Event, Forward, Scale, Step, Update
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


@dataclass(frozen=True)
class Reached:
    """A forward pass that a backward pass has come to."""

    slot: Slot
    events: Sequence[Event]
    weights: Tensor
    reduced_weight: Tensor | None = None


class Journal:
    """With ``by_hand``, the loop takes the steps of the one SGD in ``optimizers`` itself."""

    def __init__(
        self, flat: FlatModel, optimizers: Sequence[Optimizer], step: int, trained: Sequence[int], *, by_hand: bool
    ) -> None:
        self.step = step
        self.trained = set(trained)
        self.updated: set[int] = set()  # the optimizers that have taken part in this step
        self.kept_gradients: dict[int, Tensor] = {}  # for a step by hand, which shows only after they are cleared
        self._flat, self._optimizers, self._by_hand = flat, optimizers, by_hand
        self._are_stock = list(map(is_stock, optimizers))
        self._groups = [group_indices(flat, optimizer) for optimizer in optimizers]
        self._owned = [_flattened(groups) for groups in self._groups]
        self._entries: list[Event | Slot | list[Reached]] = []
        self._last_slot: Slot | None = None
        self._gradients = GradientChanges(flat)
        self._states = list(map(OptimizerState, optimizers))
        self.weights = WeightChanges(flat, _flattened(self._owned))
        self._visited: set[int] = set()  # hashes of the weights' norms after each step
        self._buffers: Fingerprint | None = None
        self._accept_buffers()

    @property
    def is_accumulating(self) -> bool:
        """Whether a step's gradients have begun to come, and no optimizer has used them."""
        return not self.updated and any(isinstance(entry, list) for entry in self._entries)

    def gradients_of(self, number: int) -> dict[str, Tensor]:
        """Those that optimizer ``number`` is about to use."""
        if self._by_hand:
            return {self._flat.names[index]: gradient for index, gradient in self.kept_gradients.items()}
        found = {self._flat.names[index]: self._flat.tensors[index].grad for index in self._owned[number]}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def resume(self) -> None:
        """A restored model lacks the gradients that the recording ended with, and may have other buffers."""
        absent = tuple(index for index in range(len(self._flat.names)) if index not in self._gradients.norms)
        self._entries.append(Clear(absent, to_none=True))
        if self._flat.buffers():
            self._buffers = None

    def buffers_changed(self) -> bool:
        if self._buffers is None:
            return True
        return self._flat.has_buffers and not self._buffers.matches(list(self._flat.buffers().values()))

    def unrecorded_buffers(self) -> list[Event]:
        """An event with the buffers' values, if a replay of the events so far might not arrive at them."""
        slot, changed = self._last_slot, self.buffers_changed()
        is_lost = slot is not None and slot.disturbs_buffers and not slot.events
        if not changed and not is_lost:
            return []
        self._accept_buffers()
        self._last_slot = None
        event = Buffers(self._flat.copy_buffers())
        if slot is not None and not changed:  # that pass may yet be backpropagated, and then replay covers it
            slot.stand_in = event
        return [event]

    def open_slot(self, disturbed: bool) -> Slot:
        """Called after a forward pass. ``disturbed`` says that buffers had moved before it."""
        moved = self.buffers_changed()
        if moved:
            self._accept_buffers()
        slot = self._last_slot = Slot(self.step, disturbed or moved)
        self._entries.append(slot)
        return slot

    def before_backward(self) -> None:
        self._entries += self._gradients.changes(self._owned)

    def after_backward(self, reached: list[Reached]) -> None:
        if not self.accept_gradients():  # a gradient with respect to the inputs, as in adversarial training
            return
        for each in reached:
            if each.slot.step != self.step:
                raise RecordingError(
                    "A loss from before the last optimizer step was backpropagated after it. Call rec.loss again."
                )
            each.slot.events = each.events
        self._entries.append(reached)

    def before_clip(self, event: Clip) -> None:
        self._entries += [*self._gradients.changes(self._owned), event]

    def accept_gradients(self) -> bool:
        """Takes the gradients as accounted for. Returns whether any had been written to."""
        written = self._gradients.accept()
        if self._by_hand and written:
            self.kept_gradients = {index: clone(self._flat.tensors[index].grad) for index in self._gradients.norms}
        return written

    def before_update(self, number: int, unscale: float | None) -> Update:
        """``unscale`` is the factor that a fused optimizer is about to apply itself."""
        groups = group_indices(self._flat, self._optimizers[number])
        if groups != self._groups[number]:
            self._groups[number], self._owned[number] = groups, _flattened(groups)
            self.weights.set_owned(self._owned[number])
        self._entries += [*self._gradients.changes(self._owned), *self.unrecorded_buffers()]
        if not self.updated:
            self._check_weights()
        self._states[number].check()
        return self._update(number, unscale)

    def update_by_hand(self) -> Update | None:
        """The step that the loop has taken since the last backward pass, if any."""
        if not self._by_hand or not self.kept_gradients or not self.weights.changed():
            return None
        indices = [index for index in self.kept_gradients if index in self._owned[0]]
        old = [self.weights.copies[index] for index in indices]
        new = [self._flat.tensors[index].detach() for index in indices]
        gradients = [self.kept_gradients[index].to_dense() for index in indices]
        group = self._optimizers[0].param_groups[0]
        self._update(0, None)  # raises for a gradient that is not finite
        group["lr"] = learning_rate(old, new, gradients, group["lr"])
        return self._update(0, None)

    def after_update(self, event: Update) -> None:
        owned = self._owned[event.optimizer]
        self.weights.accept(owned)
        size = math.hypot(*(self.weights.norms[index] for index in owned))
        if not math.isfinite(size):
            raise NotFiniteError(
                f"The weights are NaN or infinite after step {self.step}. The run is kept up to there. Lower the "
                "learning rate."
            )
        may_write = any(group.get("fused") or group.get("nesterov") for group in event.settings)
        if not self._by_hand and (may_write or not self._are_stock[event.optimizer]):
            self._gradients.accept()
        self._entries.append(replace(event, weight_norm=size))
        self._states[event.optimizer].accept()
        self.updated.add(event.optimizer)
        self.kept_gradients = {}

    def after_skipped_update(self) -> None:
        """A fused optimizer that GradScaler has told to skip still writes to the gradients and to its counters."""
        self.accept_gradients()
        for state in self._states:
            state.accept()

    def edit(self, *, may_overwrite: bool, thorough: bool = False) -> Edit | None:
        """What the loop has done to the weights since the last update."""
        changed = self.weights.changed(thorough=thorough)
        if not changed and not (self.updated and self.weights.has_edits):
            return None
        event = self.weights.edit(changed, may_overwrite=may_overwrite)
        if event is not None:
            self.trained.update(changed)
        return event

    def weights_are_earlier_ones(self) -> bool:
        """Whether the model is back at the weights of an earlier step."""
        return hash(tuple(Fingerprint(self._flat.tensors).norms)) in self._visited

    def is_at_rest(self) -> bool:
        """Whether the model is as the last step left it."""
        slot = self._last_slot
        moved = slot is not None and slot.step == self.step and slot.disturbs_buffers
        return not moved and not self.buffers_changed() and not self.weights.changed()

    def end_step(self, trailing: Sequence[Event] = ()) -> tuple[Step, list[Origin | None]]:
        """The step's events, and the origin of each forward pass."""
        events: Step = []
        numbers: dict[int, int] = {}
        origins: list[Origin | None] = []
        needless = set()
        for entry in self._entries:
            if isinstance(entry, list):
                events.append(_backward(entry, numbers))
            elif not isinstance(entry, Slot):
                events.append(entry)
            elif any(isinstance(event, Forward) for event in entry.events):
                numbers[id(entry)] = len(origins)
                origins.append(entry.origin)
                events += entry.events
                needless.add(id(entry.stand_in))
        self._entries, self.updated = [], set()
        self.step += 1
        self._visited.add(hash(tuple(self.weights.norms.values())))
        return [event for event in [*events, *trailing] if id(event) not in needless], origins

    def _accept_buffers(self) -> None:
        self._buffers = Fingerprint(list(self._flat.buffers().values()))

    def _check_weights(self) -> None:
        changed = self.weights.changed()
        if changed:
            raise RecordingError(
                f"{self._flat.names[changed[0]]} was changed between the loss and optimizer.step(), so the gradient is "
                "not that of the weights which the step moves. Edit weights after optimizer.step()."
            )

    def _update(self, number: int, unscale: float | None) -> Update:
        known = self._gradients.norms
        sizes = {index: known[index] for index in self._owned[number] if index in known}
        size = math.hypot(*sizes.values())
        if not math.isfinite(size):
            broken = next(index for index in sizes if not math.isfinite(sizes[index]))
            raise NotFiniteError(
                f"The gradient of {self._flat.names[broken]} is NaN or infinite at step {self.step}. The step was "
                "not taken, and the run is kept up to there. Look for NaN in the data, or lower the learning rate."
            )
        if unscale is not None:
            self._entries.append(Scale(tuple(sizes), unscale))
        self.trained.update(sizes)
        settings = [self._settings(number, group) for group in self._optimizers[number].param_groups]
        return Update(number, self._groups[number], settings, size * (unscale or 1), math.nan)

    def _settings(self, number: int, group: dict[str, Any]) -> dict[str, Any]:
        """Torch's optimizers read only what has a default. Others may keep anything in their groups."""
        keys = self._optimizers[number].defaults if self._are_stock[number] else group.keys() - _NOT_SETTINGS
        settings = {}
        for key, value in group.items():
            if key not in keys:
                continue
            if type(value) in NUMBERS:
                settings[key] = value
            elif _is_storable(value):
                settings[key] = _copied(value)
        return settings


_NOT_SETTINGS = {"params", "param_names"}


def _backward(reached: list[Reached], numbers: dict[int, int]) -> Backward:
    reduced = [each.reduced_weight for each in reached]
    return Backward(
        [numbers[id(each.slot)] for each in reached],
        [each.weights for each in reached],
        None if all(weight is None for weight in reduced) else reduced,
    )


def _flattened(groups: Sequence[Sequence[int]]) -> list[int]:
    return [index for group in groups for index in group]


def _is_storable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_storable, value))
    return is_plain(value) or torch.is_tensor(value) or hasattr(value, "item")


def _copied(value: Any) -> Any:
    """Schedulers write into learning rates that are tensors."""
    if isinstance(value, tuple | list):
        return type(value)(map(_copied, value))
    return clone(value) if isinstance(value, Tensor) else value
