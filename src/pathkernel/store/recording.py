"""Reads a run folder: its steps, examples and checkpoints. Nothing here runs a model."""

import heapq
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pathkernel.core.batches import Batch, one_example, take
from pathkernel.core.errors import PathKernelError
from pathkernel.core.examples import ExampleSource
from pathkernel.core.ids import Id
from pathkernel.core.models import State
from pathkernel.store.events import Forward, Step
from pathkernel.store.folder import Entry, Folder, cut
from pathkernel.store.log import Log
from pathkernel.store.ranks import merge


class First(NamedTuple):
    """Where an example first appears."""

    step: int
    forward: int
    row: int
    content: str | None  # what it is known by, if it came from a stream


class Newcomers(NamedTuple):
    """The examples that first appear in one forward pass, in the order of their rows."""

    step: int
    forward: int
    ids: Sequence[Id]
    rows: Sequence[int]
    contents: Sequence[str | None]


class Recording(ExampleSource):
    """``device`` is where batches are put, and ``data`` is the loader or dataset, for views that were not stored.

    With ``steps``, the run ends after that many.
    """

    def __init__(
        self, path: Path, *, device: torch.device | None = None, data: Any = None, steps: int | None = None
    ) -> None:
        self.path = path
        self.folder = Folder(path)
        manifest = self.folder.read_manifest()
        others = map(self.folder.of_rank, range(1, manifest["environment"].get("processes", 1)))
        ranks = [(self.folder, manifest), *((folder, folder.read_manifest()) for folder in others)]
        recorded = min(each["steps"] for _, each in ranks)
        if steps is not None and steps not in range(recorded + 1):
            raise PathKernelError(f"There is no step {steps!r}. Choose one from 0 to {recorded}.")
        self.steps = recorded if steps is None else int(steps)
        self.complete = steps is not None or all(each["complete"] for _, each in ranks)
        self.manifest = cut(manifest, self.steps)
        self.names: list[str] = list(manifest["model"]["parameters"])
        self.trained: list[str] = [self.names[index] for index in manifest["trained"]]
        self.optimizer_names: list[str] = [each["class"] for each in manifest["optimizers"]]
        self.checkpoints: dict[int, Entry] = {entry["step"]: entry for entry in self.manifest["checkpoints"]}
        self.bounds = sorted({*self.checkpoints, self.steps})  # of the stretches that are replayed in one go
        self.render: Any = None
        self.classes: Sequence[str] | None = None
        self._logs = [Log(folder, cut(each, self.steps), device or torch.device("cpu"), data) for folder, each in ranks]

    def __reduce__(self) -> tuple[Any, ...]:
        """It holds open files, so a pickle has only where they are."""
        return partial(Recording, steps=self.steps), (self.path,)

    @cached_property
    def newcomers(self) -> list[Newcomers]:
        """In the order of training. Several ranks, or several rows, may list an example, and the first one counts."""
        found: list[Newcomers] = []
        seen: set[Id] = set()
        for step, number, listed in heapq.merge(*map(self._listed, range(len(self._logs))), key=itemgetter(0, 1)):
            fresh = []
            for entry in listed:
                if entry[0] not in seen:
                    seen.add(entry[0])
                    fresh.append(entry)
            if fresh:
                found.append(Newcomers(step, number, *zip(*fresh, strict=True)))
        return found

    def _listed(self, rank: int) -> Iterator[tuple[int, int, list[Any]]]:
        """The passes that brought examples new to that rank, numbered among all ranks' passes."""
        for step, number, listed in self._logs[rank].firsts():
            yield step, number + sum(len(log.forwards(step)) for log in self._logs[:rank]), listed

    @cached_property
    def firsts(self) -> dict[Id, First]:
        return {
            id_: First(new.step, new.forward, row, content)
            for new in self.newcomers
            for id_, row, content in zip(new.ids, new.rows, new.contents, strict=True)
        }

    @cached_property
    def first_passes(self) -> list[tuple[int, int]]:
        """The step and number of each forward pass that brought new examples, in order."""
        return [(new.step, new.forward) for new in self.newcomers]

    @cached_property
    def ids(self) -> list[Id]:
        return sorted(id_ for new in self.newcomers for id_ in new.ids)

    def batches(self) -> Iterator[tuple[list[Id], Batch]]:
        for new in self.newcomers:
            forward = self.forwards(new.step)[new.forward]
            batch, size = forward.batch(), len(forward.losses)
            yield list(new.ids), batch if len(new.rows) == size else take(batch, new.rows, size)

    def step(self, index: int) -> Step:
        """The events that lead from the model after ``index`` steps to the next."""
        steps = [log.step(index) for log in self._logs]
        return steps[0] if len(steps) == 1 else merge(steps)

    def forwards(self, index: int) -> list[Forward]:
        """A step's forward passes, rank by rank."""
        return [forward for log in self._logs for forward in log.forwards(index)]

    def example(self, id_: Id) -> Batch:
        """The example's first recorded view, as a batch of one."""
        self.columns([id_])
        step, number, row, _ = self.firsts[id_]
        forward = self.forwards(step)[number]
        return one_example(forward.batch(), row, len(forward.losses))

    def latest_checkpoint(self, step: int) -> int:
        return max(checkpoint for checkpoint in self.checkpoints if checkpoint <= step)

    def checkpoint(self, step: int) -> State:
        """After step 0, it holds only the parameters that had been trained by then."""
        return self.folder.read_state(self.checkpoints[step])


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A run's steps, examples, parameters, optimizers, size and environment. It needs no model."""
    recording = Recording(Path(path).expanduser())
    manifest = recording.manifest
    sizes = {name: math.prod(shape) for name, (shape, _) in manifest["model"]["parameters"].items()}
    return {
        "format": manifest["version"],
        "complete": recording.complete,
        "steps": recording.steps,
        "examples": len(recording.ids),
        "parameters": sum(sizes.values()),
        "trained_parameters": sum(sizes[name] for name in recording.trained),
        "optimizers": [optimizer["class"] for optimizer in manifest["optimizers"]],
        "checkpoints": len(recording.checkpoints),
        "bytes": sum(file.stat().st_size for file in recording.path.rglob("*") if file.is_file()),
        "environment": manifest["environment"],
    }
