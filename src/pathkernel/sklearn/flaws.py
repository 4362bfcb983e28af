"""What spoils a data set besides wrong labels: copies, outliers, broken images, and columns that give the answer."""

import difflib
import re

import numpy as np
import pandas as pd
import torch

from pathkernel.sklearn.copies import Layout
from pathkernel.tabular.columns import Category, Number, as_floats
from pathkernel.tabular.features import Features
from pathkernel.tabular.images import Patches, pixels
from pathkernel.tabular.kinds import hashable

FEWEST_ROWS = 30
FAR = 4.0
"""How far an outlier is beyond the median, in multiples of the 95th percentile's distance from it."""
GAP = 2.0
"""Between a column's outliers and its other values, in multiples of the whole range of those."""
BLANK = 0.01
"""The standard deviation of an image's pixels, which run from 0 to 1."""
MISSPELT = 0.05
"""The most rows that a misspelling has, as a share of those of the class that was meant."""
GIVEN_AWAY = {"classes": 0.03, "values": 0.003}
"""The error of predicting from one column, as a share of the error of guessing."""


def groups_of(numbers: np.ndarray) -> list[list[int]]:
    """The rows that share a number with another row, group by group.

    >>> groups_of(np.array([5, 2, 5, 7, 2]))
    [[0, 2], [1, 4]]
    """
    rows = pd.Series(np.arange(len(numbers)))[pd.Series(numbers).duplicated(keep=False)]
    return [group.tolist() for _, group in rows.groupby(numbers[rows], sort=False)]


def contents_of(table: pd.DataFrame, layout: Layout) -> np.ndarray:
    """A number for each row, which only rows with the very same cells and pixels share."""
    names = [name for name, kind in layout.features.kinds.items() if kind != "image"]
    columns = [pd.factorize(hashable(table[name]))[0] for name in names]
    return np.unique(np.column_stack([*columns, layout.encodings]), axis=0, return_inverse=True)[1].ravel()


def far_above(values: np.ndarray) -> np.ndarray:
    middle, high = np.quantile(values, [0.5, 0.95])
    return values > max(middle + FAR * (high - middle), 1.25 * high)


def beyond_a_gap(numbers: np.ndarray) -> np.ndarray:
    """The few values at either end that a wide gap parts from the rest, such as an age of 999."""
    ordered = np.sort(numbers[~np.isnan(numbers)])
    few = max(2, len(ordered) // 100)
    found = np.zeros(len(numbers), bool)
    if len(ordered) < FEWEST_ROWS or len(np.unique(ordered[few:-few])) < 5:
        return found
    for sign, values in ((1, ordered), (-1, -ordered[::-1])):
        tail = values[-few - 1 :]
        wide = np.flatnonzero(np.diff(tail) > GAP * (tail[:-1] - values[few]))
        if len(wide):
            found |= sign * numbers > tail[wide[0]]
    return found


def outliers(table: pd.DataFrame, layout: Layout) -> dict[int, str]:
    """Rows that are unlike all others, each with the reason."""
    if len(table) < FEWEST_ROWS:
        return {}
    found = dict.fromkeys(np.flatnonzero(far_above(layout.isolation)).tolist(), "unlike all other examples")
    for encoder in layout.features.encoders:
        if isinstance(encoder, Number) and encoder.part in (None, "days"):
            rows = np.flatnonzero(beyond_a_gap(as_floats(table[encoder.column], encoder.part)))
            found |= dict.fromkeys(rows.tolist(), f"{encoder.column} is far out of range")
    return found


def broken_images(table: pd.DataFrame, features: Features) -> dict[int, str]:
    """Images that are blank, or only noise."""
    found: dict[int, str] = {}
    levels = {encoder.column: encoder.levels for encoder in features.encoders if isinstance(encoder, Patches)}
    for column in (name for name, kind in features.kinds.items() if kind == "image"):
        sources = table[column].tolist()
        chunks = (pixels(sources[start : start + 256], levels.get(column)) for start in range(0, len(sources), 256))
        contrast, roughness = torch.cat([texture(chunk) for chunk in chunks]).numpy().T
        # Shrinking a large image of noise leaves it grey, but as rough as it was.
        noisy = (roughness > 1.3) & (roughness > 2 * np.median(roughness))
        if len(sources) >= FEWEST_ROWS:
            noisy |= far_above(roughness) & (roughness > 3 * np.median(roughness))
        found |= dict.fromkeys(np.flatnonzero(noisy).tolist(), "only noise")
        found |= dict.fromkeys(np.flatnonzero((contrast < BLANK) & ~noisy).tolist(), "blank")
    return found


def texture(images: torch.Tensor) -> torch.Tensor:
    """Each image's contrast, and the variance between neighbouring pixels relative to that of all. Noise has 2."""
    variance = images.var((2, 3)).mean(1)
    steps = torch.minimum(*(images.diff(dim=axis).square().mean((1, 2, 3)) for axis in (2, 3)))
    return torch.stack([variance.sqrt(), steps / (variance + 1e-7)], 1)


def giveaways(table: pd.DataFrame, layout: Layout, labels: np.ndarray) -> list[str]:
    """The columns of which each alone predicts the ``labels``, floats or class indices, all but perfectly."""
    rows = np.unique(layout.copies, return_index=True)[1]
    if len(rows) < FEWEST_ROWS or len(layout.features.kinds) < 2:
        return []
    rows = np.random.default_rng(0).permutation(rows)[:20_000]  # a file may be sorted by label
    table, labels = table.iloc[rows], labels[rows]
    found = []
    for encoder in layout.features.encoders:
        values = table[encoder.column]
        if isinstance(encoder, Number):
            keys = np.nan_to_num(as_floats(values, encoder.part), nan=np.inf)
        elif isinstance(encoder, Category) and encoder.part is None:
            keys = encoder(values)["codes"][:, 0]
        else:
            continue
        if encoder.column not in found and predicts(keys, labels):
            found.append(encoder.column)
    return found


def predicts(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Whether rows that are neighbours by ``keys`` have the same label."""
    in_order = labels[keys.argsort(kind="stable")]
    if labels.dtype.kind == "f":
        return np.mean(np.diff(in_order) ** 2) < GIVEN_AWAY["values"] * 2 * labels.var()
    changes = np.diff(in_order) != 0
    by_chance = np.mean(np.diff(labels) != 0)
    tied = np.diff(np.sort(np.nan_to_num(keys))) == 0
    if tied.mean() >= 0.8:  # the label may change from one key to the next
        return tied.sum() * by_chance >= 10 and changes[tied].mean() < GIVEN_AWAY["classes"] * by_chance
    needed = len(np.unique(labels)) - 1
    return len(keys) * by_chance >= 10 + needed and changes.sum() - needed < GIVEN_AWAY["classes"] * by_chance * len(
        keys
    )


def misspellings(labels: np.ndarray) -> dict[str, str]:
    """Each rare class whose name is nearly that of a common one, with that one.

    >>> misspellings(np.array(["billing"] * 50 + ["biling", "tier 1"] + ["tier 2"] * 50))
    {'biling': 'billing'}
    """
    sizes = pd.Series(labels).value_counts()
    found = {}
    for name, size in sizes[sizes <= MISSPELT * sizes.max()].items():
        common = sizes.index[size <= MISSPELT * sizes].tolist()
        for other in difflib.get_close_matches(str(name), common, n=1, cutoff=0.82):
            # Classes that differ by a number or by a prefix, such as "unhappy", are meant to.
            if re.findall(r"\d+", other) == re.findall(r"\d+", str(name)) and other[0] == str(name)[0]:
                found[str(name)] = other
    return found
