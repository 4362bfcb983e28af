"""Tells when two graphs move rows in the same way, so that what a probe found for one may serve the other."""

from collections.abc import Hashable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from pathkernel.core.torch_private import MissingInTorch, Node, operation, output_shape, saved
from pathkernel.gradients.checks import plain_autograd
from pathkernel.gradients.graph import GraphSummary, summarize

_SELECTIONS = (
    *("index", "masked", "take", "put", "pack_padded", "gather", "scatter", "sort", "topk", "roll"),
    *("embedding", "sparse", "segment", "mm"),
)
_CUTS = {"select": ("index",), "slice": ("start", "end"), "split_with_sizes": ("split_sizes",)}


def signature(values: Tensor, graph: GraphSummary) -> Hashable | None:
    """Equal for graphs that differ only in size. None where the data may decide which row goes where."""
    return _signature(values, graph) if _signatures_hold() else None


def _signature(values: Tensor, graph: GraphSummary) -> Hashable | None:
    covered = {use.node for use in graph.uses}
    outline = []
    for node in graph.nodes:
        kind = operation(node)
        if isinstance(node, FunctionCtx):  # a custom function may do anything
            return None
        try:
            if kind.startswith(_SELECTIONS) and node not in covered and _may_move_rows(node, kind, len(values)):
                return None
            outline.append(_with_settings(node, kind))
        except MissingInTorch:
            return None
    return values.ndim, *outline, *(use.name for use in graph.uses)


def _with_settings(node: Node, kind: str) -> Hashable:
    """With the settings that decide whether rows mix, or where a ragged batch is cut."""
    if "batch_norm" in kind:
        return kind, saved(node, "training")
    if kind in _CUTS and _axis(node) == 0:
        return kind, *(saved(node, setting) for setting in _CUTS[kind])
    return kind


def _may_move_rows(node: Node, kind: str, batch: int) -> bool:
    """Whether a selection could put one example's values in another's row, depending on the data."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if kind.startswith("masked_fill") or not any(source.next_functions for source in sources):
        return False
    if kind == "mm":  # a sparse matrix is a list of indices
        return node.next_functions[0][0] is None and saved(node, "self").layout != torch.strided
    if kind == "index":
        indices = saved(node, "indices")
        if indices[0] is not None:
            first = indices[0].flatten().long()
            return not first.equal(torch.arange(len(first), device=first.device))
        axes = [axis for axis, index in enumerate(indices) if index is not None]
    elif kind.startswith(("gather", "index_select", "sort", "topk", "scatter", "index_add", "index_copy")):
        axes = [_axis(node)]
    else:
        return True
    shape = _input_shape(node)
    return any(_may_hold_examples(shape, axis, batch) for axis in axes)


def _may_hold_examples(shape: torch.Size, axis: int, batch: int) -> bool:
    """A time-first layer has them on a later axis. The last axis of a batch-first tensor holds features."""
    if axis == 0:
        return True
    holds_features = axis == len(shape) - 1 and shape[0] == batch
    return shape[axis] % batch == 0 and not holds_features


def _input_shape(node: Node) -> torch.Size:
    source, number = node.next_functions[0]
    return output_shape(node) if source is None else output_shape(source, number)


def _axis(node: Node) -> int:
    axis = saved(node, "dim")
    if axis >= 2**63:  # a negative one is kept without its sign
        axis -= 2**64
    return axis if axis >= 0 else axis + len(_input_shape(node))


@cache
def _signatures_hold() -> bool:
    """Whether this torch names its nodes as expected. If not, every batch is probed."""

    def of(values: Tensor) -> Hashable | None:
        return _signature(values, summarize(values, {}))

    with plain_autograd(torch.device("cpu")) as draw:
        x = draw(3, 2).tanh()
        order = torch.tensor([2, 0, 1], device="cpu")
        places = order[:, None].expand(3, 2)
        routed = [x[order], x.index_select(0, order), x.gather(0, places), x.sort(0).values, x.roll(1, 0)]
        routed += [x.index_add(0, order, x), x.index_put((order,), x), x.scatter(0, places, x), F.embedding(order, x)]
        mean, variance = draw(2, 2).detach().exp()
        unlike = [F.batch_norm(x, mean, variance, training=training) for training in (False, True)]
        unlike += [x[:1], x[:2], x.split([1, 2])[0], x.split([2, 1])[0]]
        try:
            output_shape(x.grad_fn)
            return all(of(each) is None for each in routed) and len(set(map(of, unlike))) == len(unlike)
        except Exception:  # a changed name can fail in any way
            return False
