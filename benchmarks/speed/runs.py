"""Rows for recording a job, and for asking questions of its run.

A job is a Workload, or has its `name`, `device`, `shortened`, `fit`, `opened` and `work`.
"""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from benchmarks.speed.machine import machine
from benchmarks.speed.measure import Case, Timing, measure
from benchmarks.speed.table import Beside, Row
from pathkernel.store import memo as memo_file

PLAIN = "plain training"


@dataclass(frozen=True)
class Ask:
    """A method of Run. `target` is the most trainings that it may take."""

    feature: str
    queries: int = 0
    target: float | None = None
    later: bool = False  # whether an earlier question has already measured how the run responds

    def __str__(self):
        count = {0: "", 1: ", 1 query"}.get(self.queries, f", {self.queries:,} queries")
        return f"`{self.feature}`{count}{', asked before' * self.later}"


def training(job, folder, clock):
    """Plain without a `folder`. Returns a digest of the weights."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    model, digest = job.fit(folder, clock), xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy())
    return digest.hexdigest()


def asking(job, folder, ask, clock):
    """Opening the run is timed too, so that no turn gains from what an earlier one cached. Returns a note."""
    load, queries, output = job.opened(folder, ask.queries)
    for memo in Path(folder).rglob(memo_file.FILE):
        memo.unlink()
    if ask.later:
        load().effects(queries, output)
    with clock:
        run = load()
        if ask.feature == "retrain":
            run.retrain(drop=run.ids[::10])
        elif ask.feature == "audit":
            run.audit()
        else:
            result = getattr(run, ask.feature)(queries, output)
    if ask.feature == "explain":
        return f"residual {float(result.relative_residual.max()):.0e}"
    return result.curvature if ask.feature == "effects" else ""


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def size_of(work):
    return f"{work.steps:,} step{'s' * (work.steps != 1)}, {work.examples:,} examples"


@dataclass(frozen=True)
class Measured:
    """A job's timings, by PLAIN, "record", each Ask, and the names of the other cases."""

    job: object
    work: object
    timings: dict[object, Timing]
    stored: int

    def plain(self):
        floor = self.work.retrain(machine(self.job.device))
        return Row(f"{self.job.name}: {PLAIN}", size_of(self.work), self.timings[PLAIN], floor)

    def record(self, target=None):
        plain, recorded = self.timings[PLAIN], self.timings["record"]
        floor = plain.seconds and plain.seconds + machine().traffic(self.stored)
        note = f"{self.stored / 1e6:,.1f} MB stored, {'same' if plain.value == recorded.value else '**other**'} weights"
        beside = Beside(PLAIN, plain, target)
        return Row(f"{self.job.name}: `record`", size_of(self.work), recorded, floor, beside, note)

    def answer(self, ask):
        floor, timing = getattr(self.work, ask.feature)(machine(self.job.device), ask.queries), self.timings[ask]
        beside = Beside(PLAIN, self.timings[PLAIN], ask.target)
        return Row(f"{self.job.name}: {ask}", size_of(self.work), timing, floor, beside, timing.value or "")

    def rows(self, record_target=None):
        return [self.plain(), self.record(record_target), *self.answers()]

    def answers(self):
        return [self.answer(ask) for ask in self.timings if isinstance(ask, Ask)]


def measured(job, asks, patience, *, others=None, warm=True):
    """Trains `job` plainly and with a recording, and asks each of `asks`. `others` make cases from the folder."""
    with TemporaryDirectory() as scratch:
        run, short_run, short = Path(scratch, "run"), Path(scratch, "short"), job.shortened(2)

        def case(function, *arguments):
            timed, brief = zip(*arguments, strict=True)
            return Case(partial(function, job, *timed), partial(function, short, *brief) if warm else None)

        # The recording's warm-up leaves the short run on which the questions warm up.
        cases = {PLAIN: case(training, (None, None)), "record": case(training, (run, short_run))}
        # Their ratio is near 1, so these two need their repeats most.
        timings = measure(cases, 4 * patience)
        cases = {ask: case(asking, (run, short_run), (ask, replace(ask, queries=min(2, ask.queries)))) for ask in asks}
        timings |= measure(cases | {name: make(run) for name, make in (others or {}).items()}, patience)
        return Measured(job, job.work(run), timings, bytes_in(run))
