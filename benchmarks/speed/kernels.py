"""The tangent, path and infinite-width kernels."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import pathkernel as pk
from benchmarks import workloads
from benchmarks.data import FASHION_MNIST, idx_images
from benchmarks.networks import perceptron
from benchmarks.speed.floors import PATH_STEPS
from benchmarks.speed.machine import machine
from benchmarks.speed.measure import Case, Timing, measure
from benchmarks.speed.table import Beside, Row

COMPARED = 64  # rows of each Gram matrix


def parts(options):
    return {
        "tangent kernel, mlp": partial(tangent, workloads.mlp, 100),
        "tangent kernel, cnn": partial(tangent, workloads.cnn, 3),
        "path kernel": path,
        "infinite width": infinite,
    }


def gram(make, x, clock):
    """Making the kernel is timed too."""
    with clock:
        return make()(x)[:COMPARED].clone()


def gram_case(make, x):
    return Case(partial(gram, make, x.clone()), partial(gram, make, x[:16].clone()))


def difference(ours, theirs):
    if ours.problem or theirs.problem:
        return ""
    return f"they differ by {float((ours.value - theirs.value).abs().max() / theirs.value.abs().max()):.0e}"


def by_jacrev(model, output):
    """The recipe of PyTorch's tutorial on neural tangent kernels."""
    parameters = {name: value.detach() for name, value in model.named_parameters()}

    def forward(parameters, example):
        return torch.func.functional_call(model, parameters, example[None])[
            0, slice(None) if output == "trace" else output
        ]

    def kernel(x):
        jacobians = torch.vmap(torch.func.jacrev(forward), (None, 0), chunk_size=100)(parameters, x)
        return sum(part.flatten(1) @ part.flatten(1).T for part in jacobians.values())

    return kernel


def tangent(make, target, options):
    job = make()
    model, passes = job.start(0)[0].eval(), job.work().example
    for output, outputs, count in (("trace", 10, 400), (0, 1, 2000)):
        x = job.data[0][: count // 8 if options.quick else count]
        kernels = {"ours": partial(pk.tangent_kernel, model, output=output), "peer": partial(by_jacrev, model, output)}
        ours, peer = measure({key: gram_case(each, x) for key, each in kernels.items()}, options.patience).values()
        case = f"{job.name.split(',')[0]}: `tangent_kernel`, {'trace of 10 outputs' if outputs > 1 else '1 output'}"
        beside, floor = (
            Beside("vmap with jacrev", peer, target, peer=True),
            machine().arithmetic(passes.gram(len(x), outputs)),
        )
        yield Row(case, f"{len(x):,} inputs", ours, floor, beside, difference(ours, peer))


def path_kernel(job, folder):
    return job.load(folder).path_kernel(0)


def path(options):
    for optimizer in workloads.OPTIMIZERS:
        job = replace(workloads.mlp(optimizer), test=())
        job = job.shortened(40) if options.quick else job
        x, work = job.data[0][:1000], job.work()
        with TemporaryDirectory() as folder:
            job.fit(folder, nullcontext())
            (timing,) = measure({"ours": gram_case(partial(path_kernel, job, folder), x)}, options.patience).values()
        floor = machine().arithmetic(PATH_STEPS * work.example.gram(len(x), weighted=work.adaptive))
        yield Row(f"{job.name}: `path_kernel`, 1 output", f"{work.steps} steps, {len(x):,} inputs", timing, floor)


def by_neural_tangents(python, x, clock):
    """The time is the one that it takes inside its process, after compiling."""
    with TemporaryDirectory() as folder:
        files = Path(folder, "x.npy"), Path(folder, "result.npz")
        np.save(files[0], x.numpy())
        clock.launch(python, "-m", "benchmarks.peers.neural_tangents", *files)
        with np.load(files[1]) as result:
            clock.seconds = float(result["seconds"])
            return torch.from_numpy(result["gram"][:COMPARED].copy())


def infinite(options):
    x, model = idx_images(FASHION_MNIST, "train", 2000)[0].flatten(1).double(), perceptron(784, 512, 512, 512, 1)
    prior = {"weight_std": 1.5, "bias_std": 0.1}
    kernels = {"ntk": partial(pk.ntk, model, parameterization="ntk", **prior), "nngp": partial(pk.nngp, model, **prior)}
    ours = measure({name: gram_case(make, x) for name, make in kernels.items()}, max(1, options.patience))
    peer = Timing(problem="not run: no --jax")
    if options.jax:  # it repeats by itself
        (peer,) = measure({"peer": Case(partial(by_neural_tangents, options.jax, x))}, 0).values()
    size, floor = "2,000 inputs of 784, 3 ReLU layers", machine().arithmetic(len(x) * x.numel(), torch.float64)
    beside = Beside("neural-tangents", peer, 2.5, peer=True)
    yield Row("`ntk`", size, ours["ntk"], floor, beside, difference(ours["ntk"], peer))
    yield Row("`nngp`", size, ours["nngp"], floor)
