"""Rows of results, as Markdown."""

from dataclasses import dataclass

from benchmarks.speed.measure import Timing

COLUMNS = "Case", "Size", "Seconds", "Beside", "Ratio", "Target", "Peak MB", "Floor, s", "× floor", "Notes"


@dataclass(frozen=True)
class Beside:
    """What a case is compared with. The target is on the ratio of the case's seconds to these."""

    name: str
    timing: Timing
    target: float | None = None
    peer: bool = False  # then the ratio is inverted, to say how many times as fast the case is


@dataclass(frozen=True)
class Row:
    case: str
    size: str
    timing: Timing
    floor: float | None = None
    beside: Beside | None = None
    note: str = ""

    @property
    def failed(self):
        return self.timing.problem.startswith("failed")

    def cells(self):
        ours, floor = self.timing, self.floor
        if ours.problem:
            return self.case, self.size, *[""] * 7, ours.problem
        peaks = ours.peak, self.beside and self.beside.timing.peak
        memory = " / ".join(f"{peak / 1e6:,.0f}" for peak in peaks if peak)
        distance = (figure(floor), figure(ours.seconds / floor)) if floor else ("", "")
        return self.case, self.size, figure(ours.seconds), *self._comparison(), memory, *distance, self.note

    def _comparison(self):
        if (other := self.beside) is None:
            return "", "", ""
        target = f"{'≥' if other.peer else '≤'} {other.target:g}" if other.target else ""
        if other.timing.problem:
            return f"{other.name}, {other.timing.problem}", "", target
        ratio = self.timing.seconds / other.timing.seconds
        ratio = 1 / ratio if other.peer else ratio
        if other.target:
            target += ", met" if (ratio >= other.target if other.peer else ratio <= other.target) else ", **missed**"
        shown = figure(ratio) + ("× as fast" if other.peer else "×")
        return f"{other.name}, {figure(other.timing.seconds)} s", shown, target


def figure(number):
    """Three significant digits, without an exponent for anything that takes time."""
    return f"{number:,.0f}" if number >= 999.5 else f"{number:.3g}"


def line(cells):
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"


def header(columns=COLUMNS):
    return line(columns) + "\n" + "|---" * len(columns) + "|"
