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

from pathkernel.core.batches import Batch
from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.core.examples import ExampleSource
from pathkernel.core.ids import Id
from pathkernel.core.layout import rows_of
from pathkernel.core.models import State
from pathkernel.store.events import Forward, Step, with_penalties_apart
from pathkernel.store.folder import Folder
from pathkernel.store.log import Log
from pathkernel.store.manifest import ListedFile
from pathkernel.store.ranks import merge

_MIX_PLAINLY = (
    "Apply mixup or CutMix as the last thing before rec.loss, to the batch as rec.batches yields it, and move other "
    "transforms into the dataset or the loss."
)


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
        folders = [self.folder]
        manifests = [self.folder.read_manifest()]
        for rank in range(1, manifests[0].processes):
            folders.append(self.folder.of_rank(rank))
            manifests.append(folders[-1].read_manifest())
        recorded = min(each.steps for each in manifests)
        if steps is not None and steps not in range(recorded + 1):
            raise PathKernelError(f"There is no step {steps!r}. Choose one from 0 to {recorded}.")
        self.steps = recorded if steps is None else int(steps)
        self.complete = steps is not None or all(each.complete for each in manifests)
        self._manifests = [each.cut(self.steps) for each in manifests]
        self.manifest = self._manifests[0]
        self.names: list[str] = list(self.manifest.model.parameters)
        self.trained: list[str] = [self.names[index] for index in self.manifest.trained]
        self.optimizer_names: list[str] = [each.name for each in self.manifest.optimizers]
        self.checkpoints: dict[int, ListedFile] = {entry["step"]: entry for entry in self.manifest.checkpoints}
        self.bounds = sorted({*self.checkpoints, self.steps})  # of the stretches that are replayed in one go
        device = device or torch.device("cpu")
        self._logs = [Log(*pair, device, data) for pair in zip(folders, self._manifests, strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        """It holds open files, so a pickle has only where they are."""
        return partial(Recording, steps=self.steps), (self.path,)

    @property
    def dataset_size(self) -> int | None:
        return self.manifest.dataset_size

    @property
    def has_average(self) -> bool:
        """Whether a moving average of the weights was recorded."""
        return self.manifest.average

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

    def first_view(self, step: int, number: int) -> tuple[Batch, int]:
        """The batch of a pass that brought new examples, without any mixing, and its size."""
        forward = self.forwards(step)[number]
        return (forward.unmixed or forward.batch)(), len(forward.losses)

    def rows_of(self, batch: Batch, rows: slice | Sequence[int], size: int) -> Batch:
        """Some of the ``size`` examples of one of this run's batches."""
        return rows_of(batch, rows, size, self.manifest.time_first, self.manifest.states)

    def example(self, id_: Id) -> Batch:
        """The example's first recorded view, as a batch of one."""
        self.columns([id_])
        step, number, row, _ = self.firsts[id_]
        batch, size = self.first_view(step, number)
        return self.rows_of(batch, slice(row, row + 1), size)

    def batches(self) -> Iterator[tuple[list[Id], Batch]]:
        for new in self.newcomers:
            batch, size = self.first_view(new.step, new.forward)
            if len(new.rows) < size:
                batch = self.rows_of(batch, new.rows, size)
            yield list(new.ids), batch

    def singly(self) -> Iterator[tuple[Id, Batch]]:
        for ids, batch in self.batches():
            for row, id_ in enumerate(ids):
                yield id_, self.rows_of(batch, slice(row, row + 1), len(ids))

    def check_views(self) -> None:
        """Refuses to let the model judge examples that are known only as mixtures."""
        if any(each.mixed_views for each in self._manifests):
            raise PathKernelError(f"This run has its examples only mixed with others. {_MIX_PLAINLY}")

    def check_what_if(self) -> None:
        """Refuses a run that cannot be trained again without an example."""
        if any(each.unknown_partners for each in self._manifests):
            raise PathKernelError(
                "This run mixed its examples with unknown partners, so a dropped example would go on training through "
                f"them. {_MIX_PLAINLY}"
            )
        if self.manifest.nonlinear:
            raise PathKernelError(
                "This run's loss is no weighted sum of its examples' losses, as a root or a ratio of sums is not, so "
                "it is unknown what it would be without one of them. Return one loss for each example, and reduce "
                "them in the loop."
            )
        if self.manifest.unknown_edits:
            raise PathKernelError(
                "This run's loop rewrote weights between steps, and only their new values are known, so it cannot be "
                "trained again without an example. Clamping, and copying or blending from another parameter, can be. "
                "State any other constraint as a parametrization."
            )

    def step(self, index: int) -> Step:
        """The events that lead from the model after ``index`` steps to the next."""
        steps = [log.step(index) for log in self._logs]
        if any(each.penalised for each in self._manifests):
            steps = list(map(with_penalties_apart, steps))
        return steps[0] if len(steps) == 1 else merge(steps)

    def forwards(self, index: int) -> list[Forward]:
        """A step's forward passes, rank by rank."""
        return [forward for log in self._logs for forward in log.forwards(index)]

    def events(self, index: int, *kinds: type) -> Step:
        """The first rank's events of those kinds in a step."""
        return self._logs[0].step(index, *kinds)

    def latest_checkpoint(self, step: int) -> tuple[int, State]:
        """The last checkpoint that is not after ``step``, with its own step."""
        while True:
            start = max(checkpoint for checkpoint in self.checkpoints if checkpoint <= step)
            state = self.checkpoint_if_kept(start)
            if state is not None:
                return start, state

    def checkpoint(self, step: int) -> State:
        """After step 0, it holds only the parameters that had been trained by then."""
        return self.folder.read_state(self.checkpoints[step])

    def checkpoint_if_kept(self, step: int) -> State | None:
        """None if there is none for that step, or a recorder that is still writing has thinned it out."""
        if step not in self.checkpoints:
            return None
        try:
            return self.checkpoint(step)
        except (FormatError, FileNotFoundError):
            if step == 0 or self.checkpoints[step] in self.folder.read_manifest().checkpoints:
                raise
        self.checkpoints = {other: entry for other, entry in self.checkpoints.items() if other != step}
        return None

    def release(self) -> None:
        """Unmaps the run's files, so that Windows can delete them."""
        for log in self._logs:
            log.release()


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Sums up a recorded run. It needs no model.

    Args:
        path: The folder that ``record`` wrote.

    Returns:
        A dict with the run's ``format`` version, whether it is ``complete``, its numbers of ``steps``, ``examples``,
        ``parameters``, ``trained_parameters`` and ``checkpoints``, the names of its ``optimizers``, its size in
        ``bytes``, and the ``environment`` that it was recorded in.

    Raises:
        PathKernelError: If the folder is not a run, is damaged, or has a newer format.

    Examples:
        >>> import tempfile, pathkernel as pk, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with pk.record(folder, model, optimizer, lambda model, x: model(x)[:, 0] ** 2) as rec:
        ...         rec.loss(torch.randn(8, 2), ids=range(8)).mean().backward()
        ...         optimizer.step()
        ...     pk.describe(folder)["examples"]
        8
    """
    recording = Recording(Path(path).expanduser())
    manifest = recording.manifest
    sizes = {name: math.prod(shape) for name, (shape, _) in manifest.model.parameters.items()}
    return {
        "format": manifest.version,
        "complete": recording.complete,
        "steps": recording.steps,
        "examples": len(recording.ids),
        "parameters": sum(sizes.values()),
        "trained_parameters": sum(sizes[name] for name in recording.trained),
        "optimizers": recording.optimizer_names,
        "checkpoints": len(recording.checkpoints),
        "bytes": sum(file.stat().st_size for file in recording.path.rglob("*") if file.is_file()),
        "environment": manifest.environment,
    }
