"""Numbered examples that are read a span at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from pathkernel.core.batches import Batch, batch_size, take


@dataclass(frozen=True)
class Examples:
    """Numbered examples, of which ``read`` can make one batch from any span that lies within one of ``stretches``."""

    read: Callable[[slice], Batch]
    stretches: list[slice]

    @staticmethod
    def of(batch: Batch) -> "Examples":
        size = batch_size(batch) or 0
        return Examples(lambda span: take(batch, span, size), [slice(0, size)])

    def within(self, span: slice) -> "Examples":
        cut = (slice(max(each.start, span.start), min(each.stop, span.stop)) for each in self.stretches)
        return Examples(self.read, [each for each in cut if each.start < each.stop])
