"""What would change without each example: the derivative of retraining with respect to the example's weight."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.replay.queries import Pooled, Queries
from pathkernel.report import Render, View
from pathkernel.results.scores import Scores, one_query
from pathkernel.store.events import example_passes
from pathkernel.store.recording import Recording
from pathkernel.sweep.blocks import in_blocks
from pathkernel.sweep.derivative import CurvatureName, DerivativeSweep, NoCurvatureError
from pathkernel.sweep.verification import Verification, verify

Retraining = Literal["same", "fresh"]
_FRESH_POINTS = 64


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Scores):
    """Removing example j changes query q's output by about ``-values[q, j]``. Check that with ``verify``."""

    kind = "effects"
    values: Tensor
    """``(Q, N)``."""
    retraining: Retraining
    curvature: str
    """``"exact"`` or ``"gauss-newton"``; both, for an average of runs that differ."""
    reason: str
    """Why that curvature was taken."""
    _asked: tuple[Queries, ...]  # for each run

    def verify(self, k: int | None = None, *, queries: Sequence[int] | None = None, random: int = 4) -> Verification:
        """Really retrains, and sets the predicted changes beside the real ones.

        For each of ``queries`` (by default the first four) it drops the ``k`` examples most for, then the ``k`` most
        against; ``k`` defaults to 1% of the examples. It also drops ``random`` random sets of ``k``. Each set costs
        one training, with the recorded seed and order.
        """
        return verify(self._asked, self.values, k, queries, random)

    @property
    def _matrix(self) -> Tensor:
        return self.values

    def _summary(self) -> str:
        queries, examples = self.values.shape
        runs = f", averaged over {len(self._asked)} runs" if len(self._asked) > 1 else ""
        return "\n".join([f"Effects of {examples} training examples on {queries} outputs{runs}", *self._notes()])

    def _output(self) -> str:
        return self._asked[0].name

    def _view(self, row: int, render: Render | None, classes: Sequence[str] | None) -> View:
        if isinstance(asked := self._asked[0], Pooled):
            return View(texts=(f"The mean over {sum(part.count for part in asked.parts)} validation examples",))
        return super()._view(row, render, classes)

    def _notes(self) -> list[str]:
        seed = "the same seed and order" if self.retraining == "same" else "a fresh seed and order"
        return [f"For retraining with {seed}.", f"Curvature: {self.curvature}, {self.reason}."]


def average(effects: Sequence[Effects]) -> Effects:
    """The mean of effects for the same queries, from runs on the same examples. It is steadier than any one run's."""
    if not effects or len({(each.values.shape, each.retraining, tuple(each.ids)) for each in effects}) > 1:
        raise PathKernelError("Average one or more effects that have the same queries, ids and `retraining`.")
    return replace(
        effects[0],
        values=torch.stack([each.values * len(each._asked) for each in effects]).sum(0)
        / sum(len(each._asked) for each in effects),
        curvature=" and ".join(sorted({name for each in effects for name in each.curvature.split(" and ")})),
        reason="as chosen for each run",
        _asked=tuple(asked for each in effects for asked in each._asked),
    )


def effects(
    queries: Queries, retraining: str, curvature: str, choose: Callable[[], tuple[CurvatureName, str]], budget: int
) -> Effects:
    """``choose`` gives the curvature for ``"auto"``, with the reason."""
    for name, given, allowed in (
        ("retraining", retraining, get_args(Retraining)),
        ("curvature", curvature, ("auto", *get_args(CurvatureName))),
    ):
        if given not in allowed:
            raise PathKernelError(f"{name}={given!r} is unknown. Choose from {', '.join(map(repr, allowed))}.")
    recording = queries.replica.recording
    plan, group = DerivativeSweep.plan(queries, budget)
    sources = {recording.steps: 1.0} if retraining == "same" else _along_the_path(recording.steps)
    balance = 1.0 if retraining == "same" else _balance(recording, sources)

    def find(taken: str, reason: str) -> Effects:
        def work(block: Queries, advance: Callable[[], None]) -> dict[str, Tensor]:
            sweep = DerivativeSweep(block, cast(CurvatureName, taken), sources, group)
            sweep.run(plan, advance)
            if not sweep.values.isfinite().all():
                fix = 'Use curvature="gauss-newton".' if taken == "exact" else "Lower the learning rate."
                raise PathKernelError(f"The {taken} derivative of this run overflows. {fix}")
            return {"values": sweep.values.T.cpu() * balance}

        values = in_blocks(f"Finding effects ({retraining}, {taken})", queries, plan, work)["values"]
        return Effects(recording, one_query(queries), values, cast(Retraining, retraining), taken, reason, (queries,))

    taken, reason = choose() if curvature == "auto" else (curvature, "as asked")
    try:
        return find(taken, reason)
    except NoCurvatureError:
        if curvature != "auto" or taken == "exact":
            raise
    found = find("exact", "because this loss has no Gauss-Newton form")
    advice = "Check the effects with verify(), or return (losses, logits) from the loss."
    warnings.warn(f"The exact curvature may not suit this run, {reason}. {advice}", RuntimeWarning, stacklevel=3)
    return found


def _along_the_path(steps: int) -> dict[int, float]:
    """What a fresh run shares with this one is what persists, so the output is averaged over the whole path."""
    points = range(steps, 0, -max(1, steps // _FRESH_POINTS))
    return {step: 1 / len(points) for step in points}


def _balance(recording: Recording, sources: dict[int, float]) -> Tensor:
    """An example that came late has few of the averaged outputs after it. In a fresh order it need not come late."""
    later, visits = (torch.zeros(len(recording.ids), dtype=torch.float64) for _ in range(2))
    share = 0.0
    for step in reversed(range(recording.steps)):
        share += sources.get(step + 1, 0.0)
        for forward in example_passes(recording.step(step)):
            columns = recording.columns(forward.ids or [])
            ones = torch.ones(len(columns), dtype=torch.float64)
            later.index_add_(0, columns, ones, alpha=share)
            visits.index_add_(0, columns, ones)
    return (later.sum() / visits.sum()) / (later / visits)
