"""A dataset of texts, chats or tokenised rows, as the batches that an index is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.indexing.corpus import Corpus, Labelled
from pathkernel.transformers.chats import is_chat, with_answer
from pathkernel.transformers.layouts import IGNORED
from pathkernel.transformers.text import Row, Text, collate, is_text

_MOST_ROWS, _MOST_TOKENS = 32, 2048  # in a batch
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "labels")


@dataclass(frozen=True)
class ExampleReader:
    """Tokenises training examples as the usual trainers do.

    A language model learns all of a text or a chat, and only the completion of a prompt.
    """

    text: Text
    tokenizer: Any  # for its chat template
    typed: bool  # whether the model takes token types

    def truncating(self, length: int) -> "ExampleReader":
        backend = Tokenizer.from_str(self.text.tokenizer.to_str())
        backend.enable_truncation(length)
        return replace(self, text=replace(self.text, tokenizer=backend))

    def row(self, example: Any) -> Row:
        if isinstance(example, Mapping) and "input_ids" in example:
            return self._tokenised(example)
        text, answer = text_and_answer(example)
        if not self.text.causal:
            if answer is None:
                raise PathKernelError("It has no label. Give (text, label), or a row with `text` and `label`.")
            return self.text.row(text, answer, typed=self.typed)
        if is_chat(text):
            return self._chat(text, answer)
        if not is_text(text):
            raise PathKernelError("It is neither a text nor a chat. Leave it out.")
        try:
            return self.text.row(text, answer, typed=self.typed)
        except PathKernelError:
            if answer is not None and not isinstance(answer, str):
                raise
        # A single token, or a completion that is empty or cut off, teaches nothing. It keeps its id all the same.
        row = self.text.chat_row(text, len(text), typed=self.typed)
        return row | {"labels": [IGNORED] * len(row["input_ids"])}

    def _chat(self, messages: Any, completion: Any) -> Row:
        if not getattr(self.tokenizer, "chat_template", None):
            raise PathKernelError("It is a chat, and the tokenizer has no chat template. Give texts, or another one.")
        write = self.tokenizer.apply_chat_template
        prompt = "" if completion is None else write(list(messages), tokenize=False, add_generation_prompt=True)
        chat = write(with_answer(messages, completion), tokenize=False)
        return self.text.chat_row(chat, len(prompt), typed=self.typed)

    def _tokenised(self, example: Mapping[str, Any]) -> Row:
        named = {"labels" if key in ("label", "label_ids") else key: value for key, value in example.items()}
        row = {key: torch.as_tensor(named[key]) for key in _INPUTS if key in named}
        if "labels" not in row and not self.text.causal:
            raise PathKernelError("It has no label. Add `label` or `labels` to the rows.")
        row.setdefault("labels", row["input_ids"])
        if self.text.causal:
            for mask in ("attention_mask", "completion_mask", "assistant_masks"):
                if mask in named:
                    row["labels"] = row["labels"].masked_fill(torch.as_tensor(named[mask]) == 0, IGNORED)
        return row


def as_examples(data: Any) -> Any:
    """A DataFrame's rows, or a Series's cells. Other data stays as it is."""
    if isinstance(data, pd.DataFrame):
        return data.to_dict("records")
    return data.tolist() if isinstance(data, pd.Series) else data


def text_and_answer(example: Any) -> tuple[Any, Any]:
    """An example's text, pair of texts or chat, and its label or completion, which may be None."""
    if isinstance(example, tuple) and len(example) == 2 and not is_chat(example):
        return example
    if not isinstance(example, Mapping):
        return example, None
    if "prompt" in example and "completion" in example:
        return example["prompt"], example["completion"]
    if "messages" in example:
        return example["messages"], None
    if "text" not in example:
        raise PathKernelError(
            f"It has {', '.join(map(repr, example))}. Give rows with `text`, `messages`, `prompt` and `completion`, "
            "or `input_ids`."
        )
    return example["text"], example.get("label", example.get("labels"))


class TextCorpus(Corpus):
    """Examples of like length share a batch, since padding costs as much as text. They are tokenised when read."""

    def __init__(self, examples: Any, reader: ExampleReader, pad: int) -> None:
        if isinstance(examples, str | Mapping) or not hasattr(examples, "__getitem__"):
            raise PathKernelError(
                f"The data is a {type(examples).__name__}. Give a list or a Dataset of examples, such as one split."
            )
        self._examples, self._reader, self._pad = examples, reader, pad
        self.lengths = []
        with progress("Tokenising", len(examples)) as advance:
            for position in range(len(examples)):
                self.lengths.append(len(self._row(position)["input_ids"]))
                advance()
        self._groups = _by_length(self.lengths)

    @property
    def groups(self) -> Sequence[Sequence[Id]]:
        return self._groups

    def read(self, number: int, view: int = 0) -> Labelled:
        positions = self._groups[number]
        return list(positions), collate(list(map(self._row, positions)), self._pad)

    def _row(self, position: int) -> Row:
        example = self._examples[position]
        if self._reader.text.causal and isinstance(example, Mapping) and "input_ids" not in example:
            example = {key: value for key, value in example.items() if key not in ("label", "labels")}
        try:
            return self._reader.row(example)
        except PathKernelError as error:
            raise BadExample(position, str(error)) from None


class BadExample(PathKernelError):
    """An example that cannot be tokenised. A command names it by its row in the file."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(f"Example {position} cannot be indexed. {problem}")
        self.position, self.problem = position, problem


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """The batches come in a random order, so that any few of them are a fair sample."""
    groups: list[list[int]] = []
    for position in np.argsort(lengths, kind="stable").tolist():
        if not groups or len(groups[-1]) >= min(_MOST_ROWS, _MOST_TOKENS // max(1, lengths[position])):
            groups.append([])
        groups[-1].append(position)
    return [groups[number] for number in np.random.RandomState(0).permutation(len(groups))]
