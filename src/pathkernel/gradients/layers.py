"""Layer rules: how an autograd node's output gradient and saved input give its weight's per-example gradients.

This is the fast route of docs/method.md, "Two routes to per-example gradients". Reading the graph instead of hooking
modules sees every use of a weight: tied, functional, or inside another module.

To add a rule, write a function from a node to its shared operands, enter it in `RULES` under the name of its ATen
operator, and give it a sample in checks.py.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.torch_private import Node, output_shape, saved
from pathkernel.gradients import convolution
from pathkernel.gradients.factors import Dense, Gradient, Group, Lookup, Outer, summed_rows


@dataclass(frozen=True)
class SharedOperand:
    """One input of a node that all rows of the node's output share, as they do a weight."""

    slot: int  # which of the node's inputs
    rows: int  # how many rows the output has; each must belong to one example
    gradient: Callable[[Tensor, Group], Gradient]  # from the gradient of the node's output
    inputs: Callable[[], Tensor] | None = None  # for a matrix product, its left factor


Operands = Iterator[SharedOperand]


def _broadcast(node: Node, slot: int, factor: Callable[[], Tensor | float] | None = None) -> Operands:
    """An operand that is broadcast over the output's leading dimensions, and multiplied by ``factor``."""
    source, number = node.next_functions[slot]
    if source is None:
        return
    shape, full = output_shape(source, number), output_shape(node)
    is_parameter = not source.next_functions
    if shape.numel() == full.numel() and not is_parameter:  # a parameter is still shared by a batch of one
        return
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    leading = next((axis for axis, size in enumerate(padded) if size != 1), len(padded))

    def gradient(delta: Tensor, group: Group) -> Gradient:
        if factor is not None:
            delta = delta * factor()
        values = summed_rows(group(delta, leading))
        values = values.sum_to_size(len(values), *padded[leading:])
        return Dense(values.reshape(len(values), *shape))

    if leading:
        yield SharedOperand(slot, math.prod(full[:leading]), gradient)


def _matrix(node: Node, slot: int, left_factor: str) -> Operands:
    """``y = x W``, so each row adds ``x ⊗ δ``."""
    read_inputs = partial(saved, node, left_factor)

    def gradient(delta: Tensor, group: Group) -> Gradient:
        inputs = read_inputs()
        shape = torch.Size((inputs.shape[1], delta.shape[1]))
        return Outer(group(inputs, 1), group(delta, 1), shape)

    yield SharedOperand(slot, output_shape(node)[0], gradient, read_inputs)


def _addmm(node: Node) -> Operands:
    if saved(node, "alpha") == saved(node, "beta") == 1:
        yield from _broadcast(node, 0)
        yield from _matrix(node, 2, "mat1")


def _matrix_vector(node: Node) -> Operands:
    def gradient(delta: Tensor, group: Group) -> Gradient:
        products = delta[:, None] * saved(node, "self")
        return Dense(summed_rows(group(products, 1)))

    yield SharedOperand(1, output_shape(node)[0], gradient)


def _add(node: Node, sign: int = 1) -> Operands:
    alpha = sign * saved(node, "alpha")
    yield from _broadcast(node, 0)
    if alpha == 1:
        yield from _broadcast(node, 1)
    else:
        yield from _broadcast(node, 1, lambda: alpha)


def _multiply(node: Node) -> Operands:
    yield from _broadcast(node, 0, partial(saved, node, "other"))
    yield from _broadcast(node, 1, partial(saved, node, "self"))


def _channel_sums(values: Tensor, group: Group) -> Gradient:
    if values.ndim > 2:
        values = values.flatten(2).sum(2)
    return Dense(summed_rows(group(values, 1)))


def _convolution(node: Node) -> Operands:
    rows = output_shape(node)[0]
    yield SharedOperand(1, rows, partial(convolution.weight_gradient, node))
    yield SharedOperand(2, rows, _channel_sums)


def _embedding(node: Node) -> Operands:
    def gradient(delta: Tensor, group: Group) -> Gradient:
        indices, padding = saved(node, "indices"), saved(node, "padding_idx")
        shape = output_shape(*node.next_functions[0])
        if 0 <= padding < shape[0]:
            delta = delta * (indices != padding)[..., None]
        return Lookup(group(indices, indices.ndim), group(delta, indices.ndim), shape)

    if not saved(node, "scale_grad_by_freq"):
        yield SharedOperand(0, math.prod(output_shape(node)[:-1]), gradient)


def _layer_norm(node: Node) -> Operands:
    def normalised() -> Tensor:
        mean, inverse_std = saved(node, "result1"), saved(node, "result2")
        return (saved(node, "input") - mean).mul_(inverse_std)

    yield from _broadcast(node, 1, normalised)
    yield from _broadcast(node, 2)


def _channel_norm(node: Node, normalised: Callable[[], Tensor]) -> Operands:
    def gain_gradient(delta: Tensor, group: Group) -> Gradient:
        return _channel_sums(delta * normalised(), group)

    rows = output_shape(node)[0]
    yield SharedOperand(1, rows, gain_gradient)
    yield SharedOperand(2, rows, _channel_sums)


def _group_norm(node: Node) -> Operands:
    def normalised() -> Tensor:
        inputs, mean, inverse_std = saved(node, "input"), saved(node, "result1"), saved(node, "result2")
        centred = inputs.reshape(*mean.shape, -1) - mean[..., None]
        return centred.mul_(inverse_std[..., None]).reshape(inputs.shape)

    return _channel_norm(node, normalised)


def running_statistics(node: Node) -> tuple[Tensor | None, Tensor | None]:
    """The mean and variance that a BatchNorm node used. None where it took those of the batch."""
    if saved(node, "training"):
        return None, None
    return saved(node, "running_mean"), saved(node, "running_var")


def _batch_norm(node: Node, eps: str) -> Operands:
    def normalised() -> Tensor:
        mean, variance = running_statistics(node)
        return F.batch_norm(saved(node, "input"), mean, variance, training=mean is None, eps=saved(node, eps))

    return _channel_norm(node, normalised)


RULES: dict[str, Callable[[Node], Operands]] = {
    "addmm": _addmm,
    "mm": partial(_matrix, slot=1, left_factor="self"),
    "mv": _matrix_vector,
    "convolution": _convolution,
    "embedding": _embedding,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": partial(_batch_norm, eps="eps"),
    "cudnn_batch_norm": partial(_batch_norm, eps="epsilon"),
    "add": _add,
    "sub": partial(_add, sign=-1),
    "mul": _multiply,
    "expand": partial(_broadcast, slot=0),
}
