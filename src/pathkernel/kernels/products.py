"""Dot products between two blocks of per-example gradients, for a model with C outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import cast

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import bytes_in
from pathkernel.gradients import Gradient, Metric, inner_products
from pathkernel.gradients.factors import Dense, Lookup, Outer

_SMALL = 4096  # numbers in a parameter whose C gradients cost less to join than to multiply one by one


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
            total += torch.stack([gradient.squared_norms(self.metrics[name]) for gradient in gradients], 1)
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
        """Adds one parameter's part of the Gram matrix."""
        span = self.outputs if self.full else 1
        blocks = total.view(self.size, span, -1, span)
        is_scalar = not isinstance(metric, Tensor)
        if is_scalar and _share_one_input(ours) and _share_one_input(theirs):  # so its product is taken once
            a, b = cast(list[Outer], ours), cast(list[Outer], theirs)
            deltas = inner_products(self._join([each.left for each in a]), self._join([each.left for each in b]))
            inputs = inner_products(a[0].right[:, 0], b[0].right[:, 0])
            blocks.addcmul_(deltas.view_as(blocks), inputs[:, None, :, None], value=cast(float, metric))
        elif is_scalar and all(map(_is_small, ours + theirs)):
            left, right = self._join([each.dense() for each in ours]), self._join([each.dense() for each in theirs])
            total.add_(inner_products(left, right), alpha=cast(float, metric))
        elif self.full:
            for i, j in product(range(span), repeat=2):
                blocks[:, i, :, j] += ours[i].gram(theirs[j], metric)
        else:
            for one, other in zip(ours, theirs, strict=True):
                total += one.gram(other, metric)

    def _join(self, each_output: list[Tensor]) -> Tensor:
        joined = each_output[0][:, None] if len(each_output) == 1 else torch.stack(each_output, 1)
        return joined.reshape(len(joined) * (self.outputs if self.full else 1), -1)


def for_many_products(gradient: Gradient, metric: Metric) -> Gradient:
    """The form of ``gradient`` that is cheapest to multiply with other examples' gradients."""
    if isinstance(gradient, Outer) and not isinstance(metric, Tensor) and gradient.cheaper_as_factors(gradient):
        return gradient
    return gradient.reusable()


def _is_small(gradient: Gradient) -> bool:
    return isinstance(gradient, Dense) and gradient.values[0].numel() <= _SMALL


def _share_one_input(gradients: list[Gradient]) -> bool:
    """Whether these are a linear layer's gradients, each of rank one with the layer's input as its right factor."""
    addresses = set()
    for gradient in gradients:
        if not isinstance(gradient, Outer) or gradient.rank > 1:
            return False
        addresses.add(gradient.right.data_ptr())
    return len(addresses) == 1
