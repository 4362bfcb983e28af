"""Recognises a step of SGD that the loop takes itself, as in ``p.data.add_(p.grad, alpha=-lr)``."""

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
    single = torch.tensor(estimate, dtype=torch.promote_types(gradients[0].dtype, torch.float32))
    neighbours = [float(single * (1 + steps * torch.finfo(single.dtype).eps / 2)) for steps in range(-8, 9)]
    for rate in [*roundings(estimate), *neighbours]:
        if is_exact(rate):
            return rate
    if is_close(estimate):  # `p -= lr * p.grad` rounds twice
        return estimate
    raise RecordingError(
        "Without an optimizer, the loop must move all weights by minus one learning rate times their gradients, and "
        "this step did something else. Put the step in a torch.optim.Optimizer, and pass that."
    )
