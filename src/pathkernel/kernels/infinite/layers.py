"""What each layer does to the two kernels, in the limit of infinitely many channels.

A *state* is a list: the second moment of one channel between two examples, and then, once a trainable parameter has
been passed, their tangent kernel. Each is ``(P, P, n, m)`` for P positions and blocks of n and m examples, or
``(P, 1, n, m)`` where nothing downstream needs two different positions. What a layer must know about single examples
is its *summary*, ``(features, P, n)``.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.kernels.infinite.activations import Activation, recognise
from pathkernel.kernels.infinite.quadrature import Curve

State = list[Tensor]


@dataclass(frozen=True)
class Moments:
    """One channel's mean and mean square, each ``(P, n)``."""

    mean: Tensor
    square: Tensor


class Layer(ABC):
    def __init__(self, *inputs: "Layer", positions: Sequence[int] | None = None) -> None:
        self.inputs = inputs
        self.positions: tuple[int, ...] = inputs[0].positions if positions is None else tuple(positions)
        self.gaussian: bool = all(layer.gaussian for layer in inputs)
        self.trained: bool = any(layer.trained for layer in inputs)
        self.gained: bool = any(layer.gained for layer in inputs)  # by a LayerNorm, since the last weights
        self.sources: frozenset[Layer] = frozenset().union(*(layer.sources for layer in inputs))  # the last weights

    def needs_all_pairs(self, giving_all_pairs: bool) -> bool:
        """Whether the inputs' states must hold every pair of positions."""
        return giving_all_pairs

    @abstractmethod
    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        """The output's mean, and the summary."""

    @abstractmethod
    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        """The output's state. ``left`` and ``right`` are the summaries, shaped to broadcast against a state."""


class Input(Layer):
    """The examples, after whatever the model does to them before its first weights. Its summary is the data itself."""

    def __init__(self, prepare: Curve, positions: Sequence[int]) -> None:
        super().__init__(positions=positions)
        self.prepare = prepare

    def read(self, examples: Tensor) -> Tensor:
        values = torch.vmap(self.prepare)(examples[:, None]).double()
        return values.reshape(len(examples), -1, math.prod(self.positions)).permute(2, 0, 1).contiguous().movedim(2, 0)

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("data is read, not derived")

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        return [torch.einsum("c...,c...->...", left, right).div_(len(left)).contiguous()]


@dataclass(frozen=True)
class Scales:
    """The variances of a layer's output per unit of input and from its bias, and the same two for its gradient."""

    weight: float
    bias: float
    weight_gradient: float
    bias_gradient: float


@dataclass(frozen=True)
class Window:
    """A convolution along one axis."""

    size: int
    stride: int
    dilation: int
    padding: tuple[int, int]


class Weights(Layer):
    """A convolution, or without ``windows`` a linear layer over all channels and positions."""

    def __init__(self, source: Layer, scales: Scales, windows: Sequence[Window], positions: Sequence[int]) -> None:
        super().__init__(source, positions=positions)
        self.scales, self.windows = scales, windows
        self.gaussian, self.gained, self.sources = True, False, frozenset([self])
        self.trained |= bool(scales.weight_gradient or scales.bias_gradient)

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        mean = inputs[0].mean.new_zeros(math.prod(self.positions), inputs[0].mean.shape[1])
        return mean, mean[None]

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        (moment, *tangent), scales = map(self._average, inputs[0]), self.scales
        state = [torch.add(moment.new_tensor(scales.bias), moment, alpha=scales.weight)]
        if self.trained:
            own = torch.add(moment.new_tensor(scales.bias_gradient), moment, alpha=scales.weight_gradient)
            state.append(own.add_(tangent[0], alpha=scales.weight) if tangent else own)
        return state

    def _average(self, kernel: Tensor) -> Tensor:
        """Over the inputs that one weight tensor sees. Both examples meet the same weight, so they shift together."""
        if not self.windows:
            return kernel if len(kernel) == 1 else same_position(kernel).mean(0, keepdim=True)
        before, count = self.inputs[0].positions, math.prod(self.positions)
        sides = 2 if kernel.shape[1] > 1 or (len(kernel) == 1 and count > 1) else 1
        kernel = kernel.reshape(*before * sides, *kernel.shape[2:])
        for axis, (window, length) in enumerate(zip(self.windows, self.positions, strict=True)):
            kernel = _slide(kernel, [axis, axis + len(before)][:sides], window, length)
        return kernel.view(count, -1, *kernel.shape[-2:]).div_(math.prod(window.size for window in self.windows))


