"""Times every feature beside plain training or a peer, and beside its floor. Prints Markdown tables.

benchmarks/requirements.txt says how to install the peers. Without a peer or a data set, its rows say "not run".
"""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

# Each group's function gives its parts by name. A part takes the options and gives rows.
GROUPS = {
    "mlp": "workloads.mlp",
    "cnn": "workloads.cnn",
    "gpt": "workloads.gpt",
    "resnet": "workloads.resnet",
    "table": "workloads.table",
    "shapes": "workloads.shapes",
    "growth": "growth.parts",
    "audit": "audit.parts",
    "kernels": "kernels.parts",
    "posterior": "posterior.parts",
    "estimators": "estimators.parts",
    "commands": "commands.parts",
    "bert": "bert.parts",
}
MODELS, FEATURES = ["full", "lora", "facts"], ["explain", "effects", "similar", "retrain", "audit"]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/benchmarks.md lists")
    parser.add_argument("--quick", action="store_true", help="small sizes: a few minutes, and no download")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, metavar="GROUP", help=" ".join(GROUPS))
    parser.add_argument("--out", type=Path, help="also write the tables to this file")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for recording and asking of runs")
    parser.add_argument("--jax", metavar="PYTHON", help="an interpreter that has neural-tangents")
    bert = parser.add_argument_group("the group bert")
    bert.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    bert.add_argument("--sentences", type=positive, help="of SST-2's 6,920; by default all")
    bert.add_argument("--queries", nargs="+", type=positive, default=[1, 8])
    bert.add_argument("--features", nargs="*", choices=FEATURES, default=["explain"])
    options = parser.parse_args(arguments)
    options.patience = 0.1 if options.quick else 6.0  # seconds after which a case is not repeated
    return options


def parts_of(group, options):
    module, function = GROUPS[group].split(".")
    return getattr(import_module(f"benchmarks.speed.{module}"), function)(options)


def main():
    options = parse()
    for library in ("OMP", "MKL", "OPENBLAS"):  # before they load, here and in every process started from here
        os.environ[f"{library}_NUM_THREADS"] = str(options.threads)
    from benchmarks.speed.report import report

    groups = {name: parts_of(name, options) for name in options.only}
    with open(options.out or os.devnull, "w", encoding="utf-8") as file:
        if failures := report(groups, options, [sys.stdout, file]):
            sys.exit(f"{failures} of the cases failed.")


if __name__ == "__main__":
    main()
