"""From batches to the index's vectors."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from pathkernel.core.batches import Batch, batch_size
from pathkernel.gradients import Dense, ExampleGradients, widened
from pathkernel.indexing.basis import Basis, Gradients
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.path import ModelPath


class Projector:
    """Takes gradients along a path, and projects them."""

    def __init__(self, path: ModelPath, basis: Basis) -> None:
        self.path, self.basis = path, basis
        self.example_gradients = ExampleGradients(path.trained)

    def gradients(
        self, function: Evaluator, batch: Batch, model: int, count: int | None = None, mask: Tensor | None = None
    ) -> Iterator[tuple[Gradients, int]]:
        """At one model, the per-example gradients of a few examples at a time, with their number.

        ``mask`` selects among the function's values for each token.
        """
        self.path.go_to(model)
        for chunk in function.chunks(batch, count):
            self.path.go_to(model)  # the caller may have moved it
            values = function.values(chunk, model, mask=None if mask is None else mask[: chunk.count])
            mask = None if mask is None else mask[len(values) :]
            yield self.example_gradients(values), len(values)

    def averaged(self, function: Evaluator, batch: Batch, count: int | None = None) -> Tensor:
        """Each example's gradient in the leading directions, averaged along the path, ``(B, D)``."""
        if (count or batch_size(batch)) == 1:
            vector, found = self.mean(function, lambda: [batch])
            if found == 1:
                return vector
        total = self.basis.zeros()
        for model, share in enumerate(self.path.shares):
            parts = [self.basis.leading(*each) for each in self.gradients(function, batch, model, count)]
            total = total.add(torch.cat(parts), alpha=share)
        return total

    def mean(self, function: Evaluator, batches: Callable[[], Iterable[Batch]]) -> tuple[Tensor, int]:
        """The mean of those vectors, ``(1, D)``, and the number of examples. It needs no per-example gradients."""
        names, parameters = list(self.path.trained), list(self.path.trained.values())
        totals: dict[str, Tensor] = {}
        count = 0
        for model, share in enumerate(self.path.shares):
            self.path.go_to(model)
            count = 0
            for batch in batches():
                for chunk in function.chunks(batch):
                    values = function.values(chunk, model)
                    count += len(values)
                    found = torch.autograd.grad(values.sum(), parameters, allow_unused=True)
                    _add_to(totals, dict(zip(names, found, strict=True)), share)
        gradients = {name: Dense(total[None]) for name, total in totals.items()}
        return self.basis.leading(gradients, 1) / max(count, 1), count


def _add_to(totals: dict[str, Tensor], gradients: dict[str, Tensor | None], share: float) -> None:
    for name, gradient in gradients.items():
        if gradient is None:
            continue
        if name in totals:
            totals[name].add_(gradient, alpha=share)
        else:
            totals[name] = widened(gradient.to_dense()) * share
