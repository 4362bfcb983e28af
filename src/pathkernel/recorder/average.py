"""Follows an exponential moving average (EMA) of the weights that the loop keeps, by measuring each update's decay."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.errors import RecordingError
from pathkernel.core.models import FlatModel
from pathkernel.recorder.weights import best_multiple, is_rounding
from pathkernel.store.events import Average

_TENSORS, _VALUES = 8, 1024  # sampled to measure a decay


class MovingAverage:
    """``ema`` holds a copy of the model, or has a list ``shadow_params``, as diffusers' EMAModel does."""

    def __init__(self, flat: FlatModel, ema: Any) -> None:
        self._flat = flat
        self._copy = _Shadow(ema, flat) if hasattr(ema, "shadow_params") else _copy_inside(ema, flat)
        self._names = [name for name, parameter in flat.parameters.items() if parameter.requires_grad]
        self._sampled = sorted(self._names, key=lambda name: -flat.parameters[name].numel())[:_TENSORS]
        self._weights = _sample(self._copy.parameters, self._sampled)
        self._buffers = self._sampled_buffers(self._copy)

    def values(self) -> dict[str, Tensor]:
        """The average's live tensors: the trainable parameters, and the buffers."""
        parameters = self._copy.parameters
        return {name: parameters[name].detach() for name in self._names} | self._copy.buffers()

    def is_in_the_model(self) -> bool:
        return torch.equal(self._weights, _sample(self._flat.parameters, self._sampled))

    def update(self) -> Average | None:
        """The update since the last call, if there has been one."""
        old, new = self._weights, _sample(self._copy.parameters, self._sampled)
        if torch.equal(old, new):
            return None
        old_buffers, new_buffers = self._buffers, self._sampled_buffers(self._copy)
        decay = _decay(old, new, _sample(self._flat.parameters, self._sampled))
        buffer_decay = _decay(old_buffers, new_buffers, self._sampled_buffers(self._flat))
        if math.isnan(decay):
            raise RecordingError(
                "`ema` did not move straight towards the model's weights. Update it once after optimizer.step() and "
                "before the next rec.loss, with one decay for all parameters."
            )
        self._weights, self._buffers = new, new_buffers
        return Average(decay, decay if math.isnan(buffer_decay) else buffer_decay)

    def _sampled_buffers(self, flat: "FlatModel | _Shadow") -> Tensor:
        buffers = flat.buffers()
        return _sample(buffers, [name for name in buffers if buffers[name].is_floating_point()][:_TENSORS])


class _Shadow:
    """An average that is kept as a list of tensors, in the order of the model's parameters."""

    def __init__(self, ema: Any, flat: FlatModel) -> None:
        if [each.shape for each in ema.shadow_params] != [each.shape for each in flat.tensors]:
            raise RecordingError("`ema` must average all of the model's parameters: EMAModel(model.parameters()).")
        self._ema, self._names = ema, flat.names

    @property
    def parameters(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._ema.shadow_params, strict=True))

    def buffers(self) -> dict[str, Tensor]:
        return {}


def _copy_inside(ema: nn.Module, flat: FlatModel) -> FlatModel:
    """Wrappers such as AveragedModel and timm's ModelEmaV3 hold the copy as a submodule."""
    shapes = {name: parameter.shape for name, parameter in flat.parameters.items()}
    for module in ema.modules() if isinstance(ema, nn.Module) else ():
        found = dict(module.named_parameters())
        is_copy = {name: parameter.shape for name, parameter in found.items()} == shapes
        if is_copy and module is not flat.model:
            return FlatModel(module)
    raise RecordingError(
        "`ema` must be a copy of the model, or a module that holds one, such as torch's AveragedModel or timm's "
        "ModelEmaV3, or diffusers' EMAModel."
    )


def _sample(tensors: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    flat = [tensors[name].detach().flatten() for name in names]
    parts = [values[:: 1 + len(values) // _VALUES] for values in flat]
    return torch.cat(parts).cpu() if parts else torch.zeros(0)


def _decay(old: Tensor, new: Tensor, target: Tensor) -> float:
    """NaN if ``new`` is not on the line from ``old`` to ``target``."""
    if torch.equal(new, old):
        return 1.0
    if torch.equal(new, target.to(new.dtype)):
        return 0.0
    start, direction = old.double(), target.double() - old.double()
    rate = best_multiple([direction], [new.double() - start])
    is_on_line = is_rounding(start + rate * direction - new, new, new - old)
    return 1 - rate if is_on_line else math.nan
