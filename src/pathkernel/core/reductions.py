"""Turns a loss that is one number into one loss for each example, by seeing how it was reduced.

The number is ``Σ_k c_k · sum(elements_k) / count_k``, for reductions k such as ``F.cross_entropy`` or ``.mean()``.
Autograd gives the factors ``c_k``, so any arithmetic may follow the reductions. An example's loss is the sum of its
elements, scaled so that those of the first term count once. It therefore does not depend on the size of the batch.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathkernel.core.batches import Batch, batch_size, to_device
from pathkernel.core.errors import RecordingError
from pathkernel.core.layout import matrices
from pathkernel.core.lineage import Lineage, Node
from pathkernel.core.losses import Loss, losses_of
from pathkernel.core.owners import Owners

_PER_TOKEN = (F.cross_entropy, F.nll_loss)
_PER_EXAMPLE = 'Return one loss for each example (reduction="none"), and reduce in the loop: rec.loss(batch).mean().'


@dataclass(frozen=True)
class Split:
    """A reduced loss, whose gradient is that of ``(slope / count * losses).sum()``."""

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
        return self.is_plain and any(math.frexp(float(factor))[0] == 0.5 for factor in (self.slope, upstream))


@dataclass(frozen=True)
class _Term:
    losses: Tensor  # (B, elements of each), or (B, 1) where those differ in number
    count: Tensor | int
    per_token: bool
    is_plain: bool


def unreduced(loss: Loss, *, time_first: bool = False, is_reduced: bool | None = None) -> Loss:
    """A loss that returns what ``loss`` does, but with one loss for each example where that has one number.

    Terms that depend on no example, such as a penalty on the weights, are left out. ``is_reduced`` is found out
    from the first call, unless it is given.

    >>> model, batch = nn.Linear(2, 3), (torch.randn(5, 2), torch.tensor([0, 1, 2, 1, 0]))
    >>> losses = unreduced(lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))(model, batch)
    >>> torch.equal(losses, F.cross_entropy(model(batch[0]), batch[1], reduction="none"))
    True
    """

    def per_example(model: Any, batch: Batch) -> Any:
        nonlocal is_reduced
        if is_reduced is False:
            return loss(model, batch)
        wanted = torch.is_grad_enabled()
        with torch.enable_grad():
            result, split = call_and_split(loss, model, batch, _size_of(batch, time_first), time_first=time_first)
        is_reduced = is_reduced or split is not None
        if split is None:
            return result
        return with_losses(result, split.losses if wanted else split.losses.detach())

    return per_example


def with_losses(result: Any, losses: Tensor) -> Any:
    """What a loss returned, with other losses before its outputs."""
    return (losses, *result[1:]) if isinstance(result, tuple | list) else losses


def is_one_number(losses: Any) -> bool:
    return isinstance(losses, Tensor) and losses.ndim == 0


def call_and_split(
    loss: Loss, model: Any, batch: Batch, size: int, *, time_first: bool = False, penalties: bool = False
) -> tuple[Any, Split | None]:
    """What the loss returns, untouched, and its split if that is one number."""
    traced = trace(loss, model, batch)
    if traced.root is None:
        return traced.result, None
    return traced.result, traced.split(size, time_first=time_first, penalties=penalties)


def trace(loss: Loss, model: Any, batch: Batch) -> "Traced":
    """Calls the loss, and notes how it arrives at its result."""
    frozen = isinstance(model, nn.Module) and not any(parameter.requires_grad for parameter in model.parameters())
    with Lineage(batch, frozen=frozen) as lineage:
        result = loss(model, batch)
    total = losses_of(result)
    return Traced(result, lineage.node_of(total) if is_one_number(total) else None)


@dataclass(frozen=True)
class Traced:
    result: Any
    root: Node | None  # how the result was made, if it is one number

    def split(self, size: int, *, time_first: bool, penalties: bool) -> Split:
        """With ``penalties``, the gradient of the terms that depend on no example is shared evenly among the losses."""
        assert self.root is not None
        reductions, shared = _terms_of(self.root)
        factors = self._factors([*reductions, *shared]) if reductions else {}
        reductions = [node for node in reductions if node in factors]
        if len(reductions) > 1:  # a term may be switched off, as during a warm-up
            reductions = [node for node in reductions if factors[node] != 0] or reductions
        if not reductions:
            raise RecordingError(
                "The loss is one number that has no gradient from the batch. Compute it from the model and the batch "
                "that it is given. A loss without examples, such as a generator's, is passed as `regularizer=`."
            )
        owners = Owners(size, time_first)
        split = _combined([_term(node, owners, size) for node in reductions], [factors[node] for node in reductions])
        shared = [node for node in shared if penalties and node in factors]
        if not shared:
            return split
        penalty = sum((factors[node] * node.value).sum() for node in shared)
        share = (penalty - penalty.detach()) * split.count / (split.slope * split.losses.numel())
        return Split(split.losses + share, split.slope, split.count, is_plain=False)

    def _factors(self, nodes: list[Node]) -> dict[Node, Tensor]:
        """The derivative of the result with respect to each of its terms."""
        edges: Any = [node.edge for node in nodes]
        found = torch.autograd.grad(losses_of(self.result), edges, retain_graph=True, allow_unused=True)
        return {node: factor for node, factor in zip(nodes, found, strict=True) if factor is not None}


def _size_of(batch: Batch, time_first: bool) -> int:
    if time_first and matrices(batch):
        return max(matrices(batch), key=Tensor.numel).shape[1]
    return batch_size(batch) or 1


def _terms_of(root: Node) -> tuple[list[Node], list[Node]]:
    """The reductions over the batch that the number is made of, in order, and the parts that are of no example."""
    reductions, shared = [], []
    waiting, seen = [root], {root}
    while waiting:
        node = waiting.pop()
        if not node.differentiable:
            continue
        if node.edge is not None:
            (reductions if node.is_reduction else shared).append(node)
            continue
        parents = [parent for parent in node.parents if parent.differentiable]
        if not parents or not node.from_batch or any(parent.has_rows for parent in parents):
            raise RecordingError(
                f"The loss is reduced to one number by {node.name}, so the examples' parts of it are unknown. Reduce "
                f"with .mean(), .sum() or one of torch's losses. Or: {_PER_EXAMPLE}"
            )
        waiting += [parent for parent in reversed(parents) if parent not in seen]
        seen.update(parents)
    return reductions, shared


def _term(node: Node, owners: Owners, size: int) -> _Term:
    elements, count, is_plain = _elements(node)
    is_fused = "reduction" in node.call.kwargs  # type: ignore[union-attr]
    source = Node("elements", elements.shape, node.parents, has_rows=True) if is_fused else node.parents[0]
    if is_fused and not elements.ndim:  # the loss of one example, without an axis for the batch
        source = next(parent for parent in node.parents if parent.has_rows)
    found = owners.of(source) if elements.numel() else torch.zeros_like(elements, dtype=torch.int32, device="cpu")
    if found is None or (not elements.ndim and found.numel() > 1):
        raise RecordingError(
            f"The loss applies {node.name} to a tensor of shape {tuple(elements.shape)}, whose values cannot be traced "
            f"to single ones of the {size} examples. {_PER_EXAMPLE}"
        )
    wide = elements.to(torch.promote_types(elements.dtype, torch.float32))
    losses = _by_example(wide, found.reshape(()) if not elements.ndim else found, size)
    per_token = node.call.function in _PER_TOKEN and losses.shape[1] > 1  # type: ignore[union-attr]
    return _Term(losses, count, per_token, is_plain and wide is elements)


def _elements(node: Node) -> tuple[Tensor, Tensor | int, bool]:
    """What a reduction adds up, what it divides by, and whether that is all that it does."""
    call = node.call
    assert call is not None
    first = call.args[0] if call.args else call.kwargs["input"]
    if "reduction" not in call.kwargs:
        return first, max(1, first.numel()) if node.name == "mean" else 1, True
    legacy = {key: None for key in ("size_average", "reduce") if key in call.kwargs}
    with torch.autocast(first.device.type, call.autocast, enabled=call.autocast is not None):
        elements = call.function(*call.args, **(call.kwargs | legacy | {"reduction": "none"}))
    weight = call.kwargs.get("weight")
    has_classes = call.function in _PER_TOKEN and not call.args[1].is_floating_point()
    is_plain = has_classes and weight is None and not call.kwargs.get("label_smoothing")
    reduction = "sum" if call.kwargs.get("size_average") is False else call.kwargs["reduction"]
    if reduction == "sum":
        return elements, 1, is_plain
    if reduction == "batchmean":
        return elements, len(first), False
    if has_classes:
        targets = call.args[1]
        counted = targets != call.kwargs.get("ignore_index", -100)
        count = counted.sum() if weight is None else (weight[targets * counted] * counted).sum()
        return elements, count, is_plain
    if weight is not None and call.function in (F.mse_loss, F.l1_loss):
        return elements, weight.sum(), False
    return elements, elements.numel(), False


def _by_example(elements: Tensor, owners: Tensor, size: int) -> Tensor:
    """A row for each example. It is a view of the elements where all examples have as many, in a regular order."""
    if size == 1:
        return elements.reshape(1, -1)
    numbers = torch.arange(size, dtype=owners.dtype)
    varying = [axis for axis, length in enumerate(owners.shape) if length != 1]
    if len(varying) == 1 and owners.numel() % size == 0 and owners.numel():
        moved, flat = elements.movedim(varying[0], 0), owners.reshape(-1)
        if bool((flat.view(size, -1) == numbers[:, None]).all()):
            return moved.reshape(size, -1)
        if bool((flat.view(-1, size) == numbers).all()):
            return moved.unflatten(0, (-1, size)).transpose(0, 1).reshape(size, -1)
    constant = [axis for axis in range(owners.ndim) if axis not in varying]
    sums = elements.sum(constant) if constant else elements
    rows = to_device(owners.reshape(-1).long(), elements.device)
    return elements.new_zeros(size).index_add(0, rows, sums.reshape(-1))[:, None]


def _combined(terms: list[_Term], factors: list[Tensor]) -> Split:
    first = terms[0]
    slope = factors[0].abs().to(first.losses.dtype)
    per_token = all(term.per_token and term.losses.shape == first.losses.shape for term in terms)
    parts = []
    for term, factor in zip(terms, factors, strict=True):
        losses = term.losses if per_token else term.losses.sum(1)
        if term is first:
            parts.append(losses * torch.where(factor < 0, -1.0, 1.0).to(losses.dtype))
        else:
            parts.append(losses * ((factor / term.count) / (slope / first.count)).nan_to_num(0.0))
    return Split(sum(parts[1:], parts[0]), slope, first.count, first.is_plain and len(terms) == 1)
