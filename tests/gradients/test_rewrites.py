"""Second derivatives under `Differentiable`, against finite differences of the stock functions' gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pathkernel.gradients.curvature import GaussNewton, Hessian
from pathkernel.gradients.rewrites import Differentiable
from tests.gradients.test_routes import one_by_one, trained
from tests.models import Apply, raw

LABELS, TOKENS = torch.tensor([0, 2, 1, 1]), torch.tensor([[0, 1, 1], [2, 0, 3], [3, 3, 1], [2, 1, 0]])


def no_rows(m, x):
    """One expert takes all rows, and the other none."""
    chosen, result = x[:, 0] > 100, x.new_zeros(len(x), 2)
    result[chosen] = m.idle(x[chosen, :, None]).flatten(1)
    result[~chosen] = m.busy(x[~chosen])
    return result


def experts():
    idle = nn.Sequential(nn.Conv1d(3, 4, 1), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(4, 2))
    return Apply(no_rows, idle=idle, busy=nn.Linear(3, 2))


def margins(**options):
    return Apply(lambda m, x: F.multi_margin_loss(x @ m.w, LABELS, reduction="none", **options), w=raw(3, 3))


CASES = {
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "weight norm by column": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2), dim=1),
    "weight norm as a whole": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2), dim=None),
    "distances": lambda: Apply(lambda m, x: torch.cdist(x, m.centres), centres=raw(2, 3)),
    "city blocks": lambda: Apply(lambda m, x: torch.cdist(x, m.centres, 1), centres=raw(2, 3)),
    "margins": margins,
    "weighted margins": lambda: margins(p=2, margin=0.5, weight=torch.tensor([1, 2, 3]).double()),
    "hard sigmoid": lambda: nn.Sequential(nn.Linear(3, 2), nn.Hardsigmoid()),
    "bag": lambda: Apply(lambda m, x: m.bag(TOKENS), bag=nn.EmbeddingBag(4, 2, padding_idx=1)),
    "no rows": experts,
}


@pytest.mark.parametrize("name", CASES)
def test_the_hessian_is_the_derivative_of_the_stock_gradient(name):
    model, x = CASES[name]().double(), torch.randn(4, 3).double()
    parameters = trained(model)
    directions = {key: torch.randn(2, *each.shape).double() for key, each in parameters.items()}

    def gradients(step):
        moved = {key: (each + step * directions[key][1]).detach().requires_grad_() for key, each in parameters.items()}
        values = torch.func.functional_call(model, moved, x).sin()
        return one_by_one(values, 1, moved)

    with Differentiable(dict):
        values = model(x).sin()
    scores, images = Hessian(values, torch.ones_like(values), parameters)(directions)
    found = {key: torch.zeros_like(each) for key, each in directions.items()}
    for key, image in images:
        image(found[key], 1.0)
    ahead, behind, here = gradients(1e-6), gradients(-1e-6), gradients(0)
    for key in parameters:
        torch.testing.assert_close(found[key][1], (ahead[key] - behind[key]).sum(0) / 2e-6, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(scores, sum(directions[k].view(2, -1) @ here[k].view(4, -1).T for k in here))


def test_gauss_newton_takes_a_layer_without_rows():
    model, x = experts().double(), torch.randn(4, 3).double()
    parameters, outputs = trained(model), model(x)
    directions = {key: torch.randn(2, *each.shape).double() for key, each in parameters.items()}
    losses = outputs.square().sum(1) / 2
    _, images = GaussNewton(losses, torch.ones_like(losses), parameters, [outputs])(directions)
    found = {key: torch.zeros_like(each) for key, each in directions.items()}
    for key, image in images:
        image(found[key], 1.0)
    tangents = x @ directions["busy.weight"].mT + directions["busy.bias"][:, None]
    torch.testing.assert_close(found["busy.weight"], tangents.mT @ x)
    assert not any(each.any() for key, each in found.items() if key.startswith("idle"))
