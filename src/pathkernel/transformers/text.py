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
from pathkernel.transformers.losses import IGNORED

Row = dict[str, Any]
_SPACED = "0-9A-Za-z\u00c0-\u06ff"  # digits, and the alphabets that put spaces between words
_RUN_TOGETHER = re.compile(f"[{_SPACED}.,:;?!][{_SPACED}]")


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    config: Any
    task: str | None

    @staticmethod
    def of(model: Any, serialised: str, task: str | None) -> "Text":
        tokenizer = Tokenizer.from_str(serialised)
        tokenizer.no_padding()  # Transformers leaves the settings of its last call on it
        tokenizer.no_truncation()
        return Text(tokenizer, model.config, task)

    @property
    def causal(self) -> bool:
        return self.task == "causal"

    @property
    def classifies(self) -> bool:
        """Whether the model gives one answer for a whole text."""
        return self.task not in ("causal", "seq2seq", "tokens")

    @property
    def classes(self) -> list[str] | None:
        names = self.config.id2label
        return [names[number] for number in sorted(names)] if self.task == "single_label_classification" else None

    @property
    def markers(self) -> list[int]:
        """The tokens that are put around every text, such as [CLS]."""
        return self.tokenizer.encode("").ids

    def row(self, text: Any, answer: Any, *, typed: bool) -> Row:
        """One query, tokenised. A classifier's has no label unless ``answer`` gives one."""
        if not (self.causal or self.classifies):
            raise PathKernelError("Only classifiers and causal language models take text. Pass tokenised rows.")
        parts = tuple(text) if isinstance(text, tuple | list) and not self.causal else (text,)
        if len(parts) not in (1, 2) or not all(isinstance(part, str) and part.strip() for part in parts):
            raise PathKernelError(f"The query {text!r:.60} is not a text. Pass a text, (text, answer), or a list.")
        encoding, labels = self._continuation(text, answer) if self.causal else self._labelled(parts, answer)
        limit = getattr(self.config, "max_position_embeddings", None)
        if limit and len(encoding.ids) > limit:
            raise PathKernelError(f"A query has {len(encoding.ids)} tokens, and the model takes {limit}. Shorten it.")
        row = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids if typed else None, "labels": labels}
        return {key: value for key, value in row.items() if value is not None}

    def render(self, example: Batch) -> Any:
        """A batch of one as a text. Where only its end has labels, that is shown as the answer."""
        ids = _unpadded(example, "input_ids")
        if self.task == "seq2seq":
            return self._decode(ids), {"label": self._decode(_kept(example["labels"][0].tolist()))}
        labels = _unpadded(example, "labels") if self.causal and "labels" in example else []
        start = next((place for place, label in enumerate(labels) if label != IGNORED), 0)
        return (self._decode(ids[:start]), {"label": self._decode(ids[start:])}) if start else self._decode(ids)

    def highlighted(self, example: Batch, scores: Sequence[float]) -> Any:
        """``scores`` has one for each token, without the padding on the left."""
        ids = _unpadded(example, "input_ids")
        if self.task == "seq2seq":
            return self._decode(ids), self._pieces(_kept(example["labels"][0].tolist()), scores)
        return self._pieces(ids, scores)

    def _continuation(self, prompt: str, answer: Any) -> tuple[Encoding, list[int]]:
        if answer is not None and not (isinstance(answer, str) and answer):
            raise PathKernelError(f"The answer {answer!r:.60} is not a text. Pass (prompt, answer) as two strings.")
        gap = " " if answer and _RUN_TOGETHER.fullmatch(prompt[-1] + answer[0]) else ""
        encoding = self.tokenizer.encode(prompt + gap + (answer or ""))  # as one text, as training would have seen it
        start = len(prompt) if answer else 0
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        labels = [id_ if end > start else IGNORED for id_, (_, end) in spans]
        if not _kept(labels[1:]):
            raise PathKernelError(f"{prompt!r:.60} leaves no token to predict. Pass a longer text, or an answer.")
        return encoding, labels

    def _labelled(self, parts: tuple[Any, ...], answer: Any) -> tuple[Encoding, Any]:
        encoding = self.tokenizer.encode(*parts)
        if answer is None or self.task == "single_label_classification":
            return encoding, None if answer is None else self._number(answer)
        if self.task == "multi_label_classification":
            chosen = set(map(self._number, answer if isinstance(answer, list | set) else [answer]))
            return encoding, [float(number in chosen) for number in range(self.config.num_labels)]
        if isinstance(answer, str):
            raise PathKernelError(f"{answer!r:.60} is not a number. Pass (text, value), or ((first, second), value).")
        return encoding, torch.as_tensor(answer, dtype=torch.float64)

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
        stream, pieces, sums, held = DecodeStream(skip_special_tokens=False), [], [], 0.0
        for id_, score in zip(ids, scores, strict=False):
            held += score
            if piece := stream.step(self.tokenizer, id_):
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
    columns = {key: [torch.as_tensor(row[key]) for row in rows] for key in rows[0]}
    return {
        key: pad_sequence(values, True, fills.get(key, 0)) if values[0].ndim else torch.stack(values)
        for key, values in columns.items()
    }


def _unpadded(example: Batch, key: str) -> list[int]:
    values, mask = example[key][0], example.get("attention_mask")
    return (values if mask is None or mask.ndim != 2 else values[mask[0].bool()]).tolist()


def _kept(labels: list[int]) -> list[int]:
    return [label for label in labels if label != IGNORED]
