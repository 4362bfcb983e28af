"""An index that takes questions, and shows examples, as text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pathkernel.core.asking import check_ordered
from pathkernel.core.batches import Batch, one_example, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.losses import Output
from pathkernel.indexing import Candidates, Index
from pathkernel.indexing.cosines import Whitened
from pathkernel.indexing.directions import Direction
from pathkernel.results import Effects, Similarity
from pathkernel.results.scores import Scores
from pathkernel.transformers import losses as heads
from pathkernel.transformers.chats import is_chat
from pathkernel.transformers.index_data import ExampleReader, TextCorpus, as_examples, text_and_answer
from pathkernel.transformers.index_tokens import TextEffects, TextSimilarity, hidden_parts, predicted_parts
from pathkernel.transformers.queries import QueryEncoder, yields_tensors
from pathkernel.transformers.text import Text

_LONGEST_ANSWER = 32  # tokens


class TextIndex(Index):
    """A ``pathkernel.Index`` that also takes text. Make it with ``pathkernel.transformers.build_index``.

    ``queries`` is a batch, or one of these, or a list, a Dataset or an unshuffled loader of them:

    - a text, for a language model's log-likelihood of it, or a classifier's of the label that it predicts;
    - ``(prompt, answer)`` or ``(text, label)``, for the second part's log-probability;
    - a chat, as a list of messages, for the log-probability of its last answer;
    - a row in any of the forms that ``build_index`` takes.

    The results of ``effects`` and ``similar`` have ``tokens(ids)``, and their reports shade the tokens.

    Examples:
        >>> index.similar(("Orvane Tulk was born in", "Lisbon")).top(3)  # doctest: +SKIP
    """

    def __init__(self, index: Index, encoder: QueryEncoder) -> None:
        vars(self).update(vars(index))
        self._encoder = replace(encoder, predict=self._logits)

    @property
    def text(self) -> Text:
        """The tokenizer, and what the model does with text."""
        if self._encoder.text is None:
            raise PathKernelError("This run has no tokenizer. Give the Trainer a fast one as `processing_class`.")
        return self._encoder.text

    def encode(self, queries: Any) -> Batch:
        """The batch that queries stand for: a dict of tensors with a row for each, padded on the right."""
        queries = as_examples(queries)
        if self._encoder.text is not None and self._encoder.text.classifies:
            if _is_text_row(queries):
                queries = [queries]
            if hasattr(queries, "__getitem__") and not isinstance(queries, Mapping | str | tuple):
                listed = (queries[position] for position in range(len(queries)))
                queries = [text_and_answer(query) if _is_text_row(query) else query for query in listed]
        return self._encoder.encode(queries)

    def effects(self, queries: Any, output: Output | None = None) -> Effects:
        """As ``pathkernel.Index.effects``, for queries in any of the forms that the class lists."""
        queries, output = self._asked(queries, output)
        return self._with_tokens(super().effects(queries, output), TextEffects, output)

    def similar(self, queries: Any = None, output: Output | None = None) -> Similarity:
        """As ``pathkernel.Index.similar``, for queries in any of the forms that the class lists."""
        if queries is None:
            return super().similar(None, output)
        queries, output = self._asked(queries, output)
        return self._with_tokens(super().similar(queries, output), TextSimilarity, output)

    def top(self, queries: Any, k: int = 5, output: Output | None = None) -> pd.DataFrame:
        """As ``pathkernel.Index.top``, for queries in any of the forms that the class lists."""
        queries, output = self._asked(queries, output)
        return super().top(queries, k, output)

    def valuation(self, validation: Any, output: Output | None = None) -> Effects:
        """As ``pathkernel.Index.valuation``, for validation examples in any of the forms that the class lists."""
        return super().valuation(*self._asked(validation, output, any_order=True))

    def candidates(self, examples: Any, validation: Any, output: Output | None = None) -> Candidates:
        """As ``pathkernel.Index.candidates``. The candidates are a list or a Dataset, as for ``build_index``."""
        text = self._encoder.text
        if text is not None and not isinstance(examples, dict | DataLoader):
            reader = ExampleReader(text, self._encoder.tokenizer, "token_type_ids" in self._encoder.example)
            longest = longest_text(text.config, self._encoder.tokenizer)
            examples = TextCorpus(as_examples(examples), reader.truncating(longest), self._encoder.pad)
        return super().candidates(examples, *self._asked(validation, output, any_order=True))

    def answer(self, question: Any) -> Any:
        """What the model says: a classifier's label or value, or a language model's likeliest next 32 tokens.

        Args:
            question: A text, or a chat that ends with a question.
        """
        text, model = self.text, self._path.model
        if not (text.causal or text.classifies):
            raise PathKernelError("Only a classifier or a language model with a tokenizer can be asked for its answer.")
        if text.classifies:
            logits = self._logits([self.encode([(question, None)])])[0]
            names = text.config.id2label
            if text.task == heads.MULTI_LABEL:
                return [names[number] for number in (logits > 0).nonzero()[:, 0].tolist()]
            return logits.squeeze().tolist() if text.classes is None else names[int(logits.argmax())]
        chat = is_chat(question)
        if chat:
            question = self._encoder.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        ids = text.tokenizer.encode(question, add_special_tokens=not chat).ids
        room = longest_text(text.config, self._encoder.tokenizer) - len(ids)
        if not ids or room < 1:
            raise PathKernelError(f"The question has {len(ids)} tokens, which leaves the model nothing to answer.")
        tokens = torch.tensor([ids], device=self._path.device)
        settings = {"do_sample": False, "max_new_tokens": min(room, _LONGEST_ANSWER), "pad_token_id": self._encoder.pad}
        with self._path.working(), torch.no_grad():
            self._path.take({})
            made = model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **settings)  # type: ignore[operator]
        return text.tokenizer.decode(made[0, len(ids) :].tolist()).rstrip()

    def _asked(self, queries: Any, output: Output | None, *, any_order: bool = False) -> tuple[Any, Output | None]:
        if isinstance(queries, DataLoader):
            if not any_order:
                check_ordered(queries)
            if yields_tensors(queries):
                return queries, output
        batch = self.encode(queries)
        if output is not None:
            return batch, output
        output, name = self._encoder.output_for(batch)
        # Where that is just minus the loss, the index already knows how to evaluate it.
        is_usual = self._encoder.has_head_loss and self._encoder.task != heads.MULTI_LABEL
        return batch, None if is_usual and name == "the log-likelihood" else output

    def _logits(self, batches: list[Batch]) -> Tensor:
        path = self._path
        with path.working(), torch.no_grad():
            path.take({})
            return torch.cat([heads.logits_of(path.model, to_device(batch, path.device)) for batch in batches]).cpu()

    def _with_tokens(self, result: Any, kind: type, output: Output | None) -> Any:
        text = self._encoder.text
        if text is None or not self._encoder.has_head_loss or not self._loss.splits:
            return result
        return kind(**vars(result), _text=text, _parts=partial(self._parts, result, output))

    def _parts(
        self, result: Scores, output: Output | None, row: int, ids: Sequence[Id], scores: Sequence[float]
    ) -> list[Tensor]:
        text, path = self.text, self._path
        with path.working():
            function, query = self._question(None, output).function, _query(result, row)
            if text.classifies:
                gradients, _ = next(self._projector.gradients(function, query, path.middle))
                whitened = Whitened(self._projector.basis, gradients, 1)
                parts_of = partial(hidden_parts, self._projector, whitened, text.markers)
            elif isinstance(result, Effects):
                direction = Direction.of_effects(self._projector, self._inverse, function, query)
                parts_of = partial(predicted_parts, direction, dict(enumerate(path.shares)))
            else:
                direction = Direction.of_similarity(self._projector, function, query)
                parts_of = partial(predicted_parts, direction, {path.middle: 1.0})
            return [parts_of(self.example(id_), score) for id_, score in zip(ids, scores, strict=True)]


def longest_text(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes, as far as it or its tokenizer says."""
    limits = getattr(config, "max_position_embeddings", None), getattr(tokenizer, "model_max_length", None)
    return min([limit for limit in limits if limit and limit > 0] + [2**20])


def _is_text_row(query: Any) -> bool:
    return isinstance(query, Mapping) and "text" in query and "input_ids" not in query


def _query(result: Scores, row: int) -> Batch:
    for batch, size in result.subject.queries:
        if row < size:
            return one_example(batch, row, size)
        row -= size
    raise IndexError(row)
