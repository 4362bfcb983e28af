"""How queries are given, split or budgeted never changes what is asked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, TensorDataset, default_collate

import pathkernel as pk
from tests.loops import full_batch
from tests.models import Apply, classify
from tests.training import OPTIMIZERS, Job, assert_adds_up, relative_error


def contrastive(model, batch):
    left, right = (F.normalize(model(side)) for side in batch)
    return F.cross_entropy(left @ right.T / 0.01, torch.arange(len(left)), reduction="none")


def pairs(count):
    left = torch.randn(count, 8, dtype=torch.float64)
    return left, left + 0.15 * torch.randn_like(left)


def recorded(path, model, loss, data, steps=3):
    optimizer = optim.SGD(model.parameters(), lr=0.001)
    with pk.record(path, model, optimizer, loss) as rec:
        full_batch(rec, optimizer, data, steps)
    return pk.load(path, model, loss)


def test_queries_under_a_contrastive_loss_stay_together_although_most_have_no_loss(tmp_path):
    model, queries = nn.Linear(8, 8).double(), pairs(100)
    run = recorded(tmp_path, model, contrastive, pairs(30))
    expected = -contrastive(model, queries).detach()
    assert expected.median().abs() < 1e-4 < 0.1 < expected.abs().max()
    for memory in (None, "100kB"):
        torch.testing.assert_close(run.explain(queries, memory=memory).prediction, expected)
    loader = DataLoader(TensorDataset(*queries), 50)
    in_halves = torch.cat([-contrastive(model, half).detach() for half in loader])
    torch.testing.assert_close(run.explain(loader).prediction, in_halves)
    with pytest.raises(pk.PathKernelError, match="one query alone"):
        run.explain(pairs(1))


def test_queries_that_only_the_whole_batch_couples_stay_together(tmp_path):
    def output(model, batch):
        values = 1e-4 * model(batch[0])[:, 0]
        return values + values.roll(7) if len(values) == 11 else values

    job = Job(epochs=1)
    why = job.record(tmp_path).explain(job.data, output, memory=1)
    torch.testing.assert_close(why.prediction, output(job.trained, job.data).detach())


def test_a_loader_gives_what_its_batches_give(tmp_path):
    model = Apply(lambda m, x: m.layer(x).tanh().mean(1), layer=nn.Linear(4, 3)).double()
    batches = [
        (torch.randn(size, length, 4).double(), torch.randint(3, (size,))) for size, length in [(2, 3), (1, 3), (3, 5)]
    ]
    run = recorded(tmp_path / "run", model, classify, batches[2])
    for question in (run.explain, run.effects, run.similar, run.kernel_machine):
        found = question(DataLoader(batches, batch_size=None))
        expected = torch.cat([torch.tensor(question(batch).to_frame().to_numpy()) for batch in batches], 1)
        torch.testing.assert_close(torch.tensor(found.to_frame().to_numpy()), expected)
    shown = found.report(tmp_path / "page.html", queries=[4], render=lambda example: f"{example[0].sum():.6f}")
    assert f"{batches[2][0][1].sum():.6f}" in shown.read_text()
    data = TensorDataset(*batches[2])
    spread, batched = DistributedSampler(data, 1, 0), BatchSampler(RandomSampler(data), 2, drop_last=False)
    for options in ({"shuffle": True}, {"sampler": spread}, {"batch_sampler": batched}):
        with pytest.raises(pk.PathKernelError, match="shuffle=False"):
            run.explain(DataLoader(data, **options))


class LargestBatch(TorchFunctionMode):
    rows = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.cross_entropy:
            self.rows = max(self.rows, len(args[0]))
        return function(*args, **(kwargs or {}))


def test_valuation_sends_as_many_examples_at_once_as_the_budget_holds(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 25_000))  # 100 kB of logits for each example
    validation = torch.randint(9, (200,)), torch.randint(9, (200,))
    run = recorded(tmp_path, model, classify, tuple(part[:2] for part in validation), steps=1)
    with LargestBatch() as largest:
        tight = run.valuation(validation, curvature="exact", memory="10MB")
    assert 1 < largest.rows < 25
    assert relative_error(tight.values, run.valuation(validation, curvature="exact").values) < 1e-4


@pytest.mark.parametrize("memory", [None, 1])
def test_explaining_some_steps_is_explaining_a_recording_of_just_those(memory, tmp_path):
    job = Job("cnn_batch_norm", OPTIMIZERS["adamw"])
    model, (optimizer,) = job.start()

    def train(path, steps):
        with pk.record(path, model, optimizer, job.loss) as rec:
            full_batch(rec, optimizer, job.data, steps)
        return job.load(path)

    train(tmp_path / "first", 13)
    expected = train(tmp_path / "middle", 6).explain(job.queries)
    model, (optimizer,) = job.start()
    run = train(tmp_path / "all", 21)
    why = run.explain(job.queries, since=13, until=19, memory=memory)
    assert_adds_up(why)
    for name in ("initial", "prediction", "contributions", "regularization", "unattributed"):
        torch.testing.assert_close(getattr(why, name), getattr(expected, name))
    assert list(why.over_time().columns) == list(range(13, 19))
    with pytest.raises(pk.PathKernelError, match="No step lies between"):
        run.explain(job.queries, since=21)


def test_queries_keep_their_numbers_under_a_collate_fn_that_sorts(tmp_path):
    def sort(rows):
        return default_collate(sorted(rows, key=lambda row: float(row[0][0])))

    job = Job(epochs=1)
    why = job.record(tmp_path).explain(DataLoader(TensorDataset(*job.data), 4, collate_fn=sort))
    torch.testing.assert_close(why.prediction, -classify(job.trained, job.data).detach())
