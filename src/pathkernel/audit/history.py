"""What the recording itself says about each example. Nothing here runs a model."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.report.views import labels_in
from pathkernel.store.first_views import FirstViews
from pathkernel.store.recording import Recording


def stated_labels(views: FirstViews) -> list[Any]:
    """Each example's label as its batch states it, or None."""
    stated = [label for batch, size in views for label in labels_in(batch, size)]
    return [stated[row] for row in views.rows.tolist()]


@dataclass(frozen=True)
class Visits:
    """Each time that an example was trained on, in order: its column among the ids, the step, and its loss."""

    columns: Tensor
    steps: Tensor
    losses: Tensor

    @staticmethod
    def of(recording: Recording) -> "Visits":
        passes = [
            (step, forward.ids, forward.losses)
            for step in range(recording.steps)
            for forward in recording.forwards(step)
            if forward.ids is not None
        ]
        steps, ids, losses = zip(*passes, strict=True)
        values = torch.cat(losses).double()
        finite = values.isfinite()  # others are from steps that GradScaler skipped, or losses that the loop masked
        if not finite.any():
            raise PathKernelError("No recorded loss is finite, so there is nothing to audit. Check the data for NaN.")
        times = torch.tensor(steps).repeat_interleave(torch.tensor(list(map(len, ids))))
        return Visits(recording.columns(chain.from_iterable(ids))[finite], times[finite], values[finite])

    def learning_points(self, stored: list[int], count: int) -> dict[int, float]:
        """Steps among ``stored`` that are evenly spaced in cumulative loss, each with a weight. They add up to 1.

        A long tail of training at a loss near zero, in which wrong labels are memorised, then counts for little.
        """
        total = (self.losses - self.losses.min()).cumsum(0)
        targets = self.steps[torch.searchsorted(total, total[-1] * (torch.arange(count) + 0.5) / count)] + 1
        nearest = Counter(min(stored, key=lambda step: abs(step - target)) for target in targets.tolist())
        return {step: times / count for step, times in nearest.items()}
