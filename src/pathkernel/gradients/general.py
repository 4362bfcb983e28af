"""The general route of docs/method.md, "Two routes": it asks nothing of a graph but that it can be differentiated."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.core.memory import CORE_CACHE, how_many
from pathkernel.core.torch_private import MissingInTorch, operation, output_shape
from pathkernel.gradients.graph import nodes_behind
from pathkernel.gradients.ownership import per_example
from pathkernel.gradients.tangents import first_order

Inputs = Sequence[Tensor | GradientEdge]

_BATCHED_PASSES = 16  # backward passes that run at once; each needs its own copy of the activations' gradients


def pull_back(
    outputs: Sequence[Tensor | None], inputs: Inputs, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A backward pass for each of the K rows of ``cotangents``: ``(K, *shape)`` for each input that plays a part.

    An output that is None or constant, or that has no cotangents, is left out.
    """
    roots, stacks = [], []
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output is not None and cotangent is not None and output.requires_grad:
            roots.append(output)
            stacks.append(cotangent.to(output.dtype))
    if not roots:
        return [None] * len(inputs)

    def backward(cotangents: Sequence[Tensor], *, batched: bool) -> list[Any]:
        found = torch.autograd.grad(roots, inputs, cotangents, True, allow_unused=True, is_grads_batched=batched)  # type: ignore[arg-type]
        return [None if each is None else each.to_dense() for each in found]

    if len(stacks[0]) == 1:
        found = backward([stack[0] for stack in stacks], batched=False)
        return [None if each is None else each[None] for each in found]
    try:
        return backward(stacks, batched=True)
    except RuntimeError:  # some backward functions cannot be batched
        passes = [backward(rows, batched=False) for rows in zip(*stacks, strict=True)]
        return [None if rows[0] is None else torch.stack(rows) for rows in zip(*passes, strict=True)]


def differentiable_gradients(
    outputs: Sequence[Tensor], inputs: Inputs, weights: Sequence[Tensor]
) -> list[Tensor | None]:
    return list(torch.autograd.grad(outputs, inputs, weights, create_graph=True, allow_unused=True))  # type: ignore[arg-type]


def or_zeros(found: Tensor | None, like: Tensor, count: int) -> Tensor:
    """``count`` gradients of a tensor that may have played no part."""
    return like.new_zeros(count, *like.shape) if found is None else found


def example_scales(values: Tensor, weights: Tensor) -> Tensor:
    """A factor of one for each example. A gradient's derivative by it is that example's share of the gradient."""
    return per_example(weights.new_ones(values.shape[:1]), values).requires_grad_()


def jacobian_rows(values: Tensor, weights: Tensor, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The gradients of ``(weights * values)[b].sum()`` for each b, a few rows at a time."""
    identity = torch.eye(len(values), dtype=weights.dtype, device=weights.device)
    for rows in identity.split(_passes_at_once(values)):
        found = pull_back([values], inputs, [per_example(rows, values) * weights])
        yield [or_zeros(each, like, len(rows)) for each, like in zip(found, inputs, strict=True)]


class Products:
    """``directions[q] · ∇(weights * values)[b].sum()``, as ``(Q, B)``. ``directions`` has ``(Q, *shape)`` per input.

    Keep one for a model. Checking the second derivative waits for the device, so it is done once for each set of
    operations, and again after each ``recheck``.
    """

    def __init__(self) -> None:
        self._checked: set[frozenset[str]] = set()

    def recheck(self) -> None:
        self._checked.clear()

    def __call__(
        self, values: Tensor, weights: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor]
    ) -> Tensor:
        if len(directions[0]) < len(values):
            operations = frozenset(map(operation, nodes_behind([values])))
            found = _by_double_backward(values, weights, inputs, directions, check=operations not in self._checked)
            if found is not None:
                self._checked.add(operations)
                return found
        return torch.cat([_contract(directions, rows) for rows in jacobian_rows(values, weights, inputs)], 1)


def _by_double_backward(
    values: Tensor, weights: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor], *, check: bool
) -> Tensor | None:
    """One pass for each direction instead of each example. None if the graph has no second derivative."""
    scales, parts = example_scales(values, weights), []
    try:
        with torch.enable_grad(), first_order([values]):
            totals = torch.autograd.grad(values, inputs, scales * weights, create_graph=True, materialize_grads=True)
        size = _passes_at_once(values)
        for group in zip(*(each.split(size) for each in directions), strict=True):
            (part,) = pull_back(totals, [scales], group)
            parts.append(or_zeros(part, scales, len(group[0])))
    except RuntimeError:
        return None
    found = torch.cat(parts).flatten(1).to(directions[0].dtype)
    if check and not adds_up(found, directions, totals):
        return None
    return found


def adds_up(scores: Tensor, directions: Sequence[Tensor], totals: Sequence[Tensor], eps: float = 0.0) -> bool:
    """Whether ``(Q, B)`` scores sum to the products with the whole gradient.

    A custom function that cannot be differentiated twice cuts the graph without an error, and this shows it.
    """
    gradients = [total.detach().to_dense()[None] for total in totals]
    expected = _contract(directions, gradients)[:, 0]
    sizes = _contract([each.abs() for each in directions], [each.abs() for each in gradients])[:, 0]
    precision = max(eps, torch.finfo(scores.dtype).eps)
    tolerance = precision**0.5 * (scores.abs().sum(1) + sizes)
    return not ((scores.sum(1) - expected).abs() > tolerance).any()


def _passes_at_once(values: Tensor) -> int:
    """On a CPU, batched passes are slower than single ones once they outgrow the cache."""
    if not values.is_cpu:
        return _BATCHED_PASSES
    try:
        sizes = [output_shape(node).numel() for node in nodes_behind([values]) if node.next_functions]
    except MissingInTorch:
        return 1
    return how_many(4 * max(sizes, default=1), CORE_CACHE, _BATCHED_PASSES)


def _contract(directions: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    products = []
    for direction, gradient in zip(directions, gradients, strict=True):
        rows = gradient.reshape(len(gradient), -1).to(direction.dtype)
        products.append(direction.reshape(len(direction), -1) @ rows.T)
    return torch.stack(products).sum(0)
