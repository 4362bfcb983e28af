"""Ten times the steps, the examples or the queries, with the rest of the job and the memory budget unchanged."""

from dataclasses import replace
from functools import partial

from benchmarks.generated import generated
from benchmarks.networks import perceptron
from benchmarks.speed.runs import Ask, measured
from benchmarks.speed.table import Beside

TARGET, QUERIES, BATCH, MEMORY = 12, 100, 32, "256MB"


def parts(options):
    return {"growth": growth}


def sized(options, *, steps=1, examples=1, queries=1):
    """The small job has ten epochs, so ten times its examples take one."""
    batches, network = 2 if options.quick else 30, partial(perceptron, 32, 64, 3)
    settings = {"epochs": 10 * steps // examples, "batch": BATCH, "memory": MEMORY, "device": options.device}
    job = generated("32-64-3", network, (32,), examples * batches * BATCH, **settings)
    asks = [Ask(feature, queries * QUERIES) for feature in ("explain", "effects", "similar")]
    asks = asks[:1] if options.quick else [*asks, Ask("audit")]
    found = measured(job, asks, options.patience / 2)
    return dict(zip(["record", *(ask.feature for ask in asks)], found.rows()[1:], strict=True))


def growth(options):
    small = sized(options)
    yield from (replace(row, beside=None) for row in small.values())
    for what in ("steps", "examples", "queries"):
        for feature, row in sized(options, **{what: 10}).items():
            if what != "queries" or feature not in ("record", "audit"):
                yield replace(row, beside=Beside(f"a tenth of the {what}", small[feature].timing, TARGET))
