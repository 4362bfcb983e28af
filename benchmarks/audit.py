"""Finds wrong labels, beside cleanlab and the mean margin: python -m benchmarks.audit DATA [SET ...]

Needs cleanlab. The set `page` writes the report for all 50,000 CIFAR-10 images.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold
from torch import optim

from benchmarks.data import cifar10n, cifar_images
from benchmarks.networks import perceptron, strided_convolutions
from benchmarks.workloads import OPTIMIZERS, Workload, mlp

# Each Fashion-MNIST class's nearest: T-shirt and shirt, trouser and dress, sandal and sneaker, and so on.
SIMILAR = torch.tensor([6, 3, 4, 0, 2, 7, 0, 9, 6, 7])
fashion = cache(mlp)


def flipped(seed, share, *, similar=False):
    """A workload with its noisy labels, and the true ones."""
    job, generator = fashion(), torch.Generator().manual_seed(1000 + seed)
    inputs, true = job.data
    others = SIMILAR[true] if similar else (true + torch.randint(1, 10, true.shape, generator=generator)) % 10
    labels = torch.where(torch.rand(len(true), generator=generator) < share, others, true)
    return replace(job, data=(inputs, labels)), true


def cifar(data, *, examples=10_000, epochs=6):
    splits = cifar10n(data, "random_label1", examples), cifar_images(data, "test")
    job = Workload("cifar10n", strided_convolutions, partial(optim.AdamW, lr=2e-3), *splits, epochs=epochs)
    return job, cifar_images(data, "train", examples)[1]


def hausa(data):
    train, test = (pd.read_csv(data / "hausa-news" / f"{split}.csv") for split in ("train", "test"))
    words, names = TfidfVectorizer(min_df=2, dtype=np.float32).fit(train.text), sorted(set(train.label))

    def tensors(texts, labels):
        return torch.tensor(words.transform(texts).toarray()), torch.tensor([names.index(label) for label in labels])

    network = partial(perceptron, len(words.vocabulary_), 128, len(names))
    splits = tensors(train.text, train.noisy_label), tensors(test.text, test.label)
    return Workload("hausa", network, OPTIMIZERS["adamw"], *splits), tensors(train.text, train.label)[1]


SETS = {
    "uniform": lambda data, seed: flipped(seed, 0.1),
    "similar": lambda data, seed: flipped(seed, 0.1, similar=True),
    "clean": lambda data, seed: flipped(seed, 0),
    "cifar10n": lambda data, seed: cifar(data),
    "hausa": lambda data, seed: hausa(data),
}


def audited(job, seed, folder):
    job.record(Path(folder) / "run", seed)
    return job.load(Path(folder) / "run").audit()


# Each method trains for itself, and returns its rankings and its flags.


def with_pathkernel(job, seed):
    with tempfile.TemporaryDirectory() as folder:
        audit = audited(job, seed, folder)
    return [audit.score.values], audit.flagged.values


def with_cleanlab(job, seed):
    """Five folds of the same training. It gets the better of its two rankings."""
    from benchmarks.peers.cleanlab import findings

    inputs, labels = job.data[0], job.data[1].numpy()
    probabilities = np.zeros((len(labels), labels.max() + 1))
    for rest, fold in StratifiedKFold(5, shuffle=True, random_state=seed).split(labels, labels):
        probabilities[fold] = job.subset(rest).train(seed)(inputs[fold]).detach().softmax(1).numpy()
    return findings(labels, probabilities)


def with_mean_margin(job, seed):
    """The label's logit minus the largest other, over all visits. A negative mean is a flag."""
    total = torch.zeros(len(job.data[1]))

    def loss(model, batch):
        inputs, labels, rows = batch
        logits = model(inputs)
        with torch.no_grad():
            total[rows] += logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -1e9).amax(1)
        return F.cross_entropy(logits, labels, reduction="none")

    replace(job, data=(*job.data, torch.arange(len(total))), loss=loss).train(seed)
    return [-total.numpy()], total.numpy() < 0


METHODS = {"pathkernel": with_pathkernel, "cleanlab": with_cleanlab, "mean margin": with_mean_margin}


@torch.no_grad()
def accuracy(model, test):
    return 100 * float((model(test[0]).argmax(1) == test[1]).float().mean())


def quality(wrong, rankings, flags):
    return {"AP": max(average_precision_score(wrong, each) for each in rankings), "F1": f1_score(wrong, flags)}


def trial(job, true, seed):
    wrong = (job.data[1] != true).numpy()
    yield {"method": "drop nothing", "test accuracy %": accuracy(job.train(seed), job.test)}
    for name, method in METHODS.items():
        start = time.process_time()
        rankings, flags = method(job, seed)
        row = {"method": name, "flagged %": 100 * flags.mean(), "seconds": time.process_time() - start}
        row["test accuracy %"] = accuracy(job.subset(np.flatnonzero(~flags)).train(seed), job.test)
        if wrong.any():
            row |= quality(wrong, rankings, flags)
        yield row


def interval(values):
    """The mean over seeds, with half the width of its 95% interval."""
    if values.isna().any():
        return ""
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem()
    digits = 3 if values.name in ("AP", "F1") else 2
    return f"{values.mean():.{digits}f} ± {half:.{digits}f}"


def page(data):
    with tempfile.TemporaryDirectory() as folder:
        audit = audited(cifar(data, examples=50_000, epochs=1)[0], 0, folder)
        path = audit.report(Path(folder) / "audit.html")
        print(f"\npage: {len(audit):,} images in {path.stat().st_size / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with cifar10, cifar10n and hausa-news")
    parser.add_argument("sets", nargs="*", default=[*SETS, "page"], help=f"any of: {', '.join(SETS)}, page")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.sets:
        if name == "page":
            page(arguments.data)
            continue
        rows = [row for seed in range(arguments.seeds) for row in trial(*SETS[name](arguments.data, seed), seed)]
        table = pd.DataFrame(rows).groupby("method", sort=False).agg(interval)
        print(f"\n{name}, {arguments.seeds} seeds\n{table.to_string()}", flush=True)


if __name__ == "__main__":
    main()
