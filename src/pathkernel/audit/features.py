"""What a model's layers make of each example, as features from which its label can be predicted afresh.

A model's outputs have memorised some of the wrong labels. Its inner layers have far less, and the more so the earlier
they are, both in the model and in training.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathkernel.audit.passes import Passes, Piece
from pathkernel.audit.ridge import radial_ridge
from pathkernel.core.batches import leaves
from pathkernel.core.memory import allocate

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
POOLS = {3: F.adaptive_avg_pool1d, 4: F.adaptive_avg_pool2d, 5: F.adaptive_avg_pool3d}
POOLED_SIDE = 4
MOST_FEATURES, FEWEST_FEATURES = 1024, 128
MOST_NUMBERS = 2 * 10**7
"""In the features of one layer. With more examples, they are narrower."""
KERNELS = {"middle": (1.0, 500), "last": (0.5, 300)}
"""The width and the number of landmarks of the kernel on each layer."""


class LayerFeatures:
    """Collects the inputs of a middle and of the last layer, while the examples pass through ``model``."""

    def __init__(self, passes: Passes, model: nn.Module, memory: int) -> None:
        self._count, self._memory = len(passes.examples.ids), memory
        self._width = max(FEWEST_FEATURES, min(MOST_FEATURES, MOST_NUMBERS // self._count))
        self._layers = chosen_layers(passes, model)
        self.points: dict[str, Tensor] = {}

    @contextmanager
    def collecting(self, piece: Piece) -> Iterator[None]:
        """Wraps the model's pass over ``piece``."""
        seen: dict[nn.Module, Tensor | None] = {}
        with tapping({layer for layers in self._layers.values() for layer in layers}, piece.size, seen):
            yield
        for name, layers in self._layers.items():
            parts = [part for layer in layers if (part := seen.get(layer)) is not None]
            if len(parts) == len(layers):
                self.keep(name, piece, torch.cat(parts, 1))

    def keep(self, name: str, piece: Piece, vectors: Tensor) -> None:
        vectors = narrowed(vectors.nan_to_num(0, 0, 0), self._width)
        if name not in self.points:
            self.points[name] = allocate((self._count, vectors.shape[1]), torch.float32, self._memory // 4)
        if vectors.shape[1] == self.points[name].shape[1]:
            self.points[name][piece.columns] = vectors


class FeaturePredictor:
    """From targets (N, C), a left-out prediction for each example."""

    def __init__(self, points: dict[str, Tensor]) -> None:
        self._ridges = [radial_ridge(vectors, *KERNELS[name]) for name, vectors in points.items()]

    def __call__(self, targets: np.ndarray) -> np.ndarray:
        predictions = [ridge(targets) for ridge in self._ridges]
        # A fitted blend would give all weight to the layer that has memorised most.
        weights = [1 / (np.square(prediction - targets).mean(dtype=float) + 1e-12) ** 2 for prediction in predictions]
        return np.average(predictions, axis=0, weights=weights)


def chosen_layers(passes: Passes, model: nn.Module) -> dict[str, list[nn.Module]]:
    """By the order in which they are called. A model with only embeddings, such as a recommender, gives them all."""
    piece = next(iter(passes))
    seen: dict[nn.Module, Tensor | None] = {}
    layers = {layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Embedding, *CONVOLUTIONS))}
    with torch.no_grad(), tapping(layers | {model}, piece.size, seen):
        passes.evaluate(model, piece)
    usable = [layer for layer, vectors in seen.items() if vectors is not None]
    dense: list[nn.Module] = [layer for layer in usable if isinstance(layer, (nn.Linear, *CONVOLUTIONS))]
    if not dense:
        return {"middle": usable} if usable else {}
    if len(dense) == 1:
        return {"middle": dense}
    return {"middle": [dense[(len(dense) - 2) // 2]], "last": [dense[-1]]}


@contextmanager
def tapping(layers: set[nn.Module], size: int, seen: dict[nn.Module, Tensor | None]) -> Iterator[None]:
    """Puts into ``seen`` a vector for each example: an embedding's output, or any other layer's input."""

    def note_input(layer: nn.Module, arguments: Any, keywords: Any) -> None:
        reals = [
            leaf for leaf in leaves((*arguments, keywords)) if isinstance(leaf, Tensor) and leaf.is_floating_point()
        ]
        seen[layer] = pooled(reals[0], size, spatial=isinstance(layer, CONVOLUTIONS)) if reals else None

    def note_output(layer: nn.Module, _: Any, result: Tensor) -> None:
        seen[layer] = pooled(result, size, spatial=False)

    with ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.Embedding):
                hooks.enter_context(layer.register_forward_hook(note_output))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(note_input, with_kwargs=True))
        yield


def pooled(values: Tensor, size: int, *, spatial: bool) -> Tensor | None:
    """A vector for each of ``size`` examples: a coarse map of an image, or the mean over a sequence."""
    if values.layout != torch.strided or values.is_nested:
        return None
    values = values.detach().float()
    if values.ndim == 3 and not spatial and len(values) != size:
        values = values.transpose(0, 1)  # time first
    if values.shape[:1] != (size,):
        return None
    if spatial and values.ndim in POOLS:
        values = POOLS[values.ndim](values.cpu(), POOLED_SIDE)
    elif values.ndim > 2:
        values = values.flatten(1, -2).mean(1)
    return values.reshape(size, -1).to("cpu", copy=True)


def narrowed(vectors: Tensor, width: int) -> Tensor:
    """Wide features are hashed into fewer, with random signs, which keeps distances in expectation."""
    if vectors.shape[1] <= width:
        return vectors
    slots = torch.randint(2 * width, vectors.shape[1:], generator=torch.Generator().manual_seed(0))
    added, subtracted = vectors.new_zeros(len(vectors), 2 * width).index_add_(1, slots, vectors).chunk(2, 1)
    return added - subtracted
