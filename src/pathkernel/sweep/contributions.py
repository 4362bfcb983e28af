"""Splits predictions into one contribution for each training example."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pathkernel.core import torch_private
from pathkernel.core.losses import losses_of, per_example
from pathkernel.core.memory import accumulated, how_many
from pathkernel.core.queries import Queries, check_finite
from pathkernel.replay.replica import Replica
from pathkernel.results import Explanation, Subject
from pathkernel.sweep.blocks import result_dtype
from pathkernel.sweep.shares import Question, ShareSweep
from pathkernel.sweep.tape import BackwardPass, Tape
from pathkernel.sweep.tokens import token_scores

_PERIODS = 10
_PERIOD_BYTES = 2**27  # the most that the split by period may add to a result
_SUSPECT_RESIDUAL, _SUSPECT_CLOSING = 0.01, 0.25


class ContributionSweep(ShareSweep):
    """Also sums the contributions by parameter, by step, and in that many equal ``periods``."""

    def __init__(self, question: Question, *, periods: int = 1, **options: Any) -> None:
        super().__init__(question, **options)
        examples = len(self.replica.recording.ids)
        self.contributions = self.accumulator(examples, self.count)
        self._by_parameter = {name: self.accumulator(self.count) for name in self.parameters}
        self._by_step = self.accumulator(len(self.steps), self.count)
        self._periods, self._period = periods, periods - 1
        # Until the end, each period holds the sum from its start onwards.
        shape = (self.count, periods, examples) if periods > 1 else (0,)
        self._by_period = self.contributions.new_zeros(shape, dtype=result_dtype(self.replica))

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        assert entry.layerwise is not None
        by_parameter = self.layerwise_scores(entry.layerwise.gradients)
        if by_parameter:
            stacked = accumulated(torch.stack(list(by_parameter.values())))
            torch_private.add_each([self._by_parameter[name] for name in by_parameter], stacked.sum(2).unbind())
            self._add(tape, entry, stacked.sum(0))
        rest = self.with_adjoints(entry.layerwise.rest)
        if rest:
            self._add(tape, entry, self._by_the_general_route(tape, entry, rest))

    def terms(self) -> dict[str, Tensor]:
        """Once the sweep has ended: the ``(Q,)`` terms of equation (5) of docs/method.md."""
        prediction, initial = self._output_after(self.steps.stop), self._output_after(self.steps.start)
        residual = prediction - initial - self._by_step.sum(0) - self.regularization - self.unattributed
        check_finite(residual, self.queries.first, "output or its gradient")
        return {
            "prediction": prediction,
            "initial": initial,
            "regularization": self.regularization,
            "unattributed": self.unattributed,
            "residual": residual,
            "closed": self.means.closed_share(),
        }

    def results(self) -> dict[str, Tensor]:
        found = self.terms()
        found["contributions"] = self.contributions.T
        found["by_step"] = self._by_step.T
        found["by_parameter"] = torch.stack(list(self._by_parameter.values()), 1)
        if self._periods > 1:
            self._end_periods_after(-1)
            for period in range(self._periods - 1):
                self._by_period[:, period] -= self._by_period[:, period + 1]
            found["by_period"] = self._by_period
        return found

    def _by_the_general_route(self, tape: Tape, entry: BackwardPass, names: list[str]) -> Tensor:
        losses = losses_of(self.forward_again(tape, entry))
        scores = accumulated(self.general_scores(losses, entry.weights, names))
        rounding = -scores.sum(1)
        for name, total in self.total_scores(losses, entry.weights, names).items():
            self._by_parameter[name] += total
            rounding += total
        # A bias before BatchNorm has a gradient that is all rounding, which Adam scales up to a full step. That
        # rounding belongs to the batch as a whole, so its examples share it by weight.
        sizes = accumulated(per_example(entry.weights.abs()))
        return scores + rounding[:, None] * (sizes / sizes.sum()).nan_to_num()

    def _add(self, tape: Tape, entry: BackwardPass, scores: Tensor) -> None:
        place = tape.step - self.steps.start
        self._end_periods_after(place * self._periods // len(self.steps))
        self.credit(self.contributions, entry.forward, scores)
        self._by_step[place].add_(scores.sum(1))

    def _end_periods_after(self, period: int) -> None:
        while self._period > period:
            self._by_period[:, self._period] = self.contributions.T
            self._period -= 1

    def _output_after(self, step: int) -> Tensor:
        self.replica.seek(step)
        self.replica.deploy()
        return accumulated(self.queries.values())


def explain(
    replica: Replica, queries: Queries, subject: Subject, budget: int, steps: range | None = None, **options: Any
) -> Explanation:
    """``options`` are those of ``ShareSweep``."""
    recording = replica.recording
    steps, examples = steps or range(recording.steps), len(recording.ids)
    periods = how_many(4 * queries.count * examples, _PERIOD_BYTES, most=min(_PERIODS, len(steps)))
    result_bytes = 8 * ((periods + 1) * examples + len(steps))
    question = Question.of(replica, queries, budget, steps=steps, result_bytes=result_bytes)
    found = question.answer("Explaining", partial(ContributionSweep, periods=periods, **options))
    result = Explanation(
        subject=subject.asked(queries),
        drift=replica.drift.worst,
        parameters=list(recording.trained),
        first_step=steps.start,
        by_period=found.pop("by_period", None),
        split_by_token=partial(token_scores, question),
        **found,
    )
    _warn_if_rough(result)
    return result


def _warn_if_rough(result: Explanation) -> None:
    residual, closed = float(result.relative_residual.max()), float(result.closed.max())
    if residual > _SUSPECT_RESIDUAL:
        warnings.warn(
            f"The residual is {residual:.1%} of the terms' summed sizes. Half-precision weights, a replay that drifts "
            "and an output that is not a function of the weights all cause that.",
            RuntimeWarning,
            stacklevel=4,
        )
    if closed > _SUSPECT_CLOSING:
        warnings.warn(
            f"The output's gradient misses {closed:.0%} of its movement, so contributions add up but are rough. "
            "Explain an output without jumps, and without parts that are detached.",
            RuntimeWarning,
            stacklevel=4,
        )
