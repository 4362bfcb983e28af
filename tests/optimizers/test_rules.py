"""The rules that tests/reference.py has no branch for, each against its own definition."""

import copy

import pytest
import torch
from torch import nn, optim

import pathkernel as pk
from pathkernel.optimizers import rule_for
from tests.loops import full_batch
from tests.models import MODELS, Apply, Case, labelled, tokens
from tests.sweep.test_effects import assert_matches_finite_differences
from tests.training import Job, assert_adds_up, assert_same_state, relative_error

needs_muon = pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this torch has no Muon")


def matrices():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))


def sparse_table():
    return Apply(lambda m, x: m.table(x).tanh().sum(1), table=nn.Embedding(20, 3, sparse=True))


@pytest.fixture(autouse=True)
def cases(monkeypatch):
    monkeypatch.setitem(MODELS, "matrices", Case(matrices, labelled(4)))
    monkeypatch.setitem(MODELS, "sparse", Case(sparse_table, lambda n: (torch.randint(20, (n, 2)), tokens(n)[1])))


def example_gradients(job, model):
    losses = job.loss(model, job.data) / job.examples
    rows = [torch.autograd.grad(each, list(model.parameters()), retain_graph=True) for each in losses]
    return [torch.stack([gradient.to_dense() for gradient in column]) for column in zip(*rows, strict=True)]


def one_step(job, path):
    model, (optimizer,) = job.start()
    with pk.record(path, model, optimizer, job.loss) as rec:
        full_batch(rec, optimizer, job.data, 1)
    return job.load(path)


@needs_muon
def test_muon_multiplies_every_examples_gradient_by_the_matrix_that_orthogonalises_their_sum(tmp_path):
    job = Job("matrices", lambda p: optim.Muon(p, lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"))
    shares = one_step(job, tmp_path).weights([2, 5])
    for (name, found), gradients in zip(shares.items(), example_gradients(job, job.initial), strict=True):
        u, singular, vh = torch.linalg.svd(gradients.sum(0), full_matrices=False)
        values = singular / singular.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        gains, own = values / singular, gradients[[2, 5]].sum(0)
        expected = own @ (vh.T * gains) @ vh if name == "0.weight" else (u * gains) @ u.T @ own
        assert relative_error(found, -0.01 * 0.2 * 6**0.5 * expected) < 1e-6


@needs_muon
@pytest.mark.parametrize("nesterov", [True, False])
def test_muons_contributions_are_its_shares_and_only_its_rounding_is_unattributed(nesterov, tmp_path):
    job = Job("matrices", lambda p: optim.Muon(p, lr=0.01, nesterov=nesterov))
    run = job.record(tmp_path)
    assert_same_state(job.trained, job.train())
    why = run.explain(job.queries, lambda model, batch: batch[0] @ model[0].weight[1])  # linear in the weights
    assert_adds_up(why)
    torch.testing.assert_close(why.contributions[:, 4], job.queries[0] @ run.weights([4])["0.weight"][1])
    assert 0 < why.unattributed.abs().max() < 0.02 * why.contributions.abs().sum(1).min()


@needs_muon
def test_muons_effects_are_the_derivative_of_its_iteration(tmp_path, monkeypatch):
    # Rounding to bfloat16 would swamp finite differences. Releases of torch ask for it in two ways.
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    assert_matches_finite_differences(Job("matrices", lambda p: optim.Muon(p, lr=0.01), epochs=2), tmp_path)


def test_sparse_adam_leaves_unlisted_rows_alone_and_has_exact_effects(tmp_path):
    job = Job("sparse", lambda p: optim.SparseAdam(p, lr=0.05, eps=1e-5))
    assert_matches_finite_differences(job, tmp_path)
    run = job.load(tmp_path)
    assert_adds_up(run.explain(job.queries))
    moved = run.model().table.weight - job.initial.table.weight
    torch.testing.assert_close(run.weights(run.ids)["table.weight"], moved)
    why = run.explain(job.queries, lambda model, batch: model.table(batch[0][:, 0])[:, 0])
    torch.testing.assert_close(why.contributions[:, 3], run.weights([3])["table.weight"][job.queries[0][:, 0], 0])


def test_rprops_step_is_shared_in_proportion_to_the_gradients_and_has_no_effects(tmp_path):
    job = Job("matrices", lambda p: optim.Rprop(p, lr=0.01))
    gradients = example_gradients(job, job.initial)[0]
    share = one_step(job, tmp_path / "one").weights([2])["0.weight"]
    torch.testing.assert_close(share, -0.01 * gradients[2] / gradients.sum(0).abs())
    run = job.record(tmp_path / "all")
    assert_adds_up(run.explain(job.queries))
    with pytest.raises(pk.PathKernelError, match="sign alone"):
        run.effects(job.queries)


def test_a_subclass_has_its_bases_rule_unless_it_steps_in_its_own_way(tmp_path):
    class Named(optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.01, weight_decay=0.3)

    class Doubled(optim.SGD):
        def step(self):
            super().step()
            super().step()

    stock = Job()
    named = copy.copy(stock)
    named.optimizer = Named
    found, expected = (job.record(tmp_path / str(n)).explain(stock.queries) for n, job in enumerate((named, stock)))
    assert torch.equal(found.contributions, expected.contributions)
    with pytest.raises(pk.PathKernelError, match=r"Doubled.*register_optimizer"):
        rule_for(Doubled)
