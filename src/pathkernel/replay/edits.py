"""Repeats what a loop did to its weights between steps."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pathkernel.store.events import Average, Edit

BLENDS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "copy": lambda old, source, rate: source.clone(),
    "lerp": lambda old, source, rate: old.lerp(source, rate),
    "products": lambda old, source, rate: rate * source + (1 - rate) * old,
    "add": lambda old, source, rate: (old * (1 - rate)).add(source, alpha=rate),
}
"""The ways in which loops write ``old + rate * (source - old)``. Each rounds differently."""


def edited(event: Edit, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The new values of the parameters that ``event`` changes. It writes to nothing, and can be differentiated."""
    new = {name: value.to(parameters[name].device) for name, value in event.values.items()}
    for name, (low, high) in event.clamps.items():
        new[name] = parameters[name].clamp(low, high)
    sources = {**parameters, **new}
    for name, (source, rate, formula) in event.blends.items():
        new[name] = BLENDS[formula](parameters[name], sources[source], rate)
    return new


@torch.no_grad()
def averaged(
    event: Average, average: Mapping[str, Tensor], parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The moving average after ``event``. It writes to nothing."""
    new = {}
    for name, old in average.items():
        if name in parameters:
            new[name] = old.lerp(parameters[name].to(old.dtype), 1 - event.decay)
        elif old.is_floating_point():
            new[name] = old.lerp(buffers[name].to(old.dtype), 1 - event.buffer_decay)
        else:
            new[name] = old if event.buffer_decay == 1 else buffers[name].clone()
    return new
