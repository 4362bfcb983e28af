"""The Jacobian of a batch's outputs by the parameters, as products with K directions from either side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.gradients.general import differentiable_gradients, pull_pairs
from pathkernel.gradients.graph import Site, survey
from pathkernel.gradients.layers import output_shape
from pathkernel.gradients.matmul import add_inner_products, inner_products
from pathkernel.gradients.routes import ExampleGradients
from pathkernel.gradients.tangents import first_order

Image = Callable[[Tensor, float], object]
"""``image(total, alpha)`` adds that multiple of itself to a contiguous ``(K, *shape)`` total."""


class Jacobian(Protocol):
    def push(self, directions: Mapping[str, Tensor]) -> list[Tensor | None]:
        """Each output's K tangents."""

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[tuple[str, Image]]:
        """From K cotangents of each output to their images, by parameter."""


@dataclass(frozen=True)
class Handle:
    """Where a direction enters the graph and its image leaves it: at a parameter, or at a matrix product's output.

    Autograd's batched products are several times slower than one plain product for all directions.
    """

    name: str
    target: Tensor | GradientEdge
    enter: Callable[[Tensor], Tensor] = lambda direction: direction
    leave: Callable[[Tensor, Tensor, float], object] = lambda image, total, alpha: total.add_(image, alpha=alpha)


def handles(values: Tensor, inputs: Mapping[str, Tensor], *, exact: bool) -> list[Handle]:
    """The ``exact`` Hessian also needs what a weight does to the gradient of its input, unless that input is data."""
    sites = survey(values, inputs).sites
    fit = [site.is_plain_matrix and not (exact and site.use.inputs().requires_grad) for site in sites]  # type: ignore[misc]
    unfit = {site.name for site, is_fit in zip(sites, fit, strict=True) if not is_fit}
    products = [_product_handle(site) for site in sites if site.name not in unfit]
    taken = {handle.name for handle in products}
    return products + [Handle(name, tensor) for name, tensor in inputs.items() if name not in taken]


def entering(
    handles: Sequence[Handle], gradients: Sequence[Tensor | None], directions: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """The gradient at each handle, with the directions as they arrive there."""
    live = ((each, gradient) for each, gradient in zip(handles, gradients, strict=True) if each.name in directions)
    return [(gradient, each.enter(directions[each.name])) for each, gradient in live if gradient is not None]


def leaving(handles: Sequence[Handle], images: Sequence[Tensor | None]) -> list[tuple[str, Image]]:
    pairs = zip(handles, images, strict=True)
    return [(handle.name, partial(handle.leave, image)) for handle, image in pairs if image is not None]


class Implicit:
    """Two passes through the graph for each direction."""

    def __init__(self, outputs: Sequence[Tensor], handles: Sequence[Handle]) -> None:
        self._outputs, self._handles = outputs, handles
        self._targets = [handle.target for handle in handles]
        # The gradient is linear in the outputs' cotangents, so differentiating it by them gives the outputs' tangents.
        self._free = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        with first_order(outputs):
            self._gradients = differentiable_gradients(outputs, self._targets, self._free)

    def push(self, directions: Mapping[str, Tensor]) -> list[Tensor | None]:
        return pull_pairs(entering(self._handles, self._gradients, directions), self._free)

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[tuple[str, Image]]:
        return leaving(self._handles, pull_pairs(list(zip(self._outputs, cotangents, strict=True)), self._targets))


@dataclass(frozen=True)
class Formed:
    """One backward pass for each of a few logits, and then plain matrix products for all directions."""

    columns: list[dict[str, Tensor]]  # for each logit, each parameter's (B, elements) gradients

    @staticmethod
    def where_cheaper(logits: Tensor, routes: ExampleGradients, directions: int, room: int) -> "Formed | None":
        """That is where each weight is used at many positions, as in a convolution, and examples are not coupled."""
        if logits.ndim != 2 or (count := logits.shape[1]) >= directions:
            return None
        sites = survey(logits, routes.parameters).sites
        elements = logits.numel() * sum({site.name: site.parameter.numel() for site in sites}.values())
        forward = sum(map(_multiplications, sites))
        if count * forward + directions * elements > directions * forward or 8 * elements > room:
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
        parts = [[inner_products(each, column[name]) for name, each in flat.items()] for column in self.columns]
        return [torch.stack([torch.stack(part).sum(0) for part in parts], 2)]

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[tuple[str, Image]]:
        if (cotangent := cotangents[0]) is None:
            return []
        by_logit = cotangent.permute(2, 0, 1).contiguous()

        def image(name: str, total: Tensor, alpha: float) -> None:
            for weights, column in zip(by_logit.to(total.dtype), self.columns, strict=True):
                add_inner_products(total.view(len(total), -1), weights, column[name].T, alpha)

        return [(name, partial(image, name)) for name in self.columns[0]]


def _multiplications(site: Site) -> int:
    """Of a matrix product or a convolution, going forwards."""
    if site.use.inputs is None and not (site.node.name().startswith("Convolution") and site.parameter.ndim > 1):
        return 0
    shape = output_shape(site.node)
    return shape.numel() // shape[1] * site.parameter.numel()


def _product_handle(site: Site) -> Handle:
    inputs, transposed = site.use.inputs().detach(), bool(site.chain)  # type: ignore[misc]
    rows, width = inputs.shape

    def enter(directions: Tensor) -> Tensor:
        stacked = (directions if transposed else directions.mT).reshape(-1, width)
        return inner_products(inputs.to(stacked.dtype), stacked).view(rows, len(directions), -1).transpose(0, 1)

    def leave(images: Tensor, total: Tensor, alpha: float) -> None:
        stacked, columns = images.mT.reshape(-1, rows).to(total.dtype), inputs.T.to(total.dtype)
        if transposed:
            add_inner_products(total.view(-1, width), stacked, columns, alpha)
        else:
            total.add_(inner_products(stacked, columns).view(len(images), -1, width).mT, alpha=alpha)

    return Handle(site.name, GradientEdge(site.node, 0), enter, leave)