class Pool(Layer):
    """One linear map of positions, applied to each channel: average pooling, a mean, padding."""

    def __init__(self, source: Layer, operation: Curve, positions: Sequence[int], *, mixes: bool) -> None:
        super().__init__(source, positions=positions)
        self.operation, self.mixes = operation, mixes

    def needs_all_pairs(self, giving_all_pairs: bool) -> bool:
        return giving_all_pairs or self.mixes

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        mean = self._along(inputs[0].mean, 0)
        return mean, mean[None]

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        both = inputs[0][0].shape[0] == inputs[0][0].shape[1]
        return [self._along(self._along(kernel, 1) if both else kernel, 0) for kernel in inputs[0]]

    def _along(self, values: Tensor, axis: int) -> Tensor:
        values = values.movedim(axis, -1)
        pooled = self.operation(values.reshape(-1, 1, *self.inputs[0].positions))
        return pooled.reshape(*values.shape[:-1], -1).movedim(-1, axis)


class WeightedSum(Layer):
    """A weighted sum of terms that are independent of each other."""

    def __init__(self, terms: dict[Layer, float]) -> None:
        super().__init__(*terms)
        self.terms = terms

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        means = torch.stack([factor * term.mean for factor, term in zip(self.terms.values(), inputs, strict=True)])
        return means.sum(0), means

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        state = []
        for kernels in zip_longest(*inputs):
            terms = [
                f**2 * kernel for f, kernel in zip(self.terms.values(), kernels, strict=True) if kernel is not None
            ]
            state.append(sum(terms[1:], terms[0]))
        if sum(not term.gaussian for term in self.terms) > 1:  # only then do two terms have a mean
            state[0] += left.sum(0) * right.sum(0) - (left * right).sum(0)
        return state


class Norm(Layer):
    """LayerNorm over all channels and positions, with gain 1 and bias 0, which may be trainable."""

    def __init__(self, source: Layer, eps: float, *, gain: bool, bias: bool) -> None:
        super().__init__(source)
        self.eps, self.gain, self.bias = eps, gain, bias
        self.gained |= gain
        self.trained |= gain or bias

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        mean, centre = inputs[0].mean, inputs[0].mean.mean(0)
        factor = ((inputs[0].square.mean(0) - centre.square()).clamp_min(0) + self.eps).clamp_min(1e-280).rsqrt()
        return (mean - centre) * factor, torch.stack(torch.broadcast_tensors(factor, mean, mean - centre))

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        (moment, *tangent), factor = inputs[0], left[0] * right[0]
        if not self.gaussian:
            moment = moment - left[1] * right[1] + left[2] * right[2]
        state = [kernel * factor for kernel in (moment, *tangent)]
        if self.gain or self.bias:
            if not tangent:
                state.append(torch.zeros_like(state[0]))
            same_position(state[1]).add_(same_position(state[0]), alpha=float(self.gain)).add_(float(self.bias))
        return state


class Pointwise(Layer):
    """An activation, of a Gaussian input."""

    def __init__(self, source: Layer, activation: Activation) -> None:
        super().__init__(source)
        self.activation, self.gaussian = activation, False
        # The derivative of φ(gain · u) by the gain is u φ'(u), and those two factors are not independent.
        self.by_gain = recognise(self._by_gain) if source.gained else None
        self._length = 0  # of the activation's own part of the summary

    def _by_gain(self, x: Tensor) -> Tensor:
        return x * self.activation.slope(x)

    def describe(self, inputs: list[Moments]) -> tuple[Tensor, Tensor]:
        summary = self.activation.summary(inputs[0].square, slopes=self.trained)
        mean, self._length = self.activation.mean(summary), len(summary)
        if self.by_gain:
            summary = torch.cat([summary, self.by_gain.summary(inputs[0].square, slopes=False)])
        return mean, summary

    def apply(self, inputs: list[State], left: Tensor, right: Tensor) -> State:
        (moment, *tangent), cut = inputs[0], self._length
        value, *slope = self.activation.expect(moment, left[:cut], right[:cut], slopes=self.trained)
        if not self.trained:
            return [value]
        if not self.by_gain:
            return [value, slope[0].mul_(tangent[0])]
        state = [value, slope[0] * tangent[0]]
        gain = self.by_gain.expect(moment, left[cut:], right[cut:], slopes=False)[0] - slope[0] * moment
        same_position(state[1]).add_(same_position(gain))
        return state


def same_position(kernel: Tensor) -> Tensor:
    """A view of the entries whose two positions are equal, ``(P, 1, n, m)``."""
    return kernel if kernel.shape[1] == 1 else kernel.diagonal().movedim(-1, 0)[:, None]


def _slide(kernel: Tensor, axes: list[int], window: Window, length: int) -> Tensor:
    """The sum over a window that moves along all ``axes`` at once, to ``length`` places."""
    padding = [side for axis in reversed(range(kernel.ndim)) for side in (window.padding if axis in axes else (0, 0))]
    padded = F.pad(kernel, padding)
    total = kernel.new_zeros([length if axis in axes else size for axis, size in enumerate(kernel.shape)])
    for start in range(0, window.size * window.dilation, window.dilation):
        span = slice(start, start + (length - 1) * window.stride + 1, window.stride)
        total += padded[tuple(span if axis in axes else slice(None) for axis in range(kernel.ndim))]
    return total
