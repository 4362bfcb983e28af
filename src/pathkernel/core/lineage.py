"""Follows the tensors of a loss from the batch to the number that it returns, without changing any of them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from pathkernel.core.batches import Batch, leaf_length, leaves

REARRANGING = {
    *("__getitem__", "index_select", "masked_select", "narrow", "select"),
    *("cat", "concat", "concatenate", "stack", "chunk", "split", "unbind"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile"),
    *("flip", "roll", "movedim", "mT", "permute", "swapaxes", "t", "T", "transpose"),
}
"""Operations that only move values. Their arguments are kept, to move the examples' numbers in the same way."""
ALONG_AXES = {"amax", "amin", "logsumexp", "max", "mean", "min", "nanmean", "nansum", "prod", "std", "sum", "var"}
DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_NORMS = {"norm", "linalg_vector_norm"}
_SMALL = 64  # values in a tensor that may be a factor or a term of the loss


@dataclass(eq=False, slots=True)
class Node:
    """A tensor, and the operation that made it. It holds no large tensor, except as the input of a reduction."""

    name: str
    shape: torch.Size
    parents: list["Node"] = field(default_factory=list)
    has_rows: bool = False  # whether it has values for separate examples
    from_batch: bool = False
    from_weights: bool = False
    differentiable: bool = False
    call: "Operation | None" = None
    is_reduction: bool = False
    edge: GradientEdge | None = None  # for a small tensor, where its gradient arrives
    value: Tensor | None = None
    divisor: Any = None  # for a division of what has been reduced


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int | None = None  # which of several results
    autocast: torch.dtype | None = None


class Lineage(TorchFunctionMode):
    """Inside the block, notes where each tensor came from.

    With ``frozen``, no weight requires a gradient, and the results of reductions are made to.
    """

    def __init__(self, batch: Batch, *, frozen: bool = False) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[weakref.ref, Node]] = {}
        self._frozen = frozen
        self._makes_inputs = False  # as a loss does that tokenises texts. Any new tensor may then hold examples
        for leaf in leaves(batch):
            if isinstance(leaf, Tensor):
                self._note(leaf, Node("batch", leaf.shape, has_rows=leaf.ndim > 0, from_batch=leaf.ndim > 0))
            elif leaf_length(leaf):
                self._makes_inputs = True

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if isinstance(result, Tensor):
            self._follow(Operation(function, args, kwargs), result)
        elif isinstance(result, tuple | list) and not isinstance(result, torch.Size):
            for number, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._follow(Operation(function, args, kwargs, number), each)
        elif function is Tensor.__setitem__:
            self._follow(Operation(function, args, kwargs), args[0])
        return result

    def node_of(self, tensor: Tensor) -> Node:
        reference, node = self._nodes.get(id(tensor), (None, None))
        if reference is not None and node is not None and reference() is tensor:
            if node.differentiable or tensor.grad_fn is None:
                return node
            # It was computed without a graph, and given one afterwards.
            node = Node("a custom autograd Function", tensor.shape, [node], node.has_rows, node.from_batch, True, True)
        elif tensor.grad_fn is not None:
            node = Node("compiled or scripted code", tensor.shape, [], tensor.ndim > 0, True, True, True)
        elif isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            node = Node("weight", tensor.shape, from_weights=True, differentiable=tensor.requires_grad)
            _keep_if_small(node, tensor)
        else:
            is_input = self._makes_inputs and tensor.ndim > 0
            node = Node("constant", tensor.shape, has_rows=is_input, from_batch=is_input)
        self._note(tensor, node)
        return node

    def _note(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = weakref.ref(tensor), node

    def _follow(self, call: Operation, result: Tensor) -> None:
        inputs = _tensors_among([*call.args, *call.kwargs.values()])
        if not inputs or result.is_nested:
            return
        parents = [self._before(tensor, result) for tensor in inputs]
        node = Node(_name_of(call.function), result.shape, parents)
        for parent in parents:
            node.has_rows |= parent.has_rows
            node.from_batch |= parent.from_batch
            node.from_weights |= parent.from_weights
        if node.has_rows and result.ndim == 0:
            node.has_rows = False
            self._note_reduction(node, call, inputs[0], result)
        elif parents[0].name in _NORMS and parents[0].call is not None and _is_square(node.name, call):
            node.parents, node.call, node.is_reduction = parents[0].parents, parents[0].call, True
        elif node.has_rows and (node.name in REARRANGING or node.name in ALONG_AXES):
            node.call = self._without_values(call)
        elif node.from_batch and not node.has_rows and node.name in DIVISIONS and len(call.args) > 1:
            node.divisor = call.args[1].detach().clone() if isinstance(call.args[1], Tensor) else call.args[1]
        node.differentiable = result.requires_grad
        if not node.from_batch or node.is_reduction:
            _keep_if_small(node, result)
        self._note(result, node)

    def _before(self, tensor: Tensor, result: Tensor) -> Node:
        """An operation in place has already changed its input."""
        known = self._nodes.get(id(tensor))
        if tensor is result and known is not None and known[0]() is tensor:
            return known[1]
        if tensor is result and not isinstance(tensor, nn.Parameter):
            return Node("constant", tensor.shape)
        return self.node_of(tensor)

    def _note_reduction(self, node: Node, call: Operation, first: Tensor, result: Tensor) -> None:
        if node.name in _NORMS and _order_of(call) in (2, "fro"):  # its square is a sum
            node.call = Operation(_squares, (first,), {"reduction": "sum"})
            return
        is_total = node.name in ("sum", "mean") or "reduction" in call.kwargs
        is_lone = first.numel() == 1 and node.name in ("squeeze", "view", "reshape", "__getitem__")
        if not (is_total or is_lone) or not result.is_floating_point():
            return
        device = first.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        node.is_reduction = True
        node.call = Operation(call.function, call.args, call.kwargs, autocast=autocast)
        if self._frozen and node.from_weights:
            result.requires_grad_()

    def _without_values(self, call: Operation) -> Operation:
        """With a node in place of each tensor that is moved, so that activations are freed as usual."""

        def replaced(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self.node_of(value)
            return type(value)(map(replaced, value)) if type(value) in (list, tuple) else value

        args = (replaced(call.args[0]), *call.args[1:]) if call.args else ()
        return Operation(call.function, args, call.kwargs, call.output)


def _order_of(norm: Operation) -> Any:
    return norm.args[1] if len(norm.args) > 1 else norm.kwargs.get("p", norm.kwargs.get("ord", 2))


def _is_square(name: str, operation: Operation) -> bool:
    exponent = operation.args[1] if len(operation.args) > 1 else None
    return name == "square" or (name in ("pow", "__pow__") and isinstance(exponent, int | float) and exponent == 2)


def _squares(values: Tensor, reduction: str) -> Tensor:
    return values.square()


def _keep_if_small(node: Node, tensor: Tensor) -> None:
    if tensor.requires_grad and tensor.numel() <= _SMALL and torch.is_grad_enabled():
        node.edge = get_gradient_edge(tensor)
        node.value = tensor if tensor.is_leaf else tensor.clone()  # `loss += ...` would change it


def _tensors_among(values: list[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name
