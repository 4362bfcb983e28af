import json
import math
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pathkernel.core.errors import PathKernelError
from pathkernel.kernels import nngp, ntk
from pathkernel.kernels.infinite.quadrature import GaussianQuadrature
from tests.kernels.naive import Lambda, distance, jacobian, mlp

REFERENCE = json.loads((Path(__file__).parent / "infinite_width.json").read_text())


def build(layers, x):
    modules = []
    for layer in layers:
        modules.append(module_for(layer, x))
        x = modules[-1](x)
    return nn.Sequential(*modules)


def module_for(layer, x):
    bias = layer.get("b_std") is not None
    return {
        "Dense": lambda: nn.Linear(x.shape[1], layer["out_features"], bias=bias),
        "Conv": lambda: nn.Conv2d(x.shape[1], layer["out_channels"], layer["filter_shape"], padding=1, bias=bias),
        "Relu": nn.ReLU,
        "LeakyRelu": lambda: nn.LeakyReLU(layer["alpha"]),
        "Erf": lambda: Lambda(torch.erf),
        "Sin": lambda: Lambda(torch.sin),
        "Flatten": nn.Flatten,
        "LayerNorm": lambda: nn.LayerNorm(x.shape[1], eps=layer["eps"], elementwise_affine=False),
        "AvgPool": lambda: nn.AvgPool2d(layer["window"], layer["strides"]),
        "GlobalAvgPool": lambda: Lambda(lambda x: x.mean((2, 3))),
        "Residual": lambda: Lambda(lambda branch, x: x + branch(x), build(layer["branch"], x)),
    }[layer["type"]]()


@pytest.mark.parametrize("name", REFERENCE["cases"])
def test_matches_neural_tangents(name):
    case = REFERENCE["cases"][name]
    x = torch.tensor(REFERENCE["inputs"][case["inputs"]], dtype=torch.float64)
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
    model, first = build(case["layers"], x.float()), case["layers"][0]
    scales = {"weight_std": first["W_std"], "bias_std": first["b_std"]}
    found = nngp(model, **scales)(x), ntk(model, **scales, parameterization=first["parameterization"])(x)
    for gram, key, tolerance in zip(found, ("nngp", "ntk"), (1e-9, 1e-6), strict=True):
        torch.testing.assert_close(gram, torch.tensor(case[key], dtype=torch.float64), rtol=tolerance, atol=1e-12)


def linears(*widths):
    return [nn.Linear(a, b) for a, b in pairwise(widths)]


def in_place_residual(a, b, c, x):
    x = a(x.view(x.size(0), -1) / 2 + 0.3)
    y = b(F.gelu(x))
    y += x
    return c(F.dropout(F.relu(y, inplace=True), training=False))


def long_skip(a, b, c, d, x):
    first = a(x)
    x = first + b(first.tanh())
    return d((0.5 * (x + c(x.relu())) - 2 * first).relu())


def residual_activations(a, b, c, d, x):
    x = a(x)
    x = x + b(x).relu()
    return d(x + F.softplus(c(x)))


