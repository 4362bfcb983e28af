"""What an index answers, against real retraining and against its other answers."""

import copy
import pickle

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.gradients import Dense
from pathkernel.indexing.basis import Basis
from tests.indexing.jobs import (
    correlation,
    digits,
    flat,
    gradients_by_example,
    perceptron,
    relative_error,
    rows,
    train,
    trained_on_digits,
)
from tests.models import Apply, classify


def test_effects_forecast_real_retraining(job, index):
    def retrain(kept, seed):
        torch.manual_seed(seed)
        return train(perceptron(), rows(job.data, kept))

    check = index.effects(rows(job.test, slice(2))).verify(k=8, train=retrain, seeds=2, random=1)
    assert check.correlation > 0.8
    assert 0.3 < check.slope < 5


def test_verify_asks_for_a_way_to_train(job, index):
    with pytest.raises(pk.PathKernelError, match="train=fn"):
        index.effects(job.test).verify()


def test_queries_may_come_in_any_form(job, index):
    queries = rows(job.test, slice(20))
    expected, dataset = index.effects(queries).values, TensorDataset(*queries)
    for given in (dataset, DataLoader(dataset, 7), iter(DataLoader(dataset, 1))):
        assert relative_error(index.effects(given).values, expected) < 1e-4
    with torch.inference_mode(), torch.autocast("cpu"):
        assert relative_error(index.effects(queries).values, expected) < 1e-4
    by_hand = index.effects(queries, lambda model, batch: -classify(model, batch)).values
    assert relative_error(by_hand, expected) < 1e-4


def test_top_is_that_of_the_whole_matrix_for_any_number_of_queries(job, index):
    many = rows(job.test, torch.arange(1100) % 200)
    expected = index.effects(many).top(3)
    pd.testing.assert_frame_equal(index.top(many, 3), expected)
    pd.testing.assert_frame_equal(index.top(iter(DataLoader(TensorDataset(*many), 300)), 3), expected, rtol=1e-3)
    few = rows(job.test, slice(2))
    pd.testing.assert_frame_equal(index.top(few, 1000), index.effects(few).top(1000))


def test_valuation_is_the_mean_of_the_effects(job, index):
    found = index.valuation(DataLoader(TensorDataset(*job.test), 64, shuffle=True))
    assert relative_error(found.values, index.effects(job.test).values.mean(0, keepdim=True)) < 1e-4


def test_a_candidate_that_copies_a_training_example_has_its_value(job, index):
    found = index.candidates(DataLoader(TensorDataset(*rows(job.data, slice(70))), 16, shuffle=True), job.test)
    expected = index.valuation(job.test, lambda model, batch: (-classify(model, batch)).exp())
    assert relative_error(found.values, expected.values[:, :70]) < 2e-3
    with pytest.raises(pk.PathKernelError, match="train with the best"):
        found.verify()


def test_candidates_with_wrong_labels_score_lower(job, index):
    x, y = rows(digits(600)[0], slice(300, None))
    wrong = torch.arange(300) < 100
    values = index.candidates((x, torch.where(wrong, (y + 1 + torch.arange(300) % 9) % 10, y)), job.test).values[0]
    assert wrong[values.topk(50, largest=False).indices].float().mean() > 0.7


def test_a_model_that_is_too_sure_is_offered_fewer_wrong_labels_than_by_chance(tmp_path):
    (x, y), test = digits(700)
    model = train(perceptron(16), (x[:60], y[:60]), epochs=40, rate=0.05)
    wrong = torch.arange(640) < 256
    pool = x[60:], torch.where(wrong, (y[60:] + 1 + torch.arange(640) % 9) % 10, y[60:])
    index = pk.build_index(tmp_path, model, classify, (x[:60], y[:60]))
    found = [index.candidates(pool, test, output) for output in (None, lambda model, batch: -classify(model, batch))]
    by_default, by_loss = (wrong[each.values[0].topk(64).indices].float().mean() for each in found)
    assert by_default < min(wrong.float().mean(), by_loss)


