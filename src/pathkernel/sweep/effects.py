"""What would change without each example: the derivative of retraining with respect to the example's weight."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.queries import Queries
from pathkernel.optimizers import SIGN_ONLY
from pathkernel.replay.replica import Replica
from pathkernel.replay.retraining import retrain
from pathkernel.results import Effects, Experiment, Subject
from pathkernel.results.effects import Retraining, chaos_sentence
from pathkernel.store.events import example_passes
from pathkernel.store.recording import Recording
from pathkernel.sweep.blocks import in_blocks
from pathkernel.sweep.derivative import CurvatureName, DerivativeSweep, NoCurvatureError, UntracedValuesError
from pathkernel.sweep.stability import Stability
from pathkernel.sweep.subspaces import rules_of

_FRESH_POINTS = 64


def effects(
    replica: Replica,
    queries: Queries,
    subject: Subject,
    budget: int,
    stability: Stability,
    retraining: Retraining,
    curvature: Literal["auto"] | CurvatureName,
) -> Effects:
    _check_choice("retraining", retraining, get_args(Retraining))
    _check_choice("curvature", curvature, ("auto", *get_args(CurvatureName)))
    if rules_of(replica) & SIGN_ONLY:
        raise PathKernelError(
            "Rprop steps by the gradient's sign alone, so its training has no derivative. Ask run.index(), "
            "or try examples with run.retrain(drop=ids)."
        )
    replica.recording.check_what_if()
    taken, reason = stability.curvature() if curvature == "auto" else (curvature, "as asked")
    try:
        values = _derivatives(replica, queries, budget, retraining, taken)
    except UntracedValuesError:
        if curvature != "auto":
            raise
        taken, reason = "gauss-newton", "because this loss has no exact derivative"
        values = _derivatives(replica, queries, budget, retraining, taken)
    except NoCurvatureError:
        if curvature != "auto" or taken == "exact":
            raise
        values = _derivatives(replica, queries, budget, retraining, "exact")
        advice = "Check the effects with verify(), or return (losses, logits) from the loss."
        warnings.warn(f"The exact curvature may not suit this run, {reason}. {advice}", RuntimeWarning, stacklevel=3)
        taken, reason = "exact", "because this loss has no Gauss-Newton form"
    found = Effects(
        subject=subject.asked(queries),
        values=values,
        retraining=retraining,
        curvature=taken,
        reason=reason,
        noise=stability.noise(),
        swamped=retraining == "same" and stability.swamps(queries, values, taken),
        experiments=[Experiment(partial(_evaluated, replica, queries), partial(_replayed, replica, queries))],
    )
    stability.forget_models()
    if found.swamped:  # a script that reads only the values must hear of it too
        warnings.warn(chaos_sentence(stability.noise()), RuntimeWarning, stacklevel=3)
    return found


def _check_choice(name: str, given: str, allowed: tuple[str, ...]) -> None:
    if given not in allowed:
        raise PathKernelError(f"{name}={given!r} is unknown. Choose from {', '.join(map(repr, allowed))}.")


def _derivatives(
    replica: Replica, queries: Queries, budget: int, retraining: Retraining, curvature: CurvatureName
) -> Tensor:
    recording = replica.recording
    plan, group = DerivativeSweep.plan(replica, queries, budget)
    sources = {recording.steps: 1.0} if retraining == "same" else _along_the_path(recording.steps)
    balance = 1.0 if retraining == "same" else _balance(recording, sources)

    def work(block: Queries, advance: Callable[[], None]) -> dict[str, Tensor]:
        sweep = DerivativeSweep(replica, block, curvature, sources, group)
        sweep.run(plan, advance)
        if not sweep.values.isfinite().all():
            fix = 'Use curvature="gauss-newton".' if curvature == "exact" else "Lower the learning rate."
            raise PathKernelError(f"The {curvature} derivative of this run overflows. {fix}")
        return {"values": sweep.values.T.cpu() * balance}

    description = f"Finding effects ({retraining}, {curvature})"
    return in_blocks(description, replica, queries, range(recording.steps), plan, work)["values"]


def _along_the_path(steps: int) -> dict[int, float]:
    """What a fresh run shares with this one is what persists, so the output is averaged over the whole path."""
    points = range(steps, 0, -max(1, steps // _FRESH_POINTS))
    return {step: 1 / len(points) for step in points}


def _balance(recording: Recording, sources: dict[int, float]) -> Tensor:
    """An example that came late has few of the averaged outputs after it. In a fresh order it need not come late."""
    later = torch.zeros(len(recording.ids), dtype=torch.float64)
    visits = torch.zeros_like(later)
    share = 0.0
    for step in reversed(range(recording.steps)):
        share += sources.get(step + 1, 0.0)
        for forward in example_passes(recording.step(step)):
            columns = recording.columns(forward.ids or [])
            ones = torch.ones(len(columns), dtype=torch.float64)
            later.index_add_(0, columns, ones, alpha=share)
            visits.index_add_(0, columns, ones)
    return (later.sum() / visits.sum()) / (later / visits)


def _evaluated(replica: Replica, queries: Queries, model: nn.Module) -> Tensor:
    with replica.working():
        return queries.values(model)


def _replayed(replica: Replica, queries: Queries, weights: Mapping[Id, float]) -> Tensor:
    with replica.working():
        retrain(replica, weights)
        replica.deploy()
        return queries.values()
