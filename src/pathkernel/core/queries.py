"""The numbers to explain, evaluated on any subset of the queries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, copy_batch, take, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss, Output, unsqueezed
from pathkernel.core.memory import saved_bytes

SAMPLE = 4
"""How many queries stand for the others when the package probes an output."""


class AskedModel(Protocol):
    """What queries need of whoever holds the model. They use the weights and the mode that it has when called."""

    model: nn.Module
    loss: Loss
    device: torch.device

    @property
    def trained(self) -> dict[str, Tensor]:
        """The parameters that gradients are taken by."""

    def plain_recurrence(self) -> AbstractContextManager:
        """A context in which recurrent layers have gradients in eval mode."""


@dataclass(frozen=True)
class Queries:
    """One batch of queries with their output. Make it with ``asking.ask``, and call it for the ``(Q,)`` values."""

    asked: AskedModel
    output: Output
    batch: Batch
    count: int
    name: str = "the output"  # in a sentence
    first: int = 0  # the number, among all of the user's queries, of the first one here
    rows: Tensor | None = None  # of a batch that cannot be split, the rows that are wanted
    random: dict[str, Any] | None = None  # an output that samples must draw the same numbers at every point
    graph_bytes: int = 0  # what one query's forward and backward pass take
    at_once: int = SAMPLE  # how many of those fit the budget

    def __call__(self) -> Tensor:
        """With autograd on, even for values alone: a loss may need it, and attention has other kernels without."""
        return self._on(self.asked.model)

    def __getitem__(self, rows: slice | Sequence[int]) -> "Queries":
        chosen = torch.arange(self.count)[rows if isinstance(rows, slice) else list(rows)]
        part = replace(self, count=len(chosen), first=self.first + int(chosen[0]))
        if self.rows is not None:
            return replace(part, rows=self.rows[chosen])
        return replace(part, batch=take(self.batch, rows, self.count))

    @property
    def parts(self) -> Sequence["Queries"]:
        """The single batches that these queries consist of."""
        return [self]

    def blocks(self, size: int, within: range | None = None) -> list[slice]:
        """Spans of at most ``size`` queries that can each go through the model as one batch."""
        within = range(self.count) if within is None else within
        return [slice(start, min(start + size, within.stop)) for start in within[::size]]

    def pieces(self) -> Iterator["Queries"]:
        """The queries in order, in batches that fit the budget as far as they can be split."""
        for part in self.parts:
            size = part.at_once if part.rows is None else part.count
            for rows in part.blocks(size):
                yield part[rows]

    def terms(self) -> Iterator[Tensor]:
        """Graphs whose values add up to the outputs, made one at a time."""
        yield self()

    def values(self, model: nn.Module | None = None) -> Tensor:
        """All outputs without a graph, by default of the asked model."""
        model = self.asked.model if model is None else model
        return torch.cat([piece._on(model).detach() for piece in self.pieces()])

    def check(self) -> None:
        """Refuses outputs without a finite value or a gradient."""
        for piece in self.pieces():
            check_finite(piece().detach(), piece.first, "output")
        trained = list(self.asked.trained.values())
        if not trained:
            return
        sample = self.parts[0][:SAMPLE]
        total = sample().sum()
        found = torch.autograd.grad(total, trained, allow_unused=True) if total.requires_grad else ()
        gradients = [gradient for gradient in found if gradient is not None]
        if not gradients:
            raise PathKernelError(
                "The output has no gradient with respect to the trained weights. Compute it from the model that it "
                "is given, without argmax, .item(), .detach() or no_grad."
            )
        alone = sample.rows is not None and sample.count == 1
        if alone and not any(gradient.to_dense().any() for gradient in gradients):
            raise PathKernelError(
                "This output compares the queries of a batch with each other, so for one query alone it is constant. "
                "Ask in a batch with its negatives, or give an `output` such as the pair's similarity."
            )

    def measured_bytes(self) -> int:
        """For one query: the saved activations, and about three times as much in passing values and gradients."""
        sample = self[:2] if self.rows is None else self
        _, size = saved_bytes(sample, self.asked.model.parameters())
        return 4 * size // sample.count

    def _on(self, model: nn.Module) -> Tensor:
        device = next(model.parameters()).device
        batch = copy_batch(self.batch)
        randomness.restore(self.random or {}, device)
        with self.asked.plain_recurrence(), torch.enable_grad():
            values = self.output(model, batch if device == self.asked.device else to_device(batch, device))
        if self.rows is None:
            return unsqueezed(values, self.count)
        return values.reshape(-1)[to_device(self.rows, values.device)]


@dataclass(frozen=True)
class Chained(Queries):
    """The queries of several batches that cannot be joined, as when their padding differs."""

    batches: Sequence[Queries] = ()

    @property
    def parts(self) -> Sequence[Queries]:
        return self.batches

    def __call__(self) -> Tensor:
        return torch.cat([part() for part in self.parts])

    def __getitem__(self, rows: slice | Sequence[int]) -> Queries:
        """The rows must lie in one batch, as those of ``blocks`` do."""
        chosen = range(self.count)[rows] if isinstance(rows, slice) else rows
        part = next(part for part in reversed(self.parts) if part.first <= chosen[0])
        return part[[row - part.first for row in chosen]]

    def blocks(self, size: int, within: range | None = None) -> list[slice]:
        within = range(self.count) if within is None else within
        blocks = []
        for part in self.parts:
            overlap = range(max(part.first, within.start), min(part.first + part.count, within.stop))
            blocks += part.blocks(size, overlap)
        return blocks


@dataclass(frozen=True)
class Pooled(Queries):
    """One query: the mean output over many, which go through the model a few at a time."""

    batches: Sequence[Queries] = ()

    @staticmethod
    def over(queries: Queries) -> "Pooled":
        largest = max(piece.count * piece.graph_bytes for piece in queries.pieces())
        return Pooled(queries.asked, queries.output, None, 1, queries.name, graph_bytes=largest, batches=queries.parts)

    @property
    def parts(self) -> Sequence[Queries]:
        return self.batches

    def __call__(self) -> Tensor:
        return torch.stack(list(self.terms())).sum(0)

    def __getitem__(self, rows: slice | Sequence[int]) -> "Pooled":
        return self

    def terms(self) -> Iterator[Tensor]:
        count = sum(part.count for part in self.parts)
        for piece in self.pieces():
            yield piece().sum()[None] / count

    def values(self, model: nn.Module | None = None) -> Tensor:
        return super().values(model).mean()[None]


def agree(one: Tensor, other: Tensor) -> bool:
    """Whether two computations of the same outputs differ by no more than rounding."""
    if one.shape != other.shape:
        return False
    eps = torch.finfo(one.dtype).eps
    scale = float(one.detach().nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0.0
    return torch.allclose(one, other, rtol=0, atol=eps**0.5 * scale + 10 * eps, equal_nan=True)


def check_finite(values: Tensor, first: int, what: str) -> None:
    """``values`` has a row for each query, from number ``first``."""
    broken = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()
    if len(broken):
        raise PathKernelError(
            f"The {what} of query {first + int(broken[0])} is NaN or infinite. Check that query for NaN, or choose "
            "an output that stays finite along the training path, such as a logit or a log-probability."
        )


Evaluate = Callable[[nn.Module], Tensor]
"""The queries' outputs under another model, such as a retrained one."""
