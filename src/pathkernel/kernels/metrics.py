"""The optimizer's metric at one step: how far a unit of gradient moves each weight.

Adam and its kin divide by the size of past gradients. Where training gave a weight none (an unseen token, a dead unit,
a bias that BatchNorm cancels) that leaves ``lr / eps``. No step applies it, since a gradient enters the divisor first.
But a query can have a gradient there, and that one weight would outweigh all the others. So those are capped.
"""

from statistics import median_high

import torch
from torch import Tensor

from pathkernel.gradients import Metric, working_dtype
from pathkernel.optimizers import MOST_RATE, usual_rate
from pathkernel.replay.replica import Move, Observer, Replica
from pathkernel.store.events import Event, Forward, Update


class StepMetrics(Observer):
    """Watches one step, and holds ``weight`` times the metric of each parameter that it updates."""

    def __init__(self, replica: Replica, weight: int) -> None:
        self._replica, self._weight = replica, weight
        self._eps = replica.drift.eps
        self.metrics: dict[str, Metric] = {}

    def before(self, event: Event) -> None:
        if isinstance(event, Forward) and event.mode.autocast:
            self._eps = max(self._eps, torch.finfo(getattr(torch, event.mode.autocast)).eps)
        if isinstance(event, Update):
            moves = [move for move in self._replica.moves(event) if move.gradient.numel()]
            for move, metric in zip(moves, _capped_metrics(moves, self._eps), strict=True):
                self.metrics[move.name] = self.metrics.get(move.name, 0.0) + self._weight * metric


def _metric(move: Move) -> Metric:
    metric = move.filter().metric
    if isinstance(metric, Tensor) and metric.ndim:
        return metric.detach().to(working_dtype(metric.dtype)).expand_as(move.parameter)
    return float(metric)


def _capped_metrics(moves: list[Move], eps: float) -> list[Metric]:
    """The metrics, with outliers among the weights that got no gradient set to the median of those that got one."""
    metrics = list(map(_metric, moves))
    elementwise = {number: metric for number, metric in enumerate(metrics) if isinstance(metric, Tensor)}
    peaks = {number: float(moves[number].gradient.abs().max()) for number in elementwise}
    rounding = eps**0.5 * median_high([peak for peak in peaks.values() if peak] or [0.0])
    active, medians = {}, {}
    for number, metric in elementwise.items():
        if peaks[number] > rounding:
            gradient = moves[number].gradient
            active[number] = gradient != 0
            # Only those weights are passed, since a sample of a whole table could miss the few rows that were used.
            medians[number] = float(usual_rate(metric[active[number]], gradient[active[number]]))
    overall = median_high(medians.values() or [0.0])  # for a parameter whose whole gradient is rounding
    for number, metric in elementwise.items():
        usual = medians.get(number, overall)
        kept = (metric <= MOST_RATE * usual) | active.get(number, False)
        metrics[number] = metric.where(kept, usual)
    return metrics
