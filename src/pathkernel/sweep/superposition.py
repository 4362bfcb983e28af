"""Some examples' share of the final weights: the optimizer's filter run forwards on their gradients alone."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.replay.replica import Observer, Pass, Replica
from pathkernel.store.events import Clear, Clip, Event, Scale, Update
from pathkernel.sweep.tape import clip_factor


class _Share(Observer):
    def __init__(self, replica: Replica, ids: set[Id]) -> None:
        self._replica, self._ids = replica, ids
        self.weights = {name: torch.zeros_like(parameter) for name, parameter in replica.flat.parameters.items()}
        self._gradients: dict[str, Tensor] = {}
        self._momenta: dict[tuple[int, str], Tensor | None] = {}

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        flat = self._replica.flat
        chosen = [each for each in passes if not self._ids.isdisjoint(each.forward.ids or ())]
        own = [each.reweighted(self._ids.__contains__) for each in chosen]
        for parameter, gradient in zip(parameters, super().gradients(own, parameters), strict=True):
            if gradient is not None:
                name = flat.names[flat.index[id(parameter)]]
                self._gradients[name] = gradient.to_dense() + self._gradients.get(name, 0)
        return super().gradients(passes, parameters)

    def before(self, event: Event) -> None:
        match event:
            case Clear(indices):
                self._scale(indices, None)
            case Scale(indices, factor):
                self._scale(indices, factor)
            case Clip(indices):
                self._scale(indices, clip_factor(event, self._replica.gradients_of(indices)))
            case Update():
                for move in self._replica.moves(event):
                    share, key = self.weights[move.name], (move.optimizer, move.name)
                    gradient = self._gradients.get(move.name, torch.zeros_like(share))
                    linear = replace(move.filter(), offset=None)
                    step, self._momenta[key] = linear.step(share, gradient, self._momenta.get(key))
                    share += step

    def _scale(self, indices: Sequence[int], factor: Tensor | float | None) -> None:
        for name in (self._replica.flat.names[index] for index in indices):
            if (gradient := self._gradients.pop(name, None)) is not None and factor is not None:
                self._gradients[name] = gradient * factor


def weight_shares(replica: Replica, ids: list[Id]) -> dict[str, Tensor]:
    recording = replica.recording
    recording.columns(ids)
    share = _Share(replica, set(ids))
    with progress("Adding up shares", recording.steps) as advance:
        for step in range(recording.steps):
            if step in recording.checkpoints:
                replica.seek(step)
            replica.play(share)
            advance()
    flat, every_name = replica.flat, replica.model.named_parameters(remove_duplicate=False)
    return {name: share.weights[flat.names[flat.index[id(parameter)]]].cpu() for name, parameter in every_name}
