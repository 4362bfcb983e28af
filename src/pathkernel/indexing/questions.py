"""The queries of one question to an index, read a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.asking import check_ordered, in_dataset_order
from pathkernel.core.batches import Batch, batch_size, copy_batch, to_device
from pathkernel.core.data import Batches, Data, blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import log_likelihood
from pathkernel.core.queries import Queries, check_finite
from pathkernel.indexing.corpus import holds_batches, loader_of_examples
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.identity import batch_digest
from pathkernel.indexing.projection import Projector
from pathkernel.results import Subject

_BLOCK = 512


class QueryStream:
    """Queries with their output. Use it inside ``projector.path.working()``.

    Args:
        projector: The model and the basis.
        function: The output. If it is the loss, the output is minus that.
        queries: A batch, a Dataset or a loader.
    """

    def __init__(self, projector: Projector, function: Evaluator, queries: Data) -> None:
        self._projector, self.function, self._queries = projector, function, loader_of_examples(queries, _BLOCK)
        self._kept: list[tuple[Any, int]] = []  # what the result holds of each block, with its number of queries
        self._again: Data = None  # the blocks, for evaluating other models

    def blocks(self) -> Iterator[Batch]:
        """The queries in order. Nothing is kept, so there may be any number."""
        check_ordered(self._queries)
        queries = in_dataset_order(self._queries)
        return self._blocks(queries if isinstance(queries, Iterator) else self._batches())

    def keep(self, block: Batch, count: int) -> None:
        """Notes a block for the result's reports."""
        self._kept.append((to_device(copy_batch(block), torch.device("cpu")), count))

    def vectors(self, *, keep: bool) -> Iterator[Tensor]:
        """The outputs' gradients in the leading directions, averaged along the path, a block at a time."""
        first = 0
        for block in self.blocks():
            vectors = self.function.sign * self._projector.averaged(self.function, block)
            check_finite(vectors, first, "gradient")
            if self.function.couples and len(vectors) == 1 and not vectors.any():
                raise PathKernelError(
                    "This output compares the queries of a batch with each other, so one alone has no gradient. Ask in "
                    "a batch with its negatives, or give an `output` such as the pair's similarity."
                )
            if keep:
                self.keep(block, len(vectors))
            first += len(vectors)
            yield vectors

    def mean_vector(self) -> Tensor:
        """The same for the mean of the outputs, ``(1, D)``."""
        self._again = self._batches()
        vector, count = self._projector.mean(self.function, lambda: self._blocks(self._again))
        if not vector.isfinite().all():
            raise PathKernelError("The gradient of a validation example is NaN or infinite. Check the set for NaN.")
        digests = [batch_digest(([], block))[0] for block in self._again]
        self._kept = [("".join(digests), count)]
        return self.function.sign * vector

    def subject(self, about: Subject) -> Subject:
        """``about``, asked this question."""
        path = self._projector.path
        if self.function.name == "loss":
            asked = Queries(path, log_likelihood(path.loss), None, 0, "the log-likelihood")
        else:
            asked = Queries(path, self.function.function, None, 0)
        return replace(about.asked(asked), queries=self._kept, pooled=self._again is not None)

    def evaluate(self, model: nn.Module) -> Tensor:
        """The outputs under another model, such as a retrained one."""
        found = []
        with self._projector.path.working():
            for block in self._again or [block for block, _ in self._kept]:
                for chunk in self.function.chunks(block):
                    found.append(self.function.sign * self.function.values(chunk, 0, model).detach())
        outputs = torch.cat(found)
        return outputs if self._again is None else outputs.mean()[None]

    def _batches(self) -> Iterable[Batch]:
        return Batches(self._queries) if holds_batches(self._queries) else [self._queries]

    def _blocks(self, batches: Any) -> Iterator[Batch]:
        empty = True
        for batch in batches:
            size = batch_size(batch)
            if batch is None or size == 0:
                continue
            empty = False
            if size is not None and size > _BLOCK and self.function.count_if_whole(batch) is None:
                yield from blocks(batch, _BLOCK)
            else:
                yield batch
        if empty:
            raise PathKernelError("There is no query. Pass at least one, in the form that the loss takes.")
