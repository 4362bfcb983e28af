"""What an index costs to build and to ask, in CPU time on one thread, beside plain training and bergson's index."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import torch
from safetensors.torch import load_file

import pathkernel as pk
from benchmarks.indexing.workloads import SCORED, index_of
from benchmarks.networks import perceptron
from benchmarks.workloads import cross_entropy


def timed(work):
    start = process_time()
    result = work()
    return result, process_time() - start


def quickest(work, repeats=5):
    return min(timed(work)[1] for _ in range(repeats))


def sizes(index):
    """The bytes for each example, and those that do not grow with the examples."""
    files = {file.name: file.stat().st_size for file in index.path.glob("*.safetensors")}
    growing = sum(size for name, size in files.items() if name.startswith(("vectors", "examples")))
    return f"{growing / len(index.ids) / 1e3:.1f} kB each, and {(sum(files.values()) - growing) / 1e6:.0f} MB"


def bergson_query(workload, model):
    try:
        from benchmarks.peers.bergson_layers import batches, rewritten
        from benchmarks.peers.trackstar import SketchIndex
    except ModuleNotFoundError:
        return None
    peer = SketchIndex(rewritten(model), workload.loss, batches(workload.data))
    preconditioner, query = peer.preconditioner(0.1), workload.queries(1)
    return quickest(lambda: peer.effects(peer.sketch(workload.output, query), preconditioner))


def workload_rows(workload):
    workload.shortened(2).train()
    model, training = timed(workload.train)
    peer = bergson_query(workload, model)
    yield "training", f"{training:.1f} s"
    with TemporaryDirectory() as folder:
        workload.record(run := Path(folder, "run"))
        for way in ("base" if hasattr(model, "encoder") else "final", "run"):
            index, seconds = timed(lambda way=way: index_of(workload, way, model, run))
            yield f"building from {index.reason}", f"{seconds / training:.1f} trainings; {sizes(index)}"
        one = quickest(lambda: index.effects(workload.queries(1), workload.output))
        beside = "bergson is not installed" if peer is None else f"bergson's index takes {peer * 1e3:.0f} ms"
        yield "one query", f"{one * 1e3:.0f} ms, 1/{training / one:.0f} of a training; {beside}"
        if len(workload.test[0]) >= 10_000:
            seconds = timed(lambda: index.top(workload.queries(10_000), 5, workload.output))[1]
            yield "10,000 queries", f"{seconds / training:.1f} trainings"


def generated_rows(examples):
    """A small untrained network on random inputs. Only the number of examples matters here."""
    torch.manual_seed(0)
    early, model = perceptron(24, 32, 7), perceptron(24, 32, 7)
    data = torch.randn(examples, 24), torch.randint(7, (examples,))
    batches = list(zip(*(part.split(1000) for part in data), strict=True))
    with TemporaryDirectory() as folder:
        index, seconds = timed(lambda: pk.build_index(folder, model, cross_entropy, batches, checkpoints=[early]))
        yield "building", f"{seconds:.1f} s; {sizes(index)}"
        index, seconds = timed(lambda: pk.load_index(folder, model, cross_entropy))
        query = tuple(part[:1] for part in data)
        yield "loading, and a first query", f"{seconds + timed(lambda: index.effects(query))[1]:.2f} s"
        vectors = [load_file(file)["effects"].view(-1).view(torch.int16) for file in Path(folder).glob("vectors-*")]
        reading = quickest(lambda: [each.max() for each in vectors])
        one = quickest(lambda: index.effects(query))
        yield "one query", f"{one * 1e3:.0f} ms, {one / reading:.1f} times one read of its vectors from memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds the data sets")
    parser.add_argument("--workloads", nargs="*", choices=SCORED, default=["cnn", "gpt", "resnet", "bert"])
    parser.add_argument("--examples", nargs="*", type=int, default=[100_000, 1_000_000], help="for generated data")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Workload | What | Cost |\n|---|---|---|")
    for name in options.workloads:
        for cells in workload_rows(SCORED[name](options.data)):
            print("|", " | ".join([name, *cells]), "|", flush=True)
    for examples in options.examples:
        for cells in generated_rows(examples):
            print("|", " | ".join([f"{examples:,} examples", *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
