"""The Jacobian of a batch's outputs by the parameters, as products with K directions from either side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.core.torch_private import operation, output_shape
from pathkernel.gradients.general import differentiable_gradients, pull_back
from pathkernel.gradients.graph import ParameterUse, summarize
from pathkernel.gradients.matmul import add_inner_products, inner_products
from pathkernel.gradients.routes import ExampleGradients
from pathkernel.gradients.tangents import first_order

Images = list[tuple[str, Callable[[Tensor, float], object]]]
"""By parameter. ``image(total, alpha)`` adds that multiple of itself to a contiguous ``(K, *shape)`` total."""


class Jacobian(Protocol):
    def push(self, directions: Mapping[str, Tensor]) -> list[Tensor | None]:
        """Each output's K tangents."""

    def pull(self, cotangents: Sequence[Tensor | None]) -> Images:
        """From K cotangents of each output to their images."""


@dataclass(frozen=True)
class EntryPoint:
    """Where a direction enters the graph and its image leaves it: at the parameter itself."""

    name: str
    target: Tensor | GradientEdge

    def enter(self, directions: Tensor) -> Tensor:
        return directions

    def leave(self, images: Tensor, total: Tensor, alpha: float) -> None:
        total.add_(images, alpha=alpha)


@dataclass(frozen=True)
class _ProductOutput(EntryPoint):
    """At the output of ``inputs @ weight``. Autograd's batched products are several times slower than a plain one."""

    inputs: Tensor
    transposed: bool

    def enter(self, directions: Tensor) -> Tensor:
        rows, width = self.inputs.shape
        stacked = (directions if self.transposed else directions.mT).reshape(-1, width)
        products = inner_products(self.inputs.to(stacked.dtype), stacked)
        return products.view(rows, len(directions), -1).transpose(0, 1)

    def leave(self, images: Tensor, total: Tensor, alpha: float) -> None:
        rows, width = self.inputs.shape
        stacked = images.mT.reshape(-1, rows).to(total.dtype)
        columns = self.inputs.T.to(total.dtype)
        if self.transposed:
            add_inner_products(total.view(-1, width), stacked, columns, alpha)
        else:
            total.add_(inner_products(stacked, columns).view(len(images), -1, width).mT, alpha=alpha)


def entry_points(values: Tensor, inputs: Mapping[str, Tensor], *, exact: bool) -> list[EntryPoint]:
    """The ``exact`` Hessian also needs what a weight does to the gradient of its input, unless that input is data."""
    products, unfit = [], set()
    for use in summarize(values, inputs).uses:
        left = use.operand.inputs() if use.is_plain_matrix else None  # type: ignore[misc]
        if left is None or (exact and left.requires_grad):
            unfit.add(use.name)
        else:
            products.append(_ProductOutput(use.name, GradientEdge(use.node, 0), left.detach(), bool(use.chain)))
    entries: list[EntryPoint] = [product for product in products if product.name not in unfit]
    taken = {entry.name for entry in entries}
    return entries + [EntryPoint(name, tensor) for name, tensor in inputs.items() if name not in taken]


def entering(entries: Sequence[EntryPoint], directions: Mapping[str, Tensor]) -> list[Tensor | None]:
    """The directions as they arrive at each entry point."""
    return [entry.enter(directions[entry.name]) if entry.name in directions else None for entry in entries]


def leaving(entries: Sequence[EntryPoint], images: Sequence[Tensor | None]) -> Images:
    pairs = zip(entries, images, strict=True)
    return [(entry.name, partial(entry.leave, image)) for entry, image in pairs if image is not None]


class Implicit:
    """Two passes through the graph for each direction."""

    def __init__(self, outputs: Sequence[Tensor], entries: Sequence[EntryPoint]) -> None:
        self._outputs, self._entries = outputs, entries
        self._targets = [entry.target for entry in entries]
        # The gradient is linear in the outputs' cotangents, so differentiating it by them gives the outputs' tangents.
        self._free = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        with first_order(outputs):
            self._gradients = differentiable_gradients(outputs, self._targets, self._free)

    def push(self, directions: Mapping[str, Tensor]) -> list[Tensor | None]:
        return pull_back(self._gradients, self._free, entering(self._entries, directions))

    def pull(self, cotangents: Sequence[Tensor | None]) -> Images:
        return leaving(self._entries, pull_back(self._outputs, self._targets, cotangents))


@dataclass(frozen=True)
class Formed:
    """One backward pass for each of a few logits, and then plain matrix products for all directions."""

    columns: list[dict[str, Tensor]]  # for each logit, each parameter's (B, elements) gradients

    @staticmethod
    def where_cheaper(logits: Tensor, routes: ExampleGradients, directions: int, room: int) -> "Formed | None":
        """That is where each weight is used at many positions, as in a convolution, and examples are not coupled."""
        if logits.ndim != 2 or logits.shape[1] >= directions:
            return None
        uses = summarize(logits, routes.parameters).uses
        sizes = {use.name: use.parameter.numel() for use in uses}
        elements = logits.numel() * sum(sizes.values())
        forward = sum(map(_multiplications, uses))
        cost = logits.shape[1] * forward + directions * elements
        if cost > directions * forward or 8 * elements > room:
            return None
        columns = []
        for column in logits.unbind(1):
            found = routes.layerwise(column, torch.ones_like(column))
            if found.rest:
                return None
            columns.append({name: each.dense().reshape(len(column), -1) for name, each in found.gradients.items()})
        return Formed(columns)

    def push(self, directions: Mapping[str, Tensor]) -> list[Tensor | None]:
        flat = {name: each.reshape(len(each), -1) for name, each in directions.items() if name in self.columns[0]}
        if not flat:
            return [None]
        tangents = []
        for column in self.columns:
            parts = [inner_products(each, column[name]) for name, each in flat.items()]
            tangents.append(torch.stack(parts).sum(0))
        return [torch.stack(tangents, 2)]

    def pull(self, cotangents: Sequence[Tensor | None]) -> Images:
        if cotangents[0] is None:
            return []
        by_logit = cotangents[0].permute(2, 0, 1).contiguous()

        def image(name: str, total: Tensor, alpha: float) -> None:
            for weights, column in zip(by_logit.to(total.dtype), self.columns, strict=True):
                add_inner_products(total.view(len(total), -1), weights, column[name].T, alpha)

        return [(name, partial(image, name)) for name in self.columns[0]]


def _multiplications(use: ParameterUse) -> int:
    """Of a matrix product or a convolution, going forwards."""
    is_filter = operation(use.node) == "convolution" and use.parameter.ndim > 1
    if use.operand.inputs is None and not is_filter:
        return 0
    shape = output_shape(use.node)
    return shape.numel() // shape[1] * use.parameter.numel()
