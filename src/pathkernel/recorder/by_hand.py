"""Recognises a step of SGD that the loop takes itself, as in ``p.data.add_(p.grad, alpha=-lr)``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pathkernel.core.errors import RecordingError
from pathkernel.recorder.weights import best_multiple, is_rounding, roundings


def learning_rate(old: Sequence[Tensor], new: Sequence[Tensor], gradients: Sequence[Tensor], last: float) -> float:
    """The rate at which ``gradients`` take the weights from ``old`` to ``new``. ``last`` is the step before's."""
    triples = list(zip(old, new, gradients, strict=True))

    def is_exact(rate: float) -> bool:
        return all(torch.equal(before.add(gradient, alpha=-rate), after) for before, after, gradient in triples)

    def is_close(rate: float) -> bool:
        errors = (
            (before.add(gradient, alpha=-rate) - after, after, after - before) for before, after, gradient in triples
        )
        return all(is_rounding(*each) for each in errors)

    if is_exact(last):
        return last
    estimate = best_multiple(gradients, [before - after for before, after, _ in triples])
    for rate in [*roundings(estimate), *_consistent_rates(triples)]:
        if is_exact(rate):
            return rate
    if is_close(estimate):  # `p -= lr * p.grad` rounds twice
        return estimate
    raise RecordingError(
        "Without an optimizer, the loop must move all weights by minus one learning rate times their gradients, and "
        "this step did something else. Put the step in a torch.optim.Optimizer, and pass that."
    )


def _consistent_rates(triples: Sequence[tuple[Tensor, Tensor, Tensor]]) -> list[float]:
    """Each weight allows the rates that round to its new value. These lie in the middle of what all allow."""
    low, high = -math.inf, math.inf
    for before, after, gradient in triples:
        moved = gradient != 0
        if not moved.any():
            continue
        spacing = after.abs().nextafter(after.new_tensor(math.inf)) - after.abs()
        before, after, gradient, spacing = (each[moved].cpu().double() for each in (before, after, gradient, spacing))
        rates, slack = (before - after) / gradient, spacing / (2 * gradient.abs())
        low, high = max(low, float((rates - slack).max())), min(high, float((rates + slack).min()))
    return [low + part * (high - low) for part in (0.5, 0.25, 0.75, 0.1, 0.9)]
