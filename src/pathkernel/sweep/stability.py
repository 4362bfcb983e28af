"""Measures how a run responds to a change in its examples: how noisily, and how far in proportion."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.asking import ask
from pathkernel.core.ids import Id
from pathkernel.core.memory import SHARED_CACHE
from pathkernel.core.progress import progress
from pathkernel.core.queries import SAMPLE, Queries
from pathkernel.optimizers import MOST_RATE, rate_cap
from pathkernel.replay.replica import Move, Replica
from pathkernel.replay.retraining import retrain
from pathkernel.results.verification import NUDGE
from pathkernel.store.memo import Memo
from pathkernel.sweep.derivative import CurvatureName
from pathkernel.sweep.tape import Point, TapeRecorder, Updated

MOST_NONLINEARITY = 0.4  # on MLPs, GELU with momentum gave 0.16, and ReLU or AdamW gave over 0.8
MOST_SPIKE = 100
NOISY = 0.1
_DROPPED, _BATCHES = 0.01, 4
_LEAST_SLOPE, _LEAST_SIGNAL = 0.25, 3  # the real change, against the predicted one and against the noise


class Stability:
    """Retrains with some examples reweighted, and watches the losses of other examples.

    The figures hold whatever the queries, so they are measured once and kept with the run.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._memo = Memo(replica.recording)

    def forget_models(self) -> None:
        """Frees the retrained weights. The figures stay."""
        for name in ("_recorded", "_nudged", "_watched"):
            vars(self).pop(name, None)

    def noise(self) -> float:
        """How far nudging all examples moves the losses, as a share of how far dropping 1% of them does."""
        return self._memo.figure("noise", lambda: self._relative_size(self._response(self._nudged)))

    def curvature(self) -> tuple[CurvatureName, str]:
        """The curvature for this run, and the reason.

        The exact derivative is the best forecast where retraining responds in proportion. Where chaos or kinks bend
        the response, it follows disturbances that grow without bound while the real change levels off. The
        Gauss-Newton matrix has no negative curvature, so it lacks that growth.
        """
        spike = self._memo.figure("spike", self._largest_spike)
        if spike > MOST_SPIKE:
            reason = f"because the optimizer's first step gives some weights {spike:.0f} times the usual rate"
            return "gauss-newton", reason
        if self.noise() > MOST_NONLINEARITY:
            return "gauss-newton", "because the run is too noisy to respond in proportion"
        nonlinearity = self._memo.figure("nonlinearity", self._nonlinearity)
        reason = f"because retraining departs by {nonlinearity:.0%} from a response in proportion"
        return "exact" if nonlinearity <= MOST_NONLINEARITY else "gauss-newton", reason

    def swamps(self, queries: Queries, effects: Tensor, curvature: CurvatureName) -> bool:
        """Whether the noise is too large for this seed's what-if, as the first question that is asked shows.

        Random examples are lost in the noise of most ReLU networks, and yet the strongest ones do what is forecast.
        So a noisy run gets a trial: those are really dropped.
        """
        if self.noise() < NOISY:
            return False
        name = f"swamps {curvature}"
        return bool(self._memo.figure(name, lambda: float(self._fails_trial(queries, effects.double()))))

    def _fails_trial(self, queries: Queries, effects: Tensor) -> bool:
        ids, effects = self._replica.recording.ids, effects[:SAMPLE]
        columns = F.normalize(effects, dim=1).sum(0).topk(len(self._chosen)).indices
        predicted = -effects[:, columns].sum(1)
        dropped = self._model_with({ids[column]: 0.0 for column in columns.tolist()})
        recorded = self._outputs(queries, self._recorded)[:SAMPLE]
        real = self._outputs(queries, dropped)[:SAMPLE] - recorded
        noise = self._outputs(queries, self._nudged)[:SAMPLE] - recorded
        follows = real.dot(predicted) >= _LEAST_SLOPE * predicted.dot(predicted)
        return not (follows and real.norm() >= _LEAST_SIGNAL * noise.norm())

    def _nonlinearity(self) -> float:
        """How far dropping the chosen examples is from twice the change of halving their weight."""
        halving = self._response(self._model_with(dict.fromkeys(self._chosen, 0.5)))
        return self._relative_size(self._dropping - 2 * halving)

    def _relative_size(self, response: Tensor) -> float:
        finite = response.isfinite() & self._dropping.isfinite()
        return float((response[finite].norm() / self._dropping[finite].norm()).nan_to_num(posinf=1))

    def _model_with(self, weights: dict[Id, float]) -> Point:
        with progress("Measuring how the run responds", self._replica.recording.steps) as advance:
            retrain(self._replica, weights, advance)
        self._replica.deploy()
        return Point.of(self._replica)

    def _response(self, model: Point) -> Tensor:
        """How the watched losses differ from the recorded model's."""
        batches, others = self._watched
        losses = [torch.cat([self._outputs(batch, each) for batch in batches]) for each in (model, self._recorded)]
        return (losses[0] - losses[1])[others]

    def _outputs(self, queries: Queries, model: Point) -> Tensor:
        model.put_into(self._replica)
        self._replica.evaluate()
        return queries.values().cpu().double()

    @cached_property
    def _recorded(self) -> Point:
        return self._model_with({})

    @cached_property
    def _nudged(self) -> Point:
        """A nudge grows only if it flips a unit or meets an unstable stretch, so every example gets one."""
        ids = self._replica.recording.ids
        signs = 2 * torch.randint(2, (len(ids),), generator=torch.Generator().manual_seed(0)) - 1
        return self._model_with(dict(zip(ids, (1 + NUDGE * signs.double()).tolist(), strict=True)))

    @cached_property
    def _dropping(self) -> Tensor:
        return self._response(self._model_with(dict.fromkeys(self._chosen, 0.0)))

    @cached_property
    def _chosen(self) -> set[Id]:
        ids = self._replica.recording.ids
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
        count = max(1, int(_DROPPED * len(ids)))
        return {ids[column] for column in order[:count].tolist()}

    @cached_property
    def _watched(self) -> tuple[list[Queries], Tensor]:
        """The first batches, and which of their rows are not among the chosen examples."""
        replica, recording = self._replica, self._replica.recording
        forwards = [recording.forwards(step)[number] for step, number in recording.first_passes[:_BATCHES]]
        replica.seek(recording.steps)
        replica.evaluate()
        batches = [ask(replica, forward.batch(), None, SHARED_CACHE) for forward in forwards]
        others = torch.tensor([id_ not in self._chosen for forward in forwards for id_ in forward.ids or ()])
        count = sum(batch.count for batch in batches)
        if len(others) != count or not others.any():  # as in a graph, whose batch has rows that are no examples
            others = torch.ones(count, dtype=torch.bool)
        return batches, others

    def _largest_spike(self) -> float:
        """The exact derivative follows such a rate, although the step is bounded. Retraining cannot show that."""

        def spike(move: Move) -> float:
            cap = rate_cap(move.filter(), move.gradient)
            return 1.0 if cap is None else float(MOST_RATE / torch.where(move.gradient != 0, cap, 1).min())

        self._replica.seek(0)
        (tape,) = TapeRecorder(self._replica, spike, None).run(1)
        updates = [entry for entry in tape.entries if isinstance(entry, Updated)]
        return max((size for update in updates for size in update.kept.values()), default=1.0)
