"""The derivative of a gradient that holds some values constant, against finite differences of that gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pathkernel.gradients.curvature import Hessian
from pathkernel.gradients.detached import ThroughDetach
from tests.gradients.test_routes import Cube, one_by_one, trained
from tests.models import Apply, mlp


def with_statistics(m, x):
    logits = m.net(x)
    m.mean.mul_(0.9).add_(logits.detach().mean(0), alpha=0.1)
    return logits.sin() * (logits.detach().numpy() > 0).any()


def teacher(m, x):
    with torch.no_grad():
        targets = m.net(2 * x)
    return (m.net(x) - targets.tanh()).square()


def pseudo_labels(m, x):
    with torch.no_grad():
        labels, noise = m.net(2 * x).argmax(1), torch.ones_like(m.net(x))
    return F.cross_entropy(m.net(x) * noise, labels, reduction="none")


FOLLOWED = {
    "focal": lambda m, x: -m.net(x).log_softmax(1) * (1 - m.net(x).softmax(1).detach()) ** 2,
    "distilled": lambda m, x: (m.net(x) - torch.detach(m.net(2 * x))).square(),
    "straight through": lambda m, x: (m.net(x) + (m.net(x).tanh() - m.net(x)).detach()).square(),
    "detached weight": lambda m, x: (m.net(x) * m.net[2].bias.detach()).sin(),
    "statistics": with_statistics,
    "pseudo-labels": pseudo_labels,
    "checkpoint": lambda m, x: checkpoint(m.net, x, use_reentrant=False).sin(),
}


def built(forward):
    model = Apply(forward, net=mlp())
    model.register_buffer("mean", torch.zeros(3))
    return model.double(), torch.randn(5, 4).double()


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_derivative_follows_detached_values(name):
    model, x = built(FOLLOWED[name])
    parameters = trained(model)
    directions = {key: torch.randn(2, *each.shape).double() for key, each in parameters.items()}

    def scores_at(flat):
        nn.utils.vector_to_parameters(flat, parameters.values())
        rows = one_by_one(model(x), 1, parameters)
        return sum(directions[key].flatten(1) @ rows[key].flatten(1).T for key in rows)

    with ThroughDetach(lambda: dict(model.named_buffers())) as mode:
        values = model(x)
    scores, images = Hessian(values, torch.ones_like(values), parameters)(directions)
    found = {key: torch.zeros_like(each) for key, each in directions.items()}
    for key, image in images:
        image(found[key], 1.0)
    assert not mode.lost
    assert not model.mean.requires_grad
    flat = nn.utils.parameters_to_vector(parameters.values()).detach()
    step = 1e-6 * torch.randn_like(flat)
    torch.testing.assert_close(scores, scores_at(flat))
    expected = (scores_at(flat + step) - scores_at(flat - step)).sum(1) / 2
    change = torch.cat([each.flatten(1) for each in found.values()], 1) @ step
    torch.testing.assert_close(change, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(
    ("forward", "lost"),
    [
        (teacher, True),
        (lambda m, x: m.net(x) * m.net(x).data.exp(), True),
        (lambda m, x: Cube.apply(m.net(x)).sin(), False),
        (lambda m, x: m.net(x) * m.net(x).data.gt(0), False),
        (lambda m, x: m.spectral(x), False),
    ],
)
def test_values_without_a_graph_are_noticed_where_they_reach_the_loss(forward, lost):
    model, x = built(forward)
    model.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3).double())
    with ThroughDetach(lambda: dict(model.named_buffers())) as mode:
        model(x)
    assert mode.lost == lost
