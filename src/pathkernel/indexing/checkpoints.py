"""Reads the checkpoints and the base that a user gives."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from pathkernel.core.errors import PathKernelError
from pathkernel.core.models import unwrap
from pathkernel.indexing.path import ModelPath, Weights

Checkpoint = nn.Module | Mapping[str, Tensor] | str | os.PathLike[str]
"""A module, a state dict, or the file of a state dict."""

Item = TypeVar("Item")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def earlier_weights(checkpoints: Sequence[Checkpoint], path: ModelPath, most: int) -> list[Weights]:
    """Up to ``most`` evenly spaced checkpoints, without those that are the final model."""
    if isinstance(checkpoints, nn.Module | Mapping | str | os.PathLike):
        checkpoints = [checkpoints]
    found = []
    for number, checkpoint in enumerate(checkpoints):
        name = f"checkpoints[{number}]"
        if weights := differences(_matched(_state_of(checkpoint, name), path, name), path):
            found.append(weights)
    if not found and len(checkpoints) > 1:
        raise PathKernelError(
            "All checkpoints have the final model's weights. A state dict follows its model as that trains, so keep "
            "copy.deepcopy(model.state_dict()), or save files."
        )
    return evenly_before_the_end(found, most)


def evenly_before_the_end(items: Sequence[Item], most: int) -> list[Item]:
    """Up to ``most`` items, evenly spaced if one more is taken to follow the last.

    >>> evenly_before_the_end(range(1, 12), 3)
    [3, 6, 9]
    """
    count = min(most, len(items))
    return [items[(number + 1) * (len(items) + 1) // (count + 1) - 1] for number in range(count)]


def differences(state: Mapping[str, Tensor], path: ModelPath) -> Weights:
    """The tensors of ``state`` that are not the final model's."""
    return {name: each for name, each in state.items() if not each.to(path.final[name]).equal(path.final[name])}


def base_weights(base: Checkpoint, path: ModelPath) -> Weights:
    """What the trained parameters were before fine-tuning. Those that are new, such as a head, are left out.

    The base may be a part of the model, such as its encoder, so names are compared from their ends.
    """
    state = _state_of(base, "base")
    found = {}
    for alias, name in _aliases(path).items():
        parts = alias.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        key = next((ending for ending in endings if ending in state), None)
        if key is not None and state[key].shape == path.final[name].shape:
            found[name] = state[key]
    if not found:
        raise PathKernelError(
            "base has none of the model's weights, by name and shape. Give the model that fine-tuning began from."
        )
    trained = {name: each for name, each in found.items() if name in path.trained}
    if trained and not differences(trained, path):
        raise PathKernelError(
            "base has the final model's weights, so it was probably trained in place. Load the pretrained model again."
        )
    return trained


def _state_of(checkpoint: Any, name: str) -> Mapping[str, Tensor]:
    if isinstance(checkpoint, nn.Module):
        checkpoint = unwrap(checkpoint).state_dict()
    elif isinstance(checkpoint, str | os.PathLike):
        checkpoint = _read(Path(checkpoint).expanduser())
    if not isinstance(checkpoint, Mapping):
        raise PathKernelError(f"{name} is a {type(checkpoint).__name__}. Give a module, a state dict or its file.")
    tensors = {key: each.detach() for key, each in checkpoint.items() if isinstance(each, Tensor)}
    if not tensors:
        keys = ", ".join(map(repr, list(checkpoint)[:5]))
        raise PathKernelError(f"{name} holds no tensors, but {keys or 'nothing'}. Give the model's state dict itself.")
    return tensors


def _read(file: Path) -> Any:
    """The tensors are mapped from the file. No code in it is executed."""
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise PathKernelError(
            f"{file} cannot be read as a state dict ({reason}). Give a file of safetensors, or one of "
            "torch.save(model.state_dict())."
        ) from error


def _matched(state: Mapping[str, Tensor], path: ModelPath, label: str) -> dict[str, Tensor]:
    """``state`` under the model's own names. It may leave out what was not trained."""
    aliases, known = _aliases(path), path.model.state_dict().keys()
    found = {}
    for key, tensor in state.items():
        key = key if key in known else _WRAPPERS.sub("", key)
        if key not in known and key not in aliases:
            raise _other_architecture(label, f"it has {key}, which the model lacks")
        if key in aliases:
            shape = tuple(path.final[aliases[key]].shape)
            if tensor.shape != shape:
                raise _other_architecture(label, f"its {key} is {tuple(tensor.shape)}, and the model's is {shape}")
            found[aliases[key]] = tensor
    for name in path.trained:
        if name not in found:
            raise _other_architecture(label, f"it lacks {name}")
        if not found[name].isfinite().all():
            raise PathKernelError(f"{label} has NaN or infinite weights in {name}. Leave that checkpoint out.")
    return found


def _aliases(path: ModelPath) -> dict[str, str]:
    """For each name of a parameter or buffer, its first one. A tied weight has several, and files keep any one."""
    firsts = {id(each): name for name, each in (path.flat.parameters | path.flat.buffers()).items()}
    named = [*path.model.named_parameters(remove_duplicate=False), *path.model.named_buffers(remove_duplicate=False)]
    aliases = {alias: firsts[id(each)] for alias, each in named}
    return {alias: name for alias, name in aliases.items() if name in path.final}


def _other_architecture(label: str, difference: str) -> PathKernelError:
    return PathKernelError(f"{label} is of another architecture: {difference}. Give checkpoints of this model.")
