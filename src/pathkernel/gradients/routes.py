"""Chooses, for each parameter, between the layer rules and the general route."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.gradients.factors import Dense, Gradient, combine
from pathkernel.gradients.general import jacobian_rows
from pathkernel.gradients.graph import Site, survey
from pathkernel.gradients.layers import Group


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums of gradients are never kept in half precision."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype))


@dataclass(frozen=True)
class Layerwise:
    """What one ordinary backward pass gives."""

    gradients: dict[str, Gradient]
    rest: list[str]  # parameters that the values depend on, and that need the general route
    totals: Sequence[Tensor | None]  # the ordinary gradients that were asked for


class ExampleGradients:
    """Per-example gradients with respect to ``parameters``. Keep one for a model: it remembers the model's routes.

    >>> model = torch.nn.Linear(3, 2)
    >>> gradients = ExampleGradients(dict(model.named_parameters()))(model(torch.ones(5, 3))[:, 0])
    >>> gradients["weight"].dense().shape
    torch.Size([5, 2, 3])
    """

    def __init__(self, parameters: Mapping[str, Tensor], *, fast: bool = True) -> None:
        self.parameters = parameters
        self._fast = fast
        self._strides: dict[Hashable, list[int | None]] = {}

    def __call__(self, values: Tensor, weights: Tensor | None = None) -> dict[str, Gradient]:
        """The gradient of ``(weights * values)[b].sum()`` for each b. Parameters that play no part are left out.

        The graph is kept, so it can serve several calls.
        """
        weights = torch.ones_like(values) if weights is None else weights
        found = self.layerwise(values, weights)
        if not found.rest:
            return found.gradients
        blocks = jacobian_rows(values, weights, [self.parameters[name] for name in found.rest])
        joined = [torch.cat(parts) for parts in zip(*blocks, strict=True)]
        rest = {name: Dense(rows.to(working_dtype(rows.dtype))) for name, rows in zip(found.rest, joined, strict=True)}
        return {**found.gradients, **rest}

    def layerwise(self, values: Tensor, weights: Tensor, totals: Sequence[Tensor] = ()) -> Layerwise:
        """The gradients that layer rules give and, from the same pass, the ordinary gradients of ``totals``."""
        found = survey(values, self.parameters)
        sites, rest = found.sites, found.uncovered
        if not self._fast:
            sites, rest = [], rest | {site.name for site in sites}
        deltas, ordinary = _output_gradients(values, weights, sites, totals)
        strides = self._strides.get(found.signature)
        if strides is None:
            strides, certain = _probe(values, weights, sites, deltas)
            if certain and found.signature is not None:
                self._strides[found.signature] = strides
        rest |= {site.name for site, stride in zip(sites, strides, strict=True) if stride is None}
        parts = defaultdict(list)
        with torch.no_grad():
            for site, delta, stride in zip(sites, deltas, strides, strict=True):
                if stride is not None and delta is not None and site.name not in rest:
                    group = _grouping(len(values), stride, working_dtype(site.parameter.dtype))
                    parts[site.name].append(site.gradient(delta, group))
        return Layerwise({name: combine(uses) for name, uses in parts.items()}, sorted(rest), ordinary)


def _output_gradients(
    values: Tensor, weights: Tensor, sites: Sequence[Site], totals: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor | None], Sequence[Tensor | None]]:
    wanted = [*(GradientEdge(site.node, 0) for site in sites), *totals]
    if not wanted or not values.requires_grad:
        return [None] * len(sites), [None] * len(totals)
    found = torch.autograd.grad(values, wanted, weights, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
    return found[: len(sites)], found[len(sites) :]


def _grouping(batch: int, stride: int, dtype: torch.dtype) -> Group:
    """Rows come in runs of ``stride`` that cycle through the examples, which covers batch-first and time-first."""

    def group(tensor: Tensor, leading: int) -> Tensor:
        rest = tensor.shape[leading:]
        rows = tensor.detach() if tensor.requires_grad else tensor
        if math.prod(tensor.shape[:leading]) != batch * stride:
            rows = rows.reshape(-1, batch, stride, *rest).transpose(0, 1)
        rows = rows.reshape(batch, -1, *rest)
        return rows.to(dtype) if rows.dtype != dtype and rows.is_floating_point() else rows

    return group


def _probe(
    values: Tensor, weights: Tensor, sites: Sequence[Site], deltas: Sequence[Tensor | None]
) -> tuple[list[int | None], bool]:
    """Each site's stride, or None where examples are coupled; and whether the finding holds for other batches.

    A second backward pass scales each example by its own power of two, which is exact in floating point. A row that
    belongs to one example comes back scaled by just that factor.
    """
    batch = len(values)
    if batch == 1:
        return [1] * len(sites), True
    codes = torch.randperm(batch, generator=torch.Generator().manual_seed(batch)) % 14
    scales = ((-1.0) ** codes * 2.0 ** (codes // 2 - 3)).to(weights)
    scaled, _ = _output_gradients(values, weights * scales.view(-1, *(1,) * (values.ndim - 1)), sites)
    strides: list[int | None] = []
    certain = True
    for site, delta, echo in zip(sites, deltas, scaled, strict=True):
        fits = [1] if delta is None or echo is None else _fitting_strides(delta, echo, scales, site.use.rows)
        strides.append(fits[0] if fits else None)
        if fits:  # rows of zeros fit anything, so they prove nothing about the next batch
            certain &= len(fits) == 1 and delta is not None and _is_live(delta, batch)
    return strides, certain


def _fitting_strides(delta: Tensor, echo: Tensor, scales: Tensor, rows: int) -> list[int]:
    each, left_over = divmod(rows, len(scales))
    if left_over or not each:
        return []
    mix = torch.rand(delta.numel() // rows, generator=torch.Generator().manual_seed(0)).to(delta.device) + 0.5
    dtype = working_dtype(delta.dtype)
    before, after = (part.reshape(rows, -1).to(dtype) @ mix.to(dtype) for part in (delta, echo))
    tolerance = 100 * torch.finfo(dtype).eps * after.abs().max()

    def fits(stride: int) -> bool:
        shape = (-1, len(scales), stride)
        return bool((after.view(shape) - before.view(shape) * scales[:, None]).abs().max() <= tolerance)

    return [stride for stride in range(each, 0, -1) if each % stride == 0 and fits(stride)]


def _is_live(delta: Tensor, batch: int) -> bool:
    return int(delta.reshape(batch, -1).ne(0).any(1).sum()) > 1
