"""Small trained models, and the index's formula written out naively in float64."""

import copy
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn

from tests.models import classify


@dataclass
class Trained:
    model: nn.Module
    checkpoints: list
    data: tuple
    test: tuple


def digits(count):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = x[order].float() / 8 - 1, y[order]
    return (x[:count].clone(), y[:count].clone()), (x[-200:].clone(), y[-200:].clone())


def perceptron(width=8):
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 10))


def train(model, data, loss=classify, *, epochs=8, rate=0.01, checkpoints=None):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for _ in range(epochs):
        for rows in torch.randperm(len(data[0])).split(32):
            optimizer.zero_grad()
            loss(model.train(), tuple(part[rows] for part in data)).mean().backward()
            optimizer.step()
        if checkpoints is not None:
            checkpoints.append(copy.deepcopy(model.state_dict()))
    return model.eval()


def trained_on_digits(count=200, width=8):
    torch.manual_seed(0)
    data, test = digits(count)
    checkpoints = []
    model = train(perceptron(width), data, checkpoints=checkpoints)
    return Trained(model, checkpoints[1:-1:2], data, test)


def rows(batch, chosen):
    return tuple(part[chosen] for part in batch)


def gradients_by_example(model, function, batch):
    """For each trained parameter, `(B, *shape)`, from one backward pass for each example."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = []
    for row in range(len(batch[0])):
        value = function(model, rows(batch, slice(row, row + 1))).sum()
        found.append(torch.autograd.grad(value, list(trained.values()), materialize_grads=True))
    return {name: torch.stack(parts) for name, parts in zip(trained, zip(*found, strict=True), strict=True)}


def flat(gradients):
    return torch.cat([each.reshape(len(each), -1) for each in gradients.values()], 1)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def correlation(one, other):
    return float(torch.corrcoef(torch.stack([one.flatten().double(), other.flatten().double()]))[0, 1])
