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

from pathkernel.core.torch_private import Node, aten, operation, saved
from pathkernel.gradients.checks import Tangent, tangent_rule_holds
from pathkernel.gradients.convolution import Geometry
from pathkernel.gradients.graph import nodes_behind
from pathkernel.gradients.layers import running_statistics


@contextmanager
def first_order(roots: Sequence[Tensor]) -> Iterator[None]:
    """The gradients of a backward pass in here may be differentiated only by that pass's cotangents."""
    with ExitStack() as hooks:
        for node in nodes_behind(roots):
            name = operation(node)
            if name in RULES and tangent_rule_holds(name, RULES[name], roots[0].device):
                with torch.no_grad():  # now, as gradient checkpointing gives each saved tensor once in a pass
                    tangent = RULES[name](node)
                hooks.enter_context(node.register_hook(partial(_restate, tangent)))
        yield


def _restate(tangent: Tangent, gradients: Sequence[Tensor | None], deltas: Sequence[Tensor | None]) -> Any:
    delta = deltas[0]
    if delta is None or not delta.requires_grad or not delta.numel():
        return None
    detached = [None if each is None else each.detach() for each in gradients]
    return _Transposed.apply(tangent, delta, *detached)


class _Transposed(torch.autograd.Function):
    """A layer's gradients as a linear function of its output's gradient."""

    @staticmethod
    def forward(ctx: Any, tangent: Tangent, delta: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.tangent, ctx.shape = tangent, delta.shape
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        terms = ctx.tangent(*tangents)
        total = sum(terms[1:], terms[0]).expand(ctx.shape) if terms else None
        return None, total, *(None,) * len(tangents)


def _convolution(node: Node) -> Tangent:
    inputs, weight, geometry = saved(node, "input"), saved(node, "weight"), Geometry.of(node)
    convolve = aten("convolution")

    def tangent(of_input: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None) -> list[Tensor]:
        terms = []
        if of_input is not None:
            terms.append(convolve(of_input, weight, None, *geometry))
        if of_weight is not None:
            terms.append(convolve(inputs, of_weight, None, *geometry))
        if of_bias is not None:
            terms.append(_by_channel(of_bias, inputs))
        return terms

    return tangent


def _batch_norm(node: Node, eps: str) -> Tangent:
    """Its Jacobian by the input is symmetric, so the backward kernel also gives that tangent."""
    inputs, weight, epsilon = saved(node, "input"), saved(node, "weight"), saved(node, eps)
    mean, variance = running_statistics(node)
    training = mean is None
    normalised, *statistics = aten("native_batch_norm")(inputs, None, None, mean, variance, training, 0.0, epsilon)
    if weight is not None and training:
        statistics = [each.to(weight.dtype) for each in statistics]
    arguments = inputs, weight, mean, variance, *statistics, training, epsilon, (True, False, False)

    def tangent(of_input: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None) -> list[Tensor]:
        terms = []
        if of_input is not None:
            terms.append(aten("native_batch_norm_backward")(of_input, *arguments)[0])
        if of_weight is not None and of_bias is not None:
            terms.append(torch.addcmul(_by_channel(of_bias, inputs), normalised, _by_channel(of_weight, inputs)))
        elif of_weight is not None:
            terms.append(normalised * _by_channel(of_weight, inputs))
        elif of_bias is not None:
            terms.append(_by_channel(of_bias, inputs))
        return terms

    return tangent


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).reshape(-1, *(1,) * (like.ndim - 2))


RULES: dict[str, Callable[[Node], Tangent]] = {
    "convolution": _convolution,
    "native_batch_norm": partial(_batch_norm, eps="eps"),
    "cudnn_batch_norm": partial(_batch_norm, eps="epsilon"),
}
