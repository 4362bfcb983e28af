"""Builds and loads the index of a Hugging Face model."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

from pathkernel import indexing
from pathkernel.core.calling import device_of
from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.core.memory import Size
from pathkernel.indexing.checkpoints import Checkpoint
from pathkernel.indexing.files import IndexFolder
from pathkernel.transformers import losses as heads
from pathkernel.transformers.index import TextIndex, longest_text
from pathkernel.transformers.index_data import ExampleReader, TextCorpus, as_examples
from pathkernel.transformers.index_models import SavedModel, base_state, freeze_unchanged, read_tokenizer
from pathkernel.transformers.queries import QueryEncoder
from pathkernel.transformers.text import Text

Location = str | os.PathLike[str]
NOTE = "transformers"
_SAMPLE = "The Café's  1,234 films:\nnot bad!"
_USUAL_LENGTH = 1024  # tokens; the default of TRL's trainers


def build_index(
    path: Location,
    model: Location | nn.Module,
    data: Any,
    *,
    tokenizer: Any = None,
    checkpoints: Sequence[Checkpoint] = (),
    base: Location | nn.Module | None = None,
    max_length: int | None = None,
    device: str | torch.device | None = None,
    memory: Size | None = None,
) -> TextIndex:
    """Indexes the texts that a classifier or a causal language model was trained on.

    Args:
        path: A new or empty folder. A build that was stopped there goes on.
        model: A saved model's folder, an adapter's, a name on the hub, or the model itself. A Trainer's output folder
            also gives the checkpoints. Only safetensors are read, and no code of the model's is executed.
        data: A list or a Dataset, in which the ids are positions. An example is a text, ``(text, label)``,
            ``(prompt, completion)``, a chat, or a row with ``text`` and ``label``, ``messages``, ``prompt`` and
            ``completion``, or ``input_ids``.
        tokenizer: A fast tokenizer or its location. By default the one beside the model.
        checkpoints: Earlier models, in place of those in the folder, as for ``pk.build_index``.
        base: Without checkpoints, the pretrained model that fine-tuning began from. An adapter needs none.
        max_length: The tokens at which training cut the texts. By default 1,024, or the model's limit if less.
        device: Where to work. By default where ``model`` is, or on a CUDA device if there is one.
        memory: The budget to work in, such as ``"2GB"``.

    Returns:
        The index, which takes text as queries. It holds the tokenised examples.

    Raises:
        PathKernelError: If the model cannot be read or is of another kind, or an example is empty or has no label.

    Examples:
        >>> index = build_index("reviews.index", "out", [("A warm, funny film.", "positive")])  # doctest: +SKIP
        >>> index.effects("A dull film.").top(5)  # doctest: +SKIP
    """
    return TextModel(model, tokenizer, device).build(
        path, data, checkpoints=checkpoints, base=base, max_length=max_length, memory=memory
    )


def load_index(
    path: Location,
    model: Location | nn.Module | None = None,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    memory: Size | None = None,
) -> TextIndex:
    """Opens the index of a Hugging Face model. Nothing is downloaded.

    Args:
        path: The folder that ``build_index`` or ``pathkernel index`` wrote.
        model: The model or its folder. By default it is read from where it was when the index was built.
        tokenizer: The same for the tokenizer.
        device: Where to work. By default where ``model`` is, or on a CUDA device if there is one.
        memory: The budget to work in, such as ``"2GB"``.

    Returns:
        The index.

    Raises:
        PathKernelError: If the index is damaged, or the model or the tokenizer is gone or has changed.

    Examples:
        >>> load_index("reviews.index").similar("A dull film.").top(5)  # doctest: +SKIP
    """
    note = IndexFolder(Path(path).expanduser()).read_note(NOTE)
    if note is None:
        raise FormatError(f"{path} is not a finished index of a Hugging Face model. Build it, or use pk.load_index.")
    if model is None:
        if note["model"] is None:
            raise PathKernelError("This index was built from a model in memory. Pass it again, with its tokenizer.")
        if Path(note["model"]).is_absolute() and not Path(note["model"]).is_dir():
            raise PathKernelError(f"The indexed model is no longer at {note['model']}. Say where it is now.")
        model, tokenizer = note["model"], tokenizer or note["tokenizer"]
    opened = TextModel(model, tokenizer, device, dtype=note["dtype"], download=False)
    if opened.vocabulary != note["vocabulary"]:
        raise PathKernelError("The tokenizer is not the one that was indexed. Give that one, or build a new index.")
    text = opened.text(note["task"])
    index = indexing.load_index(path, opened.model, heads.loss, render=text.render, classes=text.classes, memory=memory)
    return opened.asking(index, text)


class TextModel:
    """A model with its tokenizer, read from wherever they are."""

    def __init__(
        self, model: Any, tokenizer: Any, device: Any, *, dtype: str | None = None, download: bool = True
    ) -> None:
        self._saved = None
        if isinstance(model, nn.Module):
            if device is not None and torch.device(device).type != device_of(model).type:
                raise PathKernelError(f"The model is on {device_of(model)}. Move it to {device}, or leave device out.")
            self.model: Any = model
        else:
            device = _device(device)
            self._saved = SavedModel.at(os.fspath(model), device, dtype)
            self.model = self._saved.model(download=download).to(device)
        if tokenizer is None and self._saved is None:
            raise PathKernelError(
                "A model in memory does not say how to read text. Pass its tokenizer as `tokenizer=`."
            )
        if tokenizer is None and self._saved is not None:
            tokenizer = self._saved.tokenizer_location(self.model)
        self._tokenizer_location = None
        if isinstance(tokenizer, str | os.PathLike):
            folder = Path(tokenizer).expanduser()
            self._tokenizer_location = str(folder.absolute()) if folder.is_dir() else os.fspath(tokenizer)
            tokenizer = read_tokenizer(self._tokenizer_location, download=download)
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise PathKernelError("The tokenizer is not a fast one. Load it with AutoTokenizer.from_pretrained.")
        self.tokenizer = tokenizer
        self.config = self.model.config
        if self._saved is not None and self.config.pad_token_id is None:
            self.config.pad_token_id = tokenizer.pad_token_id  # by which a decoder's head finds a text's last token
        self.is_causal = _is_causal(self.model)

    @property
    def location(self) -> str | None:
        """Where the final model was read from. None for one that was given in memory."""
        return None if self._saved is None else self._saved.location

    @property
    def vocabulary(self) -> str:
        """A digest of the tokens with their numbers, and of what the tokenizer makes of a sample."""
        backend = self.text("causal").tokenizer
        samples = backend.encode(_SAMPLE), backend.encode(_SAMPLE, _SAMPLE)
        facts = sorted(backend.get_vocab().items()), [(each.ids, each.type_ids) for each in samples]
        return xxh3_64_hexdigest(json.dumps(facts).encode())

    def text(self, task: str) -> Text:
        return Text.of(self.model, self.tokenizer.backend_tokenizer.to_str(), task)

    def task(self, example: Any = None) -> str:
        """A head that does not state its problem has the one that its labels suggest."""
        if self.is_causal:
            return "causal"
        label = None
        if isinstance(example, dict) and "input_ids" in example:
            label = example.get("label", example.get("labels"))
        elif isinstance(example, tuple | dict):
            label = example[-1] if isinstance(example, tuple) else example.get("label", example.get("labels"))
        several = isinstance(label, list | set) or getattr(label, "ndim", 0) > 0
        return heads.problem(self.config, torch.tensor(0.0 if several else 0))

    def build(
        self,
        path: Location,
        data: Any,
        *,
        checkpoints: Sequence[Checkpoint] = (),
        base: Any = None,
        max_length: int | None = None,
        memory: Size | None = None,
    ) -> TextIndex:
        data = as_examples(data)
        is_listed = hasattr(data, "__getitem__") and not isinstance(data, dict) and len(data)
        text = self.text(self.task(data[0] if is_listed else None))
        limit = longest_text(self.config, self.tokenizer)
        length = min(max_length or _USUAL_LENGTH, limit)
        reader = ExampleReader(text, self.tokenizer, "token_type_ids" in self.tokenizer.model_input_names)
        corpus = TextCorpus(data, reader.truncating(length), self._pad)
        if max_length is None and length < limit and (cut := corpus.lengths.count(length)):
            message = f"{cut:,} examples were cut to {length:,} tokens. If training saw more, raise the max length."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if self._saved is not None and not checkpoints:
            checkpoints = self._saved.earlier_states(self.model)
        if isinstance(base, str | os.PathLike):
            base = base_state(os.fspath(base), heads.base_of(self.model), self._dtype)
        if self._saved is not None and (checkpoints or base is not None):
            freeze_unchanged(self.model, checkpoints[0] if checkpoints else base)
        shown = {"render": text.render, "classes": text.classes, "keep_examples": True, "memory": memory}
        index = indexing.build_index(path, self.model, heads.loss, corpus, checkpoints=checkpoints, base=base, **shown)  # type: ignore[arg-type]
        note = {
            "model": self.location,
            "tokenizer": self._tokenizer_location,
            "dtype": self._dtype,
            "vocabulary": self.vocabulary,
            "task": text.task,
        }
        IndexFolder(index.path).write_note(NOTE, note)
        return self.asking(index, text)

    def asking(self, index: indexing.Index, text: Text) -> TextIndex:
        encoder = QueryEncoder(
            example=index.example(index.ids[0]),
            loss=heads.loss,
            has_head_loss=True,
            task=text.task,
            text=text,
            pad=self._pad,
            predict=torch.cat,  # the index puts in its own
            tokenizer=self.tokenizer,
        )
        return TextIndex(index, encoder)

    @property
    def _pad(self) -> int:
        return self.config.pad_token_id or 0

    @property
    def _dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")


def _is_causal(model: Any) -> bool:
    """False for a classifier. Other kinds of model are refused."""
    kind = type(heads.base_of(model))
    if any("ForSequenceClassification" in each.__name__ for each in kind.__mro__):
        return False
    if hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder:
        return True
    raise PathKernelError(
        f"A {kind.__name__} is neither a classifier of texts nor a causal language model. Give the fine-tuned model, "
        "or use pk.build_index with a loss of your own."
    )


def _device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PathKernelError(f"There is no device {name!r} here. Choose another, such as cpu.") from error
