"""From the forms in which people ask, to a batch and the number to explain."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pathkernel.core.batches import Batch, leaves
from pathkernel.core.data import Batches
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss, Output, log_likelihood
from pathkernel.transformers import embeddings, private, trl
from pathkernel.transformers import losses as heads
from pathkernel.transformers.chats import is_chat, with_answer, written_chat
from pathkernel.transformers.layouts import IGNORED, PACKING, STACKED, fold
from pathkernel.transformers.text import Row, Text, collate
from pathkernel.transformers.trainer_loss import ITEMS, PROGRESS

_NOT_INPUTS = {heads.SMOOTHING, ITEMS, PROGRESS, PACKING, STACKED}


class QueryBatch(dict):
    """A batch that was made here, and so is not taken for one example."""


class TextBatch(QueryBatch):
    """A batch that was made from text. Its labels' log-probability is explained, and not the training loss."""


@dataclass(frozen=True)
class QueryEncoder:
    """Makes batches like ``example``, which is one that the run trained on."""

    example: Batch
    loss: Loss
    has_head_loss: bool  # whether the loss is the head's usual one
    task: str | None
    text: Text | None
    pad: int
    predict: Callable[[list[Batch]], Tensor]  # the trained model's logits
    trainer: Any = None
    tokenizer: Any = None  # for its chat template

    def encode(self, queries: Any) -> Batch:
        takes_raw_rows = self.task is not None or self.trainer is not None
        if isinstance(queries, Mapping) and (_is_batch(queries) or not (takes_raw_rows or "input_ids" in queries)):
            return queries
        queries = _listed(queries)
        if not queries:
            raise PathKernelError("There is no query. Pass a text, (text, answer), or a list of them.")
        if self.task == "embedding":
            return TextBatch(embeddings.collate_pairs(queries, self.example, self.trainer.data_collator))
        if self.trainer is not None and all(map(self._needs_collator, queries)):
            return self._collated_by_trainer(queries)
        rows = list(map(self._row, queries))
        self._add_predicted_labels(rows)
        if len({frozenset(row) - {"attention_mask"} for row in rows}) > 1:
            raise PathKernelError("Some queries have a label or an input that others lack. Ask about them apart.")
        batch = collate(rows, self.pad)
        return TextBatch(batch) if self._are_texts(queries) else QueryBatch(batch)

    def output_for(self, batch: Batch) -> tuple[Output | None, str]:
        """The default output, or None for minus the loss, and its name. It also takes training batches."""
        if self.task == "embedding" and isinstance(batch, TextBatch):
            return embeddings.similarity, "the similarity"
        if self.task == "regression" and isinstance(batch, Mapping) and "labels" not in batch:
            count = self.text.config.num_labels if self.text else 1
            if count > 1:
                raise PathKernelError(
                    f"The model predicts {count} values. Pass (text, values), or choose with `output=`."
                )
            return _predicted_value, "the predicted value"
        if isinstance(batch, TextBatch):
            return self._log_probability, "the log-likelihood"
        return (_unsmoothed if self.has_head_loss else None), "the log-likelihood"

    def comparison_for(self, batch: Batch | None) -> Output | None:
        """The default output of ``similar``. An in-batch loss is no property of one pair, so it is not compared."""
        if self.task == "embedding":
            return embeddings.similarity
        return self.output_for(batch)[0]

    def _log_probability(self, model: nn.Module, batch: Batch) -> Tensor:
        if STACKED in batch:  # a training example of a preference, which has two answers
            return log_likelihood(self.loss)(model, batch)
        return heads.log_probability(model, batch)

    def _are_texts(self, queries: list[Any]) -> bool:
        """Tokenised rows are scored by the loss, where the trainer can take them."""
        tokenised = [isinstance(query, Mapping) and not self._is_raw_text(query) for query in queries]
        is_same = self.has_head_loss and self.task != heads.MULTI_LABEL
        if STACKED in self.example or not any(tokenised):
            return True
        if not (all(tokenised) or is_same):
            raise PathKernelError(
                "A text is scored by its log-probability, and a tokenised row by this run's loss. Ask about them apart."
            )
        return False

    def _needs_collator(self, query: Any) -> bool:
        return isinstance(query, Mapping) and (self.task is None or "chosen" in query or "chosen_ids" in query)

    def _collated_by_trainer(self, rows: list[Any]) -> Batch:
        count = len(rows)
        if trl.learns_preferences(self.trainer) and "chosen_ids" not in rows[0]:
            from datasets import Dataset  # type: ignore[import-untyped]

            rows = list(private.prepare_preferences(self.trainer, Dataset.from_list(rows)))
        if len(rows) != count:
            raise PathKernelError("A query is too long for the trainer's max_length. Shorten it.")
        if "ref_chosen_logps" in self.example and "ref_chosen_logps" not in rows[0]:
            raise PathKernelError(
                "With precompute_ref_log_probs, a pair needs the reference model's scores. Pass rows of "
                "trainer.train_dataset or trainer.eval_dataset, which have them, or ask about (prompt, answer)."
            )
        try:
            return QueryBatch(fold(self.trainer.data_collator([dict(row) for row in rows]), count))
        except (LookupError, TypeError, ValueError) as error:
            raise PathKernelError(
                f"The trainer's collator fails on these queries: {error!r}. Pass rows like trainer.train_dataset's."
            ) from error

    def _is_raw_text(self, query: Mapping[str, Any]) -> bool:
        """A row of a dataset for a language model, as TRL takes it."""
        has_text = "messages" in query or "text" in query or {"prompt", "completion"} <= query.keys()
        return self.task == "causal" and has_text and "input_ids" not in query

    def _row(self, query: Any) -> Row:
        if isinstance(query, Mapping) and not self._is_raw_text(query):
            return self._tokenised_row(query)
        if self.text is None:
            raise PathKernelError(
                "This run has no tokenizer. Give the Trainer a fast one as `processing_class`, or pass a batch."
            )
        text, answer = _text_and_answer(query)
        typed = "token_type_ids" in self.example
        if self.text.causal and is_chat(text):
            return self.text.chat_row(*written_chat(with_answer(text, answer), self.tokenizer), typed=typed)
        return self.text.row(text, answer, typed=typed)

    def _tokenised_row(self, query: Mapping[str, Any]) -> Row:
        inputs = {*self.example, "attention_mask"} - _NOT_INPUTS
        if self.task == "causal":
            inputs |= {"input_ids", "labels"}
        row = {}
        for key, value in query.items():
            name = "labels" if key in ("label", "label_ids") else key
            if name in inputs:
                row[name] = _like(value, self.example.get(name))
        if not row:
            raise PathKernelError(f"A query has none of {', '.join(sorted(inputs))}. Tokenise it, or pass text.")
        if len(query.get("seq_lengths", ())) > 1:
            raise PathKernelError('This row packs several sequences. Ask about one, such as run.example("0:1").')
        if self.task == "causal" and "input_ids" in row and "labels" not in row:
            padding = torch.as_tensor(row.get("attention_mask", 1)) == 0
            row["labels"] = row["input_ids"].masked_fill(padding, IGNORED)
        return row

    def _add_predicted_labels(self, rows: list[Row]) -> None:
        unlabelled = [row for row in rows if "labels" not in row and "input_ids" in row]
        if not unlabelled or self.task not in (heads.SINGLE_LABEL, heads.MULTI_LABEL):
            return
        logits = self.predict([collate([row], self.pad) for row in unlabelled])
        labels = (logits > 0).float() if self.task == heads.MULTI_LABEL else logits.argmax(1)
        for row, label in zip(unlabelled, labels, strict=True):
            row["labels"] = label


