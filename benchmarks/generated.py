"""Workloads on generated data: a tiny full-batch run, and shapes that nothing was tuned to."""

from functools import partial

import torch
from torch import nn

from benchmarks.networks import perceptron
from benchmarks.workloads import OPTIMIZERS, Workload

QUERIES = 1000


def generated(name, network, shape, examples, *, vocabulary=None, optimizer="adamw", **settings):
    """Inputs are normal, or are tokens. Labels are a fixed function of them, in three classes."""
    random, size = torch.Generator().manual_seed(0), (QUERIES + examples, *shape)
    if vocabulary:
        x = torch.randint(vocabulary, size, generator=random)
        y = x[:, -1] % 3
    else:
        x = torch.randn(size, generator=random)
        y = (x.flatten(1)[:, :3] + x.flatten(1)[:, 3:6].sin()).argmax(1)
    train, test = ((x[rows].clone(), y[rows].clone()) for rows in (slice(QUERIES, None), slice(QUERIES)))
    return Workload(name, network, OPTIMIZERS[optimizer], train, test, **settings)


def full_batch():
    network = partial(perceptron, 8, 16, 3, activation=nn.Tanh)
    return generated("full batch, 8-16-3", network, (8,), 32, epochs=2000, batch=32)


def wide():
    network = partial(perceptron, 101, 1531, 3, activation=nn.GELU)
    return generated("wide, 101-1531-3", network, (101,), 1850, optimizer="momentum", epochs=3, batch=37)


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, 3)
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, x):
        return self.head(self.gru(self.tokens(x))[0][:, -1])


def recurrent():
    network = partial(Recurrent, 10_000, 24)
    return generated("GRU, 10,000 tokens", network, (12,), 256, vocabulary=10_000, epochs=2, batch=8)


def signal_network():
    blocks = [(nn.Conv1d(a, b, 7, 2), nn.GroupNorm(3, b), nn.SiLU()) for a, b in ((3, 21), (21, 45))]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(45 * 46, 3))


def signals():
    return generated("1-d CNN", signal_network, (3, 200), 1200, epochs=3, batch=24)
