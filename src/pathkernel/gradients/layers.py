"""Layer rules: how an autograd node's output gradient and saved input give its weight's per-example gradients.

Reading the graph instead of hooking modules sees every use of a weight: tied, functional, or inside another module.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.gradients.factors import Dense, Gradient, Lookup, Outer

Node = Any  # autograd's node classes are made at run time, with an attribute `_saved_x` for each thing they keep
Sizes = Sequence[int]
Group = Callable[[Tensor, int], Tensor]
"""``group(tensor, k)`` sorts the rows in the first k dimensions by example: ``(B, rows each, *other dimensions)``."""

_FEW_CHANNELS = 8  # too few to fill a vector register
_MANY_FILTERS = 32  # enough to repay copying the patches that they share
_PATCHES_AT_ONCE = 2**19  # numbers; more would leave the cache before they are multiplied


@dataclass(frozen=True)
class Use:
    """One input of a node that all rows of the node's output share, as they do a weight."""

    slot: int  # which of the node's inputs
    rows: int  # how many rows the output has; each must belong to one example
    gradient: Callable[[Tensor, Group], Gradient]  # from the gradient of the node's output
    inputs: Callable[[], Tensor] | None = None  # for a matrix product, its left factor


def output_shape(node: Node, number: int = 0) -> torch.Size:
    return torch.Size(node._input_metadata[number].shape)


def _operand_shape(node: Node, slot: int) -> torch.Size | None:
    source, number = node.next_functions[slot]
    return None if source is None else output_shape(source, number)


def _total(grouped: Tensor) -> Tensor:
    return grouped[:, 0] if grouped.shape[1] == 1 else grouped.sum(1)


def _broadcast(node: Node, slot: int, factor: Callable[[], Tensor | float] | None = None) -> Iterator[Use]:
    """An operand that is broadcast over the output's leading dimensions, and multiplied by ``factor``."""
    shape, full = _operand_shape(node, slot), output_shape(node)
    if shape is None:
        return
    is_parameter = not node.next_functions[slot][0].next_functions
    if shape.numel() == full.numel() and not is_parameter:  # a parameter is still shared by a batch of one
        return
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    leading = next((axis for axis, size in enumerate(padded) if size != 1), len(padded))

    def gradient(delta: Tensor, group: Group) -> Gradient:
        values = _total(group(delta if factor is None else delta * factor(), leading))
        return Dense(values.sum_to_size(len(values), *padded[leading:]).reshape(len(values), *shape))

    if leading:
        yield Use(slot, math.prod(full[:leading]), gradient)


def _matrix(node: Node, slot: int, saved: str) -> Iterator[Use]:
    def gradient(delta: Tensor, group: Group) -> Gradient:
        inputs = getattr(node, saved)
        return Outer(group(inputs, 1), group(delta, 1), torch.Size((inputs.shape[1], delta.shape[1])))

    yield Use(slot, output_shape(node)[0], gradient, lambda: getattr(node, saved))


def _addmm(node: Node) -> Iterator[Use]:
    if node._saved_alpha == node._saved_beta == 1:
        yield from _broadcast(node, 0)
        yield from _matrix(node, 2, "_saved_mat1")


def _matrix_vector(node: Node) -> Iterator[Use]:
    yield Use(1, output_shape(node)[0], lambda delta, group: Dense(_total(group(delta[:, None] * node._saved_self, 1))))


def _add(node: Node, sign: int = 1) -> Iterator[Use]:
    alpha = sign * node._saved_alpha
    yield from _broadcast(node, 0)
    yield from _broadcast(node, 1, None if alpha == 1 else lambda: alpha)


def _multiply(node: Node) -> Iterator[Use]:
    yield from _broadcast(node, 0, lambda: node._saved_other)
    yield from _broadcast(node, 1, lambda: node._saved_self)


def _channel_sums(values: Tensor, group: Group) -> Gradient:
    return Dense(_total(group(values.flatten(2).sum(2) if values.ndim > 2 else values, 1)))


def _convolution(node: Node) -> Iterator[Use]:
    def gradient(delta: Tensor, group: Group) -> Gradient:
        inputs, weight, groups = node._saved_input, node._saved_weight, node._saved_groups
        geometry = node._saved_stride, node._saved_padding, node._saved_dilation
        positions, (height, width) = math.prod(delta.shape[2:]), weight.flatten(1).shape
        plain = groups == 1 and not node._saved_transposed and inputs.ndim == 4
        if plain:
            images, deltas = group(inputs, 1), group(delta, 1)
            windows = partial(_windows, size=weight.shape[2:], geometry=geometry)
            if 4 * positions * (height + width) < height * width:  # a wide layer on a small image
                patches = _patches(windows(images.flatten(0, 1))).mT.reshape(len(images), -1, width)
                return Outer(deltas.flatten(3).mT.flatten(1, 2), patches, weight.shape)
            # Few channels make a poor group below, and channels-last images would have to be rearranged for it.
            if inputs.shape[1] < _FEW_CHANNELS or (inputs.stride(1) == 1 and height >= _MANY_FILTERS):
                values = _from_windows(images.flatten(0, 1), deltas.flatten(0, 1), windows, weight.shape)
                return Dense(_total(values.unflatten(0, images.shape[:2])))
        # One convolution in which each row of the batch is a group of channels.
        rows = len(inputs)
        _, values, _ = torch.ops.aten.convolution_backward(
            delta.reshape(1, -1, *delta.shape[2:]),
            inputs.reshape(1, -1, *inputs.shape[2:]),
            weight.new_empty(rows * len(weight), *weight.shape[1:]),
            None,
            *geometry,
            node._saved_transposed,
            node._saved_output_padding,
            rows * groups,
            (False, True, False),
        )
        return Dense(_total(group(values.reshape(rows, *weight.shape), 1)))

    yield Use(1, output_shape(node)[0], gradient)
    yield Use(2, output_shape(node)[0], _channel_sums)


