"""How well the index, effects, contributions and their peers predict retraining (LDS), and what they cost.

Retraining outcomes and scores are kept in the cache folder, so a run goes on where the last one stopped.
Delete a file under CACHE/scores to measure it again. Peers are installed as benchmarks/requirements.txt says.
"""

import argparse
import importlib
import io
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import torch
from torch import nn

from benchmarks.datamodeling import Protocol, lds, slope
from benchmarks.indexing.workloads import bert, index_of, short_resnet
from benchmarks.workloads import Workload, cnn, gpt, mlp

FRESH = Protocol("fresh", 0.5)
BOTH = (Protocol("same", 0.1), FRESH)
WORKLOADS = {  # how to make it from the data folder, its protocols, and its default number of subsets
    "momentum": (lambda _: mlp("momentum"), BOTH, 60),
    "adamw": (lambda _: mlp("adamw"), BOTH, 60),
    "gelu": (lambda _: replace(mlp(activation=nn.GELU), name="mlp, momentum, GELU"), [Protocol("same", 0.01)], 60),
    "gpt": (gpt, BOTH, 40),
    "cnn": (lambda _: cnn(), BOTH, 40),
    "resnet": (short_resnet, [FRESH], 40),
    "bert": (bert, [FRESH], 40),
}
INDEXES = {"index-run": "index, run", "index-final": "index, final weights", "index-base": "index, with the base"}
OURS = {**INDEXES, "same": "effects, same", "fresh": "effects, fresh", "contributions": "contributions"}
PEERS = {
    "tracin": "Captum TracInCP",
    "ekfac": "kronfluence EK-FAC",
    "trak": "TRAK",
    "trackstar": "bergson's index",
    "bergson_ekfac": "bergson EK-FAC",
    "magic": "bergson MAGIC",
}
METHODS = OURS | PEERS
IN_UNITS = {*INDEXES, "same", "fresh"}  # the methods whose scores have the output's units


@dataclass
class Bench:
    workload: Workload
    cache: Path

    @cached_property
    def checkpoints(self):
        self.workload.train(checkpoints=(models := []))
        return models

    def ours(self, method, queries):
        """The seconds include opening the recording, choosing the curvature, all replay and building an index."""
        with TemporaryDirectory() as folder:
            model = self.workload.record(path := Path(folder, "run"))
            start = process_time()
            if method in INDEXES:
                index = index_of(self.workload, method.removeprefix("index-"), model, path)
                return [(index.source, index.effects(queries, self.workload.output).values, process_time() - start)]
            run = self.workload.load(path)
            if method == "contributions":
                return [("", run.explain(queries, self.workload.output).contributions, process_time() - start)]
            effects = run.effects(queries, self.workload.output, method)
            return [(effects.curvature, effects.values, process_time() - start)]

    def peer(self, method, queries):
        trials, checkpoints = importlib.import_module(f"benchmarks.peers.{method}").trials, self.checkpoints
        torch.manual_seed(0)
        with redirect_stderr(io.StringIO()):  # progress bars and deprecation warnings would break up the table
            return list(trials(self.workload, checkpoints, queries))

    def trials(self, method, count):
        """(setting, scores, seconds) for each of the method's settings."""
        path = self.cache / "scores" / f"{self.workload.name}, {method}, {count} queries.npz"
        if not path.exists():
            found = (self.ours if method in OURS else self.peer)(method, self.workload.queries(count))
            settings, scores, seconds = zip(*found, strict=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, settings=settings, scores=torch.stack(scores).numpy(), seconds=seconds)
        with np.load(path) as kept:
            return list(zip(kept["settings"], kept["scores"], kept["seconds"], strict=True))


def best(trials, truth, *, in_units):
    """The cell and seconds of the setting that scores highest. Only peers have several, so this favours them."""
    finite = [trial for trial in trials if np.isfinite(trial[1]).all()]
    if not finite:
        return "not finite", trials[0][2]
    setting, scores, seconds = max(finite, key=lambda trial: lds(trial[1], *truth, resamples=2)[0])
    score, interval = lds(scores, *truth)
    cell = f"{score:.2f} ± {interval:.2f}"
    if in_units:
        cell += f", slope {slope(scores, *truth):.1f}"
    return cell + (f" ({setting})" if len(trials) > 1 else ""), seconds


def row(method, trials, truths, *, first=None):
    """With `first`, only those queries are scored, for comparison with a method that was given no more."""
    trials = [(setting, scores[:first], seconds) for setting, scores, seconds in trials]
    name = METHODS[method] + (f" ({trials[0][0]})" if len(trials) == 1 and trials[0][0] else "")
    found = [best(trials, truth, in_units=method in IN_UNITS) for truth in truths]
    cells, times = zip(*found, strict=True) if found else ((), [trials[0][2]])
    seconds = "" if first else " / ".join(dict.fromkeys(f"{each:.1f}" for each in times))
    return name, len(trials[0][1]), *cells, seconds


def table(bench, protocols, methods, counts, subsets):
    workload, done = bench.workload, {}
    protocols_scored = protocols if subsets else []
    truths = [protocol.truth(workload, subsets, bench.cache) for protocol in protocols_scored]
    yield "Method", "Queries", *(f"LDS, {protocol}" for protocol in protocols_scored), "Seconds"
    yield ("---",) * (len(truths) + 3)
    for method in methods:
        if method in ("fresh", *INDEXES) and FRESH not in protocols:
            continue
        if method == "index-base" and not hasattr(workload.network(), "encoder"):
            continue
        try:
            done[method] = bench.trials(method, counts[method])
        except Exception as error:
            if method in OURS:
                raise
            state = "not installed" if isinstance(error, ModuleNotFoundError) else "failed"
            yield f"{METHODS[method]}: {state}, {error!r}", *[""] * (len(truths) + 2)
        else:
            yield row(method, done[method], truths)
    if truths and "magic" in done:
        for method in ("same", "fresh"):
            if method in done and counts["magic"] < counts[method]:
                yield row(method, done[method], truths, first=counts["magic"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds the data sets")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--queries", type=int, choices=range(1, 65), metavar="1..64", default=64)
    parser.add_argument("--only", choices=["same", "fresh"], help="score under this protocol alone")
    parser.add_argument("--magic-queries", type=int, default=16, help="the most for MAGIC, which is slow (16)")
    parser.add_argument("--subsets", type=int, help="60 on mlp, else 40; with 0, methods are only run and timed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.workloads:
        make, protocols, subsets = WORKLOADS[name]
        protocols = [protocol for protocol in protocols if options.only in (None, protocol.retraining)]
        bench = Bench(make(options.data), options.cache)
        counts = dict.fromkeys(METHODS, options.queries)
        counts["magic"] = min(counts["magic"], options.magic_queries)
        subsets = subsets if options.subsets is None else options.subsets
        print(f"\n{bench.workload.name}: {subsets} subsets\n")
        for cells in table(bench, protocols, options.methods, counts, subsets):
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
