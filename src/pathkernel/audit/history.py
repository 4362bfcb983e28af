"""What a recording says about each example's loss. Nothing here runs a model."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.store.recording import Recording

WINDOW = 501
"""Visits whose median loss stands for their time in training."""


@dataclass(frozen=True)
class Visits:
    """Each time that an example's loss was taken, in order: its position among the ids, the step, and the loss.

    ``mixed`` says that some of the losses were those of mixtures of examples.
    """

    columns: np.ndarray
    steps: np.ndarray
    losses: np.ndarray
    mixed: bool = False

    @classmethod
    def finite(cls, columns: np.ndarray, steps: np.ndarray, losses: np.ndarray) -> Self:
        """Without the steps that GradScaler skipped, and the losses that the loop masked."""
        kept = np.isfinite(losses)
        if not kept.any():
            raise PathKernelError("No loss is finite, so there is nothing to audit. Check the data for NaN.")
        return cls(columns[kept], steps[kept], losses[kept])

    @classmethod
    def of(cls, recording: Recording) -> Self:
        steps, ids, losses, mixed = [], [], [], False
        for step in range(recording.steps):
            for forward in recording.forwards(step):
                if forward.ids is not None:
                    steps.append(np.full(len(forward.ids), step))
                    ids.append(forward.ids)
                    losses.append(forward.losses)
                    mixed |= forward.mixture is not None
        columns = recording.columns(chain.from_iterable(ids)).numpy()
        visits = cls.finite(columns, np.concatenate(steps), torch.cat(losses).double().numpy())
        return replace(visits, mixed=mixed)

    def steps_at(self, shares: list[float]) -> np.ndarray:
        """The steps after which those ``shares`` of all loss had been met.

        By this clock, a long tail of training at a loss near zero, in which wrong labels are memorised, is short.
        """
        total = np.cumsum(self.losses - self.losses.min())
        return self.steps[np.searchsorted(total, total[-1] * np.array(shares))] + 1

    def relative_sizes(self, count: int) -> np.ndarray:
        """For each of ``count`` examples, how high its losses were for their time.

        The root of a loss's excess over the smallest is like the size of a residual. Each is divided by the median of
        its time, so that all epochs count alike.
        """
        roots = np.sqrt(self.losses - self.losses.min())
        typical = pd.Series(roots).rolling(WINDOW, min_periods=1, center=True).median().to_numpy()
        # A model that fits to rounding error would otherwise have its rounding errors ranked.
        relative = roots / (typical + 1e-3 * roots.mean() + 1e-300)
        return np.bincount(self.columns, relative, count) / np.maximum(np.bincount(self.columns, minlength=count), 1)
