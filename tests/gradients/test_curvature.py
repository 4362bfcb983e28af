"""Each way of multiplying by a batch's curvature, against the matrix that torch's own functions form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian

from pathkernel.gradients import ExampleGradients
from pathkernel.gradients.curvature import GaussNewton, Hessian
from pathkernel.gradients.jacobians import Formed
from tests.gradients.test_routes import trained
from tests.models import Apply, raw


def forward(m, x):
    hidden = m.convolution(x).tanh().mean(2) + m.first(x[:, 0]) + x[:, 1] @ m.matrix
    return m.head(hidden.tanh())


@pytest.mark.parametrize("way", ["hessian", "implicit", "formed"])
def test_products_with_the_curvature_are_those_of_its_matrix(way):
    parts = {
        "convolution": nn.Conv1d(2, 2, 2),
        "first": nn.Linear(20, 2),
        "matrix": raw(20, 2),
        "head": nn.Linear(2, 2),
    }
    model, x, y = Apply(forward, **parts).double(), torch.randn(3, 2, 20).double(), torch.tensor([0, 1, 1])
    parameters, weights = trained(model), torch.rand(3).double()
    sizes = [each.numel() for each in parameters.values()]

    def by_name(flat):
        pairs = zip(parameters.items(), flat.split(sizes, -1), strict=True)
        return {name: part.reshape(*flat.shape[:-1], *like.shape) for (name, like), part in pairs}

    def logits_at(flat):
        return torch.func.functional_call(model, by_name(flat), x)

    def losses_of(logits):
        return F.cross_entropy(logits, y, reduction="none")

    logits, flat = model(x), nn.utils.parameters_to_vector(parameters.values()).detach()
    if way == "hessian":
        matrix = hessian(lambda flat: losses_of(logits_at(flat)) @ weights, flat, vectorize=True)
        product = Hessian(losses_of(logits), weights, parameters)
    else:
        rows = jacobian(logits_at, flat).flatten(0, 1)
        matrix = rows.T @ hessian(lambda logits: losses_of(logits) @ weights, logits).view(6, 6) @ rows
        formed = None
        if way == "formed":
            columns = [ExampleGradients(parameters)(column) for column in logits.unbind(1)]
            formed = Formed([{name: each.dense().reshape(3, -1) for name, each in found.items()} for found in columns])
        product = GaussNewton(losses_of(logits), weights, parameters, [logits], formed)
    directions = torch.randn(4, len(flat)).double()
    scores, images = product(by_name(directions))
    totals = {name: torch.ones(4, *each.shape).double() for name, each in parameters.items()}
    for name, image in images:
        image(totals[name], -2.0)
    torch.testing.assert_close(totals, by_name(1 - 2 * directions @ matrix))
    torch.testing.assert_close(scores, directions @ jacobian(lambda flat: losses_of(logits_at(flat)), flat).T * weights)
