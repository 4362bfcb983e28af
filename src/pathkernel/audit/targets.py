"""Reads each example's label from what the loss does, so that it does not matter how a batch states it.

With all outputs held at one constant, minus the loss's derivative is where the label pulls the model, whatever the
model has learned. For class scores, that is towards the example's class.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pathkernel.audit.passes import Passes, PassResult, as_rows
from pathkernel.core.batches import Batch, leaf_length
from pathkernel.report.views import LABEL_NAMES, named_leaves

LEAST_CORRELATION = 0.6
"""Between a field of the batch and the pull on an output, for that field to be the label."""


@dataclass(frozen=True)
class Labels:
    """One item for each of the ids.

    Attributes:
        stated: Each label in the batch's own words, or None.
        active: False where the loss ignores the example.
        classes: Each example's class, if the outputs are class scores.
        values: Each example's number, if the model predicts one.
        source: Which of a `PassResult`'s outputs the loss is made from.
    """

    stated: list[Any]
    active: np.ndarray
    classes: np.ndarray | None = None
    values: np.ndarray | None = None
    source: int = 0


@dataclass(frozen=True)
class Pulls:
    """Minus the loss's derivative (N, outputs), and the losses (N,), where all outputs are constant."""

    values: np.ndarray
    losses: np.ndarray
    source: int


def read_labels(passes: Passes, model: nn.Module) -> Labels:
    fields = scalar_fields(passes)
    pulls = pulls_of(passes, model)
    count = len(passes.examples.ids)
    if pulls is None or not pulls.values.any():
        return Labels(presumed_label(fields, count), np.ones(count, bool))
    active = np.asarray(pulls.values.any(1))
    targets = [values for values in fields.values() if moves_pulls(values, pulls, active)]
    if pulls.values.shape[1] > 1 and are_class_scores(pulls.values[active]):
        classes = pulls.values.argmax(1)
        return Labels(class_names(classes, active, fields), active, classes, source=pulls.source)
    if pulls.values.shape[1] == 1:
        two = two_classes(pulls.values[:, 0], active, fields)
        if two is not None:
            return Labels(class_names(two, active, fields), active, two, source=pulls.source)
    if len(targets) == 1 and np.isfinite(np.array(targets[0], float)[active]).all():
        return Labels(targets[0], active, values=np.array(targets[0], float), source=pulls.source)
    return Labels(presumed_label(fields, count), np.ones(count, bool))


def scalar_fields(passes: Passes) -> dict[tuple[int, str], list[Any]]:
    """The fields that have one number or string for each example, by position in the batch and name."""
    count = len(passes.examples.ids)
    fields: dict[tuple[int, str], np.ndarray] = defaultdict(lambda: np.full(count, None))
    for piece in passes:
        for key, values in scalars_in(piece.batch, piece.size).items():
            fields[key][piece.columns.numpy()] = values
    return {key: values.tolist() for key, values in fields.items()}


def scalars_in(batch: Batch, size: int) -> dict[tuple[int, str], list[Any]]:
    found = {}
    for position, (name, leaf) in enumerate(named_leaves(batch)):
        if leaf_length(leaf) != size:
            continue
        if isinstance(leaf, list | tuple):
            found[position, name] = list(leaf)
        elif math.prod(leaf.shape) == size:
            found[position, name] = leaf.reshape(-1).tolist()
    return found


def presumed_label(fields: dict[tuple[int, str], list[Any]], count: int) -> list[Any]:
    """Where the loss does not tell: the field that is named as a label, or the only one after the input."""
    named = [values for (_, name), values in fields.items() if name.rpartition(".")[2].lower() in LABEL_NAMES]
    unnamed = [values for (position, name), values in fields.items() if position and not name]
    if named:
        return named[0]
    return unnamed[0] if len(unnamed) == 1 else [None] * count


