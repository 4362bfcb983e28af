"""The index of a recorded run. It is made of the stored checkpoints, so it needs no replay."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import nn

from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.ids import Id
from pathkernel.indexing import identity
from pathkernel.indexing.building import Build, Recipe, Route, follow
from pathkernel.indexing.checkpoints import differences, evenly_before_the_end
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.files import IndexFolder
from pathkernel.indexing.index import Index
from pathkernel.indexing.path import ModelPath, Weights, most_models
from pathkernel.indexing.recorded_corpus import RecordedCorpus
from pathkernel.indexing.stand_in import line_from
from pathkernel.indexing.stored import StoredCorpus
from pathkernel.replay.replica import Replica
from pathkernel.replay.retraining import retrain
from pathkernel.results.subject import Display
from pathkernel.store.digests import digest_of
from pathkernel.store.recording import Recording

_LEAST_MODELS = 4
_MOST_COMPARED = 16


def index_of_run(replica: Replica, display: Display, memory: int) -> Index:
    """Builds the index of the replica's run in the run's folder, or opens the one that is there."""
    recording, loss = replica.recording, replica.loss
    check_indexable(recording)
    path = ModelPath(_final_model(replica), loss, recording.trained, memory)
    losses, corpus = Evaluator(path, loss, "loss"), RecordedCorpus(recording)
    digest = identity.model_digest(path.flat)
    # A run that goes on, or is opened at an earlier step, has another model and so another index.
    folder = IndexFolder(recording.path / f"index-{digest}")
    scratch = None
    if not _is_finished(folder) and not os.access(recording.path, os.W_OK):
        scratch = Path(tempfile.mkdtemp(prefix="pathkernel-"))
        folder = IndexFolder(scratch)
    with path.working():
        if _is_finished(folder):
            manifest = folder.read_manifest()
            identity.check_loss(manifest, path, losses, StoredCorpus(folder, manifest).probe)
            follow(folder, manifest, path)
        else:
            recipe = recipe_of_run(recording, path, recording.steps)
            manifest = Build(folder, path, losses, corpus, keep_examples=False).run(recipe, digest)
    index = Index(folder, manifest, path, losses, corpus, display, partial(_retrained, replica))
    if scratch is not None:
        weakref.finalize(index, shutil.rmtree, scratch, ignore_errors=True)
    return index


def check_indexable(recording: Recording) -> None:
    if not (recording.ids and recording.trained):
        raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
    recording.check_views()


def recipe_of_run(recording: Recording, path: ModelPath, end: int) -> Recipe:
    """The path through the run's checkpoints before the step ``end``."""
    steps = _steps(recording, end, most_models(path.model))
    return Recipe(digest_of(steps), max(2, len(steps)), partial(_route, recording, path, steps))


def step_of(recording: Recording, path: ModelPath) -> int:
    """The step of the checkpoint that is nearest to the final model, which may be an earlier or an averaged one."""

    def distance(one: Weights, other: Weights) -> float:
        return math.hypot(
            *(float(torch.dist(one[name].float().cpu(), other[name].float().cpu())) for name in path.trained)
        )

    def parameters(step: int) -> Weights:
        return start | recording.checkpoint(step).parameters

    start, stored = recording.checkpoint(0).parameters, sorted(recording.checkpoints)
    candidates = [0, *evenly_before_the_end(stored[1:-1], _MOST_COMPARED), stored[-1]]
    nearest = min(reversed(candidates), key=lambda step: distance(parameters(step), path.final))
    if not distance(parameters(nearest), path.final) < distance(parameters(nearest), start):
        raise PathKernelError("The model's weights did not come from this run. Load the trained weights into it first.")
    return nearest


def _final_model(replica: Replica) -> nn.Module:
    """A run that was cut short ends between checkpoints. Where those steps cannot be replayed, the last one serves."""
    with replica.working():
        try:
            replica.seek(replica.recording.steps)
        except ReplayError:
            replica.seek(max(replica.recording.checkpoints))
        return replica.export()


def _retrained(replica: Replica, weights: Mapping[Id, float]) -> nn.Module:
    with replica.working():
        retrain(replica, weights)
        return replica.export()


def _is_finished(folder: IndexFolder) -> bool:
    return folder.has_manifest() and folder.read_manifest().complete


def _steps(recording: Recording, end: int, most: int) -> list[int]:
    """The checkpoints before the final model: about one for each epoch, evenly spaced."""
    epochs = round(end / len({new.step for new in recording.newcomers}))
    count = min(max(epochs, _LEAST_MODELS), most)
    stored = [step for step in recording.checkpoints if 0 < step < end]
    if not stored:
        return []
    wanted = [number * end / count for number in range(1, count)]
    return sorted({min(stored, key=lambda step, at=at: abs(step - at)) for at in wanted})  # type: ignore[misc]


def _route(recording: Recording, path: ModelPath, steps: list[int]) -> Route:
    if not steps:
        reason = "the run's first and last weights, since it is too short to have checkpoints between them"
        return Route("run", reason, line_from(path, _weights(recording, path, 0)))
    earlier = (_weights(recording, path, step) for step in steps)
    return Route("run", f"{len(steps) + 1} checkpoints of the run", earlier)


def _weights(recording: Recording, path: ModelPath, step: int) -> Weights:
    """A checkpoint has only the parameters that had been trained by its step."""
    first, state = recording.checkpoint(0), recording.checkpoint(step)
    tensors = {name: first.parameters[name] for name in recording.trained} | state.parameters | state.buffers
    fitting = {name: each for name, each in tensors.items() if name in path.final}
    return differences({name: each for name, each in fitting.items() if each.shape == path.final[name].shape}, path)
