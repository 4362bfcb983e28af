"""Accelerate's mixed precision, which lives inside a model's ``forward``, where a replay would not find it.

A recording therefore calls the loss under autocast, and the loss moves that mode back inside the model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import convert_to_fp32, extract_model_from_parallel  # type: ignore[import-untyped]
from torch import nn

from pathkernel.core.calling import device_of
from pathkernel.core.models import copy_model, unwrap
from pathkernel.transformers.wrapping import wrapped_forward


@contextmanager
def autocast_inside(model: nn.Module) -> Iterator[None]:
    """Confines the caller's autocast to the model, whose outputs are then float32."""
    kind = device_of(model).type
    if not torch.is_autocast_enabled(kind):
        yield
        return
    dtype = torch.get_autocast_dtype(kind)

    def mixed(forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        with torch.autocast(kind, dtype):
            outputs = forward(*args, **inputs)
        torch.clear_autocast_cache()  # as when the outermost block ends
        return convert_to_fp32(outputs)

    with wrapped_forward(model, mixed), torch.autocast(kind, enabled=False):
        yield


def without_autocast(model: nn.Module) -> nn.Module:
    """A copy without the mixed precision that Accelerate leaves on a trained model: queries need all the digits."""
    twin = copy_model(unwrap(model), share=model.parameters())
    for module in list(twin.modules()):
        extract_model_from_parallel(module, keep_fp32_wrapper=False)
    return twin
