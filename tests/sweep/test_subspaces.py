"""Adjoints that are held as coordinates give what whole ones give."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import pathkernel as pk
from pathkernel.sweep.contributions import ContributionSweep
from pathkernel.sweep.quadrature import Quadrature
from pathkernel.sweep.shares import Question
from pathkernel.sweep.subspaces import parameters_with_subspaces
from tests.models import MODELS, Apply, Case, labelled, tokens
from tests.training import OPTIMIZERS, Job, assert_adds_up, penalty, relative_error


def table():
    return Apply(lambda m, x: m.head(m.table(x).tanh().mean(1)), table=nn.Embedding(7, 4, 0), head=nn.Linear(4, 3))


def first_layer():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def probe():
    return nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 3))


def before_batch_norm():
    return nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


def after_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3))


CASES = {
    "table": Case(table, tokens),
    **{make.__name__: Case(make, labelled(4)) for make in (first_layer, probe, before_batch_norm, after_batch_norm)},
}


@pytest.fixture(autouse=True)
def cases(monkeypatch):
    for name, case in CASES.items():
        monkeypatch.setitem(MODELS, name, case)


def assert_same_as_whole(job, path, expected):
    """Sixteen points on every step leave nothing to close in a smooth model, so only the storage differs."""
    run = job.record(path)
    with run._asking(job.queries, None, 10**9) as queries:
        assert parameters_with_subspaces(run._replica, queries) == expected
        question = Question.of(run._replica, queries, 10**9)
        sweep = partial(ContributionSweep, quadrature=Quadrature(0, (16,)))
        confined, whole = question.answer("", sweep), replace(question, in_subspaces=()).answer("", sweep)
    torch.testing.assert_close(confined, whole, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_rows_of_a_table_serve_under_every_optimizer(optimizer, tmp_path):
    assert_same_as_whole(Job("table", OPTIMIZERS[optimizer], epochs=2), tmp_path, ["table.weight"])


@pytest.mark.parametrize(
    ("case", "optimizer", "expected"),
    [
        ("first_layer", "sgd", ["0.weight"]),
        ("first_layer", "nesterov", ["0.weight"]),
        ("first_layer", "adamw", []),
        ("probe", "momentum", ["2.weight"]),
        ("before_batch_norm", "momentum", ["0.weight"]),
        ("after_batch_norm", "momentum", []),
    ],
)
def test_a_layer_is_confined_where_its_input_is_fixed_and_its_rate_is_one_number(case, optimizer, expected, tmp_path):
    job = Job(case, OPTIMIZERS[optimizer], epochs=2, clip=0.5, regularizer=penalty)
    assert_same_as_whole(job, tmp_path, expected)


def test_more_queries_than_examples_in_a_batch(tmp_path):
    assert_same_as_whole(Job("table", batch=2, epochs=1), tmp_path, ["table.weight"])


@pytest.mark.parametrize("memory", [None, 1])
def test_rows_that_change_only_midway_are_followed(memory, tmp_path):
    def forward(m, x):
        return m.table((x + (m.clock % 4 == 2)) % 7).sum(1).tanh()[:, 0]

    def loss(model, batch):
        return (model(batch[0]) - batch[1]) ** 2

    model, (x, y) = Apply(forward, table=nn.Embedding(7, 2)).double(), tokens(6)
    model.register_buffer("clock", torch.tensor(0))
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=1e-3), torch.zeros(3, 6, dtype=torch.float64)
    with pk.record(tmp_path, model, optimizer, loss) as rec:
        for step in range(4):
            model.clock.fill_(step + 1)
            rows = torch.stack(
                [torch.autograd.grad(each, model.table.weight, retain_graph=True)[0] for each in loss(model, (x, y))]
            )
            expected += 1e-3 * (rows.flatten(1) @ rows.flatten(1).T)[:3]
            optimizer.zero_grad()
            rec.loss((x, y), ids=range(6)).sum().backward()
            optimizer.step()
    run = pk.load(tmp_path, model, loss)
    with run._asking((x[:3], y[:3]), None, 10**9) as queries:
        assert parameters_with_subspaces(run._replica, queries) == ["table.weight"]
    why = run.explain((x[:3], y[:3]), memory=memory)
    assert relative_error(why.contributions, expected) < 0.03
    assert why.closed.max() < 0.01
    assert_adds_up(why)
