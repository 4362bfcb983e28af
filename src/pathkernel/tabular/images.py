"""Images as how strongly their regions match whitened patches of the training images.

This is the single-layer network of Coates, Lee and Ng (2011), with sampled patches for filters. It needs no labels,
so the recorded run has only a small model to train, and a few hundred images are enough.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.progress import progress
from pathkernel.tabular.bitmaps import levels_of, open_image
from pathkernel.tabular.columns import Arrays, Encoder

SIDE, PATCH, REGION, FILTERS = 32, 6, 9, 128
CHUNK = 16  # images at a time, so that their filter responses stay in the processor's cache
SAMPLE = 300  # images that the filters and scales are estimated from


def in_chunks(embed: Callable[[Any], Tensor], items: Sequence[Any], description: str) -> Tensor:
    """``embed`` of all ``items``, in half precision: vectors are most of what a recorded run stores."""
    parts = []
    with progress(description, len(items)) as advance, torch.no_grad():
        for start in range(0, len(items), CHUNK):
            parts.append(embed(items[start : start + CHUNK]).half())
            advance(len(parts[-1]))
    return torch.cat(parts)


def pixels(sources: Sequence[Any], levels: Sequence[float] | None = None) -> Tensor:
    images = [np.asarray(open_image(source, SIDE, levels).resize((SIDE, SIDE))) for source in sources]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def matches(images: Tensor, filters: Tensor, offsets: Tensor) -> Tensor:
    responses = F.conv2d(images, filters.view(-1, 3, PATCH, PATCH), offsets)
    pooled = [F.avg_pool2d(side.relu_(), REGION) for side in (responses - 1, -1 - responses)]
    return torch.cat(pooled, 1).flatten(1).sqrt()


@dataclass(frozen=True)
class Patches(Encoder):
    column: str
    filters: list[list[float]]
    offsets: list[float]
    means: list[float]
    scales: list[float]
    levels: list[float] | None = None

    @classmethod
    def fit(cls, values: pd.Series, random: np.random.Generator) -> Self:
        sample = values.iloc[random.permutation(len(values))[:SAMPLE]].tolist()
        levels = levels_of(sample)
        images = pixels(sample, levels)
        patches = F.unfold(images, PATCH, stride=2).mT.flatten(0, 1)
        centre = patches.mean(0)
        patches = patches - centre
        variances, axes = torch.linalg.eigh(patches.T.cov())
        whitening = axes * (variances + 1e-3).rsqrt() @ axes.T
        contrast = patches.std(1).double().numpy() + 1e-9  # blank patches would all be the same filter
        chosen = random.choice(len(patches), FILTERS, replace=False, p=contrast / contrast.sum())
        filters = F.normalize(patches[chosen] @ whitening, dim=1) @ whitening
        offsets = -filters @ centre
        features = torch.cat([matches(chunk, filters, offsets) for chunk in images.split(CHUNK)])
        spread = features.std(0, correction=0)
        scales = spread + 0.1 * spread.mean() + 1e-3
        means = features.mean(0)
        return cls(str(values.name), filters.tolist(), offsets.tolist(), means.tolist(), scales.tolist(), levels)

    def __call__(self, values: pd.Series) -> Arrays:
        filters, offsets, means, scales = map(torch.tensor, (self.filters, self.offsets, self.means, self.scales))

        def embed(sources: Sequence[Any]) -> Tensor:
            return (matches(pixels(sources, self.levels), filters, offsets) - means) / scales

        return {"vectors": in_chunks(embed, values.tolist(), "Encoding images").numpy()}
