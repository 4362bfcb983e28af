"""The sweep through what loops do besides stepping: editing weights, averaging them, and mixing examples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from tests.models import Apply, classify, labelled
from tests.training import Job, assert_adds_up, assert_same_state, relative_error


class Loop:
    """Eight steps on eight examples, plainly or recorded. `after(model)` edits the weights."""

    def __init__(self, model, *, after=None, averaged=False, mixed=False, loss=classify):
        self.initial, self.after, self.averaged, self.mixed, self.loss = model.double(), after, averaged, mixed, loss
        x, y = labelled(4)(8)
        self.data, self.queries = (x, F.one_hot(y, 3).double()), (x[:2] + 0.3, F.one_hot(y[:2], 3).double())

    def train(self, weights=None, path=None):
        model = copy.deepcopy(self.initial)
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True) if self.averaged else None
        optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02, eps=1e-4, weight_decay=0.5)
        rec = path and pk.record(path, model, optimizer, self.loss, ema=ema)
        loader = DataLoader(TensorDataset(*self.data), 4)
        for _ in range(4):
            for ids, batch in zip(torch.arange(8).split(4), rec.batches(loader) if rec else loader, strict=True):
                factors = torch.ones(4) if weights is None else weights[ids]
                if self.mixed:
                    batch, factors = [0.7 * part + 0.3 * part.flip(0) for part in batch], factors * factors.flip(0)
                optimizer.zero_grad()
                ((rec.loss(batch) if rec else self.loss(model, batch)) * factors).mean().backward()
                optimizer.step()
                if self.after:
                    with torch.no_grad():
                        self.after(model)
                if ema:
                    ema.update_parameters(model)
        if rec:
            rec.close()
        return (ema.module if ema else model).eval()

    def record(self, path):
        return pk.load(path, self.train(path=path), self.loss)

    def assert_effects_are_the_derivative(self, run):
        direction = torch.randn(8, dtype=torch.float64)
        up, down = (-self.loss(self.train(1 + step * direction), self.queries).detach() for step in (1e-6, -1e-6))
        assert (
            relative_error(run.effects(self.queries, curvature="exact").values @ direction, (up - down) / 2e-6) < 1e-5
        )

    def assert_contributions_are_shares(self, run, layer):
        """For an output that is linear in one layer's weights, they are that output of the example's share."""
        why = run.explain(self.queries, lambda model, batch: batch[0] @ model.get_parameter(layer)[1])
        assert_adds_up(why)
        torch.testing.assert_close(why.contributions[:, 2], self.queries[0] @ run.weights([2])[layer][1])
        return why


def network(*middle):
    return nn.Sequential(nn.Linear(4, 5, bias=False), *middle, nn.Tanh(), nn.Linear(5, 3))


def test_clamping_is_unattributed_and_stops_effects(tmp_path):
    loop = Loop(network(), after=lambda model: model[0].weight.clamp_(-0.2, 0.2))
    run = loop.record(tmp_path)
    assert loop.assert_contributions_are_shares(run, "0.weight").unattributed.abs().min() > 1e-3
    assert_adds_up(run.explain(loop.queries))
    loop.assert_effects_are_the_derivative(run)


def test_a_target_networks_pull_is_unattributed_and_has_no_effects(tmp_path):
    def loss(model, batch):
        return (model.online(batch[0]) - model.target(batch[0]).detach() - batch[1]).square().sum(1)

    model = Apply(None, online=nn.Linear(4, 3, bias=False), target=nn.Linear(4, 3, bias=False).requires_grad_(False))
    loop = Loop(model, after=lambda model: model.target.weight.lerp_(model.online.weight, 0.3), loss=loss)
    run = loop.record(tmp_path)
    why = run.explain(loop.queries)
    assert_adds_up(why)
    assert why.closed.max() < 1e-9
    assert why.unattributed.abs().min() > 0.01
    with pytest.raises(pk.PathKernelError, match="target network"):
        run.effects(loop.queries)


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(5),)], ids=["plain", "batch norm"])
def test_the_moving_average_is_explained_where_the_user_holds_it(middle, tmp_path):
    loop = Loop(network(*middle), averaged=True)
    run, averaged = loop.record(tmp_path), loop.train()
    why = run.explain(loop.queries)
    torch.testing.assert_close(why.prediction, -classify(averaged, loop.queries).detach())
    for each in (why, run.explain(loop.queries, since=3)):
        assert_adds_up(each)
    loop.assert_contributions_are_shares(run, "0.weight")
    loop.assert_effects_are_the_derivative(run)
    expected = loop.train(torch.arange(8).ne(5).double())
    torch.testing.assert_close(run.retrain([5])[0].weight, expected[0].weight)
    last = pk.load(tmp_path, averaged, classify, ema=False).model()
    assert relative_error(last[0].weight.detach(), averaged[0].weight.detach()) > 0.01


def test_mixed_examples_share_a_rows_contribution_and_each_has_its_whole_effect(tmp_path):
    loop = Loop(network(), mixed=True)
    run = loop.record(tmp_path / "mixed")
    why = loop.assert_contributions_are_shares(run, "0.weight")
    loop.assert_effects_are_the_derivative(run)
    with pytest.raises(pk.PathKernelError, match="mixed"):
        run.retrain(relabel={1: [1.0, 0, 0]})
    loop.mixed = False
    loop.data = [0.7 * part + 0.3 * part[[3, 2, 1, 0, 7, 6, 5, 4]] for part in loop.data]
    rows = loop.assert_contributions_are_shares(loop.record(tmp_path / "rows"), "0.weight").contributions
    torch.testing.assert_close(why.contributions[:, 0], 0.7 * rows[:, 0] + 0.3 * rows[:, 3])


def test_relabelling_is_plain_training_on_the_corrected_labels(tmp_path):
    job = Job("cnn_batch_norm", clip=0.5)
    run, labels = job.record(tmp_path), job.data[1]
    labels[[2, 9]] = (labels[[2, 9]] + 1) % 3
    assert_same_state(run.retrain(relabel={2: labels[2], 9: int(labels[9])}), job.train())
    for label in ("cat", 0.5, [0, 1, 0], 7):
        with pytest.raises(pk.PathKernelError, match=r"not a label|fails on a new label"):
            run.retrain(relabel={2: label})
    with pytest.raises(pk.PathKernelError, match="label_key"):
        run.retrain(relabel={2: 0}, label_key=2)