def test_the_audit_finds_wrong_labels_from_final_weights(tmp_path):
    x, y = digits(500)[0]
    wrong = torch.arange(500) < 40
    data = x, torch.where(wrong, (y + 1 + torch.arange(500) % 9) % 10, y)
    flagged = torch.tensor(pk.build_index(tmp_path, train(perceptron(16), data), classify, data).audit().flagged.values)
    assert (flagged & wrong).sum() >= 30
    assert (flagged & ~wrong).sum() <= 10


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Too many weights for an exact sketch."""
    job = trained_on_digits(100, width=96)
    folder = tmp_path_factory.mktemp("wide")
    return job, pk.build_index(folder, job.model, classify, job.data, checkpoints=job.checkpoints[:1])


def test_the_nearest_examples_have_their_exact_cosines_and_the_others_close_ones(wide):
    job, index = wide
    basis = Basis.restore(load_file(index.path / "basis.safetensors"), torch.device("cpu"))
    model = copy.deepcopy(job.model)
    model.load_state_dict(job.checkpoints[0])

    def directions(batch):
        gradients = {name: Dense(each) for name, each in gradients_by_example(model, classify, batch).items()}
        return F.normalize(flat({name: each.dense() for name, each in basis.whitened(gradients).items()}))

    queries = rows(job.test, slice(5))
    found, expected = index.similar(queries).values, directions(queries) @ directions(job.data).T
    nearest = expected.topk(3).indices
    torch.testing.assert_close(found.gather(1, nearest), expected.gather(1, nearest), atol=1e-4, rtol=0)
    assert 1e-4 < (found - expected).std() < 0.03


def test_a_copy_has_the_cosine_one(job, index, wide):
    for data, each in ((job.data, index), (wide[0].data, wide[1])):
        values, ids = each.similar(rows(data, [5, 70])).values.max(1)
        assert ids.tolist() == [5, 70]
        torch.testing.assert_close(values, torch.ones(2), atol=1e-3, rtol=0)
        assert each.similar(rows(data, [5]), classify).values[0, 5] < -0.9


def test_training_examples_are_compared_with_each_other_within_any_budget(job, index):
    whole = index.similar()
    assert relative_error(whole.values, index.similar(job.data).values) < 0.03
    small = pk.load_index(index.path, job.model, classify, memory="100kB").similar()
    assert small.cosines is None
    pd.testing.assert_frame_equal(small.top(2), whole.top(2), rtol=1e-4)


def test_results_can_be_reported_saved_and_pickled(job, index, tmp_path):
    queries = rows(job.test, slice(2))
    results = index.effects(queries), index.similar(queries), index.valuation(job.test)
    for result in (*results, index.candidates(queries, job.test)):
        assert "<html" in result.report(tmp_path / "page.html").read_text(encoding="utf-8")
        for again in (pk.load_result(result.save(tmp_path / "result")), pickle.loads(pickle.dumps(result))):
            assert type(again) is type(result)
            pd.testing.assert_frame_equal(again.top(), result.top())
    pk.load_result(results[0].save(tmp_path / "result"), source=index).report(tmp_path / "page.html")
    assert "3 checkpoints and the final weights" in repr(index) and index.reason in repr(results[0])  # noqa: PT018


def test_a_loss_that_samples_finds_a_copy_wherever_it_stands_in_the_batch(tmp_path):
    def elbo(model, batch):
        mean, log_variance = model.encoder(batch[0]).chunk(2, 1)
        made = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return (made - batch[0]).square().sum(1) + (mean.square() + log_variance.exp() - log_variance).sum(1) / 2

    data, checkpoints = (torch.randn(24, 6),), []
    model = Apply(None, encoder=nn.Linear(6, 4), decoder=nn.Linear(2, 6))
    train(model, data, elbo, epochs=2, checkpoints=checkpoints)
    state = torch.get_rng_state()
    pk.build_index(tmp_path, model, elbo, data, checkpoints=checkpoints)
    index = pk.load_index(tmp_path, model, elbo)
    values, ids = index.similar(rows(data, [9, 2, 17])).values.max(1)
    assert ids.tolist() == [9, 2, 17]
    assert values.min() > 0.999
    alone = index.effects(rows(data, [2])).values
    assert correlation(alone, index.effects(rows(data, [9, 2])).values[1]) > 0.9999
    assert torch.get_rng_state().equal(state)


BAD_QUERIES = {
    "There is no query": lambda test: (rows(test, slice(0)), None),
    "with their labels": lambda test: ((test[0],), None),
    "query 3 is NaN": lambda test: ((test[0].index_fill(0, torch.tensor(3), torch.nan), test[1]), None),
    "shuffle=False": lambda test: (DataLoader(TensorDataset(*test), 8, shuffle=True), None),
    "one number for each query": lambda test: (test, lambda model, batch: model(batch[0])),
    "one row for each example": lambda test: (test, lambda model, batch: model(batch[0]).sum()),
    "has no gradient": lambda test: (test, lambda model, batch: model(batch[0]).argmax(1).float()),
    "that it is given": lambda test: (test, lambda _, batch: perceptron()(batch[0])[:, 0]),
    "is not a function": lambda test: (test, 3),
}


@pytest.mark.parametrize("message", BAD_QUERIES)
def test_bad_queries_are_refused_and_leave_the_index_as_it_was(job, index, message):
    before = index.effects(job.test).values
    queries, output = BAD_QUERIES[message](job.test)
    for ask in (index.effects, index.similar):
        with pytest.raises(pk.PathKernelError, match=message):
            ask(queries, output)
    assert index.effects(job.test).values.equal(before)
