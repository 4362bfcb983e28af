"""Encoders of numbers, dates and categories. Each is plain data, so that it can be stored as JSON."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.kinds import MOST_CATEGORIES, hashable, spelling

MOST_KNOTS = 256
SOFT_LIMIT = 4  # standard deviations; outliers are pulled inside it
FAR_OUTSIDE = 0.25  # of the training range

Arrays = dict[str, np.ndarray]


class Encoder:
    """Turns one column into some of the network's inputs, each shaped (rows, width)."""

    column: str

    @property
    def entries(self) -> int:
        """How many rows of an embedding table its ``codes`` or ``terms`` need."""
        return 0

    def __call__(self, values: pd.Series) -> Arrays:
        raise NotImplementedError

    def surprises(self, values: pd.Series) -> np.ndarray:
        """Which values are plainly unlike those seen in training."""
        return np.zeros(len(values), bool)


def as_floats(values: pd.Series, part: str | None) -> np.ndarray:
    """The numbers in a column, or one ``part`` of its dates: "days" since 1970, or a field such as "month"."""
    try:
        if part is not None:
            dates = pd.to_datetime(values, utc=True)
            days = (dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
            values = days if part == "days" else getattr(dates.dt, part)
        numbers = pd.to_numeric(values).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        wanted = "numbers" if part is None else "dates"
        raise PathKernelError(f"Column {values.name!r} held {wanted} in training, and must here too: {error}") from None
    if np.isinf(numbers).any():
        raise PathKernelError(f"Column {values.name!r} contains infinity. Replace it with a number or with NaN.")
    return numbers


@dataclass(frozen=True)
class Number(Encoder):
    """A number as its standard score, and as its rank, from which the network can learn sharp steps."""

    column: str
    part: str | None
    mean: float
    scale: float
    median: float
    knots: list[float]
    ranks: list[float]
    gaps: bool

    @classmethod
    def fit(cls, values: pd.Series, part: str | None = None) -> Self:
        numbers = as_floats(values, part)
        present = numbers[~np.isnan(numbers)] if not np.isnan(numbers).all() else np.zeros(1)
        knots, counts = np.unique(present, return_counts=True)
        room = np.sqrt(counts)  # so that one very common value, such as zero, does not take most of the ranks
        ranks = np.cumsum(room) - (room + room[0]) / 2
        kept = np.unique(np.linspace(0, len(knots) - 1, MOST_KNOTS).round().astype(int))
        return cls(
            str(values.name),
            part,
            float(present.mean()),
            float(present.std()) if len(knots) > 1 else 1.0,
            float(np.median(present)),
            knots[kept].tolist(),
            (ranks[kept] / (ranks[-1] or 1)).tolist(),
            bool(np.isnan(numbers).any()),
        )

    def __call__(self, values: pd.Series) -> Arrays:
        numbers = as_floats(values, self.part)[:, None]
        missing = np.isnan(numbers)
        numbers = np.where(missing, self.median, numbers)
        scores = (numbers - self.mean) / self.scale
        scores /= np.hypot(1, scores / SOFT_LIMIT)
        arrays = {"numbers": np.hstack([scores, missing] if self.gaps else [scores]).astype(np.float32)}
        if len(self.knots) > 2:
            arrays["ranks"] = np.interp(numbers, self.knots, self.ranks).astype(np.float32)
        return arrays

    def surprises(self, values: pd.Series) -> np.ndarray:
        numbers, (low, high) = as_floats(values, self.part), (self.knots[0], self.knots[-1])
        margin = FAR_OUTSIDE * (high - low)
        return (numbers < low - margin) | (numbers > high + margin) | (np.isnan(numbers) & (not self.gaps))


@dataclass(frozen=True)
class Category(Encoder):
    """A category as a code. Code 0, for new values, has no effect. Missing is a category like any other.

    ``closed`` says that training saw enough repeats for a new value to be a surprise.
    """

    column: str
    part: str | None
    known: list[str]
    closed: bool

    @classmethod
    def fit(cls, values: pd.Series, part: str | None = None, *, measured: bool = False) -> Self:
        """``measured`` values are also encoded as numbers, so a new one is nothing unusual."""
        counts = cls.spellings(values, part).value_counts().sort_index().sort_values(ascending=False, kind="stable")
        known = counts.iloc[:MOST_CATEGORIES]
        closed = not measured and known[known > 1].sum() >= 0.95 * len(values)
        return cls(str(values.name), part, list(known.index), bool(closed))

    @staticmethod
    def spellings(values: pd.Series, part: str | None) -> pd.Series:
        if part is not None:
            values = pd.Series(as_floats(values, part))
        codes, distinct = pd.factorize(hashable(values))
        return pd.Series(np.array([*map(spelling, distinct), ""], object)[codes], dtype=object)

    @property
    def entries(self) -> int:
        return len(self.known) + 1

    def __call__(self, values: pd.Series) -> Arrays:
        codes = pd.Index(self.known, dtype=object).get_indexer(pd.Index(self.spellings(values, self.part))) + 1
        return {"codes": codes[:, None].astype(np.int32)}

    def surprises(self, values: pd.Series) -> np.ndarray:
        return (self(values)["codes"][:, 0] == 0) & self.closed


def number_encoders(values: pd.Series) -> list[Encoder]:
    """With many rows for each distinct value, values get codes too: 7,298 and 7,430 need not mean alike."""
    distinct = values.nunique()
    repeated = 2 < distinct <= min(MOST_KNOTS, len(values) / 100)
    return [Number.fit(values), *([Category.fit(values, measured=True)] if repeated else [])]


def date_encoders(values: pd.Series) -> list[Encoder]:
    cycles = [Category.fit(values, part, measured=True) for part in ("month", "day_of_week", "hour")]
    return [Number.fit(values, "days"), *(cycle for cycle in cycles if len(set(cycle.known) - {""}) > 1)]
