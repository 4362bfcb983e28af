"""Builds an index in stages. Each ends in a file, so a build that was stopped goes on, and processes share the work."""

import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from rich.filesize import decimal
from torch import Tensor

from pathkernel.core.batches import take
from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.losses import check_not_broadcast
from pathkernel.core.memory import bytes_in
from pathkernel.core.progress import progress
from pathkernel.core.queries import SAMPLE
from pathkernel.gradients import inner_products
from pathkernel.indexing import identity
from pathkernel.indexing.basis import SKETCH_WIDTH, Basis
from pathkernel.indexing.corpus import Corpus, Labelled
from pathkernel.indexing.curvature import CurvatureRows, check_examples, dimensions_for
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.files import IndexFolder, IndexManifest, Source
from pathkernel.indexing.fitting import basis_bytes
from pathkernel.indexing.path import ModelPath, Weights
from pathkernel.indexing.projection import Projector
from pathkernel.indexing.stored import StoredCorpus, pack
from pathkernel.indexing.vectors import shard_tensors

_log = logging.getLogger("pathkernel")
_LARGEST_KEPT = 4000  # bytes of an example that is kept; with its vectors it then takes 16 KiB
_SHARDS, _SMALLEST_SHARD, _LARGEST_SHARD = 64, 512, 8192


@dataclass(frozen=True)
class Route:
    """The models before the final one, and where they came from."""

    source: Source
    reason: str
    earlier: Iterable[Weights]


@dataclass(frozen=True)
class Recipe:
    """How to get a `Route`, which may take some training."""

    digest: str  # of what the user gave for it
    most_earlier: int
    make: Callable[[], Route]


