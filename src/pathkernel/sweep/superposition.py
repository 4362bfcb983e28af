"""Some examples' share of the final weights: the optimizer's filter run forwards on their gradients alone."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pathkernel.core.batches import to_device
from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.replay.replica import Observer, Pass, Replica
from pathkernel.store.events import Average, Clear, Clip, Event, Scale, Update
from pathkernel.sweep.tape import clip_factor


class _Share(Observer):
    def __init__(self, replica: Replica, ids: set[Id]) -> None:
        self._replica, self._ids = replica, ids
        self.weights = {name: torch.zeros_like(parameter) for name, parameter in replica.flat.parameters.items()}
        self.average = {
            name: torch.zeros_like(share) for name, share in self.weights.items() if replica.deploys_average
        }
        self._gradients: dict[str, Tensor] = {}
        self._momenta: dict[tuple[int, str], Tensor | None] = {}

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        flat = self._replica.flat
        chosen = [each for each in passes if not self._ids.isdisjoint(each.forward.ids or ())]
        own = [replace(each, weights=self._own_weights(each)) for each in chosen]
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
            case Average(decay):
                for name, average in self.average.items():
                    average.lerp_(self.weights[name], 1 - decay)

    def _own_weights(self, each: Pass) -> Tensor:
        """Of a row in which two examples are mixed, each owns its share."""
        ids, mixture = each.forward.ids or [], each.forward.mixture
        partners, shares = (mixture.partners, mixture.shares) if mixture else (ids, [1.0] * len(ids))
        owned = []
        for id_, partner, share in zip(ids, partners, shares, strict=True):
            owned.append(share * (id_ in self._ids) + (1 - share) * (partner in self._ids))
        factors = to_device(torch.tensor(owned, dtype=each.weights.dtype), each.weights.device)
        return each.weights * factors.view(-1, *(1,) * (each.weights.ndim - 1))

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
    flat, shares = replica.flat, share.average or share.weights
    found = {}
    for name, parameter in replica.model.named_parameters(remove_duplicate=False):  # tied weights have several names
        found[name] = shares[flat.names[flat.index[id(parameter)]]].cpu()
    return found
