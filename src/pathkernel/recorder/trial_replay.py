"""Replays the first steps while they are recorded, so that a loop that cannot be followed fails in seconds."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError, ReplayError
from pathkernel.core.models import FlatModel, copy_model
from pathkernel.replay.drift import CAUSES, distance
from pathkernel.replay.replica import Observer, Replica
from pathkernel.store.events import Event, Update
from pathkernel.store.recording import Recording

STEPS = 2


class TrialReplay(Observer):
    """Stands where the live model stands, at ``step``, on a twin that shares its frozen parameters."""

    def __init__(
        self, build: Callable[[nn.Module], Replica], flat: FlatModel, optimizers: Sequence[Optimizer], step: int
    ) -> None:
        self._flat, self._first = flat, step
        self._shared = {name for name, parameter in flat.parameters.items() if not parameter.requires_grad}
        self._replica = build(copy_model(flat.model, share=[flat.parameters[name] for name in self._shared]))
        self._replica.restore(flat.state((), optimizers), step)
        self._gradients: list[dict[str, Tensor]] = []
        self._predicted: dict[str, Tensor] = {}

    def saw_gradients(self, indices: Sequence[int], factor: float) -> None:
        """The real loop is about to update these parameters, with their gradients times ``factor``."""
        found = ((self._flat.names[index], self._flat.tensors[index].grad) for index in indices)
        self._gradients.append({name: gradient.detach() * factor for name, gradient in found if gradient is not None})

    @property
    def position(self) -> int:
        return self._replica.position

    def follow(self, recording: Recording, *, weights_intact: bool, buffers_intact: bool) -> bool:
        """Replays the next step, and compares what the loop has left intact since. Returns whether there are more."""
        replica = self._replica
        if self._shared.intersection(recording.trained):  # the twin would write to the user's weights
            return False
        replica.recording = recording
        with replica.working():
            before = replica.snapshot()
            self._predicted = dict(before.parameters)
            try:
                replica.play(self)
            except (AttributeError, TypeError, RuntimeError) as error:
                raise RecordingError(
                    f"The first steps cannot be replayed: {error!r}. A replayed batch has its data, but not the "
                    "methods of its class, and gradient checkpointing needs use_reentrant=False."
                ) from error
            if weights_intact:
                live = self._flat.state(recording.trained, ())
                replica.check_state(live if buffers_intact else replace(live, buffers={}), lambda: before)
        after = replica.trained
        rounding = 10 * replica.drift.eps * distance(after)
        if not distance(after, self._predicted) <= 0.01 * distance(after, before.parameters) + rounding:
            raise RecordingError(
                "The optimizer's step is not the one that its rule states. Correct the rule that was given to "
                "pk.register_optimizer, or use a stock optimizer."
            )
        return replica.position < self._first + STEPS

    def before(self, event: Event) -> None:
        if not isinstance(event, Update):
            return
        replica, real = self._replica, self._gradients.pop(0)
        moves = list(replica.moves(event))
        gap, size = distance(real, {move.name: move.gradient for move in moves}), distance(real)
        # On the first step the weights are identical, so even a faint extra term stands out from rounding.
        if replica.position == self._first and not gap <= 100 * replica.drift.eps * size:
            raise ReplayError(
                f"Step {replica.position} replays with gradients that differ from the loop's by {gap / size:.2g} of "
                f"their size. {CAUSES['gradients']} The loss must also use the model that it is given."
            )
        with torch.no_grad():
            for move in moves:
                stated = move.filter()
                step, _ = stated.step(move.parameter, move.gradient, move.state.get(stated.buffer or ""))
                self._predicted[move.name] = self._predicted[move.name] + step
