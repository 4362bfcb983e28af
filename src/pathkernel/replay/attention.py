"""Attention that can be differentiated twice, with the dropout masks that training had.

Fused attention has no second derivative, so it is computed by plain operations. On a GPU a fused kernel also draws
masks of its own, which plain dropout would not draw again. They are read off the kernel instead.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pathkernel.core import randomness
from pathkernel.core.errors import PathKernelError

_stock_attention = F.scaled_dot_product_attention
_differentiating = ContextVar("differentiating", default=False)


def needs_second_derivative() -> bool:
    """Whether this pass will be differentiated twice, so that a loss must avoid its own fused kernels too."""
    return _differentiating.get()


def has_own_masks(device: torch.device) -> bool:
    """A CPU has no fused kernel with dropout."""
    return device.type != "cpu"


@contextmanager
def differentiable_attention(device: torch.device) -> Iterator[None]:
    token = _differentiating.set(True)
    try:
        with _RecoveredMasks() if has_own_masks(device) else sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _differentiating.reset(token)


class _RecoveredMasks(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return _attention(*args, **(kwargs or {}))
        if function is F.multi_head_attention_forward:  # a mode does not see the calls inside it
            with patch.object(F, "scaled_dot_product_attention", _attention):
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    def plain(values: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return _stock_attention(query, key, values, attn_mask, 0.0, is_causal, **options)

    def fused(*inputs: Tensor | None) -> Tensor:
        """Each call draws the masks that training drew. Kernels are chosen by what needs a gradient, too."""
        randomness.restore(random, query.device)
        return _stock_attention(*inputs, dropout_p, is_causal, **options).detach()  # type: ignore[arg-type,call-arg]

    if not dropout_p:
        return plain(value)
    random = randomness.capture(query.device)
    length, width = value.shape[-2:]
    identity = torch.eye(length, dtype=value.dtype, device=value.device)
    # Under even attention to values that are columns of the identity, the output shows which weights were dropped.
    no_bias = _zeros(attn_mask) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    columns = F.pad(identity, (0, width * math.ceil(length / width) - length)).split(width, 1)
    probes = [fused(_zeros(query), _zeros(key), _zeros(value) + each, no_bias) for each in columns]
    kept = torch.cat(probes, -1)[..., :length] != 0

    weights = plain(identity.expand(*value.shape[:-1], length)) * kept / (1 - dropout_p)
    if weights.ndim > 3 and weights.shape[-3] != value.shape[-3]:  # grouped queries share values
        result = weights @ value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3).to(weights.dtype)
    else:
        result = weights @ value.to(weights.dtype)
    _check_same(result.detach(), fused(query, key, value, attn_mask))
    return result


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, requires_grad=like.requires_grad)


def _check_same(plain: Tensor, fused: Tensor) -> None:
    tolerance = max(1e-2, 4 * torch.finfo(fused.dtype).eps)
    if (plain.float() - fused.float()).norm() > tolerance * fused.float().norm():
        raise PathKernelError(
            "The dropout masks of this device's fused attention cannot be drawn again for a second derivative. Record "
            "inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH) and ask inside it too, or ask run.index()."
        )
