"""Arguments that could be misread mean what their owner means, or are refused."""

from functools import partial

import pandas as pd
import pytest
import torch
from torch import optim
from torch.utils.data import DataLoader, TensorDataset, random_split

import pathkernel as pk
from tests.loops import fresh
from tests.models import classify
from tests.training import OPTIMIZERS, Job, assert_same_state


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    torch.manual_seed(0)
    job = Job(optimizer=OPTIMIZERS["momentum"], epochs=1)
    run = job.record(tmp_path_factory.mktemp("run"))
    return job, run, run.effects(job.queries)


def test_rows_of_a_results_table_stand_for_their_examples(asked):
    job, run, effects = asked
    frame, worst = effects.to_frame(), effects.values[0].argsort()[:3]
    expected = job.train(torch.ones(11).double().index_fill(0, worst, 0))
    listed = pd.DataFrame({"id": worst.tolist(), "score": 1.0})
    chosen = frame[0] <= frame[0].nsmallest(3).max()
    for drop in (frame.nsmallest(3, 0), frame[0].nsmallest(3), frame.nsmallest(3, 0).index, chosen, listed, listed.id):
        assert_same_state(run.retrain(drop=drop), expected)


@pytest.mark.parametrize(
    "drop",
    [
        [0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0],
        torch.arange(11) % 3,
        torch.arange(11) > 8,
        (torch.arange(11) > 8).float(),
        {3: False, 4: True},
        torch.arange(11.0).topk(3),
        pd.DataFrame({0: [3, 4]}),
        pd.DataFrame({"score": 1.0}, index=pd.RangeIndex(11, name="id")),
        pd.Series([2, 2], index=pd.Index([3, 4], name="id")),
    ],
    ids=["mask", "labels", "booleans", "floats", "mapping", "topk", "frame", "whole table", "labels by id"],
)
def test_what_is_not_clearly_ids_is_refused(drop, asked):
    for question in (asked[1].retrain, asked[1].weights):
        with pytest.raises(pk.PathKernelError, match=r"ids|\.index"):
            question(drop)


def test_reweighting_is_plain_training_with_those_weights(asked):
    job, run, _ = asked
    weights = torch.ones(11).double()
    weights[[1, 4, 6]] = torch.tensor([0, 2, 0.5]).double()
    assert_same_state(run.retrain([1], reweight={4: 2, 6: 0.5}), job.train(weights))
    for options, message in (
        ({4: torch.nan}, "NaN"),
        ([4], "mapping"),
        ({1: 2}, "both"),
        ({99: 2}, "99"),
        ({4: "a"}, "number"),
    ):
        with pytest.raises(pk.PathKernelError, match=message):
            run.retrain([1], reweight=options)


def test_tensors_are_grouped_by_value(asked):
    job, _, effects = asked
    labels = job.data[1]
    expected = effects.by_group(labels.tolist())
    for groups in (list(labels), labels.__getitem__, dict(enumerate(labels)), labels[:, None]):
        pd.testing.assert_frame_equal(effects.by_group(groups), expected)


def test_the_groups_of_a_whole_dataset_are_refused_for_a_run_on_a_part(tmp_path):
    model, optimizer, (x, y) = fresh(optimizer=lambda p: optim.SGD(p, lr=0.1))
    part, _ = random_split(TensorDataset(x, y), [7, 3])
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        for batch in rec.batches(DataLoader(part, 3, drop_last=True)):
            optimizer.zero_grad()
            rec.loss(batch).mean().backward()
            optimizer.step()
    why = pk.load(tmp_path, model, classify).explain((x[:1], y[:1]))
    pd.testing.assert_frame_equal(why.by_group(y[part.indices]), why.by_group(y[part.indices][:6]))
    for groups in (y, pd.Series(y), dict(enumerate(y))):
        with pytest.raises(pk.PathKernelError, match="dataset of 7"):
            why.by_group(groups)


def logit(model, batch, column):
    return model(batch[0])[:, column]


def test_only_answers_to_one_question_are_averaged(asked, tmp_path):
    job, run, effects = asked
    other_queries = run.effects(tuple(part[:3] for part in job.data))
    closures = [run.effects(job.queries, lambda m, b, c=column: logit(m, b, c)) for column in (0, 1, 1)]
    partials = [run.effects(job.queries, partial(logit, column=column)) for column in (0, 1)]
    for pair in ([effects, other_queries], [effects, closures[0]], closures[:2], partials):
        with pytest.raises(pk.PathKernelError, match="different questions"):
            pk.average(pair)
    mean = pk.average([closures[1], pk.load_result(closures[2].save(tmp_path / "saved"))])
    torch.testing.assert_close(mean.values, closures[1].values)
