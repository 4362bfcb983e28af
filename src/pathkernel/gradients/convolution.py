"""Per-example gradients of a convolution's weight, in whichever of three ways costs least."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.memory import CORE_CACHE, how_many
from pathkernel.core.torch_private import Node, aten, saved
from pathkernel.gradients.factors import Dense, Gradient, Group, Outer, summed_rows

_FEW_CHANNELS = 8  # too few to fill a vector register


class Geometry(NamedTuple):
    """A convolution's settings, in the order in which its kernels take them."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    @staticmethod
    def of(node: Node) -> "Geometry":
        return Geometry(*(saved(node, setting) for setting in Geometry._fields))


def weight_gradient(node: Node, delta: Tensor, group: Group) -> Gradient:
    """Each position adds ``δ ⊗ patch``, where the patch is what the filter met there."""
    inputs, weight, geometry = saved(node, "input"), saved(node, "weight"), Geometry.of(node)
    if geometry.groups > 1 or geometry.transposed or inputs.ndim != 4:
        return _by_grouped_convolution(inputs, weight, delta, geometry, group)
    positions = math.prod(delta.shape[2:])
    filters, length = weight.flatten(1).shape
    if 4 * positions * (filters + length) < filters * length:  # a wide layer on a small image
        return _as_factors(group(inputs, 1), weight.shape, group(delta, 1), geometry)
    if inputs.shape[1] < _FEW_CHANNELS:  # they make a poor group
        return _from_patches(group(inputs, 1), weight.shape, group(delta, 1), geometry)
    return _by_grouped_convolution(inputs, weight, delta, geometry, group)


def _by_grouped_convolution(inputs: Tensor, weight: Tensor, delta: Tensor, geometry: Geometry, group: Group) -> Dense:
    """One convolution in which each row of the batch is a group of channels."""
    rows = len(inputs)
    _, values, _ = aten("convolution_backward")(
        delta.reshape(1, -1, *delta.shape[2:]),
        inputs.reshape(1, -1, *inputs.shape[2:]),
        weight.new_empty(rows * len(weight), *weight.shape[1:]),
        None,
        *geometry._replace(groups=rows * geometry.groups),
        (False, True, False),
    )
    return Dense(summed_rows(group(values.reshape(rows, *weight.shape), 1)))


def _as_factors(images: Tensor, shape: torch.Size, deltas: Tensor, geometry: Geometry) -> Outer:
    patches = _patches(images.flatten(0, 1), shape, geometry).mT
    patches = patches.reshape(len(images), -1, shape[1:].numel())
    return Outer(deltas.flatten(3).mT.flatten(1, 2), patches, shape)


def _from_patches(images: Tensor, shape: torch.Size, deltas: Tensor, geometry: Geometry) -> Dense:
    """Only as many patches are copied at once as stay in the cache."""
    by_example = images.shape[:2]
    images, deltas = images.flatten(0, 1), deltas.flatten(0, 1).flatten(2)
    filters, length = shape[0], shape[1:].numel()
    count = len(images)
    if images.is_cpu:
        count = how_many(length * deltas.shape[2] * images.element_size(), CORE_CACHE)
    values = images.new_empty(len(images), length, filters)
    for image, delta, out in zip(images.split(count), deltas.split(count), values.split(count), strict=True):
        torch.bmm(_patches(image.contiguous(), shape, geometry), delta.mT, out=out)
    values = values.mT.contiguous().view(-1, *shape)
    return Dense(summed_rows(values.unflatten(0, by_example)))


def _patches(images: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """What the filter meets, ``(B, weights in a filter, positions)``. Copying a view is faster than ``F.unfold``."""
    vertical, horizontal = geometry.padding[0], geometry.padding[-1]
    windows = F.pad(images, (horizontal, horizontal, vertical, vertical))
    for axis, end in (2, 0), (3, -1):  # a setting may hold one number for both axes
        dilation = geometry.dilation[end]
        reach = dilation * (shape[axis] - 1) + 1
        windows = windows.unfold(axis, reach, geometry.stride[end])[..., ::dilation]
    return windows.permute(0, 1, 4, 5, 2, 3).contiguous().flatten(1, 3).flatten(2)
