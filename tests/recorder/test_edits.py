"""Weights that the loop changes itself, moving averages, and state that a model carries between steps."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pathkernel as pk
from pathkernel.store.events import Average, Edit
from tests.loops import Unrecorded, fresh, full_batch, replayed, step
from tests.models import classify
from tests.training import assert_adds_up, assert_same_state


def with_target():
    model, _, data = fresh(dtype=torch.float32)
    pair = nn.ModuleDict({"online": model, "target": copy.deepcopy(model).requires_grad_(False)})
    return pair, optim.Adam(model.parameters(), lr=0.02), data


def bootstrapped(model, batch):
    return classify(model["online"], batch) + (model["online"](batch[0]) - model["target"](batch[0] + 1)).square().sum(
        1
    )


def pairs(model):
    return zip(model["target"].parameters(), model["online"].parameters(), strict=True)


def clamp(bound):
    return lambda model, _: [parameter.data.clamp_(-bound, bound) for parameter in model["online"].parameters()]


def prune(model, number):
    if number >= 5:
        model["online"][0].weight.data[:, 0] = 0


EDITS = {
    "clamped": clamp(0.3),
    "clamped_once_it_binds": clamp(0.6),
    "copied": lambda m, number: number % 7 == 6 and m["target"].load_state_dict(m["online"].state_dict()),
    "blended": lambda m, _: [old.data.copy_(0.05 * new.data + (1 - 0.05) * old.data) for old, new in pairs(m)],
    "lerp": lambda m, _: [old.data.lerp_(new.data, 0.005) for old, new in pairs(m)],
    "pruned_later": prune,
}


def edited_training(edit, recorder, dropped=None):
    model, optimizer, data = with_target()
    rec = recorder(model, optimizer)
    for number in range(18):
        optimizer.zero_grad()
        (rec.loss(data, range(10)) * (torch.arange(10) != dropped if dropped else 1)).mean().backward()
        optimizer.step()
        edit(model, number)
        if number == 9:
            optimizer.state_dict()
    return model, rec, data


@pytest.mark.parametrize("name", EDITS)
def test_edits_between_steps_replay_exactly_and_are_unattributed(name, tmp_path):
    def plainly(model, _):
        return Unrecorded(model, bootstrapped)

    model, rec, data = edited_training(EDITS[name], lambda *both: pk.record(tmp_path, *both, bootstrapped))
    rec.close()
    assert_same_state(model, edited_training(EDITS[name], plainly)[0])
    replica = replayed(tmp_path, with_target()[0], bootstrapped)
    assert_same_state(replica.model, model)
    assert (replica.drift.worst, replica.recording.steps) == (0, 18)
    if name == "clamped_once_it_binds":
        assert not any(replica.recording.events(number, Edit) for number in range(3))
    run = pk.load(tmp_path, model, bootstrapped)
    why = run.explain(data)
    assert why.unattributed.abs().min() > 0
    assert_adds_up(why, 1e-5)
    if name == "pruned_later":
        with pytest.raises(pk.PathKernelError, match="rewrote weights"):
            run.retrain(drop=[3])
    elif name != "clamped_once_it_binds":
        expected = edited_training(EDITS[name], plainly, dropped=3)[0]
        torch.testing.assert_close(run.retrain(drop=[3]).state_dict(), expected.state_dict())


def test_an_edit_within_a_step_that_begins_late_is_reported_while_training(tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 5)
        rec.loss(data, range(10)).mean().backward()
        model[0].weight.data.mul_(0.99)
        with pytest.warns(RuntimeWarning, match="stopped at step 5.*0.weight was changed between"):
            optimizer.step()


def test_a_cleared_optimizer_is_reported_while_training(tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 3)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        full_batch(rec, optimizer, data, 2)
        optimizer.state.clear()
        with pytest.warns(RuntimeWarning, match="stopped at step 5.*state was cleared"):
            full_batch(rec, optimizer, data, 1)


def test_a_clamp_holds_in_retraining_for_weights_that_had_not_reached_it(tmp_path):
    model, rec, _ = edited_training(clamp(0.45), lambda *both: pk.record(tmp_path, *both, bootstrapped))
    rec.close()
    (edit,) = replayed(tmp_path, model, bootstrapped).recording.events(0, Edit)
    assert edit.clamps == {f"online.{name}": pytest.approx((-0.45, 0.45)) for name in model["online"].state_dict()}


def test_the_run_ends_at_an_average_or_at_rounded_weights_that_the_user_holds(tmp_path):
    model, optimizer, data = fresh(dtype=torch.float32)
    average, kept = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)), []
    with pk.record(tmp_path, model, optimizer, classify, ema=average) as rec:
        for _ in range(40):
            step(rec, optimizer, data, range(10))
            average.update_parameters(model)
            kept.append(copy.deepcopy((model, average)))
    for held, steps in [(kept[20][1], 21), (average, 40), (kept[8][0].half().float(), 9), (model, 40)]:
        run = pk.load(tmp_path, held, classify)
        assert run.steps == steps
        torch.testing.assert_close(run.model()(data[0]), held(data[0]), atol=2e-3, rtol=0)
    between = AveragedModel(kept[10][0])
    for number in (10, 39):
        between.update_parameters(kept[number][0])
    with pytest.warns(UserWarning, match="none of its steps"):
        assert pk.load(tmp_path, between.module, classify).steps == 40


def test_a_clamped_run_resumes(tmp_path):
    model, rec, data = edited_training(clamp(0.3), lambda *both: pk.record(tmp_path, *both, bootstrapped))
    (optimizer,) = rec._setup.optimizers
    rec.close()
    with pk.record(tmp_path, model, optimizer, bootstrapped, resume=True) as rec:
        full_batch(rec, optimizer, data, 2)
    assert_same_state(replayed(tmp_path, with_target()[0], bootstrapped).model, model)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_a_moving_average_is_followed(use_buffers, tmp_path):
    model, optimizer, data = fresh("cnn_batch_norm", dtype=torch.float32)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    with pk.record(tmp_path, model, optimizer, classify, ema=average) as rec:
        for number in range(20):
            step(rec, optimizer, data, range(10))
            if number % 3 != 1:
                average.update_parameters(model)
    replica = replayed(tmp_path, model, classify)
    decays = [[event.decay for event in replica.recording.events(number, Average)] for number in range(4)]
    assert decays == [[0], [], [pytest.approx(0.9, abs=1e-5)], [pytest.approx(0.9, abs=1e-5)]]
    expected = {name: value for name, value in average.module.state_dict().items() if value.is_floating_point()}
    torch.testing.assert_close({name: replica.average[name] for name in expected}, expected)
    torch.testing.assert_close(replica.recording.checkpoint(20).average, dict(average.module.state_dict()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_average_of_diffusers_is_explained(tmp_path):
    model, optimizer, data = fresh(dtype=torch.float32)
    average = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters())
    with pk.record(tmp_path, model, optimizer, classify, ema=average) as rec:
        for _ in range(20):
            step(rec, optimizer, data, range(10))
            average.step(model.parameters())
    average.copy_to(model.parameters())
    why = pk.load(tmp_path, model, classify).explain(data)
    torch.testing.assert_close(why.prediction, -classify(model, data).detach())
    assert_adds_up(why, 1e-5)


def test_an_average_that_is_none_is_refused(tmp_path):
    model, optimizer, data = fresh()
    with pytest.raises(pk.PathKernelError, match="must be a copy of the model"):
        pk.record(tmp_path, model, optimizer, classify, ema=nn.Linear(1, 1))
    other = copy.deepcopy(model)
    rec = pk.record(tmp_path, model, optimizer, classify, ema=other)
    step(rec, optimizer, data, range(10))
    other[0].weight.data.neg_()
    with pytest.raises(pk.PathKernelError, match="did not move straight"):
        step(rec, optimizer, data, range(10))


class Stateful(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.reads, self.state = reads, None
        self.cell = nn.LSTMCell(4, 3)

    def forward(self, x):
        hidden, memory = self.cell(x, self.state if self.reads else None)
        self.state = hidden.detach(), memory.detach()
        return hidden


def test_state_in_a_plain_attribute_is_reported_in_the_first_steps(tmp_path):
    def train(model):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        with pk.record(tmp_path, model, optimizer, classify) as rec:
            full_batch(rec, optimizer, fresh(dtype=torch.float32)[2], 3)

    with pytest.raises(pk.PathKernelError, match=r"carries state from one step to the next.*in the batch"):
        train(Stateful(reads=True))
    train(Stateful(reads=False))  # it only keeps its last result