# Each builds a network of width w, and gives the shape of an example.
NETWORKS = {
    "tanh": (lambda w: mlp(torch.tanh, width=w), (4,)),
    "swish by hand": (lambda w: mlp(lambda x: x * torch.sigmoid(1.7 * x), width=w), (4,)),
    "sine with a frequency": (lambda w: mlp(lambda x: torch.sin(2 * x), width=w), (4,)),
    "in-place residual": (lambda w: Lambda(in_place_residual, *linears(4, w, w, 1)), (2, 2)),
    "long skip": (lambda w: Lambda(long_skip, *linears(4, w, w, w, 1)), (4,)),
    "residual activations": (lambda w: Lambda(residual_activations, *linears(4, w, w, w, 1)), (4,)),
    "norm after relu": (lambda w: nn.Sequential(nn.Linear(4, w), nn.ReLU(), nn.LayerNorm(w), nn.Linear(w, 1)), (4,)),
    "conv1d": (
        lambda w: nn.Sequential(
            nn.Conv1d(2, w, 2, dilation=2, padding="same"),
            nn.ReLU(),
            nn.Conv1d(w, w, 3, stride=2, padding=1, padding_mode="circular"),
            nn.LayerNorm([w, 3]),
            nn.Flatten(),
            nn.GELU(),
            nn.Linear(3 * w, 1),
        ),
        (2, 6),
    ),
    "conv2d": (
        lambda w: nn.Sequential(
            nn.Conv2d(2, w, (2, 3), stride=(1, 2), padding=(0, 2)),
            nn.ReLU(),
            nn.AvgPool2d(2, stride=1, padding=1, count_include_pad=False),
            nn.Conv2d(w, w, (1, 2)),
            nn.LeakyReLU(0.2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(w, 1),
        ),
        (2, 3, 4),
    ),
}


def draw(model, weight_std, bias_std):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.normal_(layer.weight, std=weight_std / math.sqrt(layer.weight[0].numel()))
            nn.init.normal_(layer.bias, std=bias_std)
    return model


def mean_tangent_kernel(model, x, draws):
    rows = [jacobian(model, draw(model, 1.3, 0.4)(x)[:, 0]) for _ in range(draws)]
    return sum(row @ row.T for row in rows).double() / draws


@pytest.mark.parametrize("name", NETWORKS)
def test_wide_random_networks_have_the_ntk(name):
    network, shape = NETWORKS[name]
    x, model = torch.randn(3, *shape), network(256)
    assert distance(mean_tangent_kernel(model, x, 40), ntk(model, weight_std=1.3, bias_std=0.4)(x)) < 0.04


@pytest.mark.parametrize("name", NETWORKS)
def test_wide_random_networks_have_the_nngp(name):
    network, shape = NETWORKS[name]
    x, model, features = torch.randn(3, *shape), network(256), []
    # Given its inputs, the covariance of the last layer's outputs is known, which spares many draws.
    last = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    expected = nngp(model, weight_std=1.3, bias_std=0.4)(x)
    last.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].detach()))
    for _ in range(60):
        draw(model, 1.3, 0.4)(x)
    stacked = torch.cat(features, 1).double()
    assert distance(1.3**2 * stacked @ stacked.T / stacked.shape[1] + 0.4**2, expected) < 0.04


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_the_gain_of_layer_norm_adds_its_own_term(activation):
    model = nn.Sequential(nn.Linear(4, 4096), nn.LayerNorm(4096), Lambda(activation), nn.Linear(4096, 1))
    model.requires_grad_(False)[1].weight.requires_grad_()
    x = torch.randn(3, 4)
    assert distance(mean_tangent_kernel(model, x, 30), ntk(model, weight_std=1.3, bias_std=0.4)(x)) < 0.02


def test_networks_come_closer_as_they_widen():
    x = torch.randn(4, 4)

    def gap(width):
        model = mlp(torch.relu, width=width)
        limit = ntk(model, weight_std=1.3, bias_std=0.4)(x)
        return sum(distance(mean_tangent_kernel(model, x, 1), limit) for _ in range(12)) / 12

    assert gap(16) > 2 * gap(512)


def test_default_scales_are_those_of_torch():
    x = torch.randn(4, 32)
    models = [mlp(torch.relu, inputs=32, width=256, outputs=256) for _ in range(200)]
    outputs = torch.cat([model(x).detach() for model in models], 1).double()
    assert distance(outputs @ outputs.T / outputs.shape[1], nngp(models[0])(x)) < 0.04
    rows = [jacobian(model, model(x)[:, 0]).double() for model in models[:40]]
    assert distance(sum(row @ row.T for row in rows) / len(rows), ntk(models[0])(x)) < 0.04


@pytest.mark.parametrize("scale", [0.01, 1, 30])
@pytest.mark.parametrize("activation", [torch.erf, F.gelu, torch.relu, torch.abs])
def test_quadrature_matches_the_closed_forms(activation, scale):
    x = torch.randn(5, 2, dtype=torch.float64) * scale
    x = torch.cat([x, x[:2] * 1.5 + 0.03 * x[2:4], -x[:1], x[:1] + 1e-4 * x[1:2]])
    disguised = mlp(lambda x: activation(x) + 1e-9 * x.tanh(), inputs=2)
    for kernel in (nngp, ntk):
        found, exact = (kernel(m, weight_std=1.5, bias_std=0)(x) for m in (disguised, mlp(activation, inputs=2)))
        assert ((found - exact) / exact.diag().outer(exact.diag()).sqrt()).abs().max() < 1e-6


