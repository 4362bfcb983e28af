"""Where an autograd graph uses the parameters, and which of those uses have a layer rule."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.gradients.factors import Dense, Gradient, Outer
from pathkernel.gradients.layers import RULES, Group, Node, Use

_LEAF = "torch::autograd::AccumulateGrad"
_CAST, _TRANSPOSE = "ToCopyBackward0", "TBackward0"
_COPIES = "Clone Embedding Expand Permute Repeat Select Slice Split SplitWithSizes Squeeze Transpose Unsqueeze View"
_REARRANGEMENTS = {_CAST, _TRANSPOSE} | {f"{name}Backward{number}" for name in _COPIES.split() for number in (0, 1)}
_BATCH_NORMS = "NativeBatchNormBackward0", "CudnnBatchNormBackward0"
_WITH_SETTINGS = *_BATCH_NORMS, "SliceBackward0", "SplitWithSizesBackward0"
_BIAS_SLOTS = {"ConvolutionBackward0": 2, "AddmmBackward0": 0}
_SELECTIONS = ("Index", "Masked", "Take", "PackPadded", "Gather", "Scatter", "Sort", "Topk", "Roll", "Embedding")


@dataclass(frozen=True)
class Site:
    """A use of a parameter that a layer rule covers."""

    node: Node
    use: Use
    name: str
    parameter: Tensor
    chain: tuple[str, ...]  # the operations between the parameter and the node

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the parameter is itself the right factor of a matrix product, transposed or not."""
        return self.use.inputs is not None and self.chain in ((), (_TRANSPOSE,))

    def gradient(self, delta: Tensor, group: Group) -> Gradient:
        """The parameter's per-example gradients, from the gradient of the node's output."""
        gradient = self.use.gradient(delta, group)
        moves = [name for name in self.chain if name != _CAST]
        if not moves:
            return gradient
        if moves == [_TRANSPOSE] and isinstance(gradient, Outer) and len(gradient.shape) == 2:
            return Outer(gradient.right, gradient.left, self.parameter.shape)
        edge = GradientEdge(*self.node.next_functions[self.use.slot])
        each = [torch.autograd.grad([edge], self.parameter, [row], retain_graph=True)[0] for row in gradient.dense()]
        return Dense(torch.stack([row.to_dense() for row in each]).to(gradient.tensors()[-1].dtype))


@dataclass
class Survey:
    sites: list[Site] = field(default_factory=list)
    uncovered: set[str] = field(default_factory=set)  # parameters with a use that no rule covers
    nodes: list[Node] = field(default_factory=list)
    signature: Hashable | None = None  # equal for graphs that differ only in size; None if the data routes rows


def survey(values: Tensor, parameters: Mapping[str, Tensor]) -> Survey:
    """Finds every use of ``parameters`` in the graph of ``values``."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    found, outline, routed_by_data = Survey(), [], False
    pending, seen = [values.grad_fn] if values.grad_fn else [], set()
    while pending:
        node: Node = pending.pop()
        kind = node.name()
        if kind == _LEAF:
            if id(node.variable) in names:
                found.uncovered.add(names[id(node.variable)])
            continue
        sites = list(_sites(node, names)) if kind in RULES else []
        found.sites += sites
        found.nodes.append(node)
        outline.append(_outline(node, kind) if kind.startswith(_WITH_SETTINGS) else kind)
        routed_by_data |= kind.startswith(_SELECTIONS) and not sites and _may_move_rows(node, kind)
        covered = [site.use.slot for site in sites]
        for slot, (source, _) in enumerate(node.next_functions):
            if source is not None and slot not in covered and source not in seen:
                seen.add(source)
                pending.append(source)
    found.sites = [site for site in found.sites if site.name not in found.uncovered]
    if not routed_by_data:
        found.signature = (values.ndim, *outline, *(site.name for site in found.sites))
    return found


def first_reached(values: Tensor, candidates: Sequence[Tensor]) -> list[Tensor]:
    """The candidates that ``values`` depends on other than through another candidate."""
    edges = {(each.grad_fn, each.output_nr): each for each in candidates if each.grad_fn is not None}
    pending: list[tuple[Node, int]] = [(values.grad_fn, values.output_nr)]
    seen = set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            pending += () if edge in edges else edge[0].next_functions
    return [each for edge, each in edges.items() if edge in seen]


def nodes_behind(roots: Sequence[Tensor]) -> set[Node]:
    """All nodes of their graph."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (source for source, _ in node.next_functions)
    return seen


def cancelled_biases(values: Tensor) -> set[int]:
    """The ids of parameters that are only added before a train-mode BatchNorm, which subtracts them again.

    Their gradient is all rounding. Adam gives them a huge rate for that, which would drown other directions.
    """
    nodes = nodes_behind([values])
    norms = [node for node in nodes if node.name() in _BATCH_NORMS and node._saved_training]
    uses = Counter(source for node in nodes for source, _ in node.next_functions) if norms else Counter()

    def only_feeding(node: Node, slot: int) -> Node:
        source = node.next_functions[slot][0]
        if source is None or uses[source] > 1:
            return None
        return only_feeding(source, 0) if source.name() == _CAST else source

    layers = [layer for node in norms if (layer := only_feeding(node, 0)) and layer.name() in _BIAS_SLOTS]
    biases = [bias for layer in layers if (bias := only_feeding(layer, _BIAS_SLOTS[layer.name()]))]
    return {id(bias.variable) for bias in biases if bias.name() == _LEAF and bias.variable.ndim == 1}


def _sites(node: Node, names: Mapping[int, str]) -> Iterator[Site]:
    sources = node.next_functions
    for use in RULES[node.name()](node):
        source, chain = sources[use.slot][0], []
        while source is not None and source.name() in _REARRANGEMENTS:
            chain.append(source.name())
            source = source.next_functions[0][0]
        if source is not None and source.name() == _LEAF and id(source.variable) in names:
            yield Site(node, use, names[id(source.variable)], source.variable, tuple(chain))


def _outline(node: Node, kind: str) -> Hashable:
    """With the settings that decide whether rows mix, or where a ragged batch is cut."""
    if kind in _BATCH_NORMS:
        return kind, node._saved_training
    if node._saved_dim != 0:
        return kind
    return (kind, node._saved_start, node._saved_end) if kind == "SliceBackward0" else (kind, *node._saved_split_sizes)


def _may_move_rows(node: Node, kind: str) -> bool:
    """Whether a selection could put one example's values in another's row, depending on the data."""
    sources = (source for source, _ in node.next_functions if source is not None)
    if kind.startswith("MaskedFill") or all(source.name() == _LEAF for source in sources):
        return False
    if kind == "IndexBackward0":
        first = node._saved_indices[0]
        return first is not None and not first.flatten().long().equal(torch.arange(first.numel(), device=first.device))
    return getattr(node, "_saved_dim", 0) == 0
