"""From words to the batches that a model takes, and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Encoding, Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.report import Tokens
from pathkernel.transformers.layouts import IGNORED, STACKED
from pathkernel.transformers.losses import MULTI_LABEL, SINGLE_LABEL, text_columns

Row = dict[str, Any]
_SPACED = "0-9A-Za-z\u00c0-\u06ff"  # digits, and the alphabets that put spaces between words
_RUN_TOGETHER = re.compile(f"[{_SPACED}.,:;?!][{_SPACED}]")


@dataclass(frozen=True)
class Text:
    """A model's tokenizer, and what the model does with text."""

    tokenizer: Tokenizer
    config: Any
    task: str | None  # one of task_of's
    target_markers: Sequence[Sequence[int]] | None = None  # the tokens before and after a decoder's text

    @staticmethod
    def of(
        model: Any, serialised: str, task: str | None, target_markers: Sequence[Sequence[int]] | None = None
    ) -> "Text":
        tokenizer = Tokenizer.from_str(serialised)
        tokenizer.no_padding()  # Transformers leaves the settings of its last call on it
        tokenizer.no_truncation()
        return Text(tokenizer, getattr(model, "config", None), task, target_markers)

    @property
    def causal(self) -> bool:
        return self.task == "causal"

    @property
    def classifies(self) -> bool:
        """Whether the model gives one answer for a whole text."""
        return self.task not in ("causal", "seq2seq", "tokens", "embedding", "reward")

    @property
    def classes(self) -> list[str] | None:
        if self.task != SINGLE_LABEL:
            return None
        names = self.config.id2label
        return [names[number] for number in sorted(names)]

    @property
    def markers(self) -> list[int]:
        """The tokens that are put around every text, such as [CLS]."""
        return self.tokenizer.encode("").ids

    def row(self, text: Any, answer: Any, *, typed: bool) -> Row:
        """One query, tokenised. A classifier's has no label unless ``answer`` gives one."""
        if not (self.causal or self.classifies or self.target_markers):
            raise PathKernelError("This run takes no text as a query. Pass tokenised rows.")
        parts = tuple(text) if isinstance(text, tuple | list) and self.classifies else (text,)
        if len(parts) not in (1, 2) or not all(map(is_text, parts)):
            raise PathKernelError(f"The query {text!r:.60} is not a text. Pass a text, (text, answer), or a list.")
        if self.causal:
            encoding, labels = self._continuation(text, answer)
        elif self.classifies:
            encoding, labels = self._labelled(parts, answer)
        else:
            encoding, labels = self.tokenizer.encode(text), self._target(answer)
        return self._as_row(encoding, labels, typed)

    def chat_row(self, chat: str, start: int, *, typed: bool) -> Row:
        """A chat as its template wrote it, markers and all, whose answer is ``chat[start:]``."""
        encoding = self.tokenizer.encode(chat, add_special_tokens=False)
        return self._as_row(encoding, _labels_from(encoding, start), typed)

    def render(self, example: Batch) -> Any:
        """A batch of one as a text. Where only its end has labels, that is shown as the answer."""
        if STACKED in example:
            return self._render_stacked(example[STACKED])
        if "input_ids" not in example:
            return self._render_columns(example)
        ids = _unpadded(example, "input_ids")
        if self.task == "seq2seq":
            return self._decode(ids), {"label": self._decode(_kept(example["labels"][0].tolist()))}
        labels = _unpadded(example, "labels") if self.causal and "labels" in example else []
        start = _first_label(labels)
        if start <= 1:  # nothing predicts the first token, so it may have no label
            return self._decode(ids)
        return self._decode(ids[:start]), {"label": self._decode(ids[start:])}

    def highlighted(self, example: Batch, scores: Sequence[float]) -> Any:
        """``scores`` has one for each token, without the padding on the left."""
        ids = _unpadded(example, "input_ids")
        if self.task == "seq2seq":
            return self._decode(ids), self._pieces(_kept(example["labels"][0].tolist()), scores)
        return self._pieces(ids, scores)

    def _render_stacked(self, stacked: Batch) -> Any:
        rows = [{key: value[:, row] for key, value in stacked.items()} for row in range(stacked["input_ids"].shape[1])]
        if "completion_mask" not in stacked or len(rows) != 2:
            return tuple(self._decode(_unpadded(row, "input_ids")) for row in rows)
        texts = []
        for name, row in zip(("Chosen", "Rejected"), rows, strict=True):
            ids, start = _unpadded(row, "input_ids"), _unpadded(row, "completion_mask").count(0)
            texts.append(f"{name}: {self._decode(ids[start:])}")
        return self._decode(ids[:start]), *texts

    def _render_columns(self, example: Batch) -> tuple[str, ...]:
        texts = []
        for column in text_columns(example):
            row = {key: example.get(f"{column}_{key}") for key in ("input_ids", "attention_mask")}
            texts.append(f"{column}: {self.tokenizer.decode(_unpadded(row, 'input_ids'))}")
        return tuple(texts)

    def _as_row(self, encoding: Encoding, labels: Any, typed: bool) -> Row:
        limit = getattr(self.config, "max_position_embeddings", None)
        if limit and len(encoding.ids) > limit:
            raise PathKernelError(f"A query has {len(encoding.ids)} tokens, and the model takes {limit}. Shorten it.")
        row: Row = {"input_ids": encoding.ids}
        if typed:
            row["token_type_ids"] = encoding.type_ids
        if labels is not None:
            row["labels"] = labels
        return row

    def _target(self, answer: Any) -> list[int]:
        if not is_text(answer):
            raise PathKernelError(f"The answer {answer!r:.60} is not a text. Pass (source, target) as two strings.")
        before, after = self.target_markers or ((), ())
        return [*before, *self.tokenizer.encode(answer, add_special_tokens=False).ids, *after]

    def _continuation(self, prompt: str, answer: Any) -> tuple[Encoding, list[int]]:
        if answer is not None and not (isinstance(answer, str) and answer):
            raise PathKernelError(f"The answer {answer!r:.60} is not a text. Pass (prompt, answer) as two strings.")
        gap = " " if answer and _RUN_TOGETHER.fullmatch(prompt[-1] + answer[0]) else ""
        encoding = self.tokenizer.encode(prompt + gap + (answer or ""))  # as one text, as training would have seen it
        labels = _labels_from(encoding, len(prompt) if answer else 0)
        if not _kept(labels[1:]):
            raise PathKernelError(f"{prompt!r:.60} leaves no token to predict. Pass a longer text, or an answer.")
        return encoding, labels

    def _labelled(self, parts: tuple[Any, ...], answer: Any) -> tuple[Encoding, Any]:
        encoding = self.tokenizer.encode(*parts)
        if answer is None:
            return encoding, None
        if self.task == SINGLE_LABEL:
            return encoding, self._number(answer)
        if self.task == MULTI_LABEL:
            chosen = set(map(self._number, answer if isinstance(answer, list | set) else [answer]))
            return encoding, [float(number in chosen) for number in range(self.config.num_labels)]
        if isinstance(answer, str):
            raise PathKernelError(f"{answer!r:.60} is not a number. Pass (text, value), or ((first, second), value).")
        return encoding, torch.as_tensor(answer, dtype=torch.get_default_dtype())

    def _number(self, answer: Any) -> int:
        for number, name in self.config.id2label.items():
            if answer in (number, name):
                return number
        names = ", ".join(map(repr, list(self.config.id2label.values())[:10]))
        raise PathKernelError(
            f"{answer!r:.60} is not a label. Use one of {names}, or its number. For a pair of texts, pass "
            "((first, second), label), where the label may be None."
        )

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _pieces(self, ids: list[int], scores: Sequence[float]) -> Tokens:
        """Tokens that make one character together become one piece."""
        stream = DecodeStream(skip_special_tokens=False)
        pieces, sums, held = [], [], 0.0
        for id_, score in zip(ids, scores, strict=False):
            held += score
            piece = stream.step(self.tokenizer, id_)
            if piece:
                pieces.append(piece)
                sums.append(held)
                held = 0.0
        if held:  # truncation cut the last character short
            pieces.append("\ufffd")
            sums.append(held)
        return Tokens(pieces, sums)


def collate(rows: Sequence[Mapping[str, Any]], pad: int) -> dict[str, Tensor]:
    """Pads on the right, where it changes no model's answer."""
    fills = {"input_ids": pad, "labels": IGNORED}
    if "input_ids" in rows[0]:
        rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
    batch = {}
    for key in rows[0]:
        values = [torch.as_tensor(row[key]) for row in rows]
        batch[key] = pad_sequence(values, True, fills.get(key, 0)) if values[0].ndim else torch.stack(values)
    return batch


def is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _labels_from(encoding: Encoding, start: int) -> list[int]:
    """Labels for the tokens that end after the character ``start``."""
    spans = zip(encoding.ids, encoding.offsets, strict=True)
    return [id_ if end > start else IGNORED for id_, (_, end) in spans]


def _first_label(labels: list[int]) -> int:
    return next((place for place, label in enumerate(labels) if label != IGNORED), 0)


def _unpadded(example: Batch, key: str) -> list[int]:
    values, mask = example[key][0], example.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        values = values[mask[0].bool()]
    return values.tolist()


def _kept(labels: list[int]) -> list[int]:
    return [label for label in labels if label != IGNORED]
