"""The probe must find every coupling of examples, and must not remember what the next batch could change."""

import itertools

import pytest
import torch
from torch import nn

from pathkernel.gradients import ExampleGradients, ownership
from tests.gradients.test_routes import one_by_one, trained
from tests.models import MODELS


@pytest.mark.parametrize("codes", [ownership._CODES, ownership._HALF_CODES])
@pytest.mark.parametrize("batch", [2, 3, 14, 15, 129, 200, 3000])
def test_any_two_examples_are_scaled_differently_in_some_pass(batch, codes):
    scales = torch.stack(list(ownership._scales(batch, codes)), 1)
    assert len(scales.unique(dim=0)) == batch
    assert torch.equal(scales.abs().log2(), scales.abs().log2().round())


@pytest.mark.parametrize("batch", [2, 3, 7, 32, 300])
def test_any_example_is_marked_without_any_other_in_some_pass(batch):
    sets = ownership._separating_sets(batch).float()
    assert torch.equal(sets.T @ (1 - sets) > 0, ~torch.eye(batch, dtype=torch.bool))


@pytest.mark.parametrize(
    ("dtype", "batch"), [(torch.float32, 140), (torch.bfloat16, 32), (torch.float16, 32), (torch.float64, 32)]
)
def test_one_row_that_borrows_from_any_other_is_found(dtype, batch):
    layer, x = nn.Linear(2, 2).to(dtype), torch.randn(batch, 2).to(dtype)
    for other in range(batch):
        hidden = layer(x)
        values = hidden.index_add(0, torch.tensor([other]), hidden[:1]).sum(1)
        rest = ExampleGradients(trained(layer)).layerwise(values, torch.ones_like(values)).rest
        assert rest == (["bias", "weight"] if other else [])


@pytest.mark.parametrize("size", [1e-5, 1e4])
def test_float16_gradients_at_the_ends_of_its_range_are_not_taken_for_coupled(size):
    model = MODELS["mlp"].make().half()
    values = model(torch.randn(40, 4).half())[:, 0]
    assert ExampleGradients(trained(model)).layerwise(values, torch.full_like(values, size)).rest == []


class Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, order):
        ctx.order = order
        return x[order]

    @staticmethod
    def backward(ctx, gradient):
        return gradient[ctx.order.argsort()], None


def order(shift):
    return torch.arange(6).roll(shift)


def one_row_borrows(h, on):
    return torch.cat([h[:4], h[4:5] + on * h[1:2], h[5:]])


# Each has the same graph whether it is switched off or on.
SWITCHED = {
    "gate": lambda h, on: h + on * h.mean(0),
    "gated batch norm": lambda h, on: h + on * nn.functional.batch_norm(h, None, None, training=True),
    "gate on one row": one_row_borrows,
    "mixing matrix": lambda h, on: (torch.eye(6) + on * torch.rand(6, 6)).double() @ h,
    "sparse matrix": lambda h, on: torch.eye(6).double()[order(on)].to_sparse() @ h,
    "mask": lambda h, on: h.where(torch.tensor(not on), h.flip(0)),
    "dead unit": lambda h, on: h + (h.mean(0) + 100 * on - 50).relu(),
    "attention": lambda h, on: (h @ h.T).masked_fill((torch.eye(6) + on) == 0, -torch.inf).softmax(1) @ h,
    "time-first index": lambda h, on: h.T[:, order(on)].T,
    "time-first selection": lambda h, on: h.T.index_select(1, order(on)).T,
    "negative axis": lambda h, on: h.index_select(-2, order(on)),
    "chosen row": lambda h, on: torch.stack([h[on], *h[1:]]),
    "custom function": lambda h, on: Reorder.apply(h, order(on)),
}


@pytest.mark.parametrize("name", SWITCHED)
def test_a_coupling_that_begins_in_a_later_batch_is_found(name):
    layer = nn.Linear(4, 3).double()
    gradients = ExampleGradients(trained(layer))
    for on in 0, 0, 0, 1:
        values = SWITCHED[name](layer(torch.randn(6, 4).double()), on).sin().sum(1)
        torch.testing.assert_close(gradients(values)["weight"].dense(), one_by_one(values, 1, trained(layer))["weight"])


def test_a_batch_without_gradients_says_nothing_about_who_owns_a_row():
    layer = nn.Linear(4, 1).double()
    gradients = ExampleGradients(trained(layer))
    for length, weight in (2, 1), (2, 1), (4, 0), (4, 1):
        values = layer(torch.randn(length, 3, 4).double()).tanh().sum((0, 2))
        found = gradients(values, torch.full_like(values, weight))["weight"].dense()
        torch.testing.assert_close(found, one_by_one(values, weight, trained(layer))["weight"])


@pytest.mark.parametrize("name", ["mlp", "cnn_batch_norm", "grouped", "lstm", "transformer", "language_model"])
def test_a_graph_that_cannot_change_is_probed_once(name, monkeypatch):
    probes, probe = itertools.count(), ownership._probe
    monkeypatch.setattr(ownership, "_probe", lambda *given: (next(probes), probe(*given))[1])
    case = MODELS[name]
    model = case.model()
    gradients = ExampleGradients(trained(model))
    for _ in range(3):
        gradients(case.loss(model, case.data(6)))
    assert next(probes) == 1
