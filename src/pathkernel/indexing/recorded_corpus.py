"""A recorded run's examples, with the weights that its loop gave them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pathkernel.core.batches import Batch
from pathkernel.core.ids import Id
from pathkernel.indexing.corpus import Corpus, Labelled
from pathkernel.store.events import Backward, Forward
from pathkernel.store.recording import Recording

_UNEVEN = 2.0  # the variance of the examples' visits, over that of drawing them at random


class RecordedCorpus(Corpus):
    """A run's examples as the loss first saw them, in the batches that brought them."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @cached_property
    def groups(self) -> Sequence[Sequence[Id]]:
        return [new.ids for new in self._recording.newcomers]

    @property
    def dataset_size(self) -> int | None:
        return self._recording.dataset_size

    def read(self, number: int, view: int = 0) -> Labelled:
        new = self._recording.newcomers[number]
        batch, size = self._recording.first_view(new.step, new.forward)
        return list(new.ids), batch if len(new.rows) == size else self._recording.rows_of(batch, new.rows, size)

    def example(self, id_: Id) -> Batch:
        return self._recording.example(id_)

    def emphasis(self) -> Tensor | None:
        """Only what a fresh seed would repeat counts: not the size of an example's batches, nor its luck in draws."""
        totals, visits = torch.zeros(2, len(self.ids), dtype=torch.float64)
        for step in range(self._recording.steps):
            for _, forward, weights in self._weighted_passes(step):
                by_token = weights.reshape(len(weights), -1).double()
                each = by_token.sum(1) / by_token.count_nonzero(1).clamp(min=1)
                if each.any():
                    columns = self.columns(forward.ids or ())
                    totals.index_add_(0, columns, each / each[each != 0].abs().mean())
                    visits.index_add_(0, columns, torch.ones_like(each))
        oversampled = len(visits) > 1 and visits.var() > _UNEVEN * visits.mean()
        found = totals if oversampled else totals / visits.clamp(min=1)
        return found / found.abs().mean() if found.any() else None

    def token_mask(self, number: int) -> Tensor | None:
        new = self._recording.newcomers[number]
        for place, _, weights in self._weighted_passes(new.step):
            if place == new.forward and weights.ndim > 1:
                mask = weights[list(new.rows)] != 0
                mask[~mask.flatten(1).any(1)] = True  # the weight of a whole example is its emphasis
                return None if mask.all() else mask
        return None

    def _weighted_passes(self, step: int) -> Iterator[tuple[int, Forward, Tensor]]:
        """Each pass over examples that took part in a backward pass, after its number, and with its losses' weights."""
        events = self._recording.step(step)
        forwards = [event for event in events if isinstance(event, Forward)]
        for event in events:
            if isinstance(event, Backward):
                for place, weights in zip(event.forwards, event.weights, strict=True):
                    if forwards[place].ids is not None:
                        yield place, forwards[place], weights.cpu()
