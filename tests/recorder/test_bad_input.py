import itertools

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Subset, TensorDataset

import pathkernel as pk
from tests.loops import Unrecorded, fresh, full_batch, step
from tests.models import Apply, classify
from tests.training import Job, assert_adds_up, assert_same_state, penalty


def refused(match):
    return pytest.raises(pk.PathKernelError, match=match)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (optim.LBFGS, "LBFGS cannot be recorded"),
        (lambda p: optim.SGD(nn.Linear(1, 1).parameters()), "not in the model"),
    ],
)
def test_an_optimizer_that_cannot_be_followed_is_refused_at_the_start(make, match, tmp_path):
    model, optimizer, _ = fresh(optimizer=make)
    with refused(match):
        pk.record(tmp_path / "run", model, optimizer, classify)
    assert not (tmp_path / "run").exists()


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with refused("already exists"):
            pk.record(tmp_path, *fresh()[:2], classify, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


counter = itertools.count(1)


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (lambda model, batch: classify(model, batch).logsumexp(0), 'by logsumexp.*reduction="none"'),
        (lambda model, batch: (model(batch[0])[:, :1] - batch[1]) ** 2, "broadcast"),
        (lambda model, batch: model(batch[0]).flatten(), r"shape \(30,\) for 10"),
        (lambda model, batch: {"loss": classify(model, batch)}, "returned a dict"),
        (lambda model, batch: classify(model, batch) * next(counter), "a counter"),
    ],
)
def test_a_loss_that_cannot_be_followed_fails_at_once_and_leaves_the_folder_free(loss, match, tmp_path):
    model, optimizer, data = fresh()
    with refused(match), pk.record(tmp_path, model, optimizer, loss) as rec:
        full_batch(rec, optimizer, data, 2)
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 2)


def test_as_many_tokens_as_examples_is_not_broadcasting(tmp_path):
    job = Job("language_model", examples=5, batch=5)
    assert_adds_up(job.record(tmp_path).explain(job.queries))


def test_a_loss_that_ignores_its_model_is_refused(tmp_path):
    model, optimizer, data = fresh()
    with refused("global model"), pk.record(tmp_path, model, optimizer, lambda _, batch: classify(model, batch)) as rec:
        full_batch(rec, optimizer, data, 3)


def meddle(rec, model, optimizer, data, *, steps=3, start=0, term=None, gradients=None):
    for number in range(steps):
        active = number >= start
        optimizer.zero_grad()
        (rec.loss(data, range(10)).mean() + (term(model) if term and active else 0)).backward()
        if gradients and active:
            gradients(model)
        optimizer.step()


MEDDLING = {
    "scaled": ({"gradients": lambda m: [p.grad.mul_(0.5) for p in m.parameters()]}, "edited by hand"),
    "through_data": ({"gradients": lambda m: m[0].weight.grad.data.add_(0.01)}, "edited by hand"),
    "negated_through_data": ({"gradients": lambda m: m[0].weight.grad.data.neg_()}, "edited by hand"),
    "clipped_by_value": ({"gradients": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01)}, "Clip by norm"),
    "faint_term": ({"term": lambda m: 1e-6 * penalty(m)}, "regularizer="),
    "decayed_before_the_step": ({"gradients": lambda m: m[0].weight.data.mul_(0.99)}, "between the loss and"),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_meddling_fails_in_the_first_steps(name, tmp_path):
    model, optimizer, data = fresh()
    options, match = MEDDLING[name]
    with refused(match), pk.record(tmp_path, model, optimizer, classify) as rec:
        meddle(rec, model, optimizer, data, **options)


def test_queries_whose_targets_broadcast_are_refused(tmp_path):
    job = Job("regression")
    with refused("broadcast"):
        job.record(tmp_path).explain((job.queries[0], job.queries[1][:, None]))


def test_late_meddling_ends_the_recording_and_not_the_training(tmp_path):
    options = {"steps": 9, "start": 5, **MEDDLING["scaled"][0]}
    plain, optimizer, data = fresh()
    meddle(Unrecorded(plain, classify), plain, optimizer, data, **options)
    model, optimizer, data = fresh()
    with pytest.warns(RuntimeWarning, match="edited by hand"), pk.record(tmp_path, model, optimizer, classify) as rec:
        meddle(rec, model, optimizer, data, **options)
    assert_same_state(model, plain)
    with pytest.warns(RuntimeWarning, match="first 5 steps"):
        assert_adds_up(pk.load(tmp_path, model, classify).explain(data))


