"""Splits predictions into one contribution for each training example."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pathkernel.core import torch_private
from pathkernel.core.losses import losses_of, per_example
from pathkernel.replay.queries import Queries, check_finite
from pathkernel.results.explanation import Explanation
from pathkernel.results.scores import one_query
from pathkernel.sweep.blocks import result_dtype
from pathkernel.sweep.shares import Question, ShareSweep
from pathkernel.sweep.tape import BackwardPass, Tape
from pathkernel.sweep.tokens import token_scores

_PERIODS, _PERIOD_ELEMENTS = 10, 2**25
_SUSPECT_RESIDUAL, _SUSPECT_CLOSING = 0.01, 0.25


class ContributionSweep(ShareSweep):
    def __init__(self, queries: Queries, confined: Collection[str], *, periods: int = 1, **options: Any) -> None:
        super().__init__(queries, confined, **options)
        self._recording = recording = queries.replica.recording
        zeros = partial(torch.zeros, dtype=torch.float64, device=queries.replica.device)
        self.contributions = zeros(len(recording.ids), self.count)
        shape = self.count, periods, len(recording.ids)
        self._periods, self._period = periods, periods - 1
        # Until the end, each period holds the sum from its start onwards.
        self._by_period = zeros(shape if periods > 1 else 0, dtype=result_dtype(self.replica))
        self.by_parameter = {name: zeros(self.count) for name in recording.trained}
        self.by_step = zeros(recording.steps, self.count)

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        assert entry.layerwise is not None
        if found := self.layerwise_scores(entry.layerwise.gradients):
            stacked = torch.stack(list(found.values())).double()
            torch_private.add_each([self.by_parameter[name] for name in found], stacked.sum(2).unbind())
            self._add(tape, entry, stacked.sum(0))
        if rest := self.listening(entry.layerwise.rest):
            losses = losses_of(self.forward_again(tape, entry))
            scores = self.general_scores(losses, entry.weights, rest).double()
            rounding = -scores.sum(1)
            for name, total in self.total_scores(losses, entry.weights, rest).items():
                self.by_parameter[name] += total
                rounding += total
            # A bias before BatchNorm has a gradient that is all rounding, which Adam scales up to a full step. That
            # rounding belongs to the batch as a whole, so its examples share it by weight.
            sizes = per_example(entry.weights.abs()).double()
            self._add(tape, entry, scores + rounding[:, None] * (sizes / sizes.sum()).nan_to_num())

    def results(self) -> dict[str, Tensor]:
        found = account(self) | {"contributions": self.contributions.T, "_by_step": self.by_step.T}
        found["_by_parameter"] = torch.stack(list(self.by_parameter.values()), 1)
        if self._periods > 1:
            self._end_periods_after(-1)
            for period in range(self._periods - 1):
                self._by_period[:, period] -= self._by_period[:, period + 1]
            found["_by_period"] = self._by_period
        return found

    def columns(self, entry: BackwardPass) -> Tensor:
        return self._recording.columns(entry.forward.ids or [], self.replica.device)

    def _add(self, tape: Tape, entry: BackwardPass, scores: Tensor) -> None:
        self._end_periods_after(tape.step * self._periods // self._recording.steps)
        self.contributions.index_add_(0, self.columns(entry), scores.T)
        self.by_step[tape.step].add_(scores.sum(1))

    def _end_periods_after(self, period: int) -> None:
        while self._period > period:
            self._by_period[:, self._period] = self.contributions.T
            self._period -= 1


def account(sweep: ContributionSweep) -> dict[str, Tensor]:
    """The ``(Q,)`` terms of a finished sweep."""
    queries, replica, ends = sweep.queries, sweep.replica, []
    for step in (replica.recording.steps, 0):
        replica.seek(step)
        replica.evaluate()
        ends.append(queries.values().double())
    prediction, initial = ends
    decayed, inherited = sweep.from_the_start()
    regularization, unattributed = sweep.regularization + decayed, sweep.lines.moved_by_buffers + inherited
    residual = prediction - initial - sweep.by_step.sum(0) - regularization - unattributed
    check_finite(residual, queries.first, "output or its gradient")
    closed = (sweep.lines.closed / sweep.lines.travelled).nan_to_num(posinf=0)
    terms = {"prediction": prediction, "initial": initial, "residual": residual, "closed": closed}
    return terms | {"regularization": regularization, "unattributed": unattributed}


def explain(queries: Queries, budget: int, **options: Any) -> Explanation:
    """``options`` are those of ``ShareSweep``."""
    replica, recording = queries.replica, queries.replica.recording
    examples = len(recording.ids)
    periods = max(1, min(_PERIODS, recording.steps, _PERIOD_ELEMENTS // (queries.count * examples)))
    question = Question.of(queries, budget, 8 * ((periods + 1) * examples + recording.steps))
    found = question.answer("Explaining", partial(ContributionSweep, periods=periods, **options))
    result = Explanation(
        recording,
        one_query(queries),
        drift=replica.drift.worst,
        _by_period=found.pop("_by_period", None),
        _tokens=partial(token_scores, question),
        _output_name=queries.name,
        **found,
    )
    if (worst := float(result.relative_residual.max())) > _SUSPECT_RESIDUAL:
        warnings.warn(
            f"The residual is {worst:.1%} of the terms' summed sizes. Half-precision weights, a replay that drifts "
            "and an output that is not a function of the weights all cause that.",
            RuntimeWarning,
            stacklevel=3,
        )
    if (worst := float(result.closed.max())) > _SUSPECT_CLOSING:
        warnings.warn(
            f"The output's gradient misses {worst:.0%} of its movement, so contributions add up but are rough. "
            "Explain an output without jumps, and without parts that are detached.",
            RuntimeWarning,
            stacklevel=3,
        )
    return result
