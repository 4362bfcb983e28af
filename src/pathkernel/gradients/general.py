"""The general route: it asks nothing of a graph but that it can be differentiated."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.gradients.graph import nodes_behind
from pathkernel.gradients.layers import output_shape
from pathkernel.gradients.tangents import first_order

_CACHED_ELEMENTS = 2**19
_BATCHED_PASSES = 16  # backward passes that run at once; each needs its own copy of the activations' gradients


def pull_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor | GradientEdge], cotangents: Sequence[Tensor]
) -> list[Tensor | None]:
    """A backward pass for each of the K rows of ``cotangents``: ``(K, *shape)`` for each input that plays a part."""
    count = len(cotangents[0])
    live = [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if output.requires_grad]
    if not live:
        return [None] * len(inputs)

    def passes(rows: slice | int) -> list[Tensor | None]:
        batched = isinstance(rows, slice)
        roots, picked = [output for output, _ in live], [each[rows].to(output.dtype) for output, each in live]
        found = torch.autograd.grad(roots, inputs, picked, True, allow_unused=True, is_grads_batched=batched)  # type: ignore[arg-type]
        return [each if each is None else each.to_dense() if batched else each.to_dense()[None] for each in found]

    if count == 1:
        return passes(0)
    try:
        return passes(slice(None))
    except RuntimeError:  # some backward functions cannot be batched
        return [None if rows[0] is None else torch.cat(rows) for rows in zip(*map(passes, range(count)), strict=True)]


def pull_pairs(
    pairs: Sequence[tuple[Tensor | None, Tensor | None]], inputs: Sequence[Tensor | GradientEdge]
) -> list[Tensor | None]:
    """``pull_back`` for the pairs of an output and its cotangents that have both."""
    live = [(output, cotangent) for output, cotangent in pairs if output is not None and cotangent is not None]
    return pull_back([pair[0] for pair in live], inputs, [pair[1] for pair in live]) if live else [None] * len(inputs)


def differentiable_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor | GradientEdge], weights: Sequence[Tensor]
) -> list[Tensor | None]:
    return list(torch.autograd.grad(outputs, inputs, weights, create_graph=True, allow_unused=True))  # type: ignore[arg-type]


def or_zeros(found: Sequence[Tensor | None], inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    pairs = zip(found, inputs, strict=True)
    return [like.new_zeros(count, *like.shape) if each is None else each for each, like in pairs]


def jacobian_rows(values: Tensor, weights: Tensor, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The gradients of ``(weights * values)[b].sum()`` for each b, a few rows at a time."""
    for rows in torch.eye(len(values), dtype=weights.dtype, device=weights.device).split(_passes_at_once(values)):
        cotangents = rows.view(*rows.shape, *(1,) * (values.ndim - 1)) * weights
        yield or_zeros(pull_back([values], inputs, [cotangents]), inputs, len(rows))


class Products:
    """``directions[q] · ∇(weights * values)[b].sum()``, as ``(Q, B)``. ``directions`` has ``(Q, *shape)`` per input.

    Keep one for a model. Checking the second derivative waits for the device, so it is done once for each set of
    operations, and again after each ``doubt``.
    """

    def __init__(self) -> None:
        self._trusted: set[frozenset[str]] = set()

    def doubt(self) -> None:
        self._trusted.clear()

    def __call__(
        self, values: Tensor, weights: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor]
    ) -> Tensor:
        if len(directions[0]) < len(values):
            operations = frozenset(node.name() for node in nodes_behind([values]))
            found = _by_double_backward(values, weights, inputs, directions, check=operations not in self._trusted)
            if found is not None:
                self._trusted.add(operations)
                return found
        return torch.cat([_contract(directions, rows) for rows in jacobian_rows(values, weights, inputs)], 1)


def _by_double_backward(
    values: Tensor, weights: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor], *, check: bool
) -> Tensor | None:
    """One pass for each direction instead of each example. None if the graph has no second derivative."""
    scales = weights.new_ones(len(values), *(1,) * (values.ndim - 1), requires_grad=True)
    try:
        with torch.enable_grad(), first_order([values]):
            totals = torch.autograd.grad(values, inputs, scales * weights, create_graph=True, materialize_grads=True)
        size = _passes_at_once(values)
        groups = zip(*(each.split(size) for each in directions), strict=True)
        parts = [or_zeros(pull_back(totals, [scales], group), [scales], len(group[0]))[0] for group in groups]
    except RuntimeError:
        return None
    found = torch.cat(parts).flatten(1).to(directions[0].dtype)
    return found if not check or adds_up(found, directions, totals) else None


def adds_up(scores: Tensor, directions: Sequence[Tensor], totals: Sequence[Tensor], eps: float = 0.0) -> bool:
    """Whether ``(Q, B)`` scores sum to the products with the whole gradient.

    A custom function that cannot be differentiated twice cuts the graph without an error, and this shows it.
    """
    gradients = [total.detach().to_dense()[None] for total in totals]
    sizes = _contract([each.abs() for each in directions], [each.abs() for each in gradients])[:, 0]
    tolerance = max(eps, torch.finfo(scores.dtype).eps) ** 0.5 * (scores.abs().sum(1) + sizes)
    return not ((scores.sum(1) - _contract(directions, gradients)[:, 0]).abs() > tolerance).any()


def _passes_at_once(values: Tensor) -> int:
    """On a CPU, batched passes are slower than single ones once they outgrow the cache."""
    if not values.is_cpu:
        return _BATCHED_PASSES
    largest = max((output_shape(node).numel() for node in nodes_behind([values]) if node.next_functions), default=1)
    return max(1, min(_BATCHED_PASSES, _CACHED_ELEMENTS // max(1, largest)))


def _contract(directions: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    pairs = zip(directions, gradients, strict=True)
    return torch.stack([u.reshape(len(u), -1) @ g.reshape(len(g), -1).T.to(u.dtype) for u, g in pairs]).sum(0)
