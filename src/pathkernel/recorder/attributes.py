"""Tensors that modules keep in plain attributes, where no state dict and no checkpoint sees them."""

from typing import Any

import torch
from torch import Tensor, nn

_INHERITED = frozenset(vars(nn.Module()))


class PlainAttributes:
    """Remembers a model's attributes as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._values = {name: _own(module) for name, module in self._modules.items()}
        self._values = {name: _copied(values) for name, values in self._values.items()}

    def reset(self) -> None:
        """Removes those that were added, and puts back the others. Patched methods stay."""
        for name, module in self._modules.items():
            for key in _own(module):
                del vars(module)[key]
            vars(module).update(_copied(self._values[name]))

    def changed_in(self, model: nn.Module) -> list[str]:
        """The attributes in which ``model``, a copy of this one, now holds other tensors."""
        changed = []
        for name, module in model.named_modules():
            for key, value in _own(module).items():
                now, then = _tensors(value), _tensors(self._values.get(name, {}).get(key))
                if now and not (len(now) == len(then) and all(map(torch.equal, now, then))):
                    changed.append(f"{name}.{key}".lstrip("."))
        return changed


def _own(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _INHERITED and not callable(value)}


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [] if isinstance(value, nn.Parameter) else [value]
    items = value.values() if type(value) is dict else value
    return [tensor for item in items for tensor in _tensors(item)] if type(value) in (dict, list, tuple) else []
