"""Which example owns each row of a layer's output: the probe of docs/method.md, "Two routes"."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pathkernel.core.torch_private import Node, output_shape
from pathkernel.gradients.factors import Group, working_dtype
from pathkernel.gradients.graph import GraphSummary, ParameterUse
from pathkernel.gradients.signatures import signature

Strides = list[int | None]
"""For each use, the length of the runs of rows that cycle through the examples. None where examples are coupled."""
Deltas = Sequence[Tensor | None]
"""For each use, the gradient of its node's output."""
_Sizes = tuple[int, ...]  # the number of examples, then each use's rows
_WITNESSES = 3  # sizes of one graph that must agree before the others are taken to
_MOST_RECURRENCES = 8  # probes that cost about as much as showing that no more are needed
_CODES = 128  # signed powers of two that leave gradients within the range of float32
_HALF_CODES = 2  # float16 has so little range that only a change of sign is exact


class Ownership:
    """Remembers what probing found, since a probe costs a further backward pass and waits for the device."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Strides] = {}
        self._alike: dict[Hashable, dict[_Sizes, Strides]] = defaultdict(dict)
        self._lasting: dict[Hashable, bool] = {}
        self._recurrences: Counter[Hashable] = Counter()

    def strides(self, values: Tensor, weights: Tensor, graph: GraphSummary, deltas: Deltas) -> Strides:
        if len(values) == 1 or not graph.uses:
            return [1] * len(graph.uses)
        outline = signature(values, graph)
        if outline is None:
            return _probe(values, weights, graph.uses, deltas)[0]
        sizes = len(values), *(use.operand.rows for use in graph.uses)
        key = outline, values.shape, sizes
        strides = self._found.get(key)
        if strides is None:
            alike = self._alike[outline, _short_axes(graph)]
            strides = _by_analogy(alike, sizes)
            if strides is None:
                strides, certain = _probe(values, weights, graph.uses, deltas)
                if certain:
                    self._found[key] = alike[sizes] = strides
                return strides
            self._found[key] = strides
        if self._lasts(outline, values, graph, strides):
            return strides
        return _probe(values, weights, graph.uses, deltas)[0]

    def _lasts(self, outline: Hashable, values: Tensor, graph: GraphSummary, strides: Strides) -> bool:
        """Whether what a probe saw, in one batch at one point of training, has been shown to hold for any other.

        Showing it takes several passes. So where a model makes many graphs, only those that recur are worth it.
        """
        claim = outline, *(stride is None for stride in strides)
        if claim not in self._lasting:
            self._recurrences[claim] += 1
            if self._recurrences[claim] <= min(len(self._lasting), _MOST_RECURRENCES):
                return False
            self._lasting[claim] = _holds_for_any_values(values, graph, strides)
        return self._lasting[claim]


def _short_axes(graph: GraphSummary) -> Hashable:
    """An axis of length one could be anywhere, so it shows nothing about longer ones."""
    shapes = map(output_shape, graph.nodes)
    return tuple(tuple(size == 1 for size in shape) for shape in shapes)


def _by_analogy(known: dict[_Sizes, Strides], sizes: _Sizes) -> Strides | None:
    """For dynamic padding: a use that was batch-first, time-first or coupled at several other sizes still is."""
    if len(known) < _WITNESSES:
        return None
    strides: Strides = []
    for use, rows in enumerate(sizes[1:]):
        seen = [found[use] for found in known.values()]
        batch_first = [other[use + 1] // other[0] for other in known]
        each, left_over = divmod(rows, sizes[0])
        fitting: set[int | None] = set()
        if set(seen) == {None}:
            fitting.add(None)
        if not left_over and seen == batch_first:
            fitting.add(each)
        if not left_over and set(seen) == {1}:
            fitting.add(1)
        if len(fitting) != 1:
            return None
        strides += fitting
    return strides


def output_gradients(
    values: Tensor, weights: Tensor, uses: Sequence[ParameterUse], totals: Sequence[Tensor] = ()
) -> tuple[Deltas, Sequence[Tensor | None]]:
    """From one backward pass: the gradient at each use's output, and the ordinary gradients of ``totals``."""
    wanted = [*(GradientEdge(use.node, 0) for use in uses), *totals]
    if not wanted or not values.requires_grad:
        return [None] * len(uses), [None] * len(totals)
    found = torch.autograd.grad(values, wanted, weights, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
    return found[: len(uses)], found[len(uses) :]


def grouping(batch: int, stride: int, dtype: torch.dtype, live: Collection[int]) -> Group:
    """Rows come in runs of ``stride`` that cycle through the examples, which covers batch-first and time-first.

    What lies in the storage at one of the ``live`` addresses is copied, since weights move on.
    """

    def group(tensor: Tensor, leading: int) -> Tensor:
        rest = tensor.shape[leading:]
        rows = tensor.detach() if tensor.requires_grad else tensor
        if rows.untyped_storage().data_ptr() in live:
            rows = rows.clone()
        if math.prod(tensor.shape[:leading]) != batch * stride:
            rows = rows.reshape(-1, batch, stride, *rest).transpose(0, 1)
        rows = rows.reshape(batch, -1, *rest)
        return rows.to(dtype) if rows.dtype != dtype and rows.is_floating_point() else rows

    return group


def per_example(numbers: Tensor, values: Tensor) -> Tensor:
    """``numbers``, whose last axis has one for each example, shaped to broadcast against ``values``."""
    return numbers.view(numbers.shape + (1,) * (values.ndim - 1))


def _probe(values: Tensor, weights: Tensor, uses: Sequence[ParameterUse], deltas: Deltas) -> tuple[Strides, bool]:
    """Each use's stride, or None where examples are coupled; and whether no other stride could be meant.

    A further backward pass scales each example by its own power of two, which is exact in floating point. A row that
    belongs to one example comes back scaled by just that factor.
    """
    batch = len(values)
    dtypes = {values.dtype, weights.dtype, *(delta.dtype for delta in deltas if delta is not None)}
    fitting = [_possible_strides(use.operand.rows, batch) for use in uses]
    for scales in _scales(batch, _HALF_CODES if torch.float16 in dtypes else _CODES):
        scales = scales.to(weights)
        echoes, _ = output_gradients(values, weights * per_example(scales, values), uses)
        for number, (delta, echo) in enumerate(zip(deltas, echoes, strict=True)):
            if delta is None or echo is None:
                fitting[number] = [1]
            elif fitting[number]:
                fitting[number] = _that_fit(fitting[number], delta, echo, scales, uses[number].operand.rows)
    certain = True
    for fits, delta in zip(fitting, deltas, strict=True):
        if fits:  # rows of zeros fit anything, so they prove nothing about the next batch
            certain &= len(fits) == 1 and delta is not None and _is_live(delta, batch)
    return [fits[0] if fits else None for fits in fitting], certain


def _scales(batch: int, codes: int) -> Iterator[Tensor]:
    """Each example's factor, for as many passes as it takes for every two examples to differ in one of them."""
    numbers = torch.randperm(batch, generator=torch.Generator().manual_seed(batch), device="cpu")
    codes = min(codes, batch)
    while numbers.any():
        digits, numbers = numbers % codes, numbers // codes
        signs, exponents = 1 - 2 * (digits % 2), digits // 2 - codes // 4
        yield signs * torch.tensor([2.0**exponent for exponent in exponents.tolist()], device="cpu")


def _possible_strides(rows: int, batch: int) -> list[int]:
    each, left_over = divmod(rows, batch)
    if left_over:
        return []
    return [stride for stride in range(each, 0, -1) if each % stride == 0]


def _that_fit(strides: list[int], delta: Tensor, echo: Tensor, scales: Tensor, rows: int) -> list[int]:
    """The strides under which ``echo`` is ``delta`` with each example's rows scaled. A random sum stands for a row."""
    dtype = working_dtype(delta.dtype)
    mix = torch.rand(delta.numel() // rows, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    mix = mix.add_(0.5).to(delta.device)
    before = delta.reshape(rows, -1).to(dtype) @ mix
    after = echo.reshape(rows, -1).to(dtype) @ mix
    tolerance = 100 * torch.finfo(dtype).eps * before.abs().max()

    def fits(stride: int) -> bool:
        shape = -1, len(scales), stride
        gaps = after.view(shape) / scales[:, None] - before.view(shape)
        return bool(gaps.abs().max() <= tolerance)

    return list(filter(fits, strides))


def _is_live(delta: Tensor, batch: int) -> bool:
    return int(delta.reshape(batch, -1).ne(0).any(1).sum()) > 1


def _holds_for_any_values(values: Tensor, graph: GraphSummary, strides: Strides) -> bool:
    """Whether ``strides`` follow from the graph's structure, and not from a gate or a mixing weight that is zero now.

    Some examples' cotangents are NaN, which a product with zero passes on. It must reach no other example's rows. It
    must also reach every node, since a branch that a mask shuts off today could couple examples tomorrow.
    """
    claims = [(use, stride) for use, stride in zip(graph.uses, strides, strict=True) if stride is not None]
    if not claims:
        return True
    if torch.is_anomaly_enabled():
        return False
    reached: dict[Node, bool] = {}

    def note(node: Node, gradients: Sequence[Tensor | None]) -> None:
        if not reached.get(node):
            reached[node] = any(each is not None and bool(each.sum().isnan()) for each in gradients)

    with ExitStack() as hooks:
        for node in graph.nodes:
            hooks.enter_context(node.register_prehook(partial(note, node)))
        for marked in _separating_sets(len(values)).to(values.device):
            cotangent = torch.zeros_like(values).masked_fill(per_example(marked, values), torch.nan)
            try:
                deltas, _ = output_gradients(values, cotangent, [use for use, _ in claims])
            except (RuntimeError, AssertionError):  # a backward function or a hook refuses NaN
                return False
            for (use, stride), delta in zip(claims, deltas, strict=True):
                if delta is None:
                    return False
                rows = delta.reshape(use.operand.rows, -1).sum(1)
                if rows.view(-1, len(values), stride)[:, ~marked].isnan().any():
                    return False
    return all(reached.values())


def _separating_sets(batch: int) -> Tensor:
    """The fewest sets of examples, ``(sets, B)``, such that for any two examples, one has the first but not the second.

    Each example is in its own choice of half of the sets, so no example's sets include all of another's.
    """
    count = 2
    while math.comb(count, count // 2) < batch:
        count += 1
    choices = list(itertools.islice(itertools.combinations(range(count), count // 2), batch))
    members = torch.zeros(batch, count, dtype=torch.bool, device="cpu")
    return members.scatter_(1, torch.tensor(choices, device="cpu"), True).T
