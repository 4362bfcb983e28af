"""Directional derivatives, by differentiating a backward pass by its cotangents.

Autograd does that for any layer, but also forms second derivatives that play no part. For the layers here, those cost
several times the rest, so their tangents are stated directly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pathkernel.gradients.graph import nodes_behind
from pathkernel.gradients.layers import Node

Tangent = Callable[[Tensor | None, Tensor | None, Tensor | None], Sequence[Tensor | None]]
"""From the tangents of a layer's input, weight and bias to the terms of its output's. A term may need broadcasting."""


@contextmanager
def first_order(roots: Sequence[Tensor]) -> Iterator[None]:
    """The gradients of a backward pass in here may be differentiated only by that pass's cotangents."""
    with ExitStack() as hooks:
        for node in nodes_behind(roots):
            if rule := _RULES.get(node.name()):
                with torch.no_grad():  # now, as gradient checkpointing gives each saved tensor once in a pass
                    hooks.enter_context(node.register_hook(partial(_restate, rule(node))))
        yield


def _restate(tangent: Tangent, found: Sequence[Any], deltas: Sequence[Any]) -> Any:
    if deltas[0] is None or not deltas[0].requires_grad:
        return None
    return _Transposed.apply(tangent, deltas[0], *(each if each is None else each.detach() for each in found))


class _Transposed(torch.autograd.Function):
    """A layer's gradients as a linear function of its output's gradient."""

    @staticmethod
    def forward(ctx: Any, tangent: Tangent, delta: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.tangent, ctx.shape = tangent, delta.shape
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        first, *others = [term for term in ctx.tangent(*tangents) if term is not None] or [None]
        total = None if first is None else sum(others, first).expand(ctx.shape)
        return None, total, *(None,) * len(tangents)


def _convolution(node: Node) -> Tangent:
    inputs, weight = node._saved_input, node._saved_weight
    geometry = [getattr(node, f"_saved_{key}") for key in _GEOMETRY]

    def tangent(of_input: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None) -> list[Tensor | None]:
        return [
            None if of_input is None else torch.convolution(of_input, weight, None, *geometry),
            None if of_weight is None else torch.convolution(inputs, of_weight, None, *geometry),
            _by_channel(of_bias, inputs),
        ]

    return tangent


def _batch_norm(node: Node, eps: float) -> Tangent:
    """Its Jacobian by the input is symmetric, so the backward kernel also gives that tangent."""
    inputs, weight, training = node._saved_input, node._saved_weight, node._saved_training
    mean, variance = (None, None) if training else (node._saved_running_mean, node._saved_running_var)
    normalised, *batch = torch.native_batch_norm(inputs, None, None, mean, variance, training, 0.0, eps)
    if weight is not None and training:
        batch = [each.to(weight.dtype) for each in batch]
    saved = inputs, weight, mean, variance, *batch, training, eps, (True, False, False)

    def tangent(of_input: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None) -> list[Tensor | None]:
        own = _by_channel(of_bias, inputs)
        if (scale := _by_channel(of_weight, inputs)) is not None:
            own = normalised * scale if own is None else torch.addcmul(own, normalised, scale)
        return [None if of_input is None else torch.ops.aten.native_batch_norm_backward(of_input, *saved)[0], own]

    return tangent


def _by_channel(values: Tensor | None, like: Tensor) -> Tensor | None:
    return None if values is None else values.to(like.dtype).reshape(-1, *(1,) * (like.ndim - 2))


_GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
_RULES: dict[str, Callable[[Node], Tangent]] = {
    "ConvolutionBackward0": _convolution,
    "NativeBatchNormBackward0": lambda node: _batch_norm(node, node._saved_eps),
    "CudnnBatchNormBackward0": lambda node: _batch_norm(node, node._saved_epsilon),
}
