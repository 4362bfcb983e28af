"""A private name of torch that goes, or changes its meaning, must lead to the general route."""

import pytest
import torch
from torch import nn

from pathkernel.core import torch_private
from pathkernel.gradients import ExampleGradients, Products, checks, layers, matmul, signatures, tangents
from pathkernel.gradients.graph import cancelled_biases
from tests.gradients.test_routes import one_by_one, trained
from tests.models import Apply, raw

CPU = torch.device("cpu")
SAVED = "alpha beta mat1 self other input weight stride padding dilation transposed output_padding groups indices"
SAVED += " padding_idx scale_grad_by_freq result1 result2 training running_mean running_var eps dim"
NAMES = [
    *(f"_saved_{name}" for name in SAVED.split()),
    *("variable", "_input_metadata"),
    *("convolution", "convolution_backward", "native_batch_norm", "native_batch_norm_backward"),
]


def forget_checks():
    for check in checks.layer_rule_holds, checks.tangent_rule_holds, signatures._signatures_hold, matmul._onednn_agrees:
        check.cache_clear()


@pytest.fixture
def change(monkeypatch):
    """`change(name, how)` passes what torch has under that name through `how`, and lists the reads of it."""
    find, reads = torch_private._find, []

    def install(name, how):
        def changed(owner, path):
            if path != name:
                return find(owner, path)
            reads.append(path)
            return how(find(owner, path))

        monkeypatch.setattr(torch_private, "_find", changed)
        forget_checks()
        return reads

    yield install
    forget_checks()


def missing(_):
    raise AttributeError


def with_every_rule():
    def forward(m, x):
        hidden = m.norms(m.convolutions(x)).flatten(1) + m.table(torch.arange(len(x)) % 3)
        hidden = m.head(hidden.tanh() * m.gain - m.shift) @ m.matrix + m.offset.expand(len(x), 3)
        return hidden[:, 1:].sin() @ m.vector

    return Apply(
        forward,
        convolutions=nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 4, 2, groups=2)),
        norms=nn.Sequential(nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.LayerNorm((2, 2))),
        table=nn.Embedding(3, 16, padding_idx=1),
        head=nn.Linear(16, 3),
        **{"gain": raw(16), "shift": raw(16), "matrix": raw(3, 3), "offset": raw(3), "vector": raw(2)},
    ).double()


def assert_right_answers():
    """In eval mode first, so that a remembered probe would hide BatchNorm's coupling."""
    model = with_every_rule()
    parameters = trained(model)
    gradients = ExampleGradients(parameters)
    for training in False, False, True:
        values = model.train(training)(torch.randn(4, 2, 4, 4).double())
        expected = one_by_one(values, 1, parameters)
        torch.testing.assert_close({name: each.dense() for name, each in gradients(values).items()}, expected)
    directions = [torch.randn_like(each)[None] for each in parameters.values()]
    scores = sum(u.flatten(1) @ rows.flatten(1).T for u, rows in zip(directions, expected.values(), strict=True))
    torch.testing.assert_close(Products()(values, torch.ones_like(values), [*parameters.values()], directions), scores)
    assert cancelled_biases(values) == set()


def test_every_rule_passes_its_check_on_this_torch():
    for rules, holds in (layers.RULES, checks.layer_rule_holds), (tangents.RULES, checks.tangent_rule_holds):
        assert [name for name, rule in rules.items() if not holds(name, rule, CPU)] == ["cudnn_batch_norm"]
    assert signatures._signatures_hold()
    assert matmul._onednn_agrees() == torch.backends.mkldnn.is_available()
    model = with_every_rule().eval()
    values = model(torch.randn(4, 2, 4, 4).double())
    assert ExampleGradients(trained(model)).layerwise(values, torch.ones_like(values)).rest == []


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_name_changes_no_answer(name, change):
    reads = change(name, missing)
    assert_right_answers()
    assert reads


@pytest.mark.parametrize("name", ["mat1", "self", "other", "input", "weight", "result1", "result2", "eps", "alpha"])
def test_a_saved_value_that_changes_its_meaning_changes_no_answer(name, change):
    change(f"_saved_{name}", lambda value: None if value is None else 2 * value)
    assert_right_answers()


@pytest.mark.parametrize("part", ["", "Accumulate", "BatchNorm", "TBack", "Index"])
def test_renamed_nodes_change_no_answer(part, change):
    change("name", lambda name: lambda: f"Other{name()[::-1]}" if part in name() else name())
    assert_right_answers()
    layer = nn.Linear(4, 1).double()
    gradients = ExampleGradients(trained(layer))
    for order in [0, 1, 2], [0, 1, 2], [2, 0, 1]:
        values = layer(torch.randn(3, 4).double())[order].sin()
        torch.testing.assert_close(gradients(values)["weight"].dense(), one_by_one(values, 1, trained(layer))["weight"])


@pytest.mark.parametrize("how", [missing, lambda kernel: lambda *given: -kernel(*given)])
def test_matrix_products_do_without_onednn(how, change, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN", True)
    reads = change("_linear_pointwise", how)
    a, b = torch.randn(300, 200), torch.randn(100, 200)
    assert torch.equal(matmul.inner_products(a, b), a @ b.T)
    assert reads


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_check_ignores_the_callers_modes_and_draws_no_random_number(mode):
    forget_checks()
    before = torch.get_rng_state()
    with mode():
        assert checks.layer_rule_holds("convolution", layers.RULES["convolution"], CPU)
        assert checks.tangent_rule_holds("convolution", tangents.RULES["convolution"], CPU)
        assert signatures._signatures_hold()
    assert torch.equal(torch.get_rng_state(), before)


def test_tensors_that_are_no_leaves_get_their_gradients():
    weight, x = raw(3).clone(), torch.randn(4, 3)
    torch.testing.assert_close(ExampleGradients({"weight": weight})(x @ weight)["weight"].dense(), x)


def test_a_linear_layer_may_take_sparse_inputs():
    layer, x = nn.Linear(3, 1), torch.eye(3)[[0, 2, 2, 1]]
    torch.testing.assert_close(ExampleGradients(trained(layer))(layer(x.to_sparse()))["weight"].dense()[:, 0], x)
