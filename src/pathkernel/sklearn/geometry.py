"""Encoded rows as matrices and as points, between which distances can be measured."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pathkernel.tabular.columns import Category
from pathkernel.tabular.features import Features, Inputs
from pathkernel.tabular.text import Terms

DIMENSIONS = 128
"""Wider parts of a row are projected to this many, which keeps distances to about 6%."""


def term_matrix(inputs: Inputs, features: Features) -> sparse.csr_matrix:
    """The weight of each term in each row."""
    rows, width = inputs["terms"].shape
    entries = inputs["weights"].flatten().numpy(), inputs["terms"].flatten().numpy(), np.arange(rows + 1) * width
    matrix = sparse.csr_matrix(entries, shape=(rows, features.terms), copy=True)
    matrix.eliminate_zeros()  # the padding, whose products would cost far more than the terms'
    return matrix


def term_matrices(inputs: Inputs, features: Features) -> list[sparse.csr_matrix]:
    """One for each column of text."""
    if "terms" not in inputs:
        return []
    matrix = term_matrix(inputs, features)
    ends = np.cumsum([encoder.entries for encoder in features.encoders if isinstance(encoder, Terms)])
    return [matrix[:, start:end] for start, end in zip([0, *ends], ends, strict=False)]


def codes_of(inputs: Inputs, features: Features, kinds: set[str]) -> np.ndarray:
    """The codes (N, columns) of the columns of those ``kinds``. Numbers and dates can have codes too."""
    if "codes" not in inputs:
        return np.empty((row_count(inputs), 0), int)
    encoders = [encoder for encoder in features.encoders if isinstance(encoder, Category)]
    return inputs["codes"].numpy()[:, [features.kinds[encoder.column] in kinds for encoder in encoders]]


def numbers_of(inputs: Inputs) -> np.ndarray:
    return inputs["numbers"].numpy() if "numbers" in inputs else np.empty((row_count(inputs), 0), np.float32)


def one_hot(codes: np.ndarray, count: int) -> sparse.csr_matrix:
    starts = np.arange(len(codes) + 1) * codes.shape[1]
    return sparse.csr_matrix((np.ones(codes.size, np.float32), codes.ravel(), starts), shape=(len(codes), count))


def row_count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def points_of(inputs: Inputs, features: Features) -> Tensor:
    """A point for each row. Each column of the table spreads the points about equally far."""
    parts = [projected(numbers_of(inputs))]
    codes = codes_of(inputs, features, {"category"})
    if codes.size:
        parts.append(projected(one_hot(codes, features.codes)))
    if "terms" in inputs:
        parts.append(projected(term_matrix(inputs, features)))
    if "vectors" in inputs:
        vectors = inputs["vectors"]
        blocks = [projected(block.float().numpy()) for block in vectors.split(4096)]
        parts.append(np.concatenate(blocks) / math.sqrt(vectors.shape[1]))
    return torch.from_numpy(np.hstack(parts).astype(np.float32))


def projected(matrix: np.ndarray | sparse.csr_matrix) -> np.ndarray:
    if matrix.shape[1] <= DIMENSIONS:
        return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    directions = np.random.default_rng(0).standard_normal((matrix.shape[1], DIMENSIONS), np.float32)
    return matrix @ directions / math.sqrt(DIMENSIONS)
