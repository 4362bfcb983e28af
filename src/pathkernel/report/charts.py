"""The geometry of the charts. The templates draw it as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pathkernel.report.content import Check, Waterfall

MOST_BARS = 8


@dataclass(frozen=True)
class Axis:
    """Places values between 0 and 1."""

    low: float
    high: float

    @classmethod
    def over(cls, values: ArrayLike, *, margin: float = 0.0) -> "Axis":
        low, high = float(np.min(values)), float(np.max(values))
        room = margin * (high - low) if high > low else abs(low) / 2 or 1.0
        return cls(low - room, high + room)

    def at(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Three to six round values, each as its place and its text.

        >>> [text for _, text in Axis(-0.3, 1.1).ticks]
        ['0', '0.5', '1']
        """
        rough = (self.high - self.low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = [step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self.at(value), f"{value:,.8g}".replace("-", "−")) for value in values]


@dataclass(frozen=True)
class Bar:
    """``value`` drawn from ``start`` to ``end``, both between 0 and 1. ``tone`` is "up", "down" or "total"."""

    name: str
    value: float
    start: float
    end: float
    tone: str


@dataclass(frozen=True)
class Bars:
    bars: list[Bar]
    zero: float
    linked: bool = False


class Stretch(NamedTuple):
    """A bar before it is placed. A ``total`` is a level, and any other a change."""

    name: str
    start: float
    change: float
    total: bool = False

    @property
    def end(self) -> float:
        return self.start + self.change

    @property
    def tone(self) -> str:
        if self.total:
            return "total"
        return "up" if self.change > 0 else "down"


def bars_between(spans: list[Stretch], *, linked: bool = False) -> Bars:
    axis = Axis.over([0.0, *(span.start for span in spans), *(span.end for span in spans)])
    bars = [Bar(span.name, span.change, axis.at(span.start), axis.at(span.end), span.tone) for span in spans]
    return Bars(bars, axis.at(0), linked)


def waterfall(parts: Waterfall) -> Bars:
    """For and against often dwarf their sum, so here they are one net bar, and `tug` draws them on their own scale."""
    changes = {
        "Training examples, net": parts.examples,
        "Regularization": parts.regularization,
        "Unattributed": parts.unattributed,
        "Residual": parts.residual,
    }
    spans = [Stretch("Untrained model", 0.0, parts.initial, total=True)]
    for name, change in changes.items():
        if change or name not in ("Regularization", "Unattributed"):
            spans.append(Stretch(name, spans[-1].end, change))
    return bars_between([*spans, Stretch("Prediction", 0.0, spans[-1].end, total=True)], linked=True)


def tug(parts: Waterfall) -> Bars:
    spans = [
        Stretch("All for", 0.0, parts.supporting),
        Stretch("All against", parts.supporting, parts.opposing),
        Stretch("Net", 0.0, parts.examples, total=True),
    ]
    return bars_between(spans, linked=True)


def named_bars(values: Mapping[str, float]) -> Bars:
    """The largest values in their own order, and the rest as one bar."""
    by_size = sorted(values, key=lambda name: -abs(values[name]))
    rest = by_size[MOST_BARS - 1 :] if len(values) > MOST_BARS else []
    spans = [Stretch(str(name), 0.0, float(value)) for name, value in values.items() if name not in rest]
    if rest:
        spans.append(Stretch(f"{len(rest):,} others", 0.0, sum(float(values[name]) for name in rest)))
    return bars_between(spans)


@dataclass(frozen=True)
class Points:
    x: Axis
    y: Axis
    points: list[tuple[float, float]]


def running_total(changes: ArrayLike, steps: int | None) -> Points:
    totals = np.concatenate([[0.0], np.cumsum(np.asarray(changes, dtype=float))])
    x, y = Axis(0, steps or 100), Axis.over(totals, margin=0.06)
    return Points(x, y, [(index / (len(totals) - 1 or 1), y.at(total)) for index, total in enumerate(totals)])


def spark(changes: ArrayLike, *, most: int = 20) -> list[float]:
    """``changes`` in at most ``most`` periods, between -1 and 1."""
    values = np.asarray(changes, dtype=float)
    if len(values) > most:  # through the running total, so that uneven periods add no ripple
        totals = np.concatenate([[0.0], values.cumsum()])
        values = np.diff(np.interp(np.linspace(0, len(values), most + 1), np.arange(len(totals)), totals))
    return (values / (np.abs(values).max(initial=0) or 1)).tolist()


def scatter(check: Check) -> tuple[Axis, dict[str, list[tuple[float, float]]]]:
    """One axis for both directions, so that right predictions lie on the diagonal, and each group's points."""
    predicted, real = np.ravel(check.predicted).tolist(), np.ravel(check.real).tolist()
    names = ["Retraining"] * len(real) if check.groups is None else np.ravel(check.groups).tolist()
    groups: dict[str, list[tuple[float, float]]] = {}
    for name, x, y in zip(names, predicted, real, strict=True):
        groups.setdefault(name, []).append((x, y))
    return Axis.over([0.0, *predicted, *real], margin=0.08), groups


def histogram(scores: np.ndarray, flagged: np.ndarray, *, bins: int = 48) -> tuple[Axis, list[tuple[float, float]]]:
    """Each bin's height and its flagged part, between 0 and 1. Heights are square roots, so that the tail shows."""
    axis = Axis.over(scores)
    counts, _ = np.histogram(scores, bins, (axis.low, axis.high))
    marked, _ = np.histogram(scores[flagged], bins, (axis.low, axis.high))
    heights = np.sqrt(counts / counts.max())
    return axis, list(zip(heights.tolist(), (heights * marked / np.maximum(counts, 1)).tolist(), strict=True))
