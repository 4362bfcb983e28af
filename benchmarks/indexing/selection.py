"""A use that pays: choosing a tenth of a noisy pool by `candidates`, tried by really training on it."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import pathkernel as pk
from benchmarks.workloads import fashion, mlp
from pathkernel.core.losses import log_likelihood

HELD, VALIDATION, POOL = 1000, 1000, 20_000
WRONG = 0.4
SEEDS = 5


def with_wrong_labels(images, labels):
    generator = torch.Generator().manual_seed(0)
    wrong = torch.rand(len(labels), generator=generator) < WRONG
    others = (labels + torch.randint(1, 10, labels.shape, generator=generator)) % 10
    return (images, torch.where(wrong, others, labels)), wrong


def accuracies(job):
    models = [job.train(seed) for seed in range(1, SEEDS + 1)]
    return torch.stack([(model(job.test[0]).argmax(1) == job.test[1]).float().mean() for model in models])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    data, test = fashion(examples=HELD + VALIDATION + POOL)
    held, validation, pool = zip(*(part.split([HELD, VALIDATION, POOL]) for part in data), strict=True)
    pool, wrong = with_wrong_labels(*pool)
    job = replace(mlp("adamw"), data=held, test=test)
    model = job.train()
    with TemporaryDirectory() as folder:
        index = pk.build_index(Path(folder), model, job.loss, held)
        scores = {"`candidates`": index.candidates(pool, validation).values[0]}
        by_loss = index.candidates(pool, validation, log_likelihood(job.loss))
        scores["`candidates`, with the log-likelihood as `output`"] = by_loss.values[0]
    scores["random"] = torch.rand(POOL, generator=torch.Generator().manual_seed(1))
    scores["lowest loss"] = -job.loss(model, pool).detach()
    print("| Added | Wrong labels among them | Test accuracy |\n|---|---|---|")
    found = accuracies(job)
    print(f"| nothing | | {found.mean():.1%} ± {found.std():.1%} |")
    for name, score in scores.items():
        chosen = score.topk(POOL // 10).indices
        joined = tuple(torch.cat([own, new[chosen]]) for own, new in zip(held, pool, strict=True))
        found = accuracies(replace(job, data=joined))
        print(f"| a tenth, by {name} | {wrong[chosen].float().mean():.0%} | {found.mean():.1%} ± {found.std():.1%} |")


if __name__ == "__main__":
    main()
