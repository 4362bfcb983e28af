"""Which example owns each row of a layer's output."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.gradients.factors import working_dtype
from pathkernel.gradients.graph import Site, Survey
from pathkernel.gradients.layers import Group, output_shape

Strides = list[int | None]
"""For each site, the length of the runs of rows that cycle through the examples. None where examples are coupled."""
_Shape = tuple[int, ...]  # the number of examples, then each site's rows
_WITNESSES = 3


class Ownership:
    """Remembers what probing found, since a probe costs a second backward pass and waits for the device."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Strides] = {}
        self._alike: dict[Hashable, dict[_Shape, Strides]] = defaultdict(dict)

    def strides(self, values: Tensor, weights: Tensor, graph: Survey, deltas: Sequence[Tensor | None]) -> Strides:
        shape = len(values), *(site.use.rows for site in graph.sites)
        if shape[0] == 1:
            return [1] * len(graph.sites)
        if graph.signature is None:
            return _probe(values, weights, graph.sites, deltas)[0]
        if (strides := self._found.get((graph.signature, values.shape, shape))) is not None:
            return strides
        # An axis of length one could be anywhere, so it shows nothing about longer ones.
        short = tuple(tuple(size == 1 for size in output_shape(node)) for node in graph.nodes)
        alike = self._alike[graph.signature, short]
        if (strides := _by_analogy(alike, shape)) is None:
            strides, certain = _probe(values, weights, graph.sites, deltas)
            if not certain:
                return strides
            alike[shape] = strides
        self._found[graph.signature, values.shape, shape] = strides
        return strides


def _by_analogy(known: dict[_Shape, Strides], shape: _Shape) -> Strides | None:
    """For dynamic padding: a site that was batch-first, time-first or coupled at several other sizes still is."""
    if len(known) < _WITNESSES:
        return None
    strides: Strides = []
    for site, rows in enumerate(shape[1:]):
        each, left_over = divmod(rows, shape[0])
        seen = [(other[site + 1] // other[0], found[site]) for other, found in known.items()]
        ways: list[tuple[int | None, bool]] = [(None, all(stride is None for _, stride in seen))]
        if each and not left_over:
            ways += [(each, all(stride == all_ for all_, stride in seen)), (1, all(stride == 1 for _, stride in seen))]
        if len(fitting := {stride for stride, fits in ways if fits}) != 1:
            return None
        strides += fitting
    return strides


def output_gradients(
    values: Tensor, weights: Tensor, sites: Sequence[Site], totals: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor | None], Sequence[Tensor | None]]:
    wanted = [*(GradientEdge(site.node, 0) for site in sites), *totals]
    if not wanted or not values.requires_grad:
        return [None] * len(sites), [None] * len(totals)
    found = torch.autograd.grad(values, wanted, weights, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
    return found[: len(sites)], found[len(sites) :]


def grouping(batch: int, stride: int, dtype: torch.dtype, live: Collection[int]) -> Group:
    """Rows come in runs of ``stride`` that cycle through the examples, which covers batch-first and time-first.

    What lies in the storage at one of the ``live`` addresses is copied, since weights move on.
    """

    def group(tensor: Tensor, leading: int) -> Tensor:
        rest = tensor.shape[leading:]
        rows = tensor.detach() if tensor.requires_grad else tensor
        rows = rows.clone() if rows.untyped_storage().data_ptr() in live else rows
        if math.prod(tensor.shape[:leading]) != batch * stride:
            rows = rows.reshape(-1, batch, stride, *rest).transpose(0, 1)
        rows = rows.reshape(batch, -1, *rest)
        return rows.to(dtype) if rows.dtype != dtype and rows.is_floating_point() else rows

    return group


def _probe(
    values: Tensor, weights: Tensor, sites: Sequence[Site], deltas: Sequence[Tensor | None]
) -> tuple[Strides, bool]:
    """Each site's stride, or None where examples are coupled; and whether the finding holds for other batches.

    A second backward pass scales each example by its own power of two, which is exact in floating point. A row that
    belongs to one example comes back scaled by just that factor.
    """
    batch = len(values)
    codes = torch.randperm(batch, generator=torch.Generator().manual_seed(batch)) % 14
    scales = ((-1.0) ** codes * 2.0 ** (codes // 2 - 3)).to(weights)
    scaled, _ = output_gradients(values, weights * scales.view(-1, *(1,) * (values.ndim - 1)), sites)
    strides: Strides = []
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
