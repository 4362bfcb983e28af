"""How far `explain` is from adding up, and from 16 Gauss points on every step: python -m benchmarks.quadrature DATA"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated import full_batch
from benchmarks.speed.measure import Clock
from benchmarks.workloads import cnn, gpt, mlp
from pathkernel.core.memory import DEFAULT_MEMORY
from pathkernel.sweep.contributions import explain
from pathkernel.sweep.quadrature import Quadrature


def errors(job, count):
    """The largest relative residual of 64 queries, and the relative L2 error of the first `count`."""
    with TemporaryDirectory() as folder:
        job.record(folder)
        run = job.load(folder)
        why = run.explain(job.queries(), job.output)
        with run._asking(job.queries(count), job.output, DEFAULT_MEMORY) as queries:
            finest = Quadrature(0, (16,))
            reference = explain(run._replica, queries, run.subject, DEFAULT_MEMORY, quadrature=finest).contributions
    return float(why.relative_residual.max()), float((why.contributions[:count] - reference).norm() / reference.norm())


def long_run(steps):
    job = replace(full_batch(), epochs=steps)
    with TemporaryDirectory() as folder, (clock := Clock()):
        job.record(folder)
        why = job.load(folder).explain(job.queries(4), job.output)
    return f"{steps:,} steps: residual {float(why.relative_residual.max()):.0e}, peak {clock.peak / 1e6:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds tiny-shakespeare/input.txt")
    parser.add_argument("--reference", type=int, default=2, help="queries to compare with the reference (2)")
    parser.add_argument("--steps", type=int, help="instead, the residual and memory of a tiny run of that many steps")
    options = parser.parse_args()
    if options.steps:
        print(long_run(options.steps))
        return
    print("| Workload | Residual | Error |\n|---|---|---|")
    for job in (mlp("momentum"), mlp("adamw"), cnn(), gpt(options.data)):
        residual, error = errors(job, options.reference)
        print(f"| {job.name} | {residual:.0e} | {error:.2%} |", flush=True)


if __name__ == "__main__":
    main()
