"""Where an autograd graph uses the parameters, and which of those uses have a layer rule."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.core.torch_private import MissingInTorch, Node, leaf_tensor, operation, saved
from pathkernel.gradients.checks import layer_rule_holds
from pathkernel.gradients.factors import Dense, Gradient, Group, Outer
from pathkernel.gradients.layers import RULES, SharedOperand

_CAST, _TRANSPOSE = "to_copy", "t"
_REARRANGEMENTS = {
    *(_CAST, _TRANSPOSE, "clone", "embedding", "expand", "permute", "repeat", "select", "slice", "split"),
    *("split_with_sizes", "squeeze", "squeeze.1", "transpose", "unsqueeze", "view"),
}
_BIAS_SLOTS = {"convolution": 2, "addmm": 0}


@dataclass(frozen=True)
class ParameterUse:
    """A use of a parameter that a layer rule covers."""

    node: Node
    operand: SharedOperand
    name: str
    parameter: Tensor
    chain: tuple[str, ...]  # the operations between the parameter and the node

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the parameter is itself the right factor of a matrix product, transposed or not."""
        return self.operand.inputs is not None and self.chain in ((), (_TRANSPOSE,))

    def gradient(self, delta: Tensor, group: Group) -> Gradient:
        """The parameter's per-example gradients, from the gradient of the node's output."""
        gradient = self.operand.gradient(delta, group)
        moves = [name for name in self.chain if name != _CAST]
        if not moves:
            return gradient
        if moves == [_TRANSPOSE] and isinstance(gradient, Outer) and len(gradient.shape) == 2:
            return Outer(gradient.right, gradient.left, self.parameter.shape)
        edge = GradientEdge(*self.node.next_functions[self.operand.slot])
        rows = []
        for row in gradient.dense():
            (pulled,) = torch.autograd.grad([edge], self.parameter, [row], retain_graph=True)
            rows.append(pulled.to_dense())
        return Dense(torch.stack(rows).to(gradient.tensors()[-1].dtype))


@dataclass
class GraphSummary:
    uses: list[ParameterUse] = field(default_factory=list)
    uncovered: set[str] = field(default_factory=set)  # parameters with a use that no rule covers
    nodes: list[Node] = field(default_factory=list)  # all but the leaves, and those between a parameter and its use


def summarize(values: Tensor, parameters: Mapping[str, Tensor]) -> GraphSummary:
    """Finds every use of ``parameters`` in the graph of ``values``."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    graph = GraphSummary()
    # A tensor that is no leaf has no node of its own by which to find its uses.
    graph.uncovered.update(name for name, parameter in parameters.items() if not parameter.is_leaf)
    pending, seen = [values.grad_fn] if values.grad_fn else [], set()
    while pending:
        node: Node = pending.pop()
        sources = node.next_functions
        if not sources:
            leaf = leaf_tensor(node)
            if not isinstance(leaf, Tensor):  # it could be any of them
                graph.uncovered.update(name for name, parameter in parameters.items() if parameter.requires_grad)
            elif id(leaf) in names:
                graph.uncovered.add(names[id(leaf)])
            continue
        uses = list(_uses_at(node, names, values.device))
        graph.uses += uses
        graph.nodes.append(node)
        covered = [use.operand.slot for use in uses]
        for slot, (source, _) in enumerate(sources):
            if source is not None and slot not in covered and source not in seen:
                seen.add(source)
                pending.append(source)
    graph.uses = [use for use in graph.uses if use.name not in graph.uncovered]
    return graph


def _uses_at(node: Node, names: Mapping[int, str], device: torch.device) -> Iterator[ParameterUse]:
    kind = operation(node)
    if kind not in RULES or not layer_rule_holds(kind, RULES[kind], device):
        return
    for operand in RULES[kind](node):
        source, chain = node.next_functions[operand.slot][0], []
        while source is not None and (step := operation(source)) in _REARRANGEMENTS:
            chain.append(step)
            source = source.next_functions[0][0]
        leaf = None if source is None else leaf_tensor(source)
        if leaf is not None and id(leaf) in names and _has_plain_rows(node, operand):
            yield ParameterUse(node, operand, names[id(leaf)], leaf, tuple(chain))


def _has_plain_rows(node: Node, operand: SharedOperand) -> bool:
    """An expert may get no rows at all, and a linear layer may get a sparse matrix."""
    if not operand.rows:
        return False
    takes_data = operand.inputs is not None and node.next_functions[operand.slot - 1][0] is None
    return not takes_data or operand.inputs().layout == torch.strided  # type: ignore[misc]


def first_reached(values: Tensor, candidates: Sequence[Tensor]) -> list[Tensor]:
    """The candidates that ``values`` depends on other than through another candidate."""
    edges = {(each.grad_fn, each.output_nr): each for each in candidates if each.grad_fn is not None}
    pending: list[tuple[Node, int]] = [(values.grad_fn, values.output_nr)]
    seen = set()
    while pending:
        edge = pending.pop()
        if edge[0] is None or edge in seen:
            continue
        seen.add(edge)
        if edge not in edges:
            pending += edge[0].next_functions
    return [each for edge, each in edges.items() if edge in seen]


def nodes_behind(roots: Sequence[Tensor]) -> set[Node]:
    """All nodes of their graph."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += (source for source, _ in node.next_functions)
    return seen


def cancelled_biases(values: Tensor) -> set[int]:
    """The ids of parameters that are only added before a train-mode BatchNorm, which subtracts them again.

    Their gradient is all rounding. Adam gives them a huge rate for that, which would drown other directions. See
    docs/method.md, "Contributions".
    """
    nodes = nodes_behind([values])
    norms = list(filter(_normalises_by_batch, nodes))
    if not norms:
        return set()
    readers = Counter(source for node in nodes for source, _ in node.next_functions)

    def only_feeding(node: Node, slot: int) -> Node:
        source = node.next_functions[slot][0]
        if source is None or readers[source] > 1:
            return None
        return only_feeding(source, 0) if operation(source) == _CAST else source

    cancelled = set()
    for norm in norms:
        layer = only_feeding(norm, 0)
        if layer is None or operation(layer) not in _BIAS_SLOTS:
            continue
        source = only_feeding(layer, _BIAS_SLOTS[operation(layer)])
        bias = None if source is None else leaf_tensor(source)
        if bias is not None and bias.ndim == 1:
            cancelled.add(id(bias))
    return cancelled


def _normalises_by_batch(node: Node) -> bool:
    try:
        return operation(node).endswith("batch_norm") and saved(node, "training")
    except MissingInTorch:
        return False
