"""Forecasts of what would change without each example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Ranking, View
from pathkernel.results.saving import LIVE
from pathkernel.results.scores import Scores
from pathkernel.results.verification import Experiment, Train, Verification, verify

Retraining = Literal["same", "fresh"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Effects(Scores, saved_as="effects"):
    """Removing example j changes query q's output by about ``-values[q, j]``. Check that with ``verify``."""

    kind = "effects"
    values: Tensor
    """``(Q, N)``, in the output's units."""
    retraining: Retraining
    """``"same"`` for retraining with the recorded seed and order, or ``"fresh"`` for new ones."""
    curvature: str
    """``"exact"`` or ``"gauss-newton"``; both, for an average of runs that differ."""
    reason: str
    """Why that curvature was taken."""
    noise: float | None = None
    """How far the run's outputs move when all examples' weights change by 0.1%, as a share of how far they move when
    1% of the examples are dropped. It is near 0 for a smooth run, near 1 for a chaotic one, and None without a run."""
    swamped: bool = False
    """Whether that noise is so large that not even the strongest examples do what is forecast for this seed."""
    runs: int = 1
    """How many runs this is the average of."""
    experiments: Sequence[Experiment] = field(default=(), metadata=LIVE)  # one for each run

    def verify(
        self,
        k: int | None = None,
        *,
        queries: Sequence[int] | None = None,
        random: int = 4,
        train: Train | None = None,
        seeds: int = 3,
    ) -> Verification:
        """Really retrains, and sets the predicted changes beside the real ones.

        For each query it drops the ``k`` examples most for, then the ``k`` most against. It also drops random sets,
        and measures the noise of retraining, which tells a poor forecast from a run that nothing could forecast.

        Args:
            k: The size of each set, by default 1% of the examples.
            queries: The rows to check, by default the first four.
            random: The number of random sets.
            train: ``train(kept_ids, seed)`` trains on those examples and returns the model. It is needed without a
                recording, and is the fair test of fresh effects. Without it, the run is replayed with its own seed.
            seeds: How many seeds ``train`` is given for each set. Their outputs are averaged.

        Returns:
            The comparison. Each set costs one training, or ``seeds`` of them with ``train``.

        Raises:
            PathKernelError: If the effects were loaded from a file, or need ``train`` and it is not given.
        """
        return verify(self.experiments, self.ids, self.values, k, queries, random, train, seeds)

    @property
    def _matrix(self) -> Tensor:
        return self.values

    def _summary(self) -> str:
        runs = f", averaged over {self.runs} runs" if self.runs > 1 else ""
        title = f"Effects of {len(self.ids)} training examples on {self._count} outputs{runs}"
        if self.swamped:
            return "\n".join([self._chaos(), title, *self._notes()[1:]])
        return "\n".join([title, *self._notes()])

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        return replace(super()._ranking(row, show, top), note=self._chaos() if self.swamped else None)

    def _notes(self) -> list[str]:
        seed = "the same seed and order" if self.retraining == "same" else "a fresh seed and order"
        notes = [f"For retraining with {seed}.", f"Curvature: {self.curvature}, {self.reason}."]
        if self.swamped:
            return [self._chaos(), *notes]
        if self.noise is not None:
            notes.append(
                f"Noise: weights nudged by 0.1% move outputs {self.noise:.0%} as far as dropping 1% of the examples."
            )
        return notes

    def _chaos(self) -> str:
        return chaos_sentence(self.noise or 0.0)


def chaos_sentence(noise: float) -> str:
    return (
        f"This seed's what-if cannot be forecast. The run is chaotic: changing examples' weights by 0.1% moves outputs "
        f"{noise:.0%} as far as dropping 1% of them does, and the strongest examples failed a trial. "
        "Ask what holds across seeds instead: run.index().effects(...)."
    )


def average(effects: Sequence[Effects]) -> Effects:
    """The mean of several runs' effects, which is steadier than any one run's.

    Args:
        effects: Effects for the same queries, output and ``retraining``, from runs on the same examples.

    Returns:
        Effects whose ``verify`` retrains every one of the runs.

    Raises:
        PathKernelError: If they answer different questions.

    Examples:
        >>> pk.average([run.effects(queries, retraining="fresh") for run in runs])  # doctest: +SKIP
    """
    effects = list(effects)
    if not effects or not all(isinstance(each, Effects) for each in effects):
        raise PathKernelError("Give a list of one or more effects, for the same queries.")
    questions = {(each.subject.question_digest(), each.retraining, tuple(each.ids)) for each in effects}
    if len(questions) > 1:
        raise PathKernelError(
            "These effects answer different questions. Average effects that have the same queries, `output` function, "
            "ids and `retraining`."
        )
    runs = sum(each.runs for each in effects)
    curvatures = {name for each in effects for name in each.curvature.split(" and ")}
    noises = [each.noise for each in effects if each.noise is not None]
    experiments = [experiment for each in effects for experiment in each.experiments]
    return replace(
        effects[0],
        values=torch.stack([each.values * each.runs for each in effects]).sum(0) / runs,
        curvature=" and ".join(sorted(curvatures)),
        reason="as chosen for each run",
        noise=max(noises, default=None),
        swamped=all(each.swamped for each in effects),
        runs=runs,
        experiments=experiments if len(experiments) == runs else (),
    )