def test_quadrature_stays_exact_on_many_inputs_along_a_line():
    x = torch.linspace(-4, 4, 40)[:, None]
    found, exact = (
        ntk(mlp(activation, inputs=1, depth=1), weight_std=1.5, bias_std=0.1)(x)
        for activation in (lambda x: x.erf() + 1e-9 * x, torch.erf)
    )
    assert distance(found, exact) < 1e-6


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid, lambda x: 1.7 * (-x / 1.5).tanh()])
def test_saturated_sigmoids_need_no_double_integral(activation, monkeypatch):
    x, scales = torch.linspace(-20, 20, 7)[:, None], {"weight_std": 3, "bias_std": 0.1}
    expected = ntk(mlp(lambda x: activation(x) + 1e-10 * x, inputs=1), **scales)(x)
    monkeypatch.delattr(GaussianQuadrature, "_direct")
    found = ntk(mlp(activation, inputs=1), **scales)(x)
    assert ((found - expected) / expected.diag().outer(expected.diag()).sqrt()).abs().max() < 1e-6


def test_quadrature_finds_kinks_away_from_zero():
    x = torch.tensor([[1.0, 0], [1, 0.05], [-0.3, 2]], dtype=torch.float64)
    grid = torch.linspace(-7, 7, 1401, dtype=torch.float64)
    weights = torch.softmax(-(grid[:, None] ** 2 + grid**2).flatten() / 2, 0)
    features = F.hardtanh(x @ torch.cartesian_prod(grid, grid).T, -0.3, 1)
    model = mlp(lambda x: F.hardtanh(x, -0.3, 1), inputs=2, depth=1)
    found = nngp(model, weight_std=2**0.5, bias_std=0)(x)
    torch.testing.assert_close(found, 2 * (features * weights) @ features.T, rtol=0, atol=1e-4)


def test_the_model_is_left_alone_and_later_changes_do_not_count():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 1)), torch.randn(3, 4)
    kernel, before, random = ntk(model), ntk(model)(x), torch.get_rng_state()
    model[2] = nn.Tanh()
    with torch.inference_mode():
        assert torch.equal(kernel(x), before)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random)


def through_a_view(a, b, x):
    x = a(x)
    x.view(-1).relu_()
    return b(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), r"BatchNorm1d \(module '1'\)"),
        (nn.Sequential(nn.Linear(4, 4), nn.MaxPool1d(2)), "MaxPool1d"),
        (nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), "softmax in Softmax"),
        (nn.Sequential(nn.Linear(4, 4), nn.PReLU()), "PReLU"),
        (nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), "LayerNorm.*finite width"),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1, groups=2)), "Conv1d.*groups"),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(2, 2)), "Flatten before"),
        (nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2))), "Unflatten.*channels into positions"),
        (Lambda(lambda a, x: a(x).mean(1), nn.Linear(4, 4)), "mean"),
        (Lambda(lambda a, x: a(x).cumsum(-1), nn.Linear(4, 4)), "cumsum"),
        (Lambda(lambda a, x: a(a(x).relu()), nn.Linear(4, 4)), "used twice"),
        (Lambda(lambda a, x: x + a(x), nn.Linear(4, 4)), "finite width"),
        (Lambda(lambda a, x: F.linear(x, 2 * a.weight), nn.Linear(4, 4)), "plain parameters"),
        (Lambda(lambda a, b, x: a(x) * b(x), *linears(4, 4, 4)), "mul"),
        (Lambda(lambda a, b, x: (a(x).relu() + b(x)).relu(), *linears(4, 4, 4)), "not Gaussian"),
        (Lambda(lambda a, x: (y := a(x)) + F.layer_norm(y, [4]), nn.Linear(4, 4)), "not independent"),
        (Lambda(lambda a, x: a(x) if x.sum() > 0 else -a(x), nn.Linear(4, 4)), "depend on the values"),
        (Lambda(through_a_view, *linears(4, 4, 4)), "in place"),
        (nn.Linear(4, 4).requires_grad_(False), "frozen"),
        (nn.Linear(5, 4), r"examples of shape \(4,\)"),
    ],
)
def test_what_has_no_limit_is_refused_by_name(model, message):
    with pytest.raises(PathKernelError, match=message):
        ntk(model)(torch.randn(3, 4))


@pytest.mark.parametrize("options", [{"weight_std": -1}, {"bias_std": math.nan}, {"parameterization": "mup"}])
def test_bad_options_are_refused(options):
    with pytest.raises(PathKernelError, match=next(iter(options))):
        ntk(nn.Linear(2, 2), **options)


def test_missing_values_are_refused():
    with pytest.raises(PathKernelError, match="NaN"):
        nngp(nn.Linear(2, 2))(torch.tensor([[1, math.nan]]))
