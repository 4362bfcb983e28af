"""The run that users hold."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.data import DataLoader

from pathkernel.audit.labels import audit
from pathkernel.audit.table import Audit
from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.losses import Loss, Output, Regularizer
from pathkernel.core.memory import Size, memory_budget
from pathkernel.core.progress import progress
from pathkernel.kernels import Kernel, tangent
from pathkernel.kernels.movement import FeatureMovement, feature_movement
from pathkernel.kernels.path import STEPS, PathKernel
from pathkernel.replay.opening import open_replica
from pathkernel.replay.queries import Pooled, Queries
from pathkernel.replay.replica import Replica
from pathkernel.replay.retraining import retrain
from pathkernel.report import Render
from pathkernel.results.explanation import Explanation
from pathkernel.sweep.contributions import explain
from pathkernel.sweep.derivative import CurvatureName
from pathkernel.sweep.effects import Effects, Retraining, effects
from pathkernel.sweep.machine import KernelMachine, kernel_machine
from pathkernel.sweep.similar import Similarity, similar
from pathkernel.sweep.stability import choose_curvature
from pathkernel.sweep.superposition import weight_shares


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss: Loss,
    *,
    regularizer: Regularizer | None = None,
    data: Any = None,
    steps: int | None = None,
    render: Render | None = None,
    classes: Sequence[str] | None = None,
    memory: Size | None = None,
) -> "Run":
    """Opens a recorded run, and replays its first step to check that ``model`` and ``loss`` are the recorded ones.

    ``model`` gives the architecture and the device. Its weights do not matter, and it is left untouched. ``data`` is
    the training loader, for a run whose augmented views were not all stored. ``steps`` opens only the first steps,
    as for early stopping. ``render`` and ``classes`` are the defaults for reports. ``memory`` is the budget to work in:
    by default 8 GB, or half of what is free on a GPU. No code from the folder is executed.
    """
    replica = open_replica(path, model, loss, regularizer=regularizer, data=data, steps=steps)
    replica.recording.render, replica.recording.classes = render, classes
    return Run(replica, memory_budget(memory, replica.device))


class Run:
    """A recorded training run. Make it with ``load``.

    ``queries`` is a batch, in the form that the loss takes. ``output(model, batch)`` gives the ``(Q,)`` numbers to
    explain, in eval mode, and defaults to minus the loss. Results are on the CPU, and column j belongs to ``ids[j]``.
    """

    def __init__(self, replica: Replica, memory: int) -> None:
        self._replica, self._recording, self._memory = replica, replica.recording, memory
        self._curvature = cache(partial(choose_curvature, replica))

    @property
    def ids(self) -> list[Id]:
        """The training examples' ids, sorted."""
        return list(self._recording.ids)

    @property
    def steps(self) -> int:
        return self._recording.steps

    @property
    def complete(self) -> bool:
        """Whether recording ended cleanly."""
        return self._recording.complete

    def example(self, id: Id) -> Batch:
        """A training example as the loss first saw it, as a batch of one."""
        return self._recording.example(as_ids([id])[0])

    def model(self, step: int | None = None) -> nn.Module:
        """A copy of the model after that many steps, by default all, in eval mode."""
        step = self.steps if step is None else step
        if step not in range(self.steps + 1):
            raise PathKernelError(f"There is no step {step!r}. Choose one from 0 to {self.steps}.")
        with self._replica.working():
            self._replica.seek(int(step))
            return self._replica.export()

    def explain(self, queries: Batch, output: Output | None = None, *, memory: Size | None = None) -> Explanation:
        """Splits each query's output into one contribution for each training example, and the parts add up.

        An example's contribution is ``Σ_t φ_t · (its share of step t)``, where ``φ_t`` is the output's gradient
        averaged along the step.
        """
        with self._asking(queries, output) as asked:
            return explain(asked, self._budget(memory))

    def kernel_machine(
        self, queries: Batch, output: Output | None = None, *, memory: Size | None = None
    ) -> KernelMachine:
        """The theorem's form, ``f(x) = b + Σ_i a_i K(x, x_i)``.

        ``a`` has its textbook meaning where the loss is a function of ``output`` alone: a regression value, a margin.
        """
        with self._asking(queries, output) as asked:
            return kernel_machine(asked, self._budget(memory))

    def weights(self, ids: Iterable[Id]) -> dict[str, Tensor]:
        """Those examples' share of the final weights, as a state dict of the parameters."""
        with self._replica.working():
            return weight_shares(self._replica, as_ids(ids))

    def retrain(self, drop: Iterable[Id] = ()) -> nn.Module:
        """The model that the same run gives with those examples' losses weighted zero, in eval mode.

        Batches, denominators, learning rates and random numbers stay as recorded, and clipping is done afresh. A
        dropped example still passes through BatchNorm, so this is not unlearning.
        """
        with self._replica.working(), progress("Retraining", self.steps) as advance:
            retrain(self._replica, as_ids(drop), advance)
            return self._replica.export()

    def effects(
        self,
        queries: Batch,
        output: Output | None = None,
        retraining: Retraining = "same",
        *,
        curvature: Literal["auto"] | CurvatureName = "auto",
        memory: Size | None = None,
    ) -> Effects:
        """The what-if: removing example j changes query q's output by about ``-values[q, j]``.

        ``"same"`` is the derivative of ``retrain`` with respect to each example's weight. ``"fresh"`` is for a new
        seed and order. ``"auto"`` takes the exact curvature if it measures the run to be smooth, and otherwise
        Gauss-Newton.
        """
        with self._asking(queries, output) as asked:
            return effects(asked, retraining, curvature, self._curvature, self._budget(memory))

    def valuation(
        self,
        validation: Batch | DataLoader,
        output: Output | None = None,
        retraining: Retraining = "fresh",
        *,
        curvature: Literal["auto"] | CurvatureName = "auto",
        memory: Size | None = None,
    ) -> Effects:
        """Each example's effect on the mean output over a validation batch or loader, at the cost of one query.

        ``values`` is ``(1, N)``. With the default output, a negative value marks an example that hurts.
        """
        asked = []
        with self._replica.working():
            for batch in validation if isinstance(validation, DataLoader) else [validation]:
                with self._asking(batch, output) as part:
                    asked.append(part)
            return effects(Pooled.over(asked), retraining, curvature, self._curvature, self._budget(memory))

    def audit(self) -> Audit:
        """Scores every example by how doubtful its label is, and flags those that are probably wrong.

        The result is a DataFrame indexed by id, with ``label``, ``suggested``, ``score``, ``flagged`` and ``evidence``.
        """
        with self._replica.working():
            return audit(self._replica, self._memory)

    def similar(
        self,
        queries: Batch | None = None,
        output: Output | None = None,
        *,
        steps: int = STEPS,
        memory: Size | None = None,
    ) -> Similarity:
        """The cosine under ``path_kernel`` between each query and each training example's first recorded view.

        Without ``queries``, the training examples are compared with each other.
        """
        return similar(self._replica, queries, output, steps, self._budget(memory))

    def path_kernel(
        self, output: tangent.Output | None = None, *, steps: int = STEPS, memory: Size | None = None
    ) -> Kernel:
        """``k(x, x') = Σ_t ∇f(x; θ_t) · η_t P_t ∇f(x'; θ_t)``, summed from ``steps`` evenly spaced steps.

        ``output`` is as in ``tangent_kernel``. By default it is minus the loss, or ``"trace"`` for inputs alone.
        """
        return PathKernel(self._replica, output, steps, self._budget(memory))

    def feature_movement(
        self, inputs: Batch, output: tangent.Output = "trace", *, steps: int = 5, memory: Size | None = None
    ) -> FeatureMovement:
        """How far the tangent kernel on some of the model's ``inputs`` moved in training: lazy or learned."""
        return feature_movement(self._replica, inputs, output, steps, self._budget(memory))

    def __repr__(self) -> str:
        state = "" if self.complete else ", incomplete"
        return f"Run({str(self._recording.path)!r}: {len(self._recording.ids)} examples, {self.steps} steps{state})"

    @contextmanager
    def _asking(self, queries: Batch, output: Output | None) -> Iterator[Queries]:
        if not (self._recording.ids and self._recording.trained):
            raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
        with self._replica.working():
            yield Queries.of(self._replica, queries, output)

    def _budget(self, memory: Size | None) -> int:
        return self._memory if memory is None else memory_budget(memory)
