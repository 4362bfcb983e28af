"""Turns a loss that is one number into one loss for each example, by seeing how it was reduced.

The number is ``Σ_k c_k · sum(elements_k) / count_k``, for reductions k such as ``F.cross_entropy`` or ``.mean()``.
Autograd gives the factors ``c_k``, so any arithmetic may follow the reductions.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch, batch_size, leaves
from pathkernel.core.errors import RecordingError
from pathkernel.core.layout import matrices, rows_of
from pathkernel.core.lineage import Lineage, Node
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.owners import Owners
from pathkernel.core.terms import Expression, Term


@dataclass(frozen=True)
class Split:
    """A reduced loss as training sees it. But for any penalty, its gradient is that of ``weights(1) · losses``."""

    losses: Tensor  # (B,) or (B, tokens)
    slope: Tensor
    count: Tensor | int
    is_plain: bool  # whether torch's backward pass through the reduction does just that arithmetic

    def weights(self, upstream: Tensor) -> Tensor:
        """The weight of each loss, where the reduced loss has the weight ``upstream``."""
        weight = upstream.reshape(()).to(self.losses.dtype) * self.slope / self.count
        return weight.expand(self.losses.shape).contiguous()

    def rounds_alike(self, upstream: Tensor) -> bool:
        """Whether ``weights`` give the reduced loss's gradient to the last bit."""
        return self.is_plain and any(abs(math.frexp(float(factor))[0]) == 0.5 for factor in (self.slope, upstream))


def unreduced(loss: Loss, *, time_first: bool = False, is_reduced: bool | None = None) -> Loss:
    """A loss that returns what ``loss`` does, but with one loss for each example where that has one number.

    An example's loss is what ``loss`` gives for it alone, summed over tokens. A division that follows a sum counts
    as part of the reduction, and terms that depend on no example are left out. ``is_reduced`` is found out from
    the first call, unless it is given.

    >>> import torch.nn.functional as F
    >>> model, batch = nn.Linear(2, 3), (torch.randn(5, 2), torch.tensor([0, 1, 2, 1, 0]))
    >>> losses = unreduced(lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))(model, batch)
    >>> torch.equal(losses, F.cross_entropy(model(batch[0]), batch[1], reduction="none"))
    True
    """

    def per_example(model: Any, batch: Batch) -> Any:
        nonlocal is_reduced
        if is_reduced is False:
            return loss(model, batch)
        wanted, size = torch.is_grad_enabled(), _size_of(batch, time_first)
        with torch.enable_grad():
            traced = trace(loss, model, batch)
            is_reduced = is_reduced or traced.root is not None
            if traced.root is None:
                return traced.result
            if traced.expression.is_linear:
                losses = traced.alone(size, time_first=time_first)
            else:  # such as a root or a ratio of sums
                examples = (rows_of(batch, slice(row, row + 1), size, time_first) for row in range(size))
                losses = torch.stack([losses_of(loss(model, example)) for example in examples])
        return with_losses(traced.result, losses if wanted else losses.detach())

    return per_example


def with_losses(result: Any, losses: Tensor) -> Any:
    """What a loss returned, with other losses before its outputs."""
    return (losses, *result[1:]) if isinstance(result, tuple | list) else losses


def is_one_number(losses: Any) -> bool:
    return isinstance(losses, Tensor) and losses.ndim == 0


def trace(loss: Loss, model: Any, batch: Batch) -> "Traced":
    """Calls the loss, and notes how it arrives at its result."""
    frozen = isinstance(model, nn.Module) and not any(parameter.requires_grad for parameter in model.parameters())
    with Lineage(batch, frozen=frozen) as lineage:
        result = loss(model, batch)
    total = losses_of(result)
    return Traced(result, lineage.node_of(total) if is_one_number(total) else None)


