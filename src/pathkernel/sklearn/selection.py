"""Turns down the columns of numbers that do not help.

On a small table, a network fits the noise in every column, where trees ignore the columns that do not matter. So a
forest weighs each column against shuffled copies of all of them, as in Boruta (Kursa and Rudnicki, 2010).
"""

import dataclasses

import numpy as np

from pathkernel.sklearn.geometry import numbers_of
from pathkernel.sklearn.network import MOST_RAMPS, Shape
from pathkernel.sklearn.predictors import forest_for
from pathkernel.tabular.columns import Number
from pathkernel.tabular.features import Features, Inputs

FEWEST_COLUMNS, MOST_COLUMNS = 4, 500
FEWEST_ROWS, MOST_ROWS = 100, 4000
ABOVE_CHANCE = 1.5
"""The importance at which a column starts to count, as a multiple of the shuffled columns' mean."""
FINER = 2


def can_select(shape: Shape, rows: int) -> bool:
    return FEWEST_COLUMNS <= shape.numbers <= MOST_COLUMNS and rows >= FEWEST_ROWS


def selective(shape: Shape, features: Features, data: Inputs, rows: np.ndarray, seed: int) -> Shape:
    """``shape`` with a gain for each column of numbers, as those ``rows`` of ``data`` suggest."""
    random = np.random.default_rng(seed)
    rows = random.permutation(rows)[:MOST_ROWS]
    numbers, labels = numbers_of(data)[rows], data["labels"][rows].numpy()
    codes = [data["codes"][rows].numpy()] if "codes" in data else []
    columns = np.hstack([numbers, random.permuted(numbers, axis=0), *codes])
    targets = labels[:, None] if labels.dtype.kind == "f" else np.eye(shape.outputs)[labels]
    weights = data["importance"][rows].numpy() + 1e-9 if "importance" in data else None
    importances = forest_for(columns, targets, seed, weights=weights).feature_importances_
    real, shuffled = importances[: shape.numbers], importances[shape.numbers : 2 * shape.numbers]
    # A column with few values offers few splits, so it has less importance by chance too.
    distinct = np.array([len(np.unique(column)) for column in numbers.T])
    chance = np.where(distinct > 20, shuffled[distinct > 20].sum() / max(np.sum(distinct > 20), 1), shuffled)
    gains = np.sqrt(np.maximum(real - ABOVE_CHANCE * chance, 0))
    gains /= gains.max() or 1
    ranked = [start for encoder, start in number_places(features) if len(encoder.knots) > 2]
    ramps = min(FINER * shape.ramps, 64, MOST_RAMPS // max(shape.ranks, 1))
    return dataclasses.replace(shape, ramps=ramps, number_gains=gains.tolist(), rank_gains=gains[ranked].tolist())


def number_places(features: Features) -> list[tuple[Number, int]]:
    """Each encoder of a number, and where its inputs start. A mark for gaps follows the number."""
    encoders = [encoder for encoder in features.encoders if isinstance(encoder, Number)]
    starts = np.cumsum([0, *(1 + encoder.gaps for encoder in encoders)]).tolist()
    return list(zip(encoders, starts, strict=False))


def muted_columns(shape: Shape, features: Features) -> list[str]:
    """The columns that have no effect on a network of this ``shape``."""
    if not shape.number_gains:
        return []
    used = {encoder.column for encoder in features.encoders if not isinstance(encoder, Number)}
    for encoder, start in number_places(features):
        if any(shape.number_gains[start : start + 1 + encoder.gaps]):
            used.add(encoder.column)
    return [name for name in features.kinds if name not in used]
