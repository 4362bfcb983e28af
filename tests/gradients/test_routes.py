import pytest
import torch
from torch import nn

from pathkernel.gradients import ExampleGradients, Products, factors, matmul, ownership
from pathkernel.gradients.general import _by_double_backward
from tests.models import MODELS, Apply, classify, labelled, raw, shuffled_inside
from tests.training import relative_error


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def one_by_one(values, weights, parameters):
    rows = [
        torch.autograd.grad(row.sum(), list(parameters.values()), retain_graph=True, materialize_grads=True)
        for row in values * weights
    ]
    return {name: torch.stack(column) for name, column in zip(parameters, zip(*rows, strict=True), strict=True)}


def graph(name, size=5):
    case = MODELS[name]
    model = case.model()
    values = case.loss(model, case.data(size))
    return trained(model), values, torch.rand_like(values)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_each_route_gives_the_gradients_of_single_losses(name, fast, size):
    parameters, values, weights = graph(name, size + (name == "cnn_batch_norm"))
    found = ExampleGradients(parameters, fast=fast)(values, weights)
    for key, expected in one_by_one(values, weights, parameters).items():
        torch.testing.assert_close(found[key].dense() if key in found else torch.zeros_like(expected), expected)


@pytest.mark.parametrize("name", [name for name, case in MODELS.items() if case.general is not None])
def test_the_fast_route_is_taken_wherever_it_is_valid(name):
    parameters, values, weights = graph(name)
    rest = ExampleGradients(parameters).layerwise(values, weights).rest
    assert set(rest) == {key for key in parameters if key.startswith(MODELS[name].general)}


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize("name", MODELS)
def test_products_agree_with_dense_gradients(name, count):
    parameters, values, weights = graph(name)
    found = ExampleGradients(parameters)(values, weights)
    directions = {key: torch.randn(count, *parameters[key].shape).double() for key in found}
    total = 0
    for key, gradient in found.items():
        rows, metric = gradient.dense().reshape(5, -1), torch.rand_like(parameters[key])
        expected = directions[key].reshape(count, -1) @ rows.T
        total = total + expected
        torch.testing.assert_close(gradient.dot(directions[key]), expected)
        torch.testing.assert_close(gradient.gram(gradient, 2.0), 2 * rows @ rows.T)
        torch.testing.assert_close(gradient.gram(gradient, metric), rows * metric.flatten() @ rows.T)
        torch.testing.assert_close(gradient.squared_norms(2.0), 2 * rows.square().sum(1))
        torch.testing.assert_close(gradient.squared_norms(metric), rows.square() @ metric.flatten())
        part = torch.ones_like(gradient.dense()[1:3]).contiguous()
        gradient.reusable().add_to(part, slice(1, 3), 3.0)
        torch.testing.assert_close(part, 1 + 3 * gradient.dense()[1:3])
    general = Products()(values, weights, [parameters[key] for key in found], list(directions.values()))
    torch.testing.assert_close(general, total)


def test_a_route_that_depends_on_the_data_is_not_remembered():
    model = shuffled_inside().double()
    gradients = ExampleGradients(trained(model))
    x, y = MODELS["mlp"].data(6)
    gradients(classify(model, (x[x[:, 0].argsort()], y)))  # already in order, so the layer rule fits
    values = classify(model, (x, y))
    expected = one_by_one(values, 1, trained(model))["layer.weight"]
    torch.testing.assert_close(gradients(values)["layer.weight"].dense(), expected)


@pytest.mark.parametrize("time_first", [False, True])
def test_new_lengths_stop_being_probed(time_first, monkeypatch):
    def forward(m, x):
        hidden = m.layer(x.transpose(0, 1).contiguous()).transpose(0, 1) if time_first else m.layer(x)
        return m.head(hidden.tanh().mean(1))

    model, probes, probe = Apply(forward, layer=nn.Linear(4, 5), head=nn.Linear(5, 3)).double(), [], ownership._probe
    monkeypatch.setattr(ownership, "_probe", lambda *given: probes.append(1) or probe(*given))
    gradients = ExampleGradients(trained(model))
    for batch, length in [(4, 3), (4, 5), (4, 2), (4, 7), (3, 4), (6, 6)]:
        values = classify(model, labelled(length, 4)(batch))
        found = gradients.layerwise(values, torch.ones_like(values)).gradients
        expected = one_by_one(values, 1, trained(model))
        torch.testing.assert_close({name: each.dense() for name, each in found.items()}, expected)
    assert len(probes) == 3


def test_a_batch_of_one_takes_the_layer_rules():
    model = MODELS["mlp"].model()
    values = classify(model, MODELS["mlp"].data(1))
    found = ExampleGradients(trained(model)).layerwise(values, torch.ones_like(values))
    assert found.rest == []
    dense = {name: each.dense() for name, each in found.gradients.items()}
    torch.testing.assert_close(dense, one_by_one(values, 1, trained(model)))


def test_one_window_says_nothing_about_several():
    layer = nn.Linear(4, 1).double()
    gradients = ExampleGradients(trained(layer))
    for windows, length in [(1, 2), (1, 3), (1, 4), (2, 4), (3, 4)]:
        values = layer(torch.randn(windows * 4 * length, 4).double()).view(windows, 4, length).tanh().sum((0, 2))
        torch.testing.assert_close(gradients(values)["weight"].dense(), one_by_one(values, 1, trained(layer))["weight"])


def test_gradients_outlive_the_weights_that_a_layer_took_as_input():
    model = Apply(lambda m, x: x @ (m.left @ m.right), left=raw(4, 2), right=raw(2, 3)).double()
    values = classify(model, MODELS["mlp"].data(1))
    found, expected = ExampleGradients(trained(model))(values), one_by_one(values, 1, trained(model))
    nn.init.zeros_(model.left)
    torch.testing.assert_close(found["right"].dense(), expected["right"])


