"""The audit of any trained model, with or without a recording."""

from collections.abc import Generator, Iterable
from contextlib import closing, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from pathkernel.audit.classes import judge_classes
from pathkernel.audit.features import FeaturePredictor, LayerFeatures
from pathkernel.audit.history import Visits
from pathkernel.audit.passes import Passes, as_rows
from pathkernel.audit.targets import Labels, read_labels
from pathkernel.audit.values import judge_losses, judge_values
from pathkernel.audit.verdict import Verdict
from pathkernel.core import randomness
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss, per_example
from pathkernel.results.audit import Audit
from pathkernel.results.subject import Subject

BY_FEATURES = (
    "Each label was predicted from the other examples, by kernel ridge regression on the inputs of two of the model's "
    "layers. How often the surest of those predictions disagree with their labels shows how many labels are wrong."
)
BY_LOSSES = (
    "These labels are neither classes nor single numbers. A probability is that of belonging to a group of examples "
    "whose losses stand far above the others'."
)


def audit_models(
    subject: Subject, loss: Loss, models: Iterable[nn.Module], *, memory: int, visits: Visits | None = None
) -> Audit:
    """Gives each of the subject's examples the probability that its label is wrong.

    Args:
        subject: The examples, and how to show them.
        loss: ``loss(model, batch)``, with one loss for each example.
        models: The model at one or more points of training, in order. The first gives the features, so it should have
            learned the task, and not yet the wrong labels. Each is done with before the next is taken, so they can be
            one module with new weights.
        memory: The budget, in bytes.
        visits: Recorded losses, if there are any.
    """
    with closing(in_eval_mode(models)) as remaining:
        first = next(remaining)
        passes = Passes(subject.examples, loss, first, memory)
        labels = read_labels(passes, first)
        if labels.classes is None and labels.values is None:
            visits = visits or evaluated_losses(passes, chain([first], remaining))
            found = judge_losses(visits.relative_sizes(len(labels.stated)))
            return found.as_audit(subject, BY_LOSSES, labels.stated)

        features = LayerFeatures(passes, first, memory)
        outputs = outputs_of(passes, first, labels, features)
        points = features.points or {"last": torch.from_numpy(outputs)}
        if not labels.active.all():
            points = {name: vectors[labels.active] for name, vectors in points.items()}
        if labels.values is not None:
            return audit_values(subject, labels, points)

        logits = [as_logits(outputs)] + [as_logits(outputs_of(passes, model, labels)) for model in remaining]
    return audit_classes(subject, labels, points, np.mean(logits, axis=0))


def audit_classes(subject: Subject, labels: Labels, points: dict[str, Tensor], logits: np.ndarray) -> Audit:
    """Classes without examples are never suggested."""
    assert labels.classes is not None
    active = np.flatnonzero(labels.active)
    present, firsts, classes = np.unique(labels.classes[active], return_index=True, return_inverse=True)
    scores = FeaturePredictor(points)(np.eye(len(present), dtype=np.float32)[classes])
    found = judge_classes(scores, classes, logits[active][:, present])
    names = [labels.stated[row] for row in active[firsts]]
    found = found.with_evidence([*points.values()][-1], classes).named(names)
    return widened(found, subject, labels)


def audit_values(subject: Subject, labels: Labels, points: dict[str, Tensor]) -> Audit:
    assert labels.values is not None
    values = labels.values[labels.active]
    found = judge_values(FeaturePredictor(points), values)
    return widened(found.with_evidence([*points.values()][-1], values), subject, labels)


def widened(found: Verdict, subject: Subject, labels: Labels) -> Audit:
    found = found.among(labels.active, labels.stated)
    return found.as_audit(subject, BY_FEATURES, labels.stated)


def in_eval_mode(models: Iterable[nn.Module]) -> Generator[nn.Module, None, None]:
    """Each model gets its modes back, and the caller its random numbers, before the next is taken."""
    for model in models:
        modes = {module: module.training for module in model.modules()}
        device = next(model.parameters()).device
        try:
            with randomness.undisturbed(device), torch.inference_mode(False), torch.enable_grad():
                yield model.eval()
        finally:
            for module, mode in modes.items():
                module.training = mode


@torch.no_grad()
def outputs_of(passes: Passes, model: nn.Module, labels: Labels, features: LayerFeatures | None = None) -> np.ndarray:
    """The outputs (N, C). ``features`` are collected on the way."""
    ids, found = passes.examples.ids, None
    for piece in passes:
        with nullcontext() if features is None else features.collecting(piece):
            outputs = as_rows(passes.evaluate(model, piece).outputs[labels.source], piece.size)
        assert outputs is not None
        if found is None:
            found = np.empty((len(ids), outputs.shape[1]), np.float32)
        found[piece.columns.numpy()] = outputs.nan_to_num(torch.nan, torch.inf, -1e4).numpy()  # -inf masks a class
    assert found is not None
    broken = np.flatnonzero(~np.isfinite(found).all(1) & labels.active)
    if len(broken):
        raise PathKernelError(f"The output for example {ids[broken[0]]!r} is NaN or infinite. Check it for NaN.")
    return found


def evaluated_losses(passes: Passes, models: Iterable[nn.Module]) -> Visits:
    columns, steps, losses = [], [], []
    for step, model in enumerate(models):
        for piece in passes:
            found = passes.evaluate(model, piece).losses.detach()
            columns.append(piece.columns.numpy())
            steps.append(np.full(piece.size, step))
            losses.append(per_example(found).cpu().double().reshape(piece.size).numpy())
    # The order of the examples is no order in time, so neighbours in it must not set the typical loss.
    order = np.random.default_rng(0).permutation(sum(map(len, steps)))
    order = order[np.concatenate(steps)[order].argsort(kind="stable")]
    return Visits.finite(*(np.concatenate(parts)[order] for parts in (columns, steps, losses)))


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """One column for each class, also where the model has one output for two, or gives probabilities."""
    single = outputs.shape[1] == 1
    normalised = single or bool(np.all(abs(outputs.sum(1) - 1) < 1e-2))
    if not (normalised and np.all((outputs >= 0) & (outputs <= 1))):
        return np.hstack([np.zeros_like(outputs), outputs]) if single else outputs
    probabilities = np.hstack([1 - outputs, outputs]) if single else outputs
    return np.log(np.maximum(probabilities, 1e-12))
