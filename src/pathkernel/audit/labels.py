"""Ranks training examples by how doubtful their labels are."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathkernel.audit.history import Visits, stated_labels
from pathkernel.audit.neighbours import nearest
from pathkernel.audit.outputs import PROBE, Outputs, are_probabilities, as_logits, classes_in
from pathkernel.audit.scores import VOTERS, class_doubts, loss_doubts, mean_by
from pathkernel.audit.table import Audit
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.replay.replica import Replica
from pathkernel.store.first_views import FirstViews
from pathkernel.store.writer import FIRST_INTERVAL

MOST_CHECKPOINTS = 8
EVIDENCE = 3
LEAST_EVIDENCED = 100  # the most doubtful examples get evidence, flagged or not

BY_CLASS_SCORES = (
    "A score says how firmly the model, over its training, preferred another class to the label. It allows for the "
    "labels of similar examples, and for which classes get mixed up. The number of flags is estimated from the run."
)
BY_LOSS = (
    "A score says how far an example's loss stood above the others' throughout training. "
    "The median is 0, and the 85th percentile is 1."
)


@dataclass(frozen=True)
class Findings:
    """One item for each of the ids. ``evidence`` maps a column to the columns that contradict it."""

    labels: list[Any]
    suggested: list[Any]
    scores: Tensor
    flagged: Tensor
    evidence: dict[int, list[int]]
    method: str


def audit(replica: Replica, budget: int) -> Audit:
    recording = replica.recording
    if not recording.ids:
        raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
    views, visits = FirstViews(recording, budget // 2), Visits.of(recording)
    # About one pass over the data for each epoch keeps the audit well below the cost of training.
    count = min(max(math.ceil(len(visits.losses) / len(recording.ids)), 2), MOST_CHECKPOINTS)
    # These steps usually have a checkpoint. Where it was thinned they are replayed, so the budget changes nothing.
    points = visits.learning_points([*range(FIRST_INTERVAL, recording.steps, FIRST_INTERVAL), recording.steps], count)
    with progress("Auditing", len(points) + 1) as advance:
        found = examine(Outputs(replica, views), stated_labels(views), visits, points, advance)
    ids = recording.ids
    evidence: list[tuple[Id, ...]] = [()] * len(ids)
    for column, others in found.evidence.items():
        evidence[column] = tuple(ids[other] for other in others)
    columns = {"label": found.labels, "suggested": found.suggested, "score": found.scores.double().numpy()}
    return Audit.of(recording, found.method, columns | {"flagged": found.flagged.numpy(), "evidence": evidence})


def examine(
    outputs: Outputs, stated: list[Any], visits: Visits, points: dict[int, float], advance: Callable[[], None]
) -> Findings:
    pulls = outputs.pulls()
    advance()
    if pulls is None or (pulls.shape[1] > 1 and classes_in(pulls, stated, probabilities=False) is None):
        return by_loss(visits, stated)
    early = sorted(points)[len(points) // 3]  # by the end, features have often memorised the labels too
    first, features = outputs.at(early, features=True)
    assert features is not None
    probabilities = are_probabilities(first)
    if (classes := classes_in(pulls, stated, probabilities=probabilities)) is None:
        return by_value(visits, stated, pulls[:, 0], outputs, features)
    logits = torch.zeros(())
    for step, weight in points.items():
        logits = logits + weight * as_logits(
            first if step == early else outputs.at(step)[0], probabilities=probabilities
        )
        advance()
    return by_class(logits, classes, features, mean_by(visits.columns, visits.losses, len(stated)).float(), stated)


def by_loss(visits: Visits, stated: list[Any]) -> Findings:
    scores, flagged = loss_doubts(visits.columns, visits.losses, len(stated))
    return Findings(stated, [None] * len(stated), scores, flagged, {}, BY_LOSS)


def by_value(visits: Visits, stated: list[Any], pulls: Tensor, outputs: Outputs, features: Tensor) -> Findings:
    """For one output. It is a suggestion only where the loss pulls it towards the label, so is on the label's scale."""
    found = by_loss(visits, stated)
    if not all(isinstance(label, int | float) for label in stated):
        return found
    on_scale = ((torch.tensor(stated) - PROBE) * pulls < 0).float().mean() < 0.01 and pulls.any()
    suggested = outputs.at(int(visits.steps[-1]) + 1)[0][:, 0].tolist() if on_scale else found.suggested
    alike = torch.zeros(len(stated), dtype=torch.long)
    evidence = contradicting(
        features, doubted(found.scores, found.flagged), alike, alike.masked_fill(found.flagged, -1)
    )
    return Findings(stated, suggested, found.scores, found.flagged, evidence, BY_LOSS)


def by_class(logits: Tensor, classes: Tensor, features: Tensor, losses: Tensor, stated: list[Any]) -> Findings:
    """Examples whose loss is ignored get the lowest score. Classes without examples are never suggested."""
    known = classes >= 0
    present, labels = classes[known].unique(return_inverse=True)
    doubts = class_doubts(logits[known][:, present], labels, votes(features[known], labels), losses[known])
    scores = doubts[0].min().expand(len(known)).masked_scatter(known, doubts[0])
    flagged = known.masked_scatter(known, doubts[1])
    suggested = classes.masked_scatter(known, present[doubts[2]])
    wanted = doubted(scores, flagged) & (suggested != classes)
    evidence = contradicting(features, wanted, suggested, classes.masked_fill(flagged, -1))
    # The batch's own words for the classes, such as strings or -1 and 1, where it has one for each.
    pairs = set(zip(classes.tolist(), stated, strict=True))
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(stated)):
        names = {index: index if index >= 0 else None for index in names}
    given, better = ([names[index] for index in column.tolist()] for column in (classes, suggested))
    return Findings(given, better, scores, flagged, evidence, BY_CLASS_SCORES)


def votes(features: Tensor, labels: Tensor) -> Tensor:
    """The share of each label among each example's neighbours. They come from a sample, so that the cost is linear."""
    classes = int(labels.max()) + 1
    sample = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[: max(2000, 100 * classes)]
    voters = labels[nearest(features, torch.arange(len(labels)), sample, min(VOTERS, len(sample) - 1))]
    return torch.zeros(len(labels), classes).scatter_add_(1, voters, torch.full(voters.shape, 1 / voters.shape[1]))


def doubted(scores: Tensor, flagged: Tensor) -> Tensor:
    return flagged.index_fill(0, scores.topk(min(LEAST_EVIDENCED, len(scores))).indices, True)


def contradicting(features: Tensor, wanted: Tensor, asked: Tensor, offered: Tensor) -> dict[int, list[int]]:
    """For each ``wanted`` example, the nearest others that offer the class that it asks for."""
    evidence: dict[int, list[int]] = {}
    for group in asked[wanted].unique():
        rows, candidates = (wanted & (asked == group)).nonzero()[:, 0], (offered == group).nonzero()[:, 0]
        count = min(EVIDENCE, len(candidates) - int(torch.isin(rows, candidates).any()))
        evidence |= zip(rows.tolist(), nearest(features, rows, candidates, count).tolist(), strict=True)
    return evidence
