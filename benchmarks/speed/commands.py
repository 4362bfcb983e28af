"""Each command on Adult as a whole process, start-up included."""

import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.measure import Case, measure
from benchmarks.speed.table import Beside, Row

PYTHON, TORCH, PLAIN = "`python -c pass`", "`import torch`", "a script with `record=False`"
PLAIN_SCRIPT = """
import sys, pandas
from pathkernel.sklearn import PathKernelClassifier
table = pandas.read_csv(sys.argv[1])
PathKernelClassifier(record=False).fit(table.drop(columns="income"), table["income"])
"""


def parts(options):
    return {"commands": commands}


def launching(arguments, clock):
    if "--out" in arguments:
        out = arguments[arguments.index("--out") + 1]
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    clock.launch(sys.executable, *arguments)


def first_rows(path, count, folder):
    lines = path.read_text().splitlines(keepends=True)[: count and count + 1]
    (folder / path.name).write_text("".join(lines))
    return folder / path.name, len(lines) - 1


def commands(options):
    with TemporaryDirectory() as scratch:
        folder, count = Path(scratch), 1000 if options.quick else None
        (train, rows), (test, tests) = (
            first_rows(options.data / "adult" / name, count, folder) for name in ("train.csv", "test.csv")
        )
        model, target, torch = folder / "model", ("--target", "income"), (TORCH, None)
        ours = {  # the arguments, the size, what it is beside with any target, and the floor
            "--help": ([], "", (PYTHON, None), PYTHON),
            "fit": ([train, *target, "--out", model], f"{rows:,} rows", (PLAIN, None), TORCH),
            "info": ([model], "", torch, PYTHON),
            "predict": ([model, test, "--out", folder / "predicted.csv"], f"{tests:,} rows", torch, TORCH),
            "explain": ([model, test, "--rows", "2-3", "--out", folder / "why"], "2 rows", torch, TORCH),
            "audit": ([train, *target, "--out", folder / "audit"], f"{rows:,} rows", ("cleanlab", 2), TORCH),
        }
        if not options.quick:
            ours["demo"] = ["--out", folder / "demo"], "", torch, TORCH
        processes = {
            PYTHON: ["-c", "pass"],
            TORCH: ["-c", "import torch"],
            PLAIN: ["-c", PLAIN_SCRIPT, train],
            "cleanlab": ["-m", "benchmarks.peers.cleanlab", train, "income"],
        } | {name: ["-m", "pathkernel.cli", name, *arguments] for name, (arguments, *_) in ours.items()}
        cases = {name: Case(partial(launching, arguments)) for name, arguments in processes.items()}
        timings = measure(cases, 2 * options.patience)
    for name, (_, size, (other, target), floor) in ours.items():
        beside = Beside(other, timings[other], target, peer=other == "cleanlab")
        yield Row(f"`pathkernel {name}`", size, timings[name], timings[floor].seconds, beside)