def pulls_of(passes: Passes, model: nn.Module) -> Pulls | None:
    """None unless each example has one vector of outputs that its loss depends on."""
    count = len(passes.examples.ids)
    found = None
    for piece in passes:
        try:
            evaluation = passes.evaluate(model, piece, constant=True)
        except (RuntimeError, ValueError):  # a loss that constant outputs break, say by a Cholesky, has no classes
            return None
        sources = (0, 1) if found is None else (found.source,)
        slopes = ((source, slope_of(evaluation, source, piece.size)) for source in sources)
        source, slope = next((pair for pair in slopes if pair[1] is not None), (0, None))
        if slope is None or (found is not None and slope.shape[1] != found.values.shape[1]):
            return None
        found = found or Pulls(np.zeros((count, slope.shape[1]), np.float32), np.zeros(count), source)
        found.values[piece.columns.numpy()] = -slope.nan_to_num().numpy()
        losses = evaluation.losses.detach().float().cpu()
        if losses.shape[:1] == (piece.size,):
            found.losses[piece.columns.numpy()] = losses.reshape(piece.size, -1).sum(1).numpy()
    return found


def slope_of(evaluation: PassResult, source: int, size: int) -> Tensor | None:
    outputs, losses = evaluation.outputs[source], evaluation.losses
    if outputs is None or as_rows(outputs, size) is None or not (outputs.requires_grad and losses.requires_grad):
        return None
    (slope,) = torch.autograd.grad(losses.sum(), outputs, allow_unused=True, retain_graph=True)
    return as_rows(slope, size)


def are_class_scores(pulls: np.ndarray) -> bool:
    """One class is pulled up or, with soft labels, the pulls cancel."""
    cancel = abs(pulls.sum(1)) <= 1e-2 * abs(pulls).sum(1)
    return bool(np.all(((pulls > 0).sum(1) == 1) | cancel))


def two_classes(pulls: np.ndarray, active: np.ndarray, fields: dict[tuple[int, str], list[Any]]) -> np.ndarray | None:
    """For one output: 1 for the examples that pull it up, if there are just two kinds of label."""
    classes = (pulls > 0).astype(int)
    if len(np.unique(classes[active])) < 2:
        return None
    if any(matches(values, classes, active) for values in fields.values()):
        return classes
    # Absolute error pulls all values equally hard, in one direction or the other.
    sizes = np.unique(abs(pulls[active]))
    return classes if len(np.unique(pulls[active])) == len(sizes) == 2 else None


def matches(values: list[Any], classes: np.ndarray, active: np.ndarray) -> bool:
    """Whether a field has one value for each class, and one class for each value."""
    codes = pd.factorize(pd.Series(values, dtype=object)[active].map(repr))[0]
    pairs = np.unique(codes * (classes.max() + 1) + classes[active])
    return len(pairs) == codes.max() + 1 == len(np.unique(classes[active]))


def class_names(classes: np.ndarray, active: np.ndarray, fields: dict[tuple[int, str], list[Any]]) -> list[Any]:
    """The batch's own words for the classes, such as strings or -1 and 1, or else their indices."""
    presumed = presumed_label(fields, len(classes))
    for values in (presumed, *fields.values()):
        if None not in values and matches(values, classes, active):
            return values
    return [index if used else None for index, used in zip(classes.tolist(), active, strict=True)]


def moves_pulls(values: list[Any], pulls: Pulls, active: np.ndarray) -> bool:
    """Whether a field is a number that the outputs are pulled towards."""
    if not all(isinstance(value, int | float) for value in values) or pulls.values.shape[1] > 8:
        return False
    # The signed loss grows with the label also where the pull is constant, as for absolute error.
    signed = np.sign(pulls.values) * pulls.losses[:, None]
    table = pd.DataFrame(np.column_stack([values, pulls.values, signed])[active])
    return bool((table.corr("spearman")[0][1:].abs() >= LEAST_CORRELATION).any())
