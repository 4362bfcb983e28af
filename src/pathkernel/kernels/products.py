"""Dot products between two blocks of per-example gradients, for a model with C outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import bytes_in
from pathkernel.gradients import Gradient, Metric, inner_products
from pathkernel.gradients.factors import Dense, Lookup, Outer

_SMALL = 4096  # numbers in a parameter whose C gradients cost less to join than to multiply one by one
_CACHED = 2**19  # numbers that are squared at once
_STRIP = 64  # the fewest rows that a matrix product takes at full speed
_UNITS_AT_ONCE = 256  # their weighted inputs stay in the cache


@dataclass(frozen=True)
class Jacobians:
    """For each parameter, C gradients of ``size`` examples. With ``full``, each output has a row of its own."""

    gradients: dict[str, list[Gradient]]
    metrics: Mapping[str, Metric]
    size: int
    outputs: int
    full: bool
    zero: Tensor  # of the results' type and device

    @property
    def rows(self) -> int:
        return self.size * self.outputs if self.full else self.size

    def gram(self, other: "Jacobians") -> Tensor:
        if self.outputs != other.outputs:
            raise PathKernelError(
                f"One batch gives {self.outputs} outputs for an example, and the other {other.outputs}. Give both in "
                "the same form, or give output=lambda model, batch: ..."
            )
        if self.size > other.size:  # a metric is applied to the left side
            return other.gram(self).T
        total = self.zero.new_zeros(self.rows, other.rows)
        for name, ours in self.gradients.items():
            if name in other.gradients:
                self._add_products(total, ours, other.gradients[name], self.metrics[name])
        return total

    @cached_property
    def squared_norms(self) -> Tensor:
        total = self.zero.new_zeros(self.size, self.outputs)
        for name, gradients in self.gradients.items():
            total += torch.stack([_squared_norms(gradient, self.metrics[name]) for gradient in gradients], 1)
        return total.flatten() if self.full else total.sum(1)

    def bytes_held(self) -> int:
        tensors = {tensor.data_ptr(): tensor for gradient, _ in self._each() for tensor in gradient.tensors()}
        return bytes_in(tensors.values())

    def numbers_at_work(self) -> tuple[int, int]:
        """The most numbers that ``gram`` makes on the way, for each example and for each pair of examples."""
        formed, paired = [0], [self.outputs**2 if self.full else 1]
        for gradient, metric in self._each():
            if isinstance(gradient, Outer) and not isinstance(metric, Tensor):
                paired.append(gradient.rank**2)
            elif isinstance(gradient, Lookup):
                paired.append(gradient.values[0].numel())
            else:
                formed.append(gradient.dense()[0].numel())
                paired.append(gradient.left[0].numel() if isinstance(gradient, Outer) else 1)
        return 2 * max(formed), 3 * max(paired)

    def _each(self) -> Iterator[tuple[Gradient, Metric]]:
        return ((gradient, self.metrics[name]) for name, each in self.gradients.items() for gradient in each)

    def _add_products(self, total: Tensor, ours: list[Gradient], theirs: list[Gradient], metric: Metric) -> None:
        span = self.outputs if self.full else 1
        blocks = total.view(self.size, span, -1, span)
        if isinstance(metric, Tensor):
            pass
        elif (a := _as_linear_layer(ours)) and (b := _as_linear_layer(theirs)):
            # All outputs share the layer's input, so its product is taken once.
            deltas = inner_products(self._join(a[0]), self._join(b[0])).view_as(blocks)
            blocks.addcmul_(deltas, inner_products(a[1], b[1])[:, None, :, None], value=metric)
            return
        elif all(isinstance(each, Dense) and each.values[0].numel() <= _SMALL for each in (*ours, *theirs)):
            left, right = (self._join([each.dense() for each in side]) for side in (ours, theirs))
            total.add_(inner_products(left, right), alpha=metric)
            return
        for i, gradient in enumerate(ours):
            for j in range(self.outputs) if self.full else [i]:
                blocks[:, i % span, :, j % span] += _gram(gradient, theirs[j], metric)

    def _join(self, each_output: list[Tensor]) -> Tensor:
        joined = each_output[0][:, None] if len(each_output) == 1 else torch.stack(each_output, 1)
        return joined.reshape(len(joined) * (self.outputs if self.full else 1), -1)


def for_many_products(gradient: Gradient, metric: Metric) -> Gradient:
    """The form of ``gradient`` that is cheapest to multiply with other examples' gradients."""
    if isinstance(gradient, Outer) and not isinstance(metric, Tensor) and gradient.cheaper_as_factors(gradient):
        return gradient
    return gradient.reusable()


