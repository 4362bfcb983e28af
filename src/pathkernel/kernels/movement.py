"""How far training moved a network's features."""

from dataclasses import dataclass

import pandas as pd

from pathkernel.core.batches import Batch
from pathkernel.kernels.alignment import alignment
from pathkernel.kernels.path import evenly_spaced, models_at
from pathkernel.kernels.tangent import Output, TangentKernel
from pathkernel.replay.replica import Replica

_LAZY = 0.05  # a convention: there is no sharp line between the two regimes


@dataclass(frozen=True, repr=False, eq=False)
class FeatureMovement:
    """The tangent kernel along a run, compared with the untrained model's."""

    over_time: pd.DataFrame
    """By step: the centred ``alignment`` with the first kernel, and ``growth``, the ratio of their traces."""

    @property
    def distance(self) -> float:
        """One minus the final alignment: 0 for a model that is linear in its weights, and at most 1."""
        return 1 - float(self.over_time["alignment"].iloc[-1])

    @property
    def lazy(self) -> bool:
        """Whether ``distance`` is below 0.05, so that the network kept the features that it started with."""
        return self.distance < _LAZY

    def __repr__(self) -> str:
        table = self.over_time.to_string(float_format="{:.3f}".format)
        return f"{'Lazy' if self.lazy else 'Learned'} features: the kernel moved by {self.distance:.3f}\n\n{table}"


def feature_movement(replica: Replica, inputs: Batch, output: Output, steps: int, memory: int) -> FeatureMovement:
    bounds, metrics = evenly_spaced(replica.recording.steps, steps), dict.fromkeys(replica.recording.trained, 1.0)
    first, rows = None, []
    for model in models_at(replica, bounds):
        gram = TangentKernel(model, metrics, output, memory)(inputs)
        first = gram if first is None else first
        rows.append((alignment(first, gram), float(gram.trace() / first.trace())))
    return FeatureMovement(pd.DataFrame(rows, index=pd.Index(bounds, name="step"), columns=["alignment", "growth"]))
