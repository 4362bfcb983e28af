"""The one small network behind both estimators. It uses only layers that explain by the fast route."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathkernel.core.batches import take
from pathkernel.tabular.features import Features, Inputs

GAIN = 0.3  # ramps, codes and terms can fit single rows, so they learn more slowly than the plain numbers
MOST_RAMPS = 4096  # over all columns
BLOCK = 1024  # rows that are evaluated at once


@dataclass(frozen=True)
class Shape:
    """The widths of the inputs, the sizes of the embedding tables, and how many ramps split each rank.

    The gains, where there are any, multiply the numbers and the ramps of each rank.
    """

    numbers: int
    ranks: int
    vectors: int
    codes: int
    terms: int
    ramps: int
    outputs: int
    number_gains: Sequence[float] = ()
    rank_gains: Sequence[float] = ()

    @classmethod
    def of(cls, features: Features, inputs: Inputs, outputs: int) -> Self:
        numbers, ranks, vectors = (
            inputs[name].shape[1] if name in inputs else 0 for name in ("numbers", "ranks", "vectors")
        )
        rows = len(next(iter(inputs.values())))
        ramps = int(min(max(math.sqrt(rows) / 3, 4), 64, MOST_RAMPS / max(ranks, 1)))
        return cls(numbers, ranks, vectors, features.codes, features.terms, ramps, outputs)

    @property
    def width(self) -> int:
        return 64 if self.outputs <= 100 else 128

    @property
    def last_width(self) -> int:
        """Terms hold nearly all parameters of a model that has them, and with few outputs need few units."""
        fewest = 16 if self.numbers or self.codes else 4
        return min(self.width, max(fewest, 2 * self.outputs)) if self.terms else self.width


class TableNetwork(nn.Module):
    """Numbers and categories pass through two hidden layers. Terms and vectors are added to the second, linearly.

    Ranks become ramps, the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (2022). Weights that read
    ramps, codes, terms and vectors start at zero, so whatever training never saw has no effect.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, last = shape.width, shape.last_width
        if shape.numbers:
            self.numbers = zeroed(nn.Linear(shape.numbers + shape.ranks * shape.ramps, width, bias=False))
            nn.init.normal_(self.numbers.weight[:, : shape.numbers], std=0.5 / math.sqrt(shape.numbers))
        if shape.codes:
            self.categories = zeroed(nn.Embedding(shape.codes, width))
        if shape.numbers or shape.codes:
            self.bias = nn.Parameter(0.1 * torch.randn(width))
            self.hidden = nn.Linear(width, last)
        if shape.terms:
            self.terms = zeroed(nn.Embedding(shape.terms, last))
        if shape.vectors:
            self.vectors = zeroed(nn.Linear(shape.vectors, last, bias=False))
        self.head = nn.Linear(last, shape.outputs)

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.head(self.last_layer(inputs))

    def last_layer(self, inputs: Inputs) -> Tensor:
        dtype, parts = self.head.weight.dtype, []
        if "numbers" in inputs or "codes" in inputs:
            parts.append(self.hidden(self.first_layer(inputs, dtype).relu()).relu())
        if "terms" in inputs:
            pace = math.sqrt(self.shape.width / self.shape.last_width)  # fewer units learn more slowly
            weights = GAIN * pace * inputs["weights"].to(dtype)
            parts.append((weights[:, None] @ self.terms(inputs["terms"]))[:, 0])
        if "vectors" in inputs:
            parts.append(self.vectors(inputs["vectors"].to(dtype)) / math.sqrt(self.shape.vectors))
        return sum(parts[1:], parts[0])

    def first_layer(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        total: Tensor = self.bias
        if "numbers" in inputs:
            columns = [gained(inputs["numbers"].to(dtype), self.shape.number_gains)]
            if "ranks" in inputs:
                columns.append(gained(ramps(inputs["ranks"].to(dtype), self.shape.ramps), self.shape.rank_gains))
            total = total + self.numbers(torch.cat(columns, 1))
        if "codes" in inputs:
            total = total + GAIN * self.summed_codes(inputs["codes"])
        return total

    def summed_codes(self, codes: Tensor) -> Tensor:
        """A bag never forms each code's vector, but it has no layer rule and no second derivative."""
        if torch.is_grad_enabled():
            return self.categories(codes).sum(1)
        return F.embedding_bag(codes, self.categories.weight, mode="sum")


def ramps(ranks: Tensor, count: int) -> Tensor:
    """Ramp k rises as the rank goes from k / count to (k + 1) / count. Each is centred for uniform ranks."""
    starts = torch.arange(count, dtype=ranks.dtype)
    risen = (ranks[..., None] * count - starts).clamp_(0, 1)
    return risen.add_((starts + 0.5) / max(count, 1) - 1).mul_(GAIN).flatten(1)


def gained(columns: Tensor, gains: Sequence[float]) -> Tensor:
    """Each gain multiplies as many neighbouring ``columns`` as every other."""
    if not gains:
        return columns
    return (columns.unflatten(1, (len(gains), -1)) * columns.new_tensor(gains)[:, None]).flatten(1)


def zeroed(layer: nn.Linear | nn.Embedding) -> nn.Linear | nn.Embedding:
    nn.init.zeros_(layer.weight)
    return layer


def untrained(shape: Shape, seed: int) -> TableNetwork:
    """Leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return TableNetwork(shape).float()


@torch.no_grad()
def evaluate(network: TableNetwork, inputs: Inputs, *, exact: bool = False) -> tuple[Tensor, Tensor]:
    """The outputs and the last hidden layer. ``exact`` is float64, where a row's answer is the same in any batch."""
    network = copy.deepcopy(network).double() if exact else network
    starts = range(0, len(next(iter(inputs.values()))), BLOCK)
    hidden = torch.cat([network.last_layer(take(inputs, slice(start, start + BLOCK))) for start in starts])
    return network.head(hidden), hidden
