"""The posterior of a 200-200 tanh network beside laplace-torch, and a Gaussian process."""

from functools import partial

import torch

import pathkernel as pk
from benchmarks import uncertainty_images as images
from benchmarks.data import FASHION_MNIST, idx_images
from benchmarks.networks import perceptron
from benchmarks.speed.floors import Passes
from benchmarks.speed.machine import machine
from benchmarks.speed.measure import Case, measure
from benchmarks.speed.table import Beside, Row

PEERS = {"laplace-torch, all layers": ("all", 2), "laplace-torch, last layer": ("last_layer", None)}


def parts(options):
    return {"posterior": posterior, "Gaussian process": gaussian_process}


def flat(folder, split, count):
    x, y = idx_images(folder, split, count)
    return x.flatten(1), y


def training(count, clock):
    torch.set_flush_denormal(True)  # weight decay drives unused weights into denormals, which are slow
    data = flat(FASHION_MNIST, "train", count)
    with clock:
        return images.train(*data, 1e-4)


def ours(model, x, y):
    return images.ours(pk.posterior(model, (x, y), images.LIKELIHOOD))


def fitting(fit, model, count, tests, clock):
    torch.set_flush_denormal(True)
    data = flat(FASHION_MNIST, "train", count)
    with clock:
        return fit(model, *data)(tests)


def posterior(options):
    """laplace-torch predicts slowly, so the comparison has few test images: half familiar, half MNIST's."""
    count, few, many = (1000, 5, 500) if options.quick else (images.TRAINING, 100, 10_000)
    (familiar, labels), (digits, _) = flat(FASHION_MNIST, "t10k", many), flat(options.data / "mnist", "t10k", many)
    (plain,) = measure({"plain": Case(partial(training, count), partial(training, 128))}, 0).values()
    model, tests = plain.value, {size: torch.cat([familiar[:size], digits[:size]]) for size in (few, many)}

    def case(fit, size):
        return Case(
            partial(fitting, fit, model, count, tests[size]), partial(fitting, fit, model, 1000, digits[:1].clone())
        )

    cases = {size: case(ours, size) for size in tests}
    cases |= {
        name: case(partial(images.peer, weights=part, structure="kron"), few) for name, (part, _) in PEERS.items()
    }
    timings, passes = (
        measure(cases, options.patience),
        Passes.count(model, images.LIKELIHOOD, (familiar[:2], labels[:2])),
    )

    def scores(key, size):
        if timings[key].problem:
            return "none"
        found = images.quality(timings[key].value, labels[:size])
        return f"NLL {found['nll']:.3f}, AUROC {found['auroc variance']:.3f}"

    def row(size, beside, note):
        floor = machine().arithmetic((count + 2 * size) * passes.backward)
        return Row(
            "`posterior` and `predict`", f"{count:,} examples, {2 * size:,} inputs", timings[size], floor, beside, note
        )

    yield row(many, Beside("plain training", plain), scores(many, many))
    for name, (_, target) in PEERS.items():
        beside = Beside(name, timings[name], target, peer=True)
        yield row(few, beside, f"{scores(few, few)}; the peer: {scores(name, few)}")


def regressing(count, clock):
    x = torch.randn(2 * count, 8, generator=torch.Generator().manual_seed(0))
    y = x[:count, 0].sin() + 0.1 * x[count:, 1]
    with clock:
        pk.GaussianProcess(pk.nngp(perceptron(8, 64, 64, 1))).fit(x[:count], y).predict(x[count:])


def gaussian_process(options):
    count = 500 if options.quick else 2000
    (timing,) = measure({"ours": Case(partial(regressing, count), partial(regressing, 50))}, options.patience).values()
    floor = machine().arithmetic(
        count**3 / 3 + count**3, torch.float64
    )  # the Cholesky factor, and the variances' solve
    return [Row("`GaussianProcess`: `fit` and `predict`", f"{count:,} examples, {count:,} inputs", timing, floor)]
