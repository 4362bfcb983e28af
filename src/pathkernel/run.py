"""The run that users hold."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor, nn

from pathkernel.audit.runs import audit_run
from pathkernel.core.asking import ask, ask_mean
from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id, as_ids, selected_ids
from pathkernel.core.losses import Loss, Output, Regularizer
from pathkernel.core.memory import Size, memory_budget
from pathkernel.core.progress import progress
from pathkernel.core.queries import Queries
from pathkernel.indexing import Index
from pathkernel.indexing.recorded import index_of_run
from pathkernel.kernels import Kernel, tangent
from pathkernel.kernels.movement import FeatureMovement, feature_movement
from pathkernel.kernels.path import STEPS, PathKernel
from pathkernel.replay.opening import open_replica
from pathkernel.replay.relabelling import Relabelling
from pathkernel.replay.replica import Replica
from pathkernel.replay.retraining import by_id, checked_weights, retrain
from pathkernel.report import Render
from pathkernel.results import Audit, Display, Effects, Explanation, KernelMachine, Similarity, Subject
from pathkernel.results.effects import Retraining
from pathkernel.sweep.contributions import explain
from pathkernel.sweep.derivative import CurvatureName
from pathkernel.sweep.effects import effects
from pathkernel.sweep.machine import kernel_machine
from pathkernel.sweep.similar import similar
from pathkernel.sweep.stability import Stability
from pathkernel.sweep.superposition import weight_shares


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss: Loss,
    *,
    regularizer: Regularizer | None = None,
    data: Any = None,
    steps: int | None = None,
    optimizer: Any = None,
    ema: bool | None = None,
    render: Render | None = None,
    classes: Sequence[str] | None = None,
    memory: Size | None = None,
) -> "Run":
    """Opens a recorded run. No code from the folder is executed.

    The first step is replayed, to check that ``model`` and ``loss`` are the recorded ones.

    Args:
        path: The folder that ``record`` wrote.
        model: Gives the architecture and the device, and is left untouched. If its weights are those of an earlier
            step, as after early stopping, the run ends at that step.
        loss: The loss that was recorded.
        regularizer: The penalty that was recorded, if there was one.
        data: The training loader, for a run whose augmented views were not all stored.
        steps: Opens only that many steps.
        optimizer: The optimizer or its class, or a list of them, if it is neither torch's nor registered.
        ema: Whether questions are about the recorded moving average of the weights. By default they are if ``model``
            holds that average.
        render: How reports show an example, which it is given as a batch of one.
        classes: The names of integer labels, for reports.
        memory: The budget to work in, such as ``"2GB"``. By default 8 GB, or half of what is free on a GPU.

    Returns:
        The run.

    Raises:
        PathKernelError: If the folder is damaged, or the model or the loss is not the recorded one.

    Examples:
        >>> import tempfile, torch, pathkernel as pk
        >>> model, x = nn.Linear(2, 1), torch.randn(8, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> loss = lambda model, x: model(x)[:, 0] ** 2
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with pk.record(folder, model, optimizer, loss) as rec:
        ...         rec.loss(x, ids=range(8)).mean().backward()
        ...         optimizer.step()
        ...     pk.load(folder, model, loss).explain(x[:3]).contributions.shape
        torch.Size([3, 8])
    """
    replica = open_replica(
        path, model, loss, regularizer=regularizer, data=data, steps=steps, optimizer=optimizer, ema=ema
    )
    return Run(replica, Display(render, classes), memory_budget(memory, replica.device))


class Run:
    """A recorded training run. Make it with ``load``.

    Its questions share three arguments:

    - ``queries`` is a batch in the form that the loss takes, or a Dataset or an unshuffled loader of such batches.
    - ``output(model, batch)`` gives the ``(Q,)`` numbers to explain, in eval mode. It defaults to minus the loss.
    - ``memory`` replaces the run's budget for one question. Answers do not depend on it.

    Results are on the CPU. Row q belongs to query q, and column j to the training example ``ids[j]``.
    """

    def __init__(self, replica: Replica, display: Display, memory: int) -> None:
        self._replica, self._recording, self._memory = replica, replica.recording, memory
        self._stability = Stability(replica)
        self._index: Index | None = None
        self.subject = Subject(replica.recording, display, replica.recording.steps)

    @property
    def ids(self) -> list[Id]:
        """The N training examples' ids, sorted."""
        return list(self._recording.ids)

    @property
    def steps(self) -> int:
        """The number of optimizer steps."""
        return self._recording.steps

    @property
    def complete(self) -> bool:
        """Whether recording ended cleanly."""
        return self._recording.complete

    def example(self, id: Id) -> Batch:
        """The training example with that id, as a batch of one in the form that the loss takes."""
        return self._recording.example(as_ids([id])[0])

    def model(self, step: int | None = None) -> nn.Module:
        """A copy of the model after that many steps, by default all, in eval mode."""
        step = self.steps if step is None else self._checked_step(step)
        with self._replica.working():
            self._replica.seek(step)
            return self._replica.export()

    def explain(
        self,
        queries: Batch,
        output: Output | None = None,
        *,
        since: int = 0,
        until: int | None = None,
        memory: Size | None = None,
    ) -> Explanation:
        """Splits each query's output into one contribution for each training example, and the parts add up.

        An example's contribution is ``Σ_t φ_t · (its share of step t)``, where ``φ_t`` is the output's gradient
        averaged along the step. It says what happened. For what would happen without the example, ask ``effects``.

        Args:
            queries: The Q queries.
            output: The number to explain.
            since: Explains only what changed after that many steps, as since a checkpoint.
            until: Explains the model after that many steps, by default all.
            memory: The budget.

        Returns:
            The ``(Q, N)`` contributions, with the other terms of each output.

        Raises:
            PathKernelError: If an output is not finite or has no gradient, or the optimizer has no rule.

        Examples:
            >>> run.explain((x_test, y_test)).top(5)  # doctest: +SKIP
        """
        steps, budget = self._checked_steps(since, until), self._budget(memory)
        with self._asking(queries, output, budget) as asked:
            return explain(self._replica, asked, self.subject, budget, steps)

    def kernel_machine(
        self, queries: Batch, output: Output | None = None, *, memory: Size | None = None
    ) -> KernelMachine:
        """The model in the theorem's form, ``f(x) = b + Σ_i a_i K(x, x_i)``.

        Args:
            queries: The Q queries.
            output: ``f``. It is also computed on training batches. ``a`` has its textbook meaning where the loss is a
                function of it alone, as of a regression value or a margin.
            memory: The budget.

        Returns:
            The ``(Q, N)`` kernel and coefficients, and the ``(Q,)`` bias.
        """
        budget = self._budget(memory)
        with self._asking(queries, output, budget) as asked:
            return kernel_machine(self._replica, asked, self.subject, budget)

    def weights(self, ids: Iterable[Id]) -> dict[str, Tensor]:
        """Some examples' share of the final weights.

        Args:
            ids: The examples, as for ``retrain``.

        Returns:
            A state dict of the parameters, on the CPU.
        """
        with self._replica.working():
            return weight_shares(self._replica, selected_ids(ids, self._recording.ids))

    def retrain(
        self,
        drop: Iterable[Id] = (),
        *,
        reweight: Mapping[Id, float] | None = None,
        relabel: Mapping[Id, Any] | None = None,
        label_key: int | str | None = None,
    ) -> nn.Module:
        """Runs the same training again, with some examples dropped, reweighted or relabelled.

        Batches, denominators, learning rates and random numbers stay as recorded, and clipping is done afresh. A
        dropped example still passes through BatchNorm, so this is not unlearning.

        Args:
            drop: The examples whose losses are weighted zero: their ids, or rows chosen from a result's table.
            reweight: A factor for each of some examples' losses, by id.
            relabel: A new label for each of some examples, by id, in the form that a batch holds it.
            label_key: The position or name of the labels in a batch. It is needed unless batches are pairs of inputs
                and labels, or mappings with a key such as ``"labels"``.

        Returns:
            The retrained model, in eval mode.

        Raises:
            PathKernelError: If an id is unknown, or the ids look like a mask.

        Examples:
            >>> better = run.retrain(drop=run.audit().flagged)  # doctest: +SKIP
        """
        weights = checked_weights(selected_ids(drop, self._recording.ids), reweight)
        relabelling = Relabelling(by_id(relabel, "relabel"), label_key)
        with self._replica.working(), progress("Retraining", self.steps) as advance:
            retrain(self._replica, weights, advance, relabelling)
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

        The first call also retrains up to three times, to measure how smoothly the run responds. That is kept with
        the run.

        Args:
            queries: The Q queries.
            output: The number to forecast.
            retraining: ``"same"`` gives the derivative of ``retrain`` by each example's weight. ``"fresh"`` is for
                training again with a new seed and order.
            curvature: ``"exact"``, ``"gauss-newton"``, or ``"auto"`` for the first if the run is smooth, and else the
                second.
            memory: The budget.

        Returns:
            The ``(Q, N)`` effects, with the run's noise.

        Raises:
            PathKernelError: If the model has no second derivative, or the optimizer has no rule.

        Examples:
            >>> run.effects((x_test, y_test)).verify()  # doctest: +SKIP
        """
        budget = self._budget(memory)
        with self._asking(queries, output, budget) as asked:
            return effects(self._replica, asked, self.subject, budget, self._stability, retraining, curvature)

    def valuation(
        self,
        validation: Batch,
        output: Output | None = None,
        retraining: Retraining = "fresh",
        *,
        curvature: Literal["auto"] | CurvatureName = "auto",
        memory: Size | None = None,
    ) -> Effects:
        """Each example's effect on the mean output over a validation set, at the cost of one query.

        Args:
            validation: A batch, a Dataset or a loader.
            output: The number to average.
            retraining: As for ``effects``.
            curvature: As for ``effects``.
            memory: The budget.

        Returns:
            Effects whose ``values`` are ``(1, N)``. With the default output, an example that hurts is negative.

        Examples:
            >>> run.valuation(validation_loader).to_frame().nsmallest(10, 0)  # doctest: +SKIP
        """
        budget = self._budget(memory)
        with self._asking(validation, output, budget, mean=True) as asked:
            return effects(self._replica, asked, self.subject, budget, self._stability, retraining, curvature)

    def index(self, *, memory: Size | None = None) -> Index:
        """The run's index, which answers in milliseconds what holds for a fresh seed.

        The first call builds it from the stored checkpoints, at the cost of a few trainings, and keeps it in the run's
        folder. It needs no replay.

        Args:
            memory: The budget to work in, in place of the run's.

        Returns:
            The index, whose columns are the run's ``ids``.

        Examples:
            >>> run.index().effects(queries).top(5)  # doctest: +SKIP
        """
        if self._index is None or memory is not None:
            self._index = index_of_run(self._replica, self.subject.display, self._budget(memory))
        return self._index

    def audit(self, *, memory: Size | None = None) -> Audit:
        """Gives each training example the probability that its label is wrong, and flags those worth checking.

        Args:
            memory: The budget, by default the run's.

        Returns:
            A DataFrame indexed by id, with ``label``, ``suggested``, ``score``, ``flagged``, ``evidence`` and
            ``probability``. Its ``summary`` says how many labels are expected to be wrong, or why it cannot judge.

        Raises:
            PathKernelError: If the run trained on no example, or an output is not finite.

        Examples:
            >>> run.audit().top(20)  # doctest: +SKIP
        """
        with self._replica.working():
            return audit_run(self._replica, self.subject, self._budget(memory))

    def similar(
        self,
        queries: Batch | None = None,
        output: Output | None = None,
        *,
        steps: int = STEPS,
        memory: Size | None = None,
    ) -> Similarity:
        """The cosine under ``path_kernel`` between each query and each training example's first recorded view.

        Args:
            queries: The Q queries. Without them, the training examples are compared with each other.
            output: The number whose gradients are compared.
            steps: How many evenly spaced steps the kernel is summed from.
            memory: The budget.

        Returns:
            The ``(Q, N)`` cosines.

        Raises:
            PathKernelError: If an example's output depends on other examples, or on random numbers.
        """
        return similar(self._replica, queries, output, self.subject, steps, self._budget(memory))

    def path_kernel(
        self, output: tangent.Output | None = None, *, steps: int = STEPS, memory: Size | None = None
    ) -> Kernel:
        """The kernel that training learned: ``k(x, x') = Σ_t ∇f(x; θ_t) · η_t P_t ∇f(x'; θ_t)``.

        Args:
            output: ``f``, as in ``tangent_kernel``. By default minus the loss, or ``"trace"`` for inputs alone.
            steps: How many evenly spaced steps the sum is estimated from.
            memory: The budget.

        Returns:
            A callable ``k(a, b=None)`` that gives the Gram matrix of two batches.
        """
        return PathKernel(self._replica, output, steps, self._budget(memory))

    def feature_movement(
        self, inputs: Batch, output: tangent.Output = "trace", *, steps: int = 5, memory: Size | None = None
    ) -> FeatureMovement:
        """How far the tangent kernel moved in training, which tells a lazy network from one that learned features.

        Args:
            inputs: Some of the model's inputs, without labels.
            output: As in ``tangent_kernel``.
            steps: At how many evenly spaced steps the kernel is compared with the untrained model's.
            memory: The budget.

        Returns:
            The alignment and the growth of the kernel at those steps.
        """
        return feature_movement(self._replica, inputs, output, steps, self._budget(memory))

    def __repr__(self) -> str:
        state = "" if self.complete else ", incomplete"
        return f"Run({str(self._recording.path)!r}: {len(self._recording.ids)} examples, {self.steps} steps{state})"

    @contextmanager
    def _asking(self, queries: Batch, output: Output | None, budget: int, *, mean: bool = False) -> Iterator[Queries]:
        """The queries, checked on the final model."""
        if not (self._recording.ids and self._recording.trained):
            raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
        self._replica.check_rules()
        with self._replica.working():
            self._replica.seek(self.steps)
            self._replica.deploy()
            asked = (ask_mean if mean else ask)(self._replica, queries, output, budget)
            asked.check()
            yield asked

    def _checked_step(self, step: int) -> int:
        if step not in range(self.steps + 1):
            raise PathKernelError(f"There is no step {step!r}. Choose one from 0 to {self.steps}.")
        return int(step)

    def _checked_steps(self, since: int, until: int | None) -> range:
        steps = range(self._checked_step(since), self.steps if until is None else self._checked_step(until))
        if self.steps and not steps:
            raise PathKernelError(f"No step lies between since={since} and until={steps.stop}. Make `since` smaller.")
        return steps

    def _budget(self, memory: Size | None) -> int:
        return self._memory if memory is None else memory_budget(memory)
