"""Small problems, and their posteriors computed the slow and obvious way in float64."""

import torch
import torch.nn.functional as F
from torch import nn

from pathkernel.uncertainty import likelihoods

# Each likelihood, the outputs that its model needs, and a maker of N targets.
TASKS = {
    "gaussian": (likelihoods.Gaussian(noise=0.3), 1, lambda n: torch.randn(n)),
    "two targets": (likelihoods.Gaussian(noise=0.3), 2, lambda n: torch.randn(n, 2)),
    "bernoulli": (likelihoods.Bernoulli(), 1, lambda n: torch.randint(2, (n,))),
    "two labels": (likelihoods.Bernoulli(), 2, lambda n: torch.randint(2, (n, 2))),
    "categorical": (likelihoods.Categorical(), 3, lambda n: torch.randint(3, (n,))),
}


def mlp(outputs, inputs=3, width=6):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def trained(model, likelihood, data, steps=300):
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        likelihood(model, data).mean().backward()
        optimizer.step()
    return model


def jacobian(model, inputs):
    """(N, outputs, weights), one backward pass for each row."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    outputs = model.eval()(inputs).reshape(len(inputs), -1)
    rows = [torch.autograd.grad(one, weights, retain_graph=True, materialize_grads=True) for one in outputs.flatten()]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).view(*outputs.shape, -1)


def covariance(model, likelihood, data, queries, prior_std):
    """The covariance of the outputs, with the Hessian of each example's loss taken by autograd."""
    inputs, targets = data
    hessians = [
        torch.autograd.functional.hessian(lambda output, y=target: likelihood.nll(output[None], y[None])[0], row)
        for row, target in zip(model.eval()(inputs).detach().reshape(len(inputs), -1), targets, strict=True)
    ]
    train, test = jacobian(model, inputs), jacobian(model, queries)
    precision = (train.mT @ torch.stack(hessians) @ train).sum(0) + torch.eye(train.shape[2]) / prior_std**2
    if isinstance(likelihood, likelihoods.Categorical):
        test = test - test.mean(1, keepdim=True)
    return test @ torch.linalg.inv(precision) @ test.mT


def latent_variance(prediction):
    """The mean variance of an input's latent values, for either kind of prediction."""
    if hasattr(prediction, "logit_variance"):
        return prediction.logit_variance
    return prediction.model_uncertainty.reshape(len(prediction.mean), -1).mean(1)


def mean_diagonal(matrices):
    return matrices.diagonal(dim1=1, dim2=2).mean(1)


class Tokens(nn.Module):
    """An embedding that is tied to a projection, a layer that is used at each position, and an unused weight."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(5, 3), nn.Linear(3, 3), nn.LayerNorm(3)
        self.unused, self.gain = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.tensor(0.7))

    def forward(self, tokens):
        return self.gain * F.linear(self.norm(self.mix(self.table(tokens))).tanh().mean(1), self.table.weight)[:, :3]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(2, 3, batch_first=True), nn.Parameter(torch.randn(3, 3))

    def forward(self, sequences):
        return self.cell(sequences)[0][:, -1] @ self.head


def convolutional():
    features = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*features, nn.Linear(8, 3))


def last_layer_only():
    model = mlp(3)
    model[0].requires_grad_(False)
    return model


# Each maker of a model with three outputs, and a maker of N inputs.
MODELS = {
    "convolutional": (convolutional, lambda n: torch.randn(n, 1, 4, 4).double()),
    "tokens": (Tokens, lambda n: torch.randint(5, (n, 4))),
    "recurrent": (Recurrent, lambda n: torch.randn(n, 3, 2).double()),
    "last layer only": (last_layer_only, lambda n: torch.randn(n, 3).double()),
}


def kronecker_variance(model, inputs, queries, ridge, factored):
    """EK-FAC's `J (H + ridge)⁻¹ Jᵀ` and evidence spectrum for one output, from whole per-example gradients.

    `factored` has, for the weights that are seen as sums of outer products, the rows of both factors.
    """
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    sizes = [weight.numel() for weight in weights.values()]
    train, test = (jacobian(model, x)[:, 0].split(sizes, 1) for x in (inputs, queries))
    variance, spectrum, energies = 0, [], []
    for (name, weight), seen, asked in zip(weights.items(), train, test, strict=True):
        basis = torch.eye(weight.numel(), dtype=weight.dtype)
        if weight.ndim > 1:
            matrices = seen.view(len(seen), len(weight), -1)
            sides = factored.get(name, (matrices.mT.flatten(0, 1), matrices.flatten(0, 1)))
            basis = torch.kron(*(torch.linalg.eigh(side.T @ side)[1].contiguous() for side in sides))
        values = (seen @ basis).square().sum(0)
        variance = variance + ((asked @ basis).square() / (values + ridge)).sum(1)
        spectrum.append(values)
        energies.append(values * (weight.detach().flatten() @ basis).square())
    return variance, torch.cat(spectrum), torch.cat(energies)
