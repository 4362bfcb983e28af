"""A recorded Trainer run that takes questions, and shows examples, as text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from pathkernel.core.batches import Batch, copy_batch, to_device
from pathkernel.core.ids import Id
from pathkernel.core.losses import Output, losses_of
from pathkernel.core.queries import Queries
from pathkernel.replay.replica import Replica
from pathkernel.results import Display, Similarity
from pathkernel.run import Run
from pathkernel.sweep.shares import Question
from pathkernel.transformers.explanation import TextExplanation
from pathkernel.transformers.index import TextIndex
from pathkernel.transformers.layouts import PACKING
from pathkernel.transformers.losses import logits_of
from pathkernel.transformers.metadata import Metadata
from pathkernel.transformers.next_tokens import next_token_scores
from pathkernel.transformers.occlusion import occlusion_scores
from pathkernel.transformers.queries import QueryEncoder, yields_tensors
from pathkernel.transformers.text import Text
from pathkernel.transformers.trainer_loss import model_in

TokenScores = Callable[[Question, list[Id]], dict[Id, Tensor]]


class TextRun(Run):
    """A ``pathkernel.Run`` that also takes text. Make it with ``pathkernel.transformers.load``.

    ``queries`` is a batch, or one of these, or a list, a Dataset or an unshuffled loader of them:

    - a text, for a language model's log-likelihood of it, or a classifier's of the label that it predicts;
    - ``(prompt, answer)``, ``(source, target)`` or ``(text, label)``, for the second part's log-probability;
    - a chat, as a list of messages, for the log-probability of its last answer;
    - ``(first, second)``, for their similarity under a Sentence Transformers model;
    - a row as the dataset has it, for minus its loss.

    Examples:
        >>> run.explain(("Orvane Tulk was born in", "Lisbon")).top(5)  # doctest: +SKIP
    """

    def __init__(
        self, replica: Replica, memory: int, metadata: Metadata, *, trainer: Any = None, tokenizer: Any = None
    ) -> None:
        self._metadata, self._trainer, self._tokenizer = metadata, trainer, tokenizer
        self._text, display = None, Display()
        if metadata.tokenizer:
            self._text = Text.of(model_in(replica.model), metadata.tokenizer, metadata.task, metadata.target_markers)
            display = Display(self._text.render, self._text.classes)
        super().__init__(replica, display, memory)

    def encode(self, queries: Any) -> Batch:
        """The batch that queries stand for.

        Args:
            queries: In any of the forms that the class lists.

        Returns:
            A dict of tensors with a row for each query, padded on the right.

        Raises:
            PathKernelError: If a query is empty or too long, or its label is not one of the model's.
        """
        return self._encoder.encode(queries)

    def explain(self, queries: Any, output: Output | None = None, **options: Any) -> TextExplanation:
        """Splits each query's output into one contribution for each training example, and the parts add up.

        Args:
            queries: In any of the forms that the class lists.
            output: ``output(model, batch)``, to explain another number.
            **options: ``since``, ``until`` and ``memory``, as for ``pathkernel.Run.explain``.

        Returns:
            The ``(Q, N)`` contributions. Their report shows the examples' text, with tokens highlighted.
        """
        queries = self._encoded(queries)
        why = super().explain(queries, output, **options)
        has_tokens, scores = self._token_scores
        if scores is not None:
            steps = range(why.first_step, why.first_step + why.by_step.shape[1])
            asked = copy_batch(queries), output, self._budget(options.get("memory"))
            why = replace(why, split_by_token=partial(self._split_by_token, scores, asked, steps))
        return TextExplanation(**vars(why), _text=self._text if has_tokens else None)

    def similar(self, queries: Any = None, output: Output | None = None, **options: Any) -> Similarity:
        """The cosine under the path kernel between each query and each training example.

        Args:
            queries: In any of the forms that the class lists. Without them, training examples are compared.
            output: ``output(model, batch)``, whose gradients are compared. By default what ``explain`` explains.
            **options: ``steps`` and ``memory``, as for ``pathkernel.Run.similar``.

        Returns:
            The ``(Q, N)`` cosines.
        """
        if queries is not None:
            queries = self._encoded(queries)
        return super().similar(queries, output or self._encoder.comparison_for(queries), **options)

    def index(self, **options: Any) -> TextIndex:
        """The run's index, as ``pathkernel.Run.index`` gives it, which also takes text.

        Args:
            **options: ``memory``, as for ``pathkernel.Run.index``.

        Returns:
            The index.
        """
        return TextIndex(super().index(**options), self._encoder)

    @contextmanager
    def _asking(self, queries: Any, output: Output | None, budget: int, *, mean: bool = False) -> Iterator[Queries]:
        queries = self._encoded(queries, any_order=mean)
        name = "the output"
        if output is None:
            output, name = self._encoder.output_for(queries)
        with super()._asking(queries, output, budget, mean=mean) as asked:
            yield replace(asked, name=name)

    def _encoded(self, queries: Any, *, any_order: bool = False) -> Any:
        """A loader of tensors is left as it is. So is one that shuffles, which is refused as for any run."""
        if isinstance(queries, DataLoader):
            shuffles = isinstance(queries.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
            if (shuffles and not any_order) or yields_tensors(queries):
                return queries
        return self.encode(queries)

    @cached_property
    def _encoder(self) -> QueryEncoder:
        config = getattr(model_in(self._replica.model), "config", None)
        return QueryEncoder(
            example=self.example(self.ids[0]),
            loss=self._replica.loss,
            has_head_loss=self._metadata.objective in ("head", "reduced head", "fused"),
            task=self._metadata.task,
            text=self._text,
            pad=getattr(config, "pad_token_id", None) or 0,
            predict=self._logits,
            trainer=self._trainer,
            tokenizer=self._tokenizer,
        )

    def _logits(self, batches: list[Batch]) -> Tensor:
        replica = self._replica
        with replica.working(), torch.no_grad():
            replica.seek(self.steps)
            replica.evaluate()
            logits = [logits_of(replica.model, to_device(batch, replica.device)) for batch in batches]
        return torch.cat(logits).cpu()

    @cached_property
    def _token_scores(self) -> tuple[bool, TokenScores | None]:
        """Whether tokens can be scored, and how, where that is not by the columns of the loss."""
        replica, text = self._replica, self._text
        example = self.example(self.ids[0])
        if text is None or "input_ids" not in example:
            return False, None
        with replica.working(), torch.no_grad():
            replica.evaluate()
            result = replica.loss(replica.model, to_device(example, replica.device))
        if losses_of(result).ndim == 2 and not text.classifies:
            is_shifted = text.causal and self._recording.manifest.reduced
            if is_shifted and PACKING in example:
                return False, None
            return True, next_token_scores if is_shifted else None
        if text.classifies and isinstance(result, tuple):  # it gives the logits too
            return True, partial(occlusion_scores, markers=text.markers)
        return losses_of(result).ndim == 2, None

    def _split_by_token(
        self, scores: TokenScores, asked: tuple[Any, Output | None, int], steps: range, ids: list[Id]
    ) -> dict[Id, Tensor]:
        queries, output, budget = asked
        with self._asking(queries, output, budget) as checked:
            return scores(Question.of(self._replica, checked, budget, steps=steps), ids)
