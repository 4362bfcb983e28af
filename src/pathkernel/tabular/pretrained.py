"""Texts or images as the vectors of a frozen, pretrained Transformers model."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.bitmaps import levels_of, open_image
from pathkernel.tabular.columns import Arrays, Encoder
from pathkernel.tabular.images import SAMPLE, in_chunks
from pathkernel.tabular.kinds import Kind
from pathkernel.tabular.text import as_texts

MOST_TOKENS = 256
LARGEST_SIDE = 512


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise PathKernelError("An encoder needs the `transformers` extra: install '.[transformers]'.") from None
    return transformers


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PathKernelError(
            f"Cannot use the encoder {name!r}. Name a text or image encoder with safetensors weights, "
            f"on the hub or in a folder. ({cause})"
        ) from None


class Backbone:
    """A model from the hub or a folder, with its tokenizer or image processor. It loads safetensors and no code."""

    def __init__(self, name: str, revision: str | None) -> None:
        transformers = import_transformers()
        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()
        self.name = name
        self.revision = revision
        options = {"revision": revision, "trust_remote_code": False}
        with loading(name):
            model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32, **options)
            self.model = model.eval()
            self.kind: Kind = "image" if self.model.main_input_name == "pixel_values" else "text"
            source = transformers.AutoImageProcessor if self.kind == "image" else transformers.AutoTokenizer
            self.prepare = source.from_pretrained(name, **options)
            probe = Image.linear_gradient("L") if self.kind == "image" else "Hello."
            self.fingerprint = self.embed([probe])[0, :16]

    @torch.no_grad()
    def embed(self, items: Sequence[Any], levels: Sequence[float] | None = None) -> Tensor:
        if self.kind == "image":
            images = [open_image(item, LARGEST_SIDE, levels) for item in items]
            states = self.model(**self.prepare(images, return_tensors="pt")).last_hidden_state
            # A convolutional network's mean over positions, or a vision transformer's class token.
            return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]
        longest = min(MOST_TOKENS, self.prepare.model_max_length)
        batch = self.prepare(list(items), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return (self.model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)

    def __call__(self, values: pd.Series, levels: Sequence[float] | None = None) -> Tensor:
        if self.kind == "image":
            return in_chunks(partial(self.embed, levels=levels), values.tolist(), "Encoding images")
        texts = as_texts(values)
        order = np.argsort([len(text) for text in texts], kind="stable")  # alike lengths need little padding
        return in_chunks(self.embed, [texts[row] for row in order], "Encoding texts")[np.argsort(order)]


load_backbone = lru_cache(maxsize=1)(Backbone)


def backbone(name: str, revision: str | None = None) -> Backbone:
    """The model in a folder, or on the hub at ``revision``, which defaults to its latest commit.

    A hub model is always loaded by its commit. Asked for a branch that has no safetensors weights, Transformers would
    have the hub convert the pickled ones, and load the result from a pull request that nobody has reviewed.
    """
    if Path(name).is_dir():
        return load_backbone(str(Path(name).resolve()), None)
    if revision is None:
        import_transformers()
        from huggingface_hub import resolve_revision

        with loading(name):
            revision = resolve_revision(name).resolved
    return load_backbone(name, revision)


@dataclass(frozen=True)
class Pretrained(Encoder):
    """The weights stay where they are: in a folder, or on the hub at the commit ``revision``.

    ``fingerprint``, the model's answer to a fixed input, shows if they change.
    """

    column: str
    name: str
    fingerprint: list[float]
    means: list[float]
    scale: float
    revision: str | None = None
    levels: list[float] | None = None

    @classmethod
    def fit(cls, values: pd.Series, model: Backbone, random: np.random.Generator) -> Self:
        sample = values.iloc[random.permutation(len(values))[: SAMPLE // 3]]
        levels = levels_of(sample) if model.kind == "image" else None
        vectors = model(sample, levels).float()
        means = vectors.mean(0)
        scale = float((vectors - means).square().mean().sqrt()) or 1.0
        return cls(
            str(values.name), model.name, model.fingerprint.tolist(), means.tolist(), scale, model.revision, levels
        )

    def __call__(self, values: pd.Series) -> Arrays:
        model = backbone(self.name, self.revision)
        expected = torch.tensor(self.fingerprint)
        if (model.fingerprint - expected).norm() > 1e-2 * expected.norm():
            raise PathKernelError(f"The encoder {self.name!r} has changed since fitting. Restore it, or fit again.")
        vectors = (model(values, self.levels) - torch.tensor(self.means)) / self.scale
        return {"vectors": vectors.half().numpy()}