def _gram(a: Gradient, b: Gradient, metric: Metric) -> Tensor:
    """``a.gram(b, metric)``, without the products that are known to be repeats or zeros."""
    if isinstance(a, Dense) and isinstance(b, Dense):
        order = _memory_order(b)
        left, right, metric = _flat(a.values, order), _flat(b.values, order), _flat_metric(metric, order)
        return _upper_half_mirrored(left, metric) if a is b else _weighted_products(left, right, metric)
    rank_one = isinstance(a, Outer) and isinstance(b, Outer) and a.rank == b.rank == 1
    if rank_one and isinstance(metric, Tensor) and metric.is_cpu:
        return _by_active_units(cast(Outer, a), cast(Outer, b), metric)
    return a.gram(b, metric)


def _squared_norms(gradient: Gradient, metric: Metric) -> Tensor:
    if not (isinstance(gradient, Dense) and gradient.values.is_cpu):
        return gradient.squared_norms(metric)
    order = _memory_order(gradient)
    values, metric = _flat(gradient.values, order), _flat_metric(metric, order)
    return torch.cat([Dense(part).squared_norms(metric) for part in values.split(max(1, _CACHED // values.shape[1]))])


def _memory_order(gradient: Dense) -> list[int]:
    """A channels-last convolution's gradients are multiplied as they lie, which saves rearranging them."""
    return sorted(range(1, gradient.values.ndim), key=gradient.values.stride, reverse=True)


def _flat(values: Tensor, order: list[int]) -> Tensor:
    return values.permute(0, *order).reshape(len(values), -1)


def _flat_metric(metric: Metric, order: list[int]) -> Metric:
    return _flat(metric[None], order)[0] if isinstance(metric, Tensor) else metric


def _weighted_products(few: Tensor, many: Tensor, metric: Metric) -> Tensor:
    """The second factor of a product gets repacked, so that is the smaller one."""
    if isinstance(metric, Tensor):
        return inner_products(many, few * metric).T
    return inner_products(many, few).T * metric


def _upper_half_mirrored(values: Tensor, metric: Metric) -> Tensor:
    total = values.new_empty(len(values), len(values))
    for start in range(0, len(values), _STRIP):
        rows = slice(start, start + _STRIP)
        strip = _weighted_products(values[rows], values[start:], metric)
        total[rows, start:], total[start:, rows] = strip, strip.T
    return total


def _by_active_units(a: Outer, b: Outer, metric: Tensor) -> Tensor:
    """For a linear layer, each of whose units has its own row of the metric. ReLU leaves about half of them idle."""
    deltas, inputs, metric = a.left[:, 0], a.right[:, 0], metric.reshape(a.left.shape[2], -1)
    their_deltas, their_inputs = b.left[:, 0].T.contiguous(), b.right[:, 0].contiguous()
    total = deltas.new_zeros(len(deltas), len(their_inputs))
    for active in deltas.nonzero().split(_UNITS_AT_ONCE):
        rows, units = active.T
        products = inner_products(inputs.index_select(0, rows).mul_(metric.index_select(0, units)), their_inputs)
        total.index_add_(0, rows, products.mul_(their_deltas.index_select(0, units)).mul_(deltas[rows, units, None]))
    return total


def _as_linear_layer(gradients: list[Gradient]) -> tuple[list[Tensor], Tensor] | None:
    """Each output's left factor and the right factor that they share, where the gradients have rank one."""
    outers = [gradient for gradient in gradients if isinstance(gradient, Outer) and gradient.rank == 1]
    if len(outers) < len(gradients) or len({outer.right.data_ptr() for outer in outers}) > 1:
        return None
    return [outer.left for outer in outers], outers[0].right[:, 0]