class Build:
    """Call `run` inside ``path.working()``.

    Args:
        folder: Where the index goes.
        path: The final model.
        loss: The loss that it was trained with.
        corpus: The training examples.
        keep_examples: Whether to copy the examples into the index. By default small ones are.
    """

    def __init__(
        self,
        folder: IndexFolder,
        path: ModelPath,
        loss: Evaluator,
        corpus: Corpus,
        *,
        keep_examples: bool | None = None,
    ) -> None:
        self._folder, self._path, self._loss, self._corpus = folder, path, loss, corpus
        self._keep_examples = keep_examples

    def run(self, recipe: Recipe, digest: str) -> IndexManifest:
        """Builds what is not there yet, and leaves the model on its path. ``digest`` is that of the final model."""
        folder = self._folder
        if folder.is_foreign():
            raise PathKernelError(f"{folder.path} holds something other than an index. Choose a new or empty folder.")
        probe = self._probe()
        survey = identity.survey_data(self._corpus)
        planned = self._plan(recipe, digest, survey, probe)
        if folder.has_manifest() and folder.read_manifest().complete:
            self._manifest = folder.read_manifest()
            self._refuse_another(planned)
            follow(folder, self._manifest, self._path)
            return self._manifest
        size = self._size(planned, recipe, survey)
        with folder.presence() as presence:
            with folder.lock("manifest"):
                self._begin(planned, size)
                presence.acquire()
            self._make("data", partial(StoredCorpus.tensors, self._corpus, survey.digests, probe))
            self._find_path(recipe)
            rows = CurvatureRows(self._path, self._loss, self._corpus)
            self._make("basis", lambda: rows.basis().tensors())
            self._make("curvature", lambda: {"inverse": rows.inverse(self._projector.basis)})
            self._write_shards(size)
            with folder.lock("manifest"):
                self._manifest = replace(self._manifest, complete=True)
                folder.write_manifest(self._manifest)
        return self._manifest

    def _probe(self) -> Labelled | None:
        """A few examples to know the loss by. None if they cannot be stored."""
        ids, batch = self._corpus.read(0)
        chunk = next(self._loss.chunks(batch, len(ids), repeat=False))
        losses = self._loss.raw(chunk)
        if losses.shape == (len(losses),) * 2:
            check_not_broadcast(self._path.model, self._path.loss, chunk.batch, len(losses))
        if self._loss.splits:
            ids, batch = ids[: 2 * SAMPLE], take(batch, slice(2 * SAMPLE), len(ids))
        try:
            pack([batch])
        except RecordingError:
            return None
        return ids, batch

    def _plan(self, recipe: Recipe, digest: str, survey: identity.DataSurvey, probe: Labelled | None) -> IndexManifest:
        examples, batches = len(self._corpus.ids), len(self._corpus.groups)
        rows = max(map(len, self._corpus.groups))
        per_shard = min(max(examples // _SHARDS, _SMALLEST_SHARD), _LARGEST_SHARD)
        keep = self._keep_examples
        if keep is None:
            keep = survey.size <= _LARGEST_KEPT * examples
        return IndexManifest(
            architecture=identity.architecture(self._path.flat),
            trained=list(self._path.trained),
            model=digest,
            data=survey.digest,
            path=recipe.digest,
            probe=identity.probe_losses(self._path, self._loss, probe),
            probe_device=self._path.device.type,
            loss_samples=self._loss.samples,
            examples=examples,
            rows=rows,
            shards=[*range(0, batches, max(1, per_shard * batches // examples)), batches],
            keeps_examples=keep and probe is not None,
        )

    def _size(self, manifest: IndexManifest, recipe: Recipe, survey: identity.DataSurvey) -> int:
        """About the bytes of the finished index."""
        trained = self._path.trained
        weights = sum(each.numel() for each in trained.values())
        dimensions = min(weights, dimensions_for(manifest.examples))
        vectors = manifest.examples * (2 * dimensions + min(weights, SKETCH_WIDTH) + 32)
        shared = recipe.most_earlier * bytes_in(trained.values()) + basis_bytes(trained, self._path.memory)
        return vectors + shared + 4 * dimensions**2 + survey.size * manifest.keeps_examples

    def _begin(self, planned: IndexManifest, size: int) -> None:
        """Joins the build that is in the folder, or starts one. A stopped build of something else is replaced."""
        folder = self._folder
        self._manifest = folder.read_manifest() if folder.has_manifest() else planned
        if self._manifest.complete:
            self._refuse_another(planned)
        elif difference := self._difference(planned):
            if folder.is_being_built():
                raise PathKernelError(
                    f"Another process is building an index of {difference} in {folder.path}. Give every process the "
                    "same model, loss and data, or choose another folder."
                )
            folder.clear()
            self._manifest = planned
        free = shutil.disk_usage(folder.path).free
        if size - folder.size() > free:
            raise PathKernelError(
                f"The index needs about {decimal(size)}, and the disk of {folder.path} has {decimal(free)} free. "
                "Free some space, or choose a folder on another disk."
            )
        _log.info("Indexing %s examples into %s: about %s.", f"{planned.examples:,}", folder.path, decimal(size))
        if not folder.has_manifest():
            folder.write_manifest(planned)

    def _refuse_another(self, planned: IndexManifest) -> None:
        if difference := self._difference(planned):
            raise PathKernelError(
                f"{self._folder.path} holds an index of {difference}. Choose another folder, or delete that one."
            )

    def _difference(self, planned: IndexManifest) -> str | None:
        found = self._manifest
        if (found.model, found.trained) != (planned.model, planned.trained):
            return "another model"
        if (found.data, found.shards) != (planned.data, planned.shards):
            return "other data, or of data that has changed since"
        if not identity.is_same_loss(found, planned.probe, self._path):
            return "another loss"
        return "this model with other checkpoints or another base" if found.path != planned.path else None

    def _make(self, name: str, tensors: Callable[[], dict[str, Tensor]], *, wait: bool = True) -> bool:
        return self._folder.make(name, lambda: self._folder.write(name, tensors(), self._manifest), wait=wait)

    def _find_path(self, recipe: Recipe) -> None:
        with self._folder.lock("path"):
            self._manifest = self._folder.read_manifest()
            if self._manifest.source is None:
                route, count = recipe.make(), 0
                for weights in route.earlier:
                    self._folder.write(f"model-{count}", weights, self._manifest)
                    count += 1
                self._manifest = replace(self._manifest, source=route.source, reason=route.reason, models=count + 1)
                with self._folder.lock("manifest"):
                    self._folder.write_manifest(self._manifest)
        follow(self._folder, self._manifest, self._path)

    @cached_property
    def _projector(self) -> Projector:
        return Projector(self._path, Basis.restore(self._folder.read("basis", self._manifest), self._path.device))

    @cached_property
    def _inverse(self) -> Tensor:
        return self._folder.read("curvature", self._manifest)["inverse"].to(self._path.device)

    def _write_shards(self, size: int) -> None:
        """First those that no other process has taken. Then it waits for the others, and takes over from the dead."""
        bounds = self._manifest.shards
        waiting = dict(enumerate(map(range, bounds, bounds[1:])))
        with progress(f"Indexing (about {decimal(size)} on disk)", bounds[-1] * len(self._path)) as advance:
            for wait in (False, True):
                for shard, numbers in list(waiting.items()):
                    left = len(numbers) * len(self._path)

                    def step() -> None:
                        nonlocal left
                        left -= 1
                        advance()

                    if self._make(f"vectors-{shard}", partial(self._shard, shard, numbers, step), wait=wait):
                        del waiting[shard]
                        advance(left)

    @cached_property
    def _emphasis(self) -> Tensor | None:
        return self._corpus.emphasis()

    def _shard(self, shard: int, numbers: range, advance: Callable[[], None]) -> dict[str, Tensor]:
        """Each model in turn meets all of the shard, since changing models may mean a copy to the device."""
        corpus, basis = self._corpus, self._projector.basis
        if self._manifest.keeps_examples:
            self._folder.write(f"examples-{shard}", pack(list(corpus.read_each(numbers))), self._manifest)
        ids = [id_ for number in numbers for id_ in corpus.groups[number]]
        places = {id_: place for place, id_ in enumerate(ids)}
        masks = [corpus.token_mask(number) for number in numbers]
        leading, sketches = basis.zeros(len(ids), basis.dimensions), basis.zeros(len(ids), basis.sketch_width)
        for model, share in enumerate(self._path.shares):
            batches = corpus.read_each(numbers, view=view_at(self._path, model))
            for (batch_ids, batch), mask in zip(batches, masks, strict=True):
                rows = torch.tensor([places[id_] for id_ in batch_ids], device=leading.device)
                for gradients, count in self._projector.gradients(self._loss, batch, model, len(rows), mask):
                    leading.index_add_(0, rows[:count], basis.leading(gradients, count), alpha=share)
                    if model == self._path.middle:
                        sketches[rows[:count]] = basis.sketch(gradients, count)
                    rows = rows[count:]
                advance()
        check_examples(leading, ids, "gradient")
        check_examples(sketches, ids, "gradient")
        columns = corpus.columns(ids)
        if self._emphasis is not None:
            leading *= self._emphasis[columns, None].to(leading)
        # Training moves against the gradient.
        return shard_tensors(columns, -inner_products(leading, self._inverse), -sketches)


def view_at(path: ModelPath, model: int) -> int:
    """Each model meets its own augmentation. The middle one, which makes the sketches, meets the one that is kept."""
    return (model - path.middle) % len(path)


def follow(folder: IndexFolder, manifest: IndexManifest, path: ModelPath) -> None:
    """Puts the model on the index's path."""
    path.follow([folder.read(f"model-{number}", manifest) for number in range(manifest.models - 1)])