def test_a_term_added_late_is_named_with_its_step(tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        meddle(rec, model, optimizer, data, steps=9, start=5, term=penalty)
    with refused("Step 5 .* outside the loss"):
        pk.load(tmp_path, model, classify).explain(data)


def test_nan_stops_training_before_it_reaches_the_weights(tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 4)
        with refused("NaN or infinite at step 4"):
            step(rec, optimizer, (data[0] * torch.nan, data[1]), range(10))
    with pytest.warns(RuntimeWarning, match="did not end cleanly"):
        run = pk.load(tmp_path, model, classify)
    assert (run.steps, run.complete) == (4, False)
    assert_same_state(run.model(), model)


def two_datasets(rec, optimizer, data):
    for rows in (range(5), range(5, 10)):
        for batch in rec.batches(DataLoader(Subset(TensorDataset(*data), rows), 5)):
            step(rec, optimizer, batch)


def equally_long_datasets(rec, optimizer, data):
    for x in (data[0], data[0] + 1):
        for batch in rec.batches(DataLoader(TensorDataset(x, data[1]), 10)):
            step(rec, optimizer, batch)


def other_batches_afterwards(rec, optimizer, data):
    loader = DataLoader(TensorDataset(*data), 10, shuffle=True)
    for batch in itertools.chain(rec.batches(loader), [(data[0] + 1, data[1].roll(1) * 0)]):
        step(rec, optimizer, batch)


def wrapped_loader(rec, optimizer, data):
    def progress_bar(loader):
        yield from loader

    next(iter(rec.batches(progress_bar(DataLoader(TensorDataset(*data), 4, shuffle=True)))))


def split_batches(rec, optimizer, data):
    for x, y in rec.batches(DataLoader(TensorDataset(*data), 4)):
        step(rec, optimizer, (x[:2], y[:2]))


@pytest.mark.parametrize(
    ("loop", "match"),
    [
        (step, "examples in this batch are unknown"),
        (lambda rec, optimizer, data: step(rec, optimizer, data, torch.rand(10)), "integers or all strings"),
        (lambda rec, optimizer, data: [step(rec, optimizer, data, ids) for ids in (range(10), ["a"] * 10)], "one kind"),
        (lambda rec, optimizer, data: [step(rec, optimizer, (*data, object()), range(10)) for _ in "ab"], "pickle"),
        (two_datasets, "two different datasets"),
        (equally_long_datasets, "two different datasets"),
        (other_batches_afterwards, "examples in this batch are unknown"),
        (wrapped_loader, "innermost"),
        (split_batches, "rec.ids"),
    ],
)
def test_examples_that_cannot_be_told_apart_are_refused(loop, match, tmp_path):
    model, optimizer, data = fresh()
    with refused(match), pk.record(tmp_path, model, optimizer, classify) as rec:
        loop(rec, optimizer, data)


def test_another_model_or_loss_is_refused_on_loading(tmp_path):
    job = Job(regularizer=penalty)
    job.record(tmp_path)
    model, relu = job.trained, nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    wider = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    for arguments, match in [
        ((wider, classify, penalty), r"0.weight is \(7, 4\)"),
        ((relu, classify, penalty), "not the recorded one"),
        ((model, lambda m, batch: 1.01 * classify(m, batch), penalty), "not the recorded one"),
        ((model, lambda m, batch: classify(m, batch).mean(), penalty), "another shape"),
        ((model, classify, None), "regularizer="),
    ]:
        with refused(match):
            pk.load(tmp_path, *arguments[:2], regularizer=arguments[2])
    with refused("not a run"):
        pk.load(tmp_path / "elsewhere", model, classify)


def test_bad_questions_are_refused(tmp_path):
    job = Job()
    run, (x, y) = job.record(tmp_path), job.queries
    for ask, match in [
        (lambda: run.explain((x[:0], y[:0])), "empty"),
        (lambda: run.explain((x.index_fill(0, torch.tensor(1), torch.nan), y)), "query 1 is NaN"),
        (lambda: run.explain((x, y), lambda model, batch: model(batch[0])), r"shape \(3, 3\)"),
        (lambda: run.explain((x, y), lambda model, batch: model(batch[0]).argmax(1)), "no gradient"),
        (lambda: run.explain((x, y), lambda _, batch: job.trained(batch[0])[:, 0]), "no gradient"),
        (lambda: run.explain((x, y), memory="lots"), "not a size"),
        (lambda: run.explain((x, y)).tokens([0]), "not per token"),
        (lambda: run.explain((x, y), 0), "not a function"),
        (lambda: run.explain(x), r"such as \(inputs, labels\)"),
        (lambda: run.weights([99]), "id 99"),
        (lambda: run.model(10), "from 0 to 9"),
    ]:
        with refused(match):
            ask()


@pytest.mark.parametrize(
    ("model", "match"),
    [
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: Apply(None, weight=nn.Parameter(torch.ones(2, dtype=torch.cfloat))), "complex"),
        pytest.param(
            lambda: nn.Sequential(torch.jit.script(nn.Linear(2, 2))),
            "0 is compiled with TorchScript",
            marks=pytest.mark.skipif(not hasattr(getattr(torch, "jit", None), "script"), reason="torch has dropped it"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_that_cannot_be_followed_is_refused_at_the_start(model, match, tmp_path):
    model = model()
    with refused(match):
        pk.record(tmp_path, model, optim.SGD(model.parameters()), classify)
