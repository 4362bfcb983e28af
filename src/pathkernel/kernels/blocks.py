"""A Gram matrix, one block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import isqrt
from typing import Generic, TypeVar

import torch

from pathkernel.core.batches import Batch, batch_size
from pathkernel.core.data import blocks
from pathkernel.core.spans import Examples

Features = TypeVar("Features")


@dataclass(frozen=True)
class Blocks(Generic[Features]):
    """How to compute a kernel: ``embed`` each block of examples, then ``pair`` every two blocks.

    A block has ``rows`` examples, and the features of ``held`` blocks stay in memory. Each example takes ``outputs``
    rows of the result.
    """

    embed: Callable[[Batch], Features]
    pair: Callable[[Features, Features], torch.Tensor]
    rows: int
    held: int
    outputs: int = 1

    def spans(self, examples: Examples) -> list[slice]:
        spans = []
        for stretch in examples.stretches:
            for start in range(stretch.start, stretch.stop, self.rows):
                spans.append(slice(start, min(start + self.rows, stretch.stop)))
        return spans

    def batches(self, batch: Batch) -> Iterator[Batch]:
        return blocks(batch, self.rows)

    def pairs(self, a: Examples, b: Examples | None) -> Iterator[tuple[slice, slice, Features, Features]]:
        """The rows, columns and two features of each block. Without ``b``, only those on and above the diagonal."""
        symmetric, b = b is None, b or a
        left, right = self.spans(a), self.spans(b)
        held: dict[int, Features] = {}
        for first in range(0, len(left), self.held):
            held.clear()
            for i, span in enumerate(left[first : first + self.held], first):
                held[i] = self.embed(a.read(span))
            for j in range(first if symmetric else 0, len(right)):
                columns = held[j] if symmetric and j in held else self.embed(b.read(right[j]))
                for i in held:
                    if i <= j or not symmetric:
                        yield left[i], right[j], held[i], columns

    def gram(self, a: Batch, b: Batch | None, total: torch.Tensor | None = None) -> torch.Tensor:
        """The Gram matrix on the CPU, added into ``total`` where that is given."""
        write = torch.Tensor.copy_ if total is None else torch.Tensor.add_
        for rows, columns, left, right in self.pairs(Examples.of(a), None if b is None else Examples.of(b)):
            block = self.pair(left, right).cpu()
            if total is None:
                shape = [(batch_size(batch) or 0) * self.outputs for batch in (a, a if b is None else b)]
                total = torch.empty(shape, dtype=block.dtype, device="cpu")
            rows, columns = (slice(span.start * self.outputs, span.stop * self.outputs) for span in (rows, columns))
            if b is None and rows == columns:
                block = (block + block.T).mul_(0.5)  # symmetric to the last bit
            elif b is None:
                write(total[columns, rows], block.T)
            write(total[rows, columns], block)
        assert total is not None
        return total


def fit(memory: int, *, per_example: int, per_pair: int, most: int) -> tuple[int, int]:
    """``rows`` and ``held`` for a budget: half of it for one pair of blocks at work, half for features that wait.

    >>> fit(10**6, per_example=1000, per_pair=8, most=100)
    (100, 5)
    """
    rows = max(1, min(most, memory // (8 * per_example), isqrt(memory // (4 * per_pair))))
    return rows, max(1, memory // (2 * per_example * rows))
