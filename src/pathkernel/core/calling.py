"""Calls a model on the inputs that people hold."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch, is_column, leaves, map_leaves
from pathkernel.core.errors import PathKernelError
from pathkernel.core.models import copy_model, unwrap
from pathkernel.core.torch_private import is_torchscript


def snapshot(model: nn.Module) -> nn.Module:
    """A copy in eval mode, which later training does not reach."""
    if not isinstance(model, nn.Module):
        raise PathKernelError(f"The model must be a torch.nn.Module, but got {type(model).__name__}.")
    with torch.inference_mode(False):
        twin = copy_model(unwrap(model)).eval()
    for weight in twin.parameters():
        if not weight.is_leaf:  # TorchScript copies its weights with clone(), which ties them to the originals
            weight.detach_().requires_grad_()
    return twin


def call(model: nn.Module, inputs: Batch) -> Any:
    """The model's output, or its ``logits``. A tuple of inputs goes in as arguments, and a mapping as keywords."""
    if isinstance(inputs, Mapping):
        result = model(**inputs)
    elif isinstance(inputs, list | tuple) and not is_column(inputs):
        result = model(*inputs)
    else:
        result = model(inputs)
    return _named_logits(result)


def logits_in(returned: Any) -> Tensor | None:
    """The logits in what a model or a loss returned: the part named ``logits``, or else the first real tensor."""
    for leaf in leaves(_named_logits(returned)):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf
    return None


@contextmanager
def results_of(modules: Iterable[nn.Module]) -> Iterator[list[Any]]:
    """Collects what ``modules`` return. TorchScript modules take no hook, and are left out."""
    results: list[Any] = []

    def note(module: nn.Module, inputs: Any, result: Any) -> None:
        results.append(result)

    with ExitStack() as hooks:
        for module in modules:
            if not is_torchscript(module):
                hooks.enter_context(module.register_forward_hook(note))
        yield results


def adopt(model: nn.Module, batch: Batch) -> Batch:
    """A copy on the model's device, since a model may work in place. Arrays come as float64, so that is cast."""
    weight = _weight(model)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        cast = leaf.is_floating_point() and torch.float64 in (leaf.dtype, weight.dtype)
        return leaf.to(weight.device, weight.dtype if cast else None, copy=True)

    return map_leaves(moved, batch)


def call_on_any(model: nn.Module, inputs: Batch) -> Any:
    """`call` for inputs of any device and type. Only the model knows whether whole numbers are tokens or features."""
    errors = []
    for prepare in (adopt, _as_features):
        try:
            return call(model, prepare(model, inputs))
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError, IndexError, ValueError) as error:
            errors.append(error)
    reasons = ". As rows of features: ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
    raise PathKernelError(
        f"The model fails on these examples: {reasons}. Give its inputs alone, without targets, in the shape and type "
        "that it takes."
    ) from errors[0]


def device_of(model: nn.Module) -> torch.device:
    return _weight(model).device


def _named_logits(returned: Any) -> Any:
    named = returned.get("logits") if isinstance(returned, Mapping) else getattr(returned, "logits", None)
    return returned if named is None else named


def _as_features(model: nn.Module, inputs: Batch) -> Batch:
    """In the model's precision. A lone tensor may hold whole numbers, or one number for each example."""
    inputs, dtype = adopt(model, inputs), _weight(model).dtype
    if isinstance(inputs, Tensor):
        return (inputs[:, None] if inputs.ndim == 1 else inputs).to(dtype)
    return map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, inputs)


def _weight(model: nn.Module) -> Tensor:
    return next((weight for weight in model.parameters() if weight.is_floating_point()), torch.empty(0))