def _windows(images: Tensor, size: Sizes, geometry: Sequence[Sizes]) -> Tensor:
    """A view ``(B, channels, *positions, *size)`` of what the filter meets. Copying it is faster than ``F.unfold``."""
    stride, padding, dilation = ((*each, *each)[-2:] for each in geometry)
    windows = F.pad(images, (padding[1], padding[1], padding[0], padding[0]))
    for axis in range(2):
        windows = windows.unfold(2 + axis, dilation[axis] * (size[axis] - 1) + 1, stride[axis])[..., :: dilation[axis]]
    return windows


def _patches(windows: Tensor) -> Tensor:
    """``(B, weights in a filter, positions)``."""
    return windows.permute(0, 1, 4, 5, 2, 3).contiguous().flatten(1, 3).flatten(2)


def _from_windows(images: Tensor, deltas: Tensor, windows: Callable[[Tensor], Tensor], shape: torch.Size) -> Tensor:
    """Each image's gradient of a convolution's weight. The patches are copied in the order that has the longer runs."""
    planar = shape[1] < _FEW_CHANNELS
    filters, length = shape[0], shape[1:].numel()
    values = images.new_empty(len(images), *((length, filters) if planar else (filters, length)))
    count = max(1, _PATCHES_AT_ONCE // (length * deltas[0, 0].numel())) if images.is_cpu else len(images)
    for image, delta, out in zip(images.split(count), deltas.flatten(2).split(count), values.split(count), strict=True):
        if planar:
            torch.bmm(_patches(windows(image.contiguous())), delta.mT, out=out)
        else:
            torch.bmm(delta, windows(image).permute(0, 2, 3, 4, 5, 1).reshape(len(image), -1, length), out=out)
    return values.mT.contiguous().view(-1, *shape) if planar else values.unflatten(2, (*shape[2:], -1)).movedim(4, 2)


def _embedding(node: Node) -> Iterator[Use]:
    def gradient(delta: Tensor, group: Group) -> Gradient:
        indices, height = node._saved_indices, node._saved_weight_sym_argsize_0
        if 0 <= node._saved_padding_idx < height:
            delta = delta * (indices != node._saved_padding_idx)[..., None]
        shape = torch.Size((height, delta.shape[-1]))
        return Lookup(group(indices, indices.ndim), group(delta, indices.ndim), shape)

    if not node._saved_scale_grad_by_freq:
        yield Use(0, math.prod(output_shape(node)[:-1]), gradient)


def _layer_norm(node: Node) -> Iterator[Use]:
    yield from _broadcast(node, 1, lambda: (node._saved_input - node._saved_result1).mul_(node._saved_result2))
    yield from _broadcast(node, 2)


def _channel_norm(rows: int, normalised: Callable[[], Tensor]) -> Iterator[Use]:
    yield Use(1, rows, lambda delta, group: _channel_sums(delta * normalised(), group))
    yield Use(2, rows, _channel_sums)


def _group_norm(node: Node) -> Iterator[Use]:
    def normalised() -> Tensor:
        inputs, mean, inverse_std = node._saved_input, node._saved_result1, node._saved_result2
        grouped = inputs.reshape(*mean.shape, -1)
        return ((grouped - mean[..., None]) * inverse_std[..., None]).view(inputs.shape)

    return _channel_norm(output_shape(node)[0], normalised)


def _batch_norm(node: Node, eps: float) -> Iterator[Use]:
    def normalised() -> Tensor:
        training = node._saved_training
        mean, variance = (None, None) if training else (node._saved_running_mean, node._saved_running_var)
        return F.batch_norm(node._saved_input, mean, variance, training=training, eps=eps)

    return _channel_norm(output_shape(node)[0], normalised)


RULES: dict[str, Callable[[Node], Iterator[Use]]] = {
    "AddmmBackward0": _addmm,
    "MmBackward0": lambda node: _matrix(node, 1, "_saved_self"),
    "MvBackward0": _matrix_vector,
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _embedding,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _group_norm,
    "NativeBatchNormBackward0": lambda node: _batch_norm(node, node._saved_eps),
    "CudnnBatchNormBackward0": lambda node: _batch_norm(node, node._saved_epsilon),
    "AddBackward0": _add,
    "SubBackward0": lambda node: _add(node, -1),
    "MulBackward0": _multiply,
    "ExpandBackward0": lambda node: _broadcast(node, 0),
}
