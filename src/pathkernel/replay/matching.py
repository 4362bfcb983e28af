"""Finds the recorded steps that some weights may be from, by the norms that the log keeps."""

import math

from pathkernel.core.models import FlatModel, norms
from pathkernel.store.events import Edit, Update
from pathkernel.store.recording import Recording

_CANDIDATES = 4


class NormGaps:
    """How far the norm of a model's weights is from that of the recorded ones, relative to its size."""

    def __init__(self, recording: Recording, flat: FlatModel) -> None:
        self._recording, self._norms = recording, norms(flat.tensors)

    def after(self, step: int) -> float:
        events = self._recording.events(step - 1, Update, Edit)
        if not events:
            return math.inf
        last = events[-1]
        assert isinstance(last, Update | Edit)
        if isinstance(last, Edit):
            indices = list(range(len(self._norms)))
        else:
            indices = [index for group in last.groups for index in group]
        size = math.hypot(*(self._norms[index] for index in indices))
        return abs(last.weight_norm - size) / (size or 1)

    def nearest(self, within: float = math.inf) -> list[int]:
        """A few steps, the likeliest first. Of equal ones, the later comes first."""
        gaps = {step: self.after(step) for step in range(self._recording.steps, 0, -1)}
        return [step for step in sorted(gaps, key=gaps.__getitem__)[:_CANDIDATES] if gaps[step] <= within]
