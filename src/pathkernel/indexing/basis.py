"""The coordinates of an index: the leading Kronecker directions, and a sketch of the whitened gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.gradients import Dense, Gradient
from pathkernel.gradients.factors import Outer
from pathkernel.gradients.kronecker import as_matrices, as_outer, rotate, transform

Gradients = Mapping[str, Gradient]
"""The gradients of B values, by parameter. A parameter that plays no part is left out."""

SKETCH_SIDE = 64
SKETCH_WIDTH = SKETCH_SIDE**2


@dataclass(frozen=True)
class Side:
    """The leading eigenvectors of one Kronecker factor. All other directions share one eigenvalue."""

    vectors: Tensor  # (r, side), orthonormal rows
    scales: Tensor  # (r + 1,): what whitening multiplies each of them by, and last all other directions

    def whiten(self, rows: Tensor) -> Tensor:
        """``rows``, ``(..., side)``, with their common directions shrunk and their rare ones stretched."""
        leading = rotate(rows, self.vectors) * (self.scales[:-1] - self.scales[-1])
        return rotate(leading, self.vectors.T).addcmul_(rows, self.scales[-1])


@dataclass(frozen=True)
class Block:
    """The coordinates of one parameter, seen as a matrix.

    Attributes:
        left: The factor of its rows.
        right: The factor of its columns.
        counts: For each leading vector of ``left``, how many of ``right`` make a leading direction with it.
        gain: The scale of those directions.
        sketchers: Two random matrices that also whiten. A thin or small parameter has one vector of signs instead,
            and its whitened entries are added into the sketch one by one.
    """

    left: Side
    right: Side
    counts: Tensor
    gain: Tensor
    sketchers: tuple[Tensor, ...]

    def leading(self, gradient: Gradient) -> Tensor:
        """The coordinates along the leading directions, ``(B, counts.sum())``."""
        parts = [transform(gradient, left, right).flatten(1)[:, kept] for left, right, kept in self._tiles]
        return torch.cat(parts, 1) * self.gain

    def expanded(self, coordinates: Tensor) -> Tensor:
        """The transpose of `leading`: the matrix whose product with any gradient is that with its coordinates."""
        matrices = []
        parts = coordinates.split([len(kept) for _, _, kept in self._tiles])
        for (left, right, kept), part in zip(self._tiles, parts, strict=True):
            tile = part.new_zeros(len(left) * len(right)).index_copy_(0, kept, part * self.gain)
            matrices.append(torch.linalg.multi_dot([left.T, tile.view(len(left), -1), right]))
        return torch.stack(matrices).sum(0)

    def whitened(self, gradient: Gradient) -> Gradient:
        """The gradients, whitened on both sides, in all dimensions."""
        outer = as_outer(gradient)
        if outer is not None and outer.rank < min(outer.left.shape[2], outer.right.shape[2]):
            return Outer(self.left.whiten(outer.left), self.right.whiten(outer.right), outer.shape)
        dense = gradient.dense()
        matrices = self.right.whiten(as_matrices(Dense(dense)))
        return Dense(self.left.whiten(matrices.mT).mT.reshape(dense.shape))

    @cached_property
    def _tiles(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The leading directions lie under a hyperbola, which a wide and a tall rectangle cover cheaply."""
        counts = self.counts.cpu()
        corner = int((counts > torch.arange(len(counts))).sum())
        tiles = []
        for rows in (slice(0, corner), slice(corner, len(counts))):
            if rows.start < rows.stop:
                columns = torch.arange(int(counts[rows.start]))
                kept = (columns < counts[rows, None]).flatten().nonzero()[:, 0]
                tiles.append((self.left.vectors[rows], self.right.vectors[: len(columns)], kept.to(self.counts.device)))
        return tiles


class Basis:
    """Turns per-example gradients into the index's vectors."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        self.blocks = dict(sorted(blocks.items()))
        self._like = next(iter(blocks.values())).left.scales
        self._spans: dict[str, slice] = {}
        self._offsets: dict[str, int] = {}  # where in the sketch a block's entries begin
        self.dimensions = entries = 0
        for name, block in self.blocks.items():
            if count := int(block.counts.sum()):
                self._spans[name] = slice(self.dimensions, self.dimensions + count)
                self.dimensions += count
            if len(block.sketchers) == 1:
                self._offsets[name] = entries % SKETCH_WIDTH
                entries += len(block.sketchers[0])
        self.is_sketch_exact = len(self._offsets) == len(blocks) and entries <= SKETCH_WIDTH
        self.sketch_width = entries if self.is_sketch_exact else SKETCH_WIDTH

    def zeros(self, *shape: int) -> Tensor:
        """On the basis's device, and in its precision."""
        return self._like.new_zeros(shape)

    def leading(self, gradients: Gradients, count: int) -> Tensor:
        """The coordinates of ``count`` gradients along the leading directions, ``(count, dimensions)``."""
        vectors = self.zeros(count, self.dimensions)
        for name, span in self._spans.items():
            if name in gradients:
                vectors[:, span] = self.blocks[name].leading(gradients[name])
        return vectors

    def expanded(self, vector: Tensor) -> dict[str, Tensor]:
        """The direction among the weights whose product with any gradient is ``vector``'s with its coordinates."""
        return {name: self.blocks[name].expanded(vector[span]) for name, span in self._spans.items()}

    def sketch(self, gradients: Gradients, count: int) -> Tensor:
        """Short vectors whose dot products estimate those of the whitened gradients, ``(count, sketch_width)``."""
        total = self.zeros(count, SKETCH_WIDTH)
        for name, gradient in gradients.items():
            block = self.blocks[name]
            if name in self._offsets:
                entries = block.whitened(gradient).dense().reshape(count, -1) * block.sketchers[0]
                total += _wrapped(entries, self._offsets[name])
            else:
                total += transform(gradient, *block.sketchers).flatten(1)
        return total[:, : self.sketch_width]

    def whitened(self, gradients: Gradients) -> dict[str, Gradient]:
        return {name: self.blocks[name].whitened(gradient) for name, gradient in gradients.items()}

    def tensors(self) -> dict[str, Tensor]:
        """All that `restore` needs, keyed by ``parameter/part``."""
        tensors = {}
        for name, block in self.blocks.items():
            tensors[f"{name}/counts"] = block.counts
            tensors[f"{name}/gain"] = block.gain
            for label, side in (("left", block.left), ("right", block.right)):
                tensors[f"{name}/{label}_vectors"] = side.vectors
                tensors[f"{name}/{label}_scales"] = side.scales
            for number, sketcher in enumerate(block.sketchers):
                tensors[f"{name}/sketcher_{number}"] = sketcher
        return tensors

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        grouped: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, part = key.rpartition("/")
            grouped.setdefault(name, {})[part] = tensor.to(device)
        blocks = {}
        for name, parts in grouped.items():
            left = Side(parts["left_vectors"], parts["left_scales"])
            right = Side(parts["right_vectors"], parts["right_scales"])
            sketchers = tuple(parts[part] for part in sorted(parts) if part.startswith("sketcher"))
            blocks[name] = Block(left, right, parts["counts"], parts["gain"], sketchers)
        return cls(blocks)


def _wrapped(entries: Tensor, offset: int) -> Tensor:
    """Adds entry i into place ``offset + i``, modulo the sketch's width."""
    end = offset + entries.shape[1]
    padded = F.pad(entries, (offset, math.ceil(end / SKETCH_WIDTH) * SKETCH_WIDTH - end))
    return padded.view(len(entries), -1, SKETCH_WIDTH).sum(1)
