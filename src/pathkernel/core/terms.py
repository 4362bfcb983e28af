"""Takes a loss that is one number apart into its terms: reductions over the batch, and penalties without examples."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.batches import to_device
from pathkernel.core.errors import RecordingError
from pathkernel.core.lineage import DIVISIONS, Node, Operation
from pathkernel.core.owners import Owners

PER_EXAMPLE = 'Return one loss for each example (reduction="none"), and reduce in the loop: rec.loss(batch).mean().'
_PRODUCTS = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}
_LINEAR = {
    *("add", "add_", "sub", "sub_", "rsub", "neg", "neg_", "sum", "mean", "stack", "cat"),
    *("__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__", "__neg__", "__getitem__"),
    *("to", "float", "double", "type", "type_as", "clone", "contiguous", "view", "reshape", "squeeze", "unsqueeze"),
}


@dataclass
class Expression:
    """The arithmetic between the reductions and the number that the loss returns."""

    reductions: list[Node] = field(default_factory=list)
    penalties: list[Node] = field(default_factory=list)
    divisors: dict[Node, list[Any]] = field(default_factory=dict)  # what each reduction is divided by afterwards
    is_linear: bool = True

    @staticmethod
    def of(root: Node) -> "Expression":
        found = Expression()
        waiting = [root] if root.differentiable else []
        found.divisors[root] = []
        while waiting:
            node = waiting.pop()
            if node.edge is not None:
                (found.reductions if node.is_reduction else found.penalties).append(node)
                continue
            parents = [parent for parent in node.parents if parent.differentiable]
            if not parents or not node.from_batch or any(parent.has_rows for parent in parents):
                raise RecordingError(
                    f"The loss is reduced to one number by {node.name}, so the examples' parts of it are unknown. "
                    f"Reduce with .mean(), .sum() or one of torch's losses. Or: {PER_EXAMPLE}"
                )
            found.is_linear &= _is_linear(node)
            for parent in reversed(parents):
                if parent not in found.divisors:
                    found.divisors[parent] = found.divisors[node] + ([] if node.divisor is None else [node.divisor])
                    waiting.append(parent)
        return found


def _is_linear(node: Node) -> bool:
    """A factor that follows the weights is no constant, even if it is detached."""
    moving = [parent for parent in node.parents if parent.from_weights or parent.differentiable]
    if node.name in _PRODUCTS:
        return len(moving) == 1
    if node.name in DIVISIONS:
        return moving == node.parents[:1]
    return node.name in _LINEAR


@dataclass(frozen=True)
class Term:
    """A reduction, which is ``losses.sum() / count``."""

    losses: Tensor  # (B, elements of each), or (B, 1) where those differ in number
    count: Tensor | int
    counts: Tensor  # (B,): what each example would be divided by alone
    is_mean: bool
    has_classes: bool  # whether it is the negative log-likelihood of classes or tokens
    is_plain: bool  # whether torch's backward pass does just that arithmetic

    @staticmethod
    def of(node: Node, owners: Owners, size: int, *, class_weights: bool = True) -> "Term":
        """Without ``class_weights``, a mean leaves them out, as they cancel for one example alone."""
        operation = node.call
        assert operation is not None
        is_fused = "reduction" in operation.kwargs
        reduction = _reduction_of(node)
        has_classes = operation.function in (F.cross_entropy, F.nll_loss) and not operation.args[1].is_floating_point()
        options = dict(operation.kwargs)
        if has_classes and reduction == "mean" and not class_weights:
            options["weight"] = None
        elements = _unreduced(operation, options) if is_fused else _input_of(operation)
        wide = elements.to(torch.promote_types(elements.dtype, torch.float32))
        rows = _owners_of(node, elements, owners, is_fused=is_fused)
        if rows is None:
            raise RecordingError(
                f"The loss applies {node.name} to a tensor of shape {tuple(elements.shape)}, whose values cannot be "
                f"traced to single ones of the {size} examples. {PER_EXAMPLE}"
            )
        counted = _counted(operation, options, wide, has_classes=has_classes)
        if reduction == "batchmean":
            counted = counted * len(elements) / max(1, elements.numel())
        count: Tensor | int = 1
        if reduction != "sum":
            count = counted.sum() if is_fused else max(1, elements.numel())
        is_simple = has_classes and options.get("weight") is None and not options.get("label_smoothing")
        return Term(
            losses=_by_example(wide, rows, size),
            count=count,
            counts=_by_example(counted, rows, size).sum(1),
            is_mean=reduction != "sum",
            has_classes=has_classes,
            is_plain=(is_simple or not is_fused) and wide is elements,
        )


def _input_of(operation: Operation) -> Tensor:
    return operation.args[0] if operation.args else operation.kwargs["input"]


def _reduction_of(node: Node) -> str:
    assert node.call is not None
    if node.call.kwargs.get("size_average") is False:
        return "sum"
    return node.call.kwargs.get("reduction", "mean" if node.name == "mean" else "sum")


def _unreduced(operation: Operation, options: dict[str, Any]) -> Tensor:
    legacy = {key: None for key in ("size_average", "reduce") if key in options}
    device = _input_of(operation).device.type
    with torch.autocast(device, operation.autocast, enabled=operation.autocast is not None):
        return operation.function(*operation.args, **(options | legacy | {"reduction": "none"}))


def _counted(operation: Operation, options: dict[str, Any], elements: Tensor, *, has_classes: bool) -> Tensor:
    """What each element adds to the divisor of a mean."""
    weight = options.get("weight")
    if has_classes:
        targets = operation.args[1]
        is_kept = targets != options.get("ignore_index", -100)
        return (is_kept if weight is None else weight[targets * is_kept] * is_kept).to(elements.dtype)
    if weight is not None and operation.function in (F.mse_loss, F.l1_loss):
        return weight.to(elements.dtype)
    return elements.new_ones(()).expand(elements.shape)


def _owners_of(node: Node, elements: Tensor, owners: Owners, *, is_fused: bool) -> Tensor | None:
    if not elements.numel():
        return torch.zeros(elements.shape, dtype=torch.int32)
    if not is_fused:
        return owners.of(node.parents[0])
    if elements.ndim:
        return owners.of(Node("elements", elements.shape, node.parents, has_rows=True))
    found = owners.of(next(parent for parent in node.parents if parent.has_rows))  # one example, without a batch axis
    return None if found is None or found.numel() > 1 else found.reshape(())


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
