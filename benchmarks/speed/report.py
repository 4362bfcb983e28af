"""Runs groups and prints their tables."""

import time

from benchmarks.speed.machine import description
from benchmarks.speed.measure import Timing, problem
from benchmarks.speed.table import Row, header, line


def report(groups, options, files):
    """Returns how many of pathkernel's cases failed."""

    def show(text):
        for file in files:
            print(text, file=file, flush=True)

    show("### machine\n\n" + header(["", "Quick sizes" if options.quick else "Full sizes"]))
    for cells in description(options.device):
        show(line(cells))
    failures = 0
    for group, parts in groups.items():
        show(f"\n### {group}\n\n{header()}")
        start = time.perf_counter()
        for row in (row for name, part in parts.items() for row in rows_of(name, part, options)):
            show(line(row.cells()))
            failures += row.failed
        show(f"\nThe group took {(time.perf_counter() - start) / 60:.1f} minutes.")
    return failures


def rows_of(name, part, options):
    """A part that breaks does not end the others."""
    try:
        yield from part(options)
    except Exception as error:
        yield Row(name, "", Timing(problem=problem(error)))
