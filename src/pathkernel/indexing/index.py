"""The index that users hold."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pathkernel.audit.models import audit_models
from pathkernel.core.batches import Batch, batch_size
from pathkernel.core.data import Data
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.losses import Loss, Output, log_likelihood
from pathkernel.core.memory import allocate, how_many
from pathkernel.core.progress import progress
from pathkernel.indexing import ranking
from pathkernel.indexing.basis import Basis
from pathkernel.indexing.corpus import Corpus, as_corpus
from pathkernel.indexing.cosines import SHORTLIST, Cosines
from pathkernel.indexing.curvature import check_examples, in_blocks
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.files import IndexFolder, IndexManifest, Source
from pathkernel.indexing.path import ModelPath
from pathkernel.indexing.projection import Projector
from pathkernel.indexing.questions import QueryStream
from pathkernel.indexing.results import Candidates, SketchedSimilarity
from pathkernel.indexing.stored import StoredCorpus
from pathkernel.indexing.vectors import EFFECTS, SKETCHES, Vectors
from pathkernel.results import Effects, Similarity, Subject
from pathkernel.results.audit import Audit
from pathkernel.results.subject import Display
from pathkernel.results.verification import Experiment

Retrained = Callable[[Mapping[Id, float]], nn.Module]
"""The model that a recorded run gives with those examples reweighted."""
_QUERIES_AT_ONCE = 1024  # each block of them reads the index once
_KEPT = 51  # nearest and furthest examples of each row, where the whole matrix is too large


class Index:
    """One short vector for each training example. Make it with ``build_index``, ``load_index`` or ``run.index()``.

    With ``g_i`` the loss gradient of example i and ``q`` the gradient of a query's output, both projected and averaged
    along the training path, the example's effect is ``-q · (H + λ)⁻¹ g_i / N``. H is the Gauss-Newton matrix.

    ``queries`` is a batch in the form that the loss takes, a Dataset, or a loader that does not shuffle.
    ``output(model, batch)`` gives the ``(Q,)`` numbers to explain, in eval mode, and defaults to minus the loss.
    Results are on the CPU, and column j belongs to ``ids[j]``.
    """

    def __init__(
        self,
        folder: IndexFolder,
        manifest: IndexManifest,
        path: ModelPath,
        loss: Evaluator,
        corpus: Corpus,
        display: Display,
        retrained: Retrained | None = None,
    ) -> None:
        self._folder, self._manifest, self._path, self._loss, self._corpus = folder, manifest, path, loss, corpus
        self._projector = Projector(path, Basis.restore(folder.read("basis", manifest), path.device))
        shards = [folder.read(f"vectors-{shard}", manifest) for shard in range(len(manifest.shards) - 1)]
        self._effects, self._sketches = Vectors(shards, EFFECTS), Vectors(shards, SKETCHES)
        self._output: Evaluator | None = None  # the latest, with what is known about it
        self._retrained = retrained
        self.subject = Subject(corpus, display)

    @property
    def ids(self) -> list[Id]:
        """The N training examples' ids, sorted. For a dataset they are positions in it."""
        return list(self._corpus.ids)

    @property
    def path(self) -> Path:
        """The index's folder."""
        return self._folder.path

    @property
    def source(self) -> Source:
        """Where the path came from: ``"run"``, ``"checkpoints"``, ``"stand-in path"`` or ``"final weights"``."""
        return self._manifest.source or "final weights"

    @property
    def reason(self) -> str:
        """The same in a phrase, with the number of models."""
        return self._manifest.reason

    def example(self, id: Id) -> Batch:
        """A training example, as a batch of one."""
        return self._corpus.example(as_ids([id])[0])

    def effects(self, queries: Data, output: Output | None = None) -> Effects:
        """What each training example does to each query's output, for retraining with a fresh seed.

        Args:
            queries: The Q queries.
            output: The number to explain for each. By default the log-likelihood of its label.

        Returns:
            ``Effects`` with ``values`` of shape ``(Q, N)``. Removing example j changes the output of query q by about
            ``-values[q, j]``. ``verify(train=fn)`` checks that by real retraining.

        Raises:
            PathKernelError: If the output fails on the queries, or has no finite gradient.
        """
        with self._path.working():
            question = self._question(queries, output)
            return self._effects_of(question, torch.cat(list(question.vectors(keep=True))))

    def top(self, queries: Data, k: int = 5, output: Output | None = None) -> pd.DataFrame:
        """Each query's strongest examples, as ``effects(queries).top(k)`` lists them, for any number of queries.

        Args:
            queries: The queries. They are read once, a block at a time, and no matrix of all scores is formed.
            k: How many to list on each side at most.
            output: The number to explain for each query.

        Returns:
            A row for each listed example, strongest first: ``query``, ``direction``, ``rank``, ``id`` and ``score``.
        """
        if k < 1:
            raise PathKernelError(f"k={k} would list nothing. Ask for at least 1.")
        with self._path.working():
            vectors = in_blocks(self._question(queries, output).vectors(keep=False), _QUERIES_AT_ONCE)
            found = ranking.joined(ranking.extremes(self._effects.products(block), k) for block in vectors)
        return ranking.top_frame(found, self._corpus.ids)

    def valuation(self, validation: Data, output: Output | None = None) -> Effects:
        """Each training example's effect on the mean output over a validation set.

        Args:
            validation: A batch, a Dataset or a loader.
            output: The number to average. With the default, a negative value marks an example that hurts.

        Returns:
            ``Effects`` with ``values`` of shape ``(1, N)``.
        """
        with self._path.working():
            question = self._question(validation, output)
            return self._effects_of(question, question.mean_vector())

    def candidates(self, examples: Data, validation: Data, output: Output | None = None) -> Candidates:
        """What training on each of some new examples would do to the mean output over a validation set.

        Args:
            examples: The M candidates with their labels: a batch, a Dataset or a loader. Ids are positions in it.
            validation: A batch, a Dataset or a loader.
            output: The number to average. By default a classifier's probability of the right label, and otherwise minus
                the loss. So a positive value marks a candidate that helps.

        Returns:
            A result with ``values`` of shape ``(1, M)``.
        """
        with self._path.working():
            corpus = as_corpus(examples, self._loss.count_if_whole)
            if output is None and self._loss.classifies(*corpus.read(0)):
                # A model that is too sure of itself lowers its loss by learning wrong labels, but not its errors.
                output = partial(_probability, self._path.loss)
            question = self._question(validation, output)
            direction = -(self._inverse @ question.mean_vector()[0].cpu())
            values = direction.new_zeros(1, len(corpus.ids))
            with progress("Scoring candidates", len(corpus.groups)) as advance:
                for ids, batch in corpus.batches():
                    vectors = self._projector.averaged(self._loss, batch, len(ids)).cpu()
                    check_examples(vectors, ids, "gradient")
                    values[0, corpus.columns(ids)] = vectors @ direction
                    advance()
        subject = question.subject(replace(self.subject, examples=corpus))
        return Candidates(subject=subject, values=values, **self._method())

    def similar(self, queries: Data = None, output: Output | None = None) -> Similarity:
        """The training examples that teach the same thing as each query: for tracing a fact, a copy or a leak.

        The score is the cosine between the query's gradient and that of the example's log-likelihood. Both are
        whitened, so that rare directions count as much as common ones. All are estimated from short sketches, and
        each query's 32 highest are then computed in all dimensions.

        Args:
            queries: The Q queries. Without them, the training examples' sketches are compared with each other.
            output: The number whose gradient stands for a query. By default the log-likelihood of its label.

        Returns:
            ``Similarity`` with ``values`` of shape ``(Q, N)``: 1 for a copy.
        """
        if self._loss.couples:
            raise PathKernelError(
                "This loss compares the examples of a batch with each other, so an example has no gradient of its own "
                "to be like. Ask for effects, with an `output` such as the pair's similarity."
            )
        with self._path.working():
            if queries is None:
                if output is not None:
                    raise PathKernelError("The index holds the examples' own gradients. Give queries with `output`.")
                return self._among_training()
            question = self._question(queries, output)
            rescores = self._has_examples and not self._projector.basis.is_sketch_exact and self._loss.splits
            cosines = Cosines(self._projector, self._sketches, self._loss, self._corpus, rescores=rescores)
            blocks = list(question.blocks())
            counts = [question.function.count_if_whole(block) or batch_size(block) or 0 for block in blocks]
            values = allocate((sum(counts), self._manifest.examples), self._dtype, self._path.memory)
            done = 0
            for block, count in zip(blocks, counts, strict=True):
                question.keep(block, count)
                for rows in cosines.of_queries(question.function, block, done):
                    values[done : done + len(rows)] = rows
                    done += len(rows)
        return SketchedSimilarity(
            subject=question.subject(self.subject), cosines=values, note=self._precision(rescores)
        )

    def audit(self) -> Audit:
        """Gives each training example the probability that its label is wrong.

        It uses the later half of the path, whose first model has learned the task, but few of the wrong labels.

        Returns:
            The ``Audit``, as that of a run.

        Raises:
            PathKernelError: If the index has no examples, and was loaded without ``data``.
        """
        with self._path.working():
            models = islice(self._path, self._path.middle, None)
            return audit_models(self.subject, self._path.loss, models, memory=self._path.memory)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}: {self._manifest.examples:,} examples, from {self.reason})"

    @property
    def _has_examples(self) -> bool:
        return self._manifest.keeps_examples or not isinstance(self._corpus, StoredCorpus)

    @property
    def _dtype(self) -> torch.dtype:
        return self._projector.basis.zeros().dtype

    @cached_property
    def _inverse(self) -> Tensor:
        return self._folder.read("curvature", self._manifest)["inverse"]

    def _question(self, queries: Data, output: Output | None) -> QueryStream:
        if output is None:
            return QueryStream(self._projector, self._loss, queries)
        if not callable(output):
            raise PathKernelError(f"output={output!r} is not a function. Give output(model, batch) -> (Q,), or None.")
        if self._output is None or self._output.function != output:
            self._output = Evaluator(self._path, output, "output")
        return QueryStream(self._projector, self._output, queries)

    def _effects_of(self, question: QueryStream, vectors: Tensor) -> Effects:
        values = allocate((len(vectors), self._manifest.examples), self._dtype, self._path.memory)
        for block, rows in zip(vectors.split(_QUERIES_AT_ONCE), values.split(_QUERIES_AT_ONCE), strict=True):
            for columns, products in self._effects.products(block):
                rows[:, columns] = products
        replay = self._retrained and partial(_replayed, self._retrained, question)
        experiments = [Experiment(question.evaluate, replay)]
        return Effects(subject=question.subject(self.subject), values=values, experiments=experiments, **self._method())

    def _method(self) -> dict[str, Any]:
        return {"retraining": "fresh", "curvature": "gauss-newton", "reason": f"in an index from {self.reason}"}

    def _among_training(self) -> Similarity:
        count, note = self._manifest.examples, self._precision(rescores=False)
        cosines = Cosines(self._projector, self._sketches, self._loss, self._corpus, rescores=False)
        band = how_many(count * self._dtype.itemsize, self._path.memory // 8, _QUERIES_AT_ONCE)

        def bands() -> Iterator[tuple[Tensor, Tensor]]:
            with progress("Comparing examples", count) as advance:
                for columns in torch.arange(count).split(band):
                    yield columns, cosines.of_examples(columns)
                    advance(len(columns))

        def whole() -> Tensor:
            values = allocate((count, count), self._dtype, self._path.memory)
            for columns, rows in bands():
                values[columns] = rows
            return values

        if count**2 * self._dtype.itemsize <= self._path.memory // 2:
            return SketchedSimilarity(subject=self.subject, cosines=whole(), note=note)
        found = ranking.joined(ranking.extremes([(torch.arange(count), rows)], _KEPT) for _, rows in bands())
        return SketchedSimilarity(subject=self.subject, extremes=found, compute=whole, note=note)

    def _precision(self, rescores: bool) -> str:
        if self._projector.basis.is_sketch_exact:
            return "Cosines of whitened gradients."
        estimates = "Cosines of whitened gradients, estimated from sketches to about ±0.02."
        if rescores:
            return f"{estimates} Each query's {SHORTLIST} highest estimates were replaced by exact values."
        if self._has_examples:
            return estimates
        return f"{estimates} For exact values of the highest, pass data= to pk.load_index."


def _probability(loss: Loss, model: nn.Module, batch: Batch) -> Tensor:
    return log_likelihood(loss)(model, batch).exp()


def _replayed(retrained: Retrained, question: QueryStream, weights: Mapping[Id, float]) -> Tensor:
    return question.evaluate(retrained(weights))
