"""Encoders of numbers, dates and categories. Each is plain data, so that it can be stored as JSON."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.dates import as_times, wall_clock
from pathkernel.tabular.kinds import MOST_CATEGORIES, hashable
from pathkernel.tabular.spelling import cased_spelling, rival_cases, spelling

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


def part_of(values: pd.Series, part: str) -> pd.Series:
    """One part of dates or times, as numbers.

    Of dates: "days" since 1970, a field such as "hour" in UTC, or one such as "local hour" by the date's own clock.
    Of times and durations: "hours" or "whole hours".
    """
    if part in ("hours", "whole hours"):
        times = values if pd.api.types.is_timedelta64_dtype(values) else as_times(values.tolist())
        hours = pd.to_timedelta(times).dt.total_seconds() / 3600
        return hours if part == "hours" else hours // 1
    if part.startswith("local "):
        return getattr(wall_clock(values).dt, part.removeprefix("local "))
    dates = pd.to_datetime(values, utc=True)
    if part == "days":
        return (dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return getattr(dates.dt, part)


def as_floats(values: pd.Series, part: str | None) -> np.ndarray:
    """The numbers in a column, or one ``part`` of its dates or times."""
    try:
        numbers = pd.to_numeric(values if part is None else part_of(values, part)).to_numpy(float, na_value=np.nan)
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

    ``closed`` says that training saw enough repeats for a new value to be a surprise. Values that differ only in case
    are one category, but for those in ``cased``, which were common enough to be categories of their own.
    """

    column: str
    part: str | None
    known: list[str]
    closed: bool
    cased: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, values: pd.Series, part: str | None = None, *, measured: bool = False) -> Self:
        """``measured`` values are also encoded as numbers, so a new one is nothing unusual."""
        rivals = [] if measured else rival_cases(hashable(values).value_counts().to_dict())
        cased = [form for forms in rivals for form in forms[1:]]  # the commonest also stands for rare spellings
        counts = cls.spellings(values, part, cased).value_counts().sort_index()
        known = counts.sort_values(ascending=False, kind="stable").iloc[:MOST_CATEGORIES]
        closed = not measured and known[known > 1].sum() >= 0.95 * len(values)
        return cls(str(values.name), part, list(known.index), bool(closed), cased)

    @staticmethod
    def spellings(values: pd.Series, part: str | None, cased: Collection[str]) -> pd.Series:
        if part is not None:
            values = pd.Series(as_floats(values, part))
        codes, distinct = pd.factorize(hashable(values))
        keys = []
        for value in distinct:
            form = cased_spelling(value)
            keys.append(f"\t{form}" if form in cased else spelling(value))  # no spelling holds a tab
        return pd.Series(np.array([*keys, ""], object)[codes], dtype=object)

    @property
    def entries(self) -> int:
        return len(self.known) + 1

    def __call__(self, values: pd.Series) -> Arrays:
        spellings = pd.Index(self.spellings(values, self.part, self.cased))
        codes = pd.Index(self.known, dtype=object).get_indexer(spellings) + 1
        return {"codes": codes[:, None].astype(np.int32)}

    def surprises(self, values: pd.Series) -> np.ndarray:
        return (self(values)["codes"][:, 0] == 0) & self.closed


def number_encoders(values: pd.Series) -> list[Encoder]:
    """With many rows for each distinct value, values get codes too: 7,298 and 7,430 need not mean alike."""
    distinct = values.nunique()
    repeated = 2 < distinct <= min(MOST_KNOTS, len(values) / 100)
    return [Number.fit(values), *([Category.fit(values, measured=True)] if repeated else [])]


def date_encoders(values: pd.Series) -> list[Encoder]:
    return [Number.fit(values, "days"), *cycles(values, "local month", "local day_of_week", "local hour")]


def time_encoders(values: pd.Series) -> list[Encoder]:
    return [Number.fit(values, "hours"), *cycles(values, "whole hours")]


def cycles(values: pd.Series, *parts: str) -> list[Encoder]:
    """Codes for those of the ``parts`` that vary."""
    encoders = [Category.fit(values, part, measured=True) for part in parts]
    return [encoder for encoder in encoders if len(set(encoder.known) - {""}) > 1]
