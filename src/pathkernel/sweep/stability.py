"""Measures whether a run's exact derivative can be trusted."""

import torch
from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.replay.queries import Queries
from pathkernel.replay.replica import Move, Replica
from pathkernel.replay.retraining import retrain
from pathkernel.sweep.derivative import CurvatureName
from pathkernel.sweep.scaling import MOST_RATE, damping
from pathkernel.sweep.tape import Moved, TapeRecorder

MOST_BEND = 0.4  # on MLPs, GELU with momentum gave 0.16, and ReLU or AdamW gave over 0.8
MOST_SPIKE = 100
_DROPPED, _BATCHES = 0.01, 4


def choose_curvature(replica: Replica) -> tuple[CurvatureName, str]:
    """The curvature for this run, whatever the queries, and the reason.

    The exact derivative is the best forecast where retraining responds in proportion. Where chaos or kinks bend the
    response, it follows disturbances that grow without bound while the real change levels off. The Gauss-Newton
    matrix has no negative curvature, so it lacks that growth.
    """
    if (spike := largest_spike(replica)) > MOST_SPIKE:
        return "gauss-newton", f"because the optimizer's first step gives some weights {spike:.0f} times the usual rate"
    bend = response_bend(replica)
    finding = f"because retraining departs by {bend:.0%} from a response in proportion"
    return "exact" if bend <= MOST_BEND else "gauss-newton", finding


def largest_spike(replica: Replica) -> float:
    """The exact derivative follows such a rate, although the step is bounded. Trial retrainings cannot show that."""

    def spike(move: Move) -> float:
        factor = damping(move.filter(), move.gradient)
        return 1.0 if factor is None else float(MOST_RATE / torch.where(move.gradient != 0, factor, 1).min())

    replica.seek(0)
    (tape,) = TapeRecorder(replica, spike, None).run(1)
    return max((size for entry in tape.entries if isinstance(entry, Moved) for size in entry.kept.values()), default=1)


def response_bend(replica: Replica) -> float:
    """How far dropping some examples is from twice the change of halving their weight, in other examples' losses."""
    recording, ids = replica.recording, replica.recording.ids
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    drop = [ids[column] for column in order[: max(1, int(_DROPPED * len(ids)))].tolist()]
    places = recording.first_passes[:_BATCHES]
    forwards = [recording.forwards(step)[number] for step, number in places]
    batches = [Queries.of(replica, forward.batch(), None) for forward in forwards]
    others = torch.tensor([id_ not in drop or len(ids) == 1 for forward in forwards for id_ in forward.ids or ()])
    with progress("Choosing the curvature", 3 * recording.steps) as advance:

        def outputs(dropped: list[Id], weight: float) -> Tensor:
            retrain(replica, dropped, advance, weight)
            replica.evaluate()
            return torch.cat([batch.values() for batch in batches]).double().cpu()[others]

        recorded = outputs([], 1.0)
        whole, half = outputs(drop, 0.0) - recorded, outputs(drop, 0.5) - recorded
    finite = (whole - 2 * half).isfinite()
    return float(((whole - 2 * half)[finite].norm() / whole[finite].norm()).nan_to_num())
