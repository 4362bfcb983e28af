"""Chooses the form of a network's curvature, and makes the passes over the data that it needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from rich.filesize import decimal
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.uncertainty.curvature import Curvature, FunctionSpace, WeightSpace
from pathkernel.uncertainty.examples import LabelledData
from pathkernel.uncertainty.kronecker import Kronecker
from pathkernel.uncertainty.likelihoods import Regression
from pathkernel.uncertainty.network import Gradients, LinearisedNetwork, Sizes

_EXACT_WORK = 5e11  # floating-point operations, to fit and then predict 1,000 inputs: about ten seconds on one core
_BASIS_EXAMPLES = 10_000  # any basis is valid, so a sample is enough to find a good one
_PROBES = 50_000  # backward passes of single examples, past which random probes stand in for the full information


@dataclass(frozen=True)
class DataSummary:
    """What a forward pass over the data finds."""

    examples: int
    sizes: Sizes
    errors: Tensor  # the mean squared residual of each latent value; ones for a classifier

    @classmethod
    def of(cls, network: LinearisedNetwork, data: LabelledData, memory: int) -> "DataSummary":
        sizes, likelihood = network.sizes(next(data.blocks(2))[0]), network.likelihood
        count, squares, magnitude = 0, torch.zeros(sizes.latents, dtype=torch.float64), 0.0
        for inputs, targets in data.blocks(sizes.block(1, memory)):
            outputs, targets = network.outputs(inputs).cpu().double(), targets.cpu()
            count += len(outputs)
            if isinstance(likelihood, Regression):
                squares += likelihood.residuals(outputs, targets).square().sum(0)
                magnitude = max(magnitude, float(targets.double().abs().max()))
            else:
                likelihood.nll(outputs, targets)  # refuses labels that do not belong to the likelihood
                squares += len(outputs)
        rounding = torch.finfo(torch.float32).eps * (magnitude or 1.0)
        return cls(count, sizes, (squares / count).where(squares > 0, rounding**2))


def fit_curvature(
    network: LinearisedNetwork, data: LabelledData, summary: DataSummary, *, units: Tensor, method: str, memory: int
) -> Curvature:
    """The curvature, where the noise of latent value c has the variance ``units[c]``."""
    sizes = summary.sizes
    form = _choose(network, summary, method, memory)
    stride = math.ceil(summary.examples / _BASIS_EXAMPLES)
    probes = min(sizes.rank, math.ceil(_PROBES / summary.examples)) if form is Kronecker else sizes.rank
    generator = torch.Generator().manual_seed(0)

    def rows(probes: int, stride: int, advance: Callable[[int], None]) -> Iterator[Gradients]:
        extra = network.count if form is WeightSpace else 0
        for inputs, targets in data.blocks(sizes.block(probes, memory, extra), stride):
            directions = _directions(probes, len(targets), sizes.rank, generator)
            yield from network.fisher_rows(inputs, directions * units[: sizes.rank].rsqrt())
            advance(len(targets))

    with progress("Fitting the posterior", summary.examples) as advance:
        if form is WeightSpace:
            return WeightSpace.fit(rows(probes, 1, advance), network.count, network.device)
        if form is FunctionSpace:
            return FunctionSpace.fit(rows(probes, 1, advance))
        return Kronecker.fit(rows(1, stride, lambda _: None), rows(probes, 1, advance), network.weights)


def _directions(probes: int, examples: int, rank: int, generator: torch.Generator) -> Tensor:
    """Vectors whose outer products add up to the identity: exactly if there are ``rank``, else on average."""
    if probes == rank:
        return torch.eye(rank)
    return (2.0 * torch.randint(2, (probes, examples, rank), generator=generator) - 1) / math.sqrt(probes)


def _choose(network: LinearisedNetwork, summary: DataSummary, method: str, memory: int) -> type[Curvature]:
    sizes = summary.sizes
    rows = summary.examples * sizes.rank
    in_weights = network.count <= rows
    side, width = (network.count, network.count) if in_weights else (rows, sizes.width)
    needed = 8 * side * (4 * side + (0 if in_weights else 2 * width))
    work = 9 * side**3 + 2 * rows * side * width + 2000 * sizes.latents * side * (side + width)
    if method == "exact" and needed > memory:
        raise PathKernelError(
            f"The exact posterior of {network.count:,} weights and {summary.examples:,} examples needs "
            f"{decimal(needed)}, past the budget of {decimal(memory)}. Raise `memory`, freeze some layers, or leave "
            "out method='exact'."
        )
    if method == "exact" or (method == "auto" and needed <= memory and work <= _EXACT_WORK):
        return WeightSpace if in_weights else FunctionSpace
    return Kronecker
