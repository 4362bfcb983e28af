"""Texts or images as the vectors of a frozen, pretrained Transformers model."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.columns import Arrays, Encoder
from pathkernel.tabular.images import SAMPLE, in_chunks, open_image
from pathkernel.tabular.kinds import Kind
from pathkernel.tabular.text import as_texts

MOST_TOKENS = 256
LARGEST_SIDE = 512


class Backbone:
    """A model from the hub or a folder, with its tokenizer or image processor. It loads safetensors and no code."""

    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise PathKernelError("An encoder needs the `transformers` extra: install '.[transformers]'.") from None
        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        try:
            self.model = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            ).eval()
            self.kind: Kind = "image" if self.model.main_input_name == "pixel_values" else "text"
            source: Any = transformers.AutoImageProcessor if self.kind == "image" else transformers.AutoTokenizer
            self.prepare = source.from_pretrained(name, trust_remote_code=False)
            self.fingerprint = self.embed([Image.linear_gradient("L") if self.kind == "image" else "Hello."])[0, :16]
        except (OSError, ValueError, ImportError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise PathKernelError(
                f"Cannot use the encoder {name!r}. Name a text or image encoder on the hub, or a folder. ({cause})"
            ) from None

    @torch.no_grad()
    def embed(self, items: Sequence[Any]) -> Tensor:
        if self.kind == "image":
            images = [open_image(item, LARGEST_SIDE) for item in items]
            states = self.model(**self.prepare(images, return_tensors="pt")).last_hidden_state
            # A convolutional network's mean over positions, or a vision transformer's class token.
            return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]
        longest = min(MOST_TOKENS, self.prepare.model_max_length)
        batch = self.prepare(list(items), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return (self.model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)

    def __call__(self, values: pd.Series) -> Tensor:
        if self.kind == "image":
            return in_chunks(self.embed, values.tolist(), "Encoding images")
        texts = as_texts(values)
        order = np.argsort([len(text) for text in texts], kind="stable")  # alike lengths need little padding
        return in_chunks(self.embed, [texts[row] for row in order], "Encoding texts")[np.argsort(order)]


backbone = lru_cache(maxsize=1)(Backbone)


@dataclass(frozen=True)
class Pretrained(Encoder):
    """The weights stay where they are. ``fingerprint``, the model's answer to a fixed input, shows if they change."""

    column: str
    name: str
    fingerprint: list[float]
    means: list[float]
    scale: float

    @classmethod
    def fit(cls, values: pd.Series, model: Backbone, random: np.random.Generator) -> Self:
        sample = model(values.iloc[random.permutation(len(values))[: SAMPLE // 3]]).float()
        means = sample.mean(0)
        scale = float((sample - means).square().mean().sqrt()) or 1.0
        return cls(str(values.name), model.name, model.fingerprint.tolist(), means.tolist(), scale)

    def __call__(self, values: pd.Series) -> Arrays:
        model, expected = backbone(self.name), torch.tensor(self.fingerprint)
        if (model.fingerprint - expected).norm() > 1e-2 * expected.norm():
            raise PathKernelError(f"The encoder {self.name!r} has changed since fitting. Restore it, or fit again.")
        return {"vectors": ((model(values) - torch.tensor(self.means)) / self.scale).half().numpy()}
