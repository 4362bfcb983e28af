import pandas as pd
import pytest
import torch
from torch import nn, optim

import pathkernel as pk
from pathkernel.sweep.contributions import explain
from tests.loops import full_batch
from tests.models import MODELS, Apply, regress
from tests.training import OPTIMIZERS, Job, assert_adds_up, assert_same_state, penalty, relative_error


def assert_matches_the_definition(job, path, tolerance=2e-3, points=6):
    run = job.record(path)
    why = run.explain(job.queries)
    assert_same_state(job.trained, run.model())
    assert_same_state(job.trained, job.train())
    naive = job.naive(points=points)
    assert_adds_up(why)
    assert relative_error(why.contributions, naive.contributions) < tolerance
    scale = tolerance * float(naive.contributions.norm())
    torch.testing.assert_close(why.regularization, naive.regularization, atol=scale, rtol=tolerance)
    torch.testing.assert_close(why.unattributed, naive.unattributed)
    torch.testing.assert_close(why.prediction, naive.last)
    return run, naive


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_matches_the_definition(name, tmp_path):
    job = Job(optimizer=OPTIMIZERS[name])
    run, naive = assert_matches_the_definition(job, tmp_path)
    shares = run.weights([2, 7])
    for key, parameter in naive.model.named_parameters():
        torch.testing.assert_close(shares[key], naive.shares[parameter][[2, 7]].sum(0))


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
@pytest.mark.parametrize("case", MODELS)
def test_every_model_matches_a_sixteen_point_reference(case, optimizer, tmp_path):
    assert_matches_the_definition(Job(case, OPTIMIZERS[optimizer], epochs=2), tmp_path, 0.01, points=16)


def two_optimizers(parameters):
    first, *others = parameters
    groups = [{"params": others[:1], "lr": 0.1, "weight_decay": 0.0}, {"params": others[1:]}]
    return [OPTIMIZERS["adamw"]([first]), OPTIMIZERS["momentum"](groups)]


LOOPS = {
    "sum": {"reduce": torch.sum},
    "weighted": {"reduce": lambda losses: (losses * torch.linspace(-0.2, 1, len(losses))).sum()},
    "accumulation": {"accumulate": 2},
    "clipping": {"clip": 0.6},
    "regularizer": {"regularizer": penalty},
    "groups_and_two_optimizers": {"optimizer": two_optimizers},
    "all_at_once": {"case": "transformer", "accumulate": 2, "clip": 1.0, "regularizer": penalty},
}


@pytest.mark.parametrize("name", LOOPS)
def test_every_loop_matches_the_definition(name, tmp_path):
    run, _ = assert_matches_the_definition(Job(**LOOPS[name]), tmp_path, 0.005)
    assert run.steps == 9


@pytest.mark.parametrize("case", MODELS)
def test_parts_add_up_in_float32(case, tmp_path):
    job = Job(case, dtype=torch.float32, epochs=6)
    why = job.record(tmp_path).explain(job.queries)
    assert why.contributions.dtype == torch.float32
    assert_adds_up(why, 1e-5)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_decay_is_booked_as_single_precision_applies_it(options, tmp_path):
    model, x = nn.Linear(200, 1, bias=False), torch.ones(1, 200)
    nn.init.uniform_(model.weight, 0.5, 2)
    start = float(model(x).detach())
    optimizer = optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1.045e-3, **options)  # 17.5 steps of float32
    with pk.record(tmp_path, model, optimizer, lambda model, x: 0 * model(x)[:, 0]) as rec:
        for _ in range(100):
            optimizer.zero_grad()
            rec.loss(x, ids=[0]).sum().backward()
            optimizer.step()
    why = pk.load(tmp_path, model, lambda model, x: 0 * model(x)[:, 0]).explain((x,), value)
    assert float(why.regularization) == pytest.approx(float(model(x).detach()) - start, rel=0.01)