@dataclass(frozen=True)
class Traced:
    result: Any  # what the loss returned, untouched
    root: Node | None  # how that was made, if it is one number

    @cached_property
    def expression(self) -> Expression:
        assert self.root is not None
        return Expression.of(self.root)

    def split(self, size: int, *, time_first: bool) -> Split:
        """The examples' losses count the main term's elements once, and the others in proportion."""
        owners = Owners(size, time_first)
        terms = [(Term.of(node, owners, size), self._factors[node]) for node in self._reductions]
        main, main_factor = next((pair for pair in terms if pair[0].has_classes), terms[0])
        slope = main_factor.to(main.losses.dtype)
        if self.expression.is_linear:  # a score that is maximised becomes a loss
            slope = slope.abs()
        per_token = _are_per_token([term for term, _ in terms])
        parts = []
        for term, factor in terms:
            ratio = (factor / slope).nan_to_num(1.0 if term is main else 0.0)
            if term is not main:
                ratio = ratio * main.count / term.count
            parts.append((term.losses if per_token else term.losses.sum(1)) * ratio.to(main.losses.dtype))
        is_plain = main.is_plain and len(terms) == 1 and not self.expression.penalties and self.expression.is_linear
        return Split(sum(parts[1:], parts[0]), slope, main.count, is_plain)

    def penalty(self) -> Tensor:
        """Zero, with the gradient of the terms that depend on no example."""
        total = losses_of(self.result)
        terms = []
        for node in self.expression.penalties:
            if node in self._factors and node.value is not None:
                terms.append((self._factors[node] * node.value).sum())
        penalty = sum(terms[1:], terms[0]).to(total.dtype) if terms else 0 * total
        return penalty - penalty.detach()

    def alone(self, size: int, *, time_first: bool) -> Tensor:
        """What a linear expression would be for each example alone, times its number of tokens."""
        owners = Owners(size, time_first)
        terms = {node: Term.of(node, owners, size, class_weights=False) for node in self._reductions}
        factors = self._without_divisions(terms)
        if _are_per_token(list(terms.values())):
            parts = [term.losses * factors[node] for node, term in terms.items()]
            return sum(parts[1:], parts[0])
        tokens = torch.ones(())
        for term in terms.values():
            if term.has_classes and term.is_mean:
                tokens = torch.maximum(tokens.to(term.counts), term.counts)
        parts = []
        for node, term in terms.items():
            divisor = term.counts.clamp(min=torch.finfo(term.counts.dtype).tiny) if term.is_mean else 1
            scale = torch.where(term.counts > 0, tokens.to(term.counts) / divisor, 0)
            parts.append(term.losses.sum(1) * (factors[node] * scale))
        return sum(parts[1:], parts[0])

    def _without_divisions(self, terms: dict[Node, Term]) -> dict[Node, Tensor]:
        """The factors, but for what sums are divided by: counts from the batch, and a number common to all."""
        factors = {node: self._factors[node].to(term.losses.dtype) for node, term in terms.items()}
        sums = [node for node, term in terms.items() if not term.is_mean]
        numbers = []
        for node in sums:
            counts = [each for each in self.expression.divisors[node] if isinstance(each, Tensor)]
            factors[node] = factors[node] * math.prod(count.abs().mean(dtype=factors[node].dtype) for count in counts)
            number = math.prod(abs(each) for each in self.expression.divisors[node] if not isinstance(each, Tensor))
            numbers.append(None if counts else number)
        common = min((number for number in numbers if number is not None), default=1)
        for node, number in zip(sums, numbers, strict=True):
            factors[node] = factors[node] * (1 if number is None else common)
        return factors

    @cached_property
    def _reductions(self) -> list[Node]:
        reductions = [node for node in self.expression.reductions if node in self._factors]
        if len(reductions) > 1:  # a term may be switched off, as during a warm-up
            reductions = [node for node in reductions if self._factors[node] != 0] or reductions
        if not reductions:
            raise RecordingError(
                "The loss is one number that has no gradient from the batch. Compute it from the model and the batch "
                "that it is given. A loss without examples, such as a generator's, is passed as `regularizer=`."
            )
        return reductions

    @cached_property
    def _factors(self) -> dict[Node, Tensor]:
        """The derivative of the result with respect to each of its terms."""
        nodes = [*self.expression.reductions, *self.expression.penalties]
        if not nodes:
            return {}
        edges: Any = [node.edge for node in nodes]
        found = torch.autograd.grad(losses_of(self.result), edges, retain_graph=True, allow_unused=True)
        return {node: factor for node, factor in zip(nodes, found, strict=True) if factor is not None}


def _are_per_token(terms: list[Term]) -> bool:
    shape = terms[0].losses.shape
    return shape[1] > 1 and all(term.has_classes and term.losses.shape == shape for term in terms)


def _size_of(batch: Batch, time_first: bool) -> int:
    if time_first and matrices(batch):
        return max(matrices(batch), key=Tensor.numel).shape[1]
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    if tensors and all(len(tensors[0]) in tensor.shape[: 1 + (tensor.ndim == 3)] for tensor in tensors):
        return len(tensors[0])  # recurrent states may outnumber the other tensors
    return batch_size(batch) or 1
