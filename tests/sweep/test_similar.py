import pandas as pd
import pytest
import torch
from torch import nn, optim

import pathkernel as pk
from pathkernel.sweep import similar
from tests.kernels.naive import Lambda
from tests.kernels.test_path import METRICS, naive_gram, stops_of
from tests.models import MODELS, classify
from tests.training import OPTIMIZERS, Job


def cosines(gram):
    return gram / gram.diag().outer(gram.diag()).sqrt()


@pytest.mark.parametrize("memory", [None, 1000])
@pytest.mark.parametrize("name", METRICS)
def test_equals_naive_cosines(name, memory, tmp_path):
    job = Job(optimizer=OPTIMIZERS[name], epochs=2, examples=7)
    run, both = job.record(tmp_path / "run"), tuple(map(torch.cat, zip(job.queries, job.data, strict=True)))
    expected = cosines(naive_gram(stops_of(job, METRICS[name]), job.loss, both))
    torch.testing.assert_close(run.similar(job.queries, memory=memory).values, expected[:3, 3:])
    torch.testing.assert_close(run.similar(memory=memory).values, expected[3:, 3:])


@pytest.mark.parametrize("case", MODELS)
def test_a_training_example_is_most_like_itself(case, tmp_path):
    job = Job(case, epochs=1, examples=8)
    values = job.record(tmp_path / "run").similar(tuple(part[2:5] for part in job.data)).values
    torch.testing.assert_close(values[:, 2:5].diag(), torch.ones(3, dtype=torch.float64))


def test_finds_duplicates_and_conflicting_labels(tmp_path):
    job = Job(examples=30, batch=8, epochs=10)
    x, y = job.data
    y[:] = x[:, :3].argmax(1)
    x[20], y[20], x[21], y[21] = x[3], y[3], x[4], (y[4] + 1) % 3
    run = job.record(tmp_path / "run")
    nearest = run.similar().top(1).set_index(["query", "direction"])
    assert nearest.loc[(3, "for"), ["id", "score"]].tolist() == pytest.approx([20, 1])
    assert nearest.loc[(21, "against"), "id"] == 4
    assert run.similar(output=lambda model, batch: model(batch[0])[:, 0]).values[4, 21] == pytest.approx(1)


@pytest.mark.parametrize("among_training", [True, False])
def test_a_small_budget_gives_the_same_top_without_the_matrix(among_training, tmp_path, monkeypatch):
    job = Job(examples=24, batch=8, epochs=1)
    run, queries = job.record(tmp_path / "run"), None if among_training else job.data
    monkeypatch.setattr(similar, "_KEPT", 3)
    whole = run.similar(queries, steps=1)
    with monkeypatch.context() as without_matrix:
        without_matrix.delattr(similar, "allocate")
        small = run.similar(queries, steps=1, memory=10_000)
        pd.testing.assert_frame_equal(small.top(3), whole.top(3))
        assert repr(small) == repr(whole)
        assert small.report(tmp_path / "similar.html", top=3).stat().st_size
    pd.testing.assert_frame_equal(small.top(9), whole.top(9))
    pd.testing.assert_frame_equal(small.to_frame(), whole.to_frame())
    pd.testing.assert_frame_equal(small.by_group(job.data[1]), whole.by_group(job.data[1]))


def test_uses_first_views_across_batches_of_different_lengths(tmp_path):
    model = Lambda(lambda layer, x: layer(x).mean(1), nn.Linear(4, 3)).double()
    names = [["d", "a"], ["c", "a"], ["b", "e"]]
    batches = [(torch.randn(2, length, 4).double(), torch.randint(3, (2,)), ["text"] * 2) for length in (3, 3, 5)]
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with pk.record(tmp_path / "run", model, optimizer, classify) as rec:
        for batch, ids in zip(batches, names, strict=True):
            optimizer.zero_grad()
            rec.loss(batch, ids).mean().backward()
            optimizer.step()
    run = pk.load(tmp_path / "run", model, classify)
    kernel, found = run.path_kernel(), run.similar()
    gram = torch.tensor(
        [[kernel(run.example(a), run.example(b)).item() for a in run.ids] for b in run.ids], dtype=float
    )
    torch.testing.assert_close(found.values, cosines(gram))
    assert set(found.top()["query"]) == set("abcde")
    assert (found.top()["query"] != found.top()["id"]).all()


def test_an_example_without_a_gradient_is_like_no_other(tmp_path):
    job = Job()
    found = job.record(tmp_path / "run").similar(job.data, lambda model, batch: model(batch[0])[:, 0] * batch[1])
    assert (job.data[1] == 0).any()
    assert found.values.isfinite().all()
    assert not found.values[job.data[1] == 0].any()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda model, batch: model(batch[0])[:, 0].softmax(0), "that example alone"),
        (lambda model, batch: model(batch[0])[:, 0].detach(), "no gradient"),
        ("trace", "Give a function"),
    ],
)
def test_an_output_without_a_kernel_is_refused(output, message, tmp_path):
    job = Job()
    with pytest.raises(pk.PathKernelError, match=message):
        job.record(tmp_path / "run").similar(job.queries, output)
