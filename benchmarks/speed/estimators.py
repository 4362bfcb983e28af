"""The scikit-learn estimators' own methods, on default settings. The group `table` has Adult's run."""

from dataclasses import replace
from functools import partial

from sklearn.base import is_regressor

from benchmarks import tables
from benchmarks.speed.machine import machine
from benchmarks.speed.measure import Case
from benchmarks.speed.runs import Ask, measured
from benchmarks.speed.table import Row

EXPLAIN, AUDIT = Ask("explain", 64), Ask("audit")


def parts(options):
    return {make.__name__: partial(rows, make) for make in (tables.power_plant, tables.sms_spam)}


def calling(job, folder, method, count, clock, **arguments):
    estimator, inputs = job.kind.load(folder), [job.test[:count]] if count else []
    with clock:
        getattr(estimator, method)(*inputs, **arguments)


def rows(make, options):
    job = make(options.data)
    job, count = job.shortened(20) if options.quick else job, len(job.test)
    method, arguments = ("predict", {"return_std": True}) if is_regressor(job.kind()) else ("predict_proba", {})

    def case(name, count, folder, **arguments):
        return Case(*(partial(calling, job, folder, name, each, **arguments) for each in (count, min(1, count))))

    others = {ask: partial(case, ask.feature, ask.queries) for ask in (EXPLAIN, AUDIT)}
    found = measured(job, [], options.patience, others=others | {method: partial(case, method, count, **arguments)})
    plain, record, *answers = found.rows()
    yield replace(plain, case=f"{job.name}: `fit`, with `record=False`")
    yield replace(record, case=f"{job.name}: `fit`")
    yield from answers
    floor = machine().arithmetic(count * found.work.example.forward)
    yield Row(f"{job.name}: `{method}`", f"{count:,} rows", found.timings[method], floor, note=", ".join(arguments))