@pytest.mark.parametrize("case", MODELS)
def test_the_route_does_not_change_the_answer(case, tmp_path):
    job = Job(case, epochs=1)
    run = job.record(tmp_path)
    with run._asking(job.queries, None, 10**9) as queries:
        general = explain(run._replica, queries, run.subject, 10**9, fast=False)
    fast = run.explain(job.queries)
    torch.testing.assert_close(fast.contributions, general.contributions, rtol=1e-7, atol=1e-8)
    pd.testing.assert_frame_equal(fast.by_layer(), general.by_layer(), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("case", ["cnn_batch_norm", "transformer"])
def test_budgets_and_query_blocks_do_not_change_the_answer(case, tmp_path):
    job = Job(case, OPTIMIZERS["momentum"], epochs=12)
    run = job.record(tmp_path / "roomy")
    expected = run.explain(job.queries)
    tight = job.record(tmp_path / "tight", disk=1)
    assert (
        len(list((tmp_path / "tight").glob("checkpoint*"))) == 2 < len(list((tmp_path / "roomy").glob("checkpoint*")))
    )
    for why in (
        tight.explain(job.queries),
        tight.explain(job.queries, memory="150kB"),
        run.explain(job.queries, memory=1),
    ):
        torch.testing.assert_close(why.contributions, expected.contributions, rtol=1e-8, atol=1e-11)
        torch.testing.assert_close(why.unattributed, expected.unattributed)


def value(model, batch):
    return model(batch[0])[:, 0]


@pytest.mark.parametrize(
    "output", [lambda m, b: m(b[0]).squeeze(0).softmax(0)[2:], lambda m, b: next(m.parameters())[0, :1]]
)
def test_an_output_that_is_written_for_one_query(output, tmp_path):
    job = Job(optimizer=OPTIMIZERS["momentum"])
    job.queries = tuple(part[:1] for part in job.queries)
    why = job.record(tmp_path).explain(job.queries, output)
    assert relative_error(why.contributions, job.naive(output=output).contributions) < 2e-3


def test_a_large_counter_that_moves_is_unattributed(tmp_path):
    model = Apply(lambda m, x: m.layer(x) + m.count % 2, layer=nn.Linear(4, 1)).double()
    model.register_buffer("count", torch.tensor(2**60))
    model.register_buffer("other", torch.ones(1))
    data, optimizer = MODELS["regression"].data(5), optim.SGD(model.parameters(), lr=0.01)
    with pk.record(tmp_path, model, optimizer, regress) as rec:
        for _ in range(3):
            model.count += 1
            full_batch(rec, optimizer, data, 1)
    assert pk.load(tmp_path, model, regress).explain(data, value).unattributed.tolist() == pytest.approx([1] * 5)


def test_converged_ridge_regression_gives_the_representer_weights(tmp_path):
    (x, y), (queries, _), decay = MODELS["regression"].data(9), MODELS["regression"].data(3), 0.5
    model = nn.Linear(4, 1, bias=False).double()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=decay)
    with pk.record(tmp_path, model, optimizer, regress) as rec:
        for _ in range(400):
            optimizer.zero_grad()
            rec.loss((x, y), ids=range(9)).mean().backward()
            optimizer.step()
    why = pk.load(tmp_path, model, regress).explain((queries,), value)
    alpha = torch.linalg.solve(x @ x.T + 9 * decay / 2 * torch.eye(9), y)
    torch.testing.assert_close(why.contributions, queries @ x.T * alpha, rtol=1e-8, atol=1e-10)
    torch.testing.assert_close(why.regularization, -why.initial)


def test_the_kernel_machine_of_a_linear_model_is_the_textbook_one(tmp_path):
    (x, y), (queries, _) = MODELS["regression"].data(6), MODELS["regression"].data(3)
    x[4] = 0
    model, slopes = nn.Linear(4, 1, bias=False).double(), []
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    with pk.record(tmp_path, model, optimizer, regress) as rec:
        for _ in range(20):
            slopes.append(2 * (value(model, (x,)).detach() - y))
            optimizer.zero_grad()
            rec.loss((x, y), ids=range(6)).mean().backward()
            optimizer.step()
    machine = pk.load(tmp_path, model, regress).kernel_machine((queries,), output=value)
    torch.testing.assert_close(machine.kernel, 20 * 0.05 / 6 * queries @ x.T)
    expected = -torch.stack(slopes).mean(0).index_fill(0, torch.tensor(4), torch.nan)
    torch.testing.assert_close(machine.coefficients, expected.expand(3, 6), equal_nan=True)
    rebuilt = machine.bias + (machine.coefficients * machine.kernel).nansum(1)
    torch.testing.assert_close(rebuilt, value(model, (queries,)))


@pytest.mark.parametrize("case", ["cnn_batch_norm", "language_model"])
def test_the_kernel_machine_rebuilds_the_prediction(case, tmp_path):
    job = Job(case, regularizer=penalty)
    run = job.record(tmp_path)
    machine = run.kernel_machine(job.queries)
    rebuilt = machine.bias + (machine.coefficients * machine.kernel).sum(1)
    torch.testing.assert_close(rebuilt, run.explain(job.queries).prediction)


def test_token_scores_are_the_contributions_of_single_tokens(tmp_path):
    job = Job("language_model", OPTIMIZERS["sgd"], examples=4, epochs=1)
    why = job.record(tmp_path).explain(job.queries)
    scores = why.tokens([2, 0])
    torch.testing.assert_close(scores[0].sum(1), why.contributions[:, 0])
    # In one step of plain SGD, a token's share is its own gradient, and φ is the same for all of them.
    model, batch = job.initial, tuple(part[2:3] for part in job.data)
    end, tokens = job.trained.state_dict(), job.loss(job.initial, batch)[0]
    for token, loss in enumerate(tokens):
        share = torch.autograd.grad(-0.05 / 20 * loss, list(model.parameters()), retain_graph=True)
        middle = {name: (p + end[name]) / 2 for name, p in model.named_parameters()}
        moved = {name: p + 1e-4 * each for (name, p), each in zip(middle.items(), share, strict=True)}
        after, before = (
            -job.loss(lambda x, at=at: torch.func.functional_call(model, at, x), job.queries).sum(1)
            for at in (moved, middle)
        )
        torch.testing.assert_close(scores[2][:, token], (after - before) / 1e-4, rtol=0.02, atol=2e-4)
