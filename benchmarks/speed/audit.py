"""From data to flagged labels, training included, beside cleanlab's five folds."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import audit, tables
from benchmarks.labels import audited
from benchmarks.speed.measure import Case, measure
from benchmarks.speed.runs import PLAIN, training
from benchmarks.speed.table import Beside, Row

QUICK_STEPS = 50


def parts(options):
    names = ["uniform"] if options.quick else ["uniform", "cifar10n", "hausa"]
    return {name: partial(on_workload, name) for name in names} | {"adult": on_table}


def finding(method, job, clock):
    with clock:
        return method(job)


def compared(name, job, wrong, methods, options):
    """The floor is the plain training, which is part of the case."""
    timed = {
        key: Case(*(partial(finding, method, each) for each in (job, job.shortened(5))))
        for key, method in methods.items()
    }
    timed[PLAIN] = Case(*(partial(training, each, None) for each in (job, job.shortened(5))))
    timings = measure(timed, options.patience)
    notes = [
        "{}: AP {AP:.3f}, F1 {F1:.3f}".format(key, **audit.quality(wrong, *timings[key].value))
        for key in methods
        if not timings[key].problem
    ]
    beside = Beside("cleanlab", timings["cleanlab"], 2, peer=True)
    case, size = f"{name}: train, record and audit", f"{len(wrong):,} examples"
    return [Row(case, size, timings["pathkernel"], timings[PLAIN].seconds, beside, "; ".join(notes))]


def on_workload(name, options):
    job, true = audit.SETS[name](options.data, 0)
    job = replace(job.shortened(QUICK_STEPS) if options.quick else job, test=())
    methods = {key: partial(audit.METHODS[key], seed=0) for key in ("pathkernel", "cleanlab")}
    return compared(name, job, (job.data[1] != true[: len(job.data[1])]).numpy(), methods, options)


def own_table_findings(job):
    found = audited(job.X, job.y)
    return [found.log_odds], found.flagged


def cleanlab_table_findings(job):
    from benchmarks.peers.cleanlab import table_findings

    return table_findings(job.X, job.y)


def on_table(options):
    job = tables.adult(options.data)
    job = job.shortened(QUICK_STEPS) if options.quick else job
    wrong = np.random.default_rng(0).random(len(job.y)) < 0.1
    job = replace(job, y=pd.factorize(job.y)[0] ^ wrong, settings={"calibrate": False})
    return compared(
        "adult", job, wrong, {"pathkernel": own_table_findings, "cleanlab": cleanlab_table_findings}, options
    )
