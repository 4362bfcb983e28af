"""Cosines of whitened gradients: estimated from the sketches, and exact for each query's shortlist."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.batches import Batch, concatenate, form_of
from pathkernel.core.queries import check_finite
from pathkernel.indexing.basis import Basis, Gradients
from pathkernel.indexing.corpus import ROWS, Corpus
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.projection import Projector
from pathkernel.indexing.vectors import Vectors

SHORTLIST = 32


class Whitened:
    """The whitened gradients of ``count`` values, in all dimensions."""

    def __init__(self, basis: Basis, gradients: Gradients, count: int) -> None:
        self.gradients = basis.whitened(gradients)
        squares = basis.zeros(count)
        for gradient in self.gradients.values():
            squares += gradient.squared_norms()
        self.lengths = squares.sqrt()

    def cosines(self, other: "Whitened") -> Tensor:
        """On the CPU. A gradient of zero is like no other."""
        lengths = torch.outer(self.lengths, other.lengths)
        products = torch.zeros_like(lengths)
        for name, gradient in self.gradients.items():
            if name in other.gradients:
                products += gradient.gram(other.gradients[name])
        return torch.where(lengths > 0, products / lengths, 0.0).clamp(-1, 1).cpu()


class Cosines:
    """Compares gradients at the path's middle model, where the whitening was fitted.

    Args:
        projector: The model and the basis.
        sketches: The examples' sketches, of length one.
        loss: The loss that the sketches were made from.
        corpus: The training examples.
        rescores: Whether shortlists are scored again, which reads the examples.
    """

    def __init__(
        self, projector: Projector, sketches: Vectors, loss: Evaluator, corpus: Corpus, *, rescores: bool
    ) -> None:
        self._projector, self._sketches, self._loss, self._corpus = projector, sketches, loss, corpus
        self._basis, self._model = projector.basis, projector.path.middle
        self._rescores = rescores

    def of_queries(self, output: Evaluator, batch: Batch, first: int) -> Iterator[Tensor]:
        """The ``(Q, N)`` cosines of a few queries at a time. ``first`` is the number of the batch's first query."""
        sign = output.sign
        for gradients, count in self._projector.gradients(output, batch, self._model):
            sketches = self._basis.sketch(gradients, count)
            check_finite(sketches, first, "gradient")
            cosines = self._estimates(sign * sketches)
            if self._rescores:
                self._rescore(cosines, gradients, sign)
            first += count
            yield cosines

    def of_examples(self, columns: Tensor) -> Tensor:
        """The same for the training examples in ``columns``."""
        return self._estimates(self._sketches.rows(columns).to(self._basis.zeros()))

    def _estimates(self, sketches: Tensor) -> Tensor:
        cosines = torch.empty(len(sketches), len(self._corpus.ids), dtype=sketches.dtype)
        largest = sketches.abs().amax(1, keepdim=True).clamp(min=torch.finfo(sketches.dtype).tiny)
        for columns, products in self._sketches.products(F.normalize(sketches / largest)):
            cosines[:, columns] = products
        return cosines.clamp_(-1, 1)

    def _rescore(self, cosines: Tensor, gradients: Gradients, sign: int) -> None:
        nearest = cosines.topk(min(SHORTLIST, cosines.shape[1])).indices
        listed = torch.zeros_like(cosines, dtype=torch.bool).scatter_(1, nearest, value=True)
        queries = Whitened(self._basis, gradients, len(cosines))
        for columns, batch in self._batches(nearest.unique().tolist()):
            for found, count in self._projector.gradients(self._loss, batch, self._model, len(columns)):
                exact = -sign * queries.cosines(Whitened(self._basis, found, count))
                here, columns = columns[:count], columns[count:]
                cosines[:, here] = torch.where(listed[:, here], exact, cosines[:, here])

    def _batches(self, columns: Sequence[int]) -> Iterator[tuple[list[int], Batch]]:
        """The examples in ``columns``, with those of one shape joined."""
        for start in range(0, len(columns), 4 * ROWS):
            alike: dict[tuple, dict[int, Batch]] = defaultdict(dict)
            for column in columns[start : start + 4 * ROWS]:
                example = self._corpus.example(self._corpus.ids[column])
                alike[tuple(form_of(example, 1))][column] = example
            for examples in alike.values():
                yield list(examples), concatenate(list(examples.values()), 1)