@pytest.mark.parametrize("cut", ["split", "slice"])
def test_a_ragged_batch_is_not_taken_for_an_even_one(cut):
    layer = nn.Linear(4, 1).double()
    gradients = ExampleGradients(trained(layer))
    for lengths in [(2, 2), (3, 3), (4, 4), (1, 3), (2, 8)]:
        rows = layer(torch.randn(sum(lengths), 4).double())
        parts = rows.split(lengths) if cut == "split" else (rows[: lengths[0]], rows[lengths[0] :])
        values = torch.stack([part.tanh().sum() for part in parts])
        torch.testing.assert_close(gradients(values)["weight"].dense(), one_by_one(values, 1, trained(layer))["weight"])


def test_products_in_bands_agree_with_whole_gradients(monkeypatch):
    monkeypatch.setattr(factors, "_CACHED_ELEMENTS", 1)
    left, right, directions = (torch.randn(shape).double() for shape in ((5, 4, 37), (5, 4, 6), (3, 37, 6)))
    expected = torch.einsum("btm,btn,qmn->qb", left, right, directions)
    torch.testing.assert_close(factors.Outer(left, right, directions.shape[1:]).dot(directions), expected)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_each_order_of_contracting_factors_agrees_with_whole_gradients(rank, count):
    left, right, directions = (torch.randn(shape).double() for shape in ((4, rank, 5), (4, rank, 6), (count, 5, 6)))
    gradient, whole = factors.Outer(left, right, directions.shape[1:]), left.mT @ right
    torch.testing.assert_close(gradient.dot(directions), directions.flatten(1) @ whole.flatten(1).T)
    total = torch.ones_like(whole[1:3])
    gradient.add_to(total, slice(1, 3), 3.0)
    torch.testing.assert_close(total, 1 + 3 * whole[1:3])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.addmm(m.bias, x, m.weight, alpha=2),
        lambda m, x: torch.addmm(m.bias, x, m.weight, beta=2),
        lambda m, x: nn.functional.embedding(torch.tensor([0, 0, 1, 3, 0]), m.weight, scale_grad_by_freq=True) + m.bias,
    ],
)
def test_options_that_a_rule_does_not_cover_take_the_general_route(forward):
    model = Apply(forward, weight=raw(4, 3), bias=raw(3))
    values = model(torch.randn(5, 4)).sin()
    found = {name: each.dense() for name, each in ExampleGradients(trained(model))(values).items()}
    torch.testing.assert_close(found, one_by_one(values, 1, trained(model)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_a_function_without_a_second_derivative_is_not_scored_as_zero():
    model = Apply(lambda m, x: Cube.apply(m.layer(x)) + m.layer(x), layer=nn.Linear(4, 3)).double()
    products, data, direction = Products(), MODELS["mlp"].data(5), torch.randn(1, 3, 4).double()
    products(classify(model.layer, data), torch.ones(5).double(), [model.layer.weight], [direction])  # a sound graph
    values = classify(model, data)
    expected = one_by_one(values, 1, trained(model))["layer.weight"].flatten(1) @ direction.flatten()
    torch.testing.assert_close(
        products(values, torch.ones_like(values), [model.layer.weight], [direction])[0], expected
    )


LAYERS = {
    "plain": lambda: [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)],
    "bare": lambda: [nn.Conv2d(2, 4, 2, 2, bias=False, groups=2), nn.BatchNorm2d(4, affine=False)],
    "first": lambda: [nn.BatchNorm2d(2, track_running_stats=False), nn.ConvTranspose2d(2, 4, 2, 2, output_padding=1)],
    "frozen": lambda: [nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4).requires_grad_(False), nn.Conv2d(4, 4, 2, dilation=2)],
    "one axis": lambda: [nn.Flatten(2), nn.Conv1d(2, 4, 3), nn.InstanceNorm1d(4, affine=True)],
    "no axis": lambda: [nn.Flatten(), nn.Linear(32, 4), nn.BatchNorm1d(4)],
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("layers", LAYERS)
def test_stated_tangents_agree_with_one_backward_pass_for_each_example(layers, count, training, autocast):
    dtype = torch.float32 if autocast else torch.float64
    model, x = nn.Sequential(*LAYERS[layers](), nn.Tanh(), nn.Flatten()).to(dtype), torch.randn(6, 2, 4, 4, dtype=dtype)
    model(2 * x + 1)  # moves the running statistics
    with torch.autocast("cpu", enabled=autocast):
        values = model.train(training)(x)[:, :3].to(dtype).sum(1)
    directions = {name: torch.randn(count, *p.shape, dtype=dtype) for name, p in trained(model).items()}
    rows = one_by_one(values, 1, trained(model))
    expected = sum(each.flatten(1) @ rows[name].flatten(1).T for name, each in directions.items())
    inputs = list(trained(model).values())
    found = _by_double_backward(values, torch.ones_like(values), inputs, list(directions.values()), check=False)
    assert relative_error(found, expected) < (0.05 if autocast else 1e-10)


@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_each_library_of_matrix_products_agrees_with_float64(onednn, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN", onednn)
    a, b, total = torch.randn(300, 200), torch.randn(200, 100).T, torch.ones(300, 100)
    expected = a.double() @ b.double().T
    matmul.add_inner_products(total, a, b, -2.0)
    assert relative_error(matmul.inner_products(a, b), expected) < 1e-6
    assert relative_error(total, 1 - 2 * expected) < 1e-6