def yields_tensors(loader: DataLoader) -> bool:
    """Whether a loader's batches are ready for the model, and not texts."""
    first = next(iter(Batches(loader)), None)
    if first is None:
        return True
    return isinstance(first, Mapping) and _is_batch(first)


def _listed(queries: Any) -> list[Any]:
    if isinstance(queries, DataLoader):  # its collation would turn (text, answer) pairs into two lists
        dataset: Any = queries.dataset
        if not hasattr(dataset, "__getitem__") or isinstance(dataset, torch.utils.data.IterableDataset):
            return list(dataset)
        order = queries.sampler if queries.batch_sampler is None else chain(*queries.batch_sampler)
        return [dataset[index] for index in order]
    if isinstance(queries, torch.utils.data.Dataset) and not isinstance(queries, Iterable):
        return [queries[index] for index in range(len(queries))]  # type: ignore[arg-type]
    if isinstance(queries, str | tuple | Mapping) or is_chat(queries) or not isinstance(queries, Iterable):
        return [queries]
    return list(queries)


def _is_batch(query: Mapping[str, Any]) -> bool:
    """As opposed to one example."""
    if isinstance(query, QueryBatch):
        return True
    if "input_ids" in query:
        ids = query["input_ids"]
        return len(ids) == 0 or np.shape(ids[0]) != ()
    return any(isinstance(leaf, Tensor | np.ndarray) and leaf.ndim for leaf in leaves(dict(query)))


def _text_and_answer(query: Any) -> tuple[Any, Any]:
    if isinstance(query, Mapping):
        if "completion" in query:
            return query["prompt"], query["completion"]
        return query.get("messages", query.get("text")), None
    if isinstance(query, tuple) and len(query) == 2 and not is_chat(query):
        return query
    return query, None


def _like(value: Any, recorded: Any) -> Tensor:
    """NumPy's floats are float64, which Apple's MPS lacks."""
    tensor = torch.as_tensor(value)
    if tensor.is_floating_point() and isinstance(recorded, Tensor) and recorded.is_floating_point():
        return tensor.to(recorded.dtype)
    return tensor


def _unsmoothed(model: nn.Module, batch: Batch) -> Tensor:
    """Minus the head's loss. Queries have no label smoothing, so examples that are compared with them lose theirs."""
    plain = {key: value for key, value in batch.items() if key != heads.SMOOTHING}
    return log_likelihood(heads.loss)(model, plain)


def _predicted_value(model: nn.Module, batch: Batch) -> Tensor:
    return heads.logits_of(model, batch)[:, 0]
