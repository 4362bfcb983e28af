"""Any optimizer records, and so does a loop without one."""

import types
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import pathkernel as pk
from pathkernel.core.models import copy_model
from tests.loops import Unrecorded, followed, fresh, full_batch, replayed
from tests.models import classify
from tests.training import assert_adds_up, assert_same_state


class Langevin(optim.Optimizer):
    """With groups of its own kind, settings that are no defaults, an attribute, and noise."""

    def __init__(self, groups, *, temperature):
        super().__init__([group | {"count": 0} for group in groups], {})
        self.temperature = temperature

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["trace"] = 0.5 * state.get("trace", 0) + parameter.grad.sign_()
                parameter -= group["rate"] / group["count"] * state["trace"]
                parameter += self.temperature * torch.randn_like(parameter)


class Halving(optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


class Counting(optim.SGD):
    count = 0

    def step(self, closure=None):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-0.1 / self.count)


def langevin(parameters):
    return Langevin([{"params": list(parameters), "rate": 0.05}], temperature=0.01)


@pytest.mark.parametrize("make", [langevin, partial(Halving, lr=0.1)])
def test_an_optimizer_without_a_rule_records_and_says_what_it_will_lack(make, tmp_path):
    optim.SGD(nn.Linear(1, 1).parameters())  # torch now hooks the base class's step too
    plain, optimizer, data = fresh(optimizer=make)
    for _ in range(18):
        optimizer.zero_grad()
        (classify(plain, data) * (torch.arange(10) != 3)).mean().backward()
        optimizer.step()
    model, optimizer, data = fresh(optimizer=make)
    with pytest.warns(UserWarning, match="has no rule, so this run will lack explain"):
        rec = pk.record(tmp_path, model, optimizer, classify)
    with rec:
        full_batch(rec, optimizer, data, 18)
    name = type(optimizer).__name__
    with pytest.raises(pk.PathKernelError, match=f"optimizer={name}"):
        pk.load(tmp_path, model, classify)
    assert_same_state(replayed(tmp_path, fresh()[0], classify, optimizer=optimizer).model, model)
    run = pk.load(tmp_path, model, classify, optimizer=type(optimizer))
    assert_same_state(run.retrain(drop=[3]), plain)
    assert sorted(run.audit().index) == run.ids
    with pytest.raises(pk.PathKernelError, match="register_optimizer"):
        run.explain(data)


@pytest.mark.filterwarnings("ignore:Counting has no rule")
def test_an_optimizer_that_hides_its_state_is_refused_in_the_first_steps(tmp_path):
    model, optimizer, data = fresh(optimizer=Counting)
    with (
        pytest.raises(pk.PathKernelError, match="outside its `state`"),
        pk.record(tmp_path, model, optimizer, classify) as rec,
    ):
        full_batch(rec, optimizer, data, 3)


def by_hand(path, move):
    model, _, data = fresh(dtype=torch.float32)
    with pk.record(path, model, None, classify) as rec:
        for number in range(20):
            model.zero_grad(set_to_none=number % 2 == 0)
            rec.loss(data, range(10)).mean().backward()
            for parameter in model.parameters():
                move(parameter.data, parameter.grad, 0.7 * 0.93**number)
        assert rec.steps == 20
    return model, data


@pytest.mark.parametrize(
    ("move", "drift"), [(lambda p, g, lr: p.add_(g, alpha=-lr), 0), (lambda p, g, lr: p.sub_(lr * g), 1e-5)]
)
def test_sgd_by_hand_is_followed_through_a_schedule(move, drift, tmp_path):
    model, data = by_hand(tmp_path, move)
    run = pk.load(tmp_path, model, classify)
    assert_same_state(run.model(), model)
    why = run.explain(data)
    assert why.drift <= drift
    assert not why.unattributed.any()
    assert_adds_up(why, 1e-5)


def test_another_step_by_hand_is_refused(tmp_path):
    with pytest.raises(pk.PathKernelError, match=r"Put the step in a torch.optim.Optimizer"):
        by_hand(tmp_path, lambda p, g, lr: p.sub_(lr * g.sign()))


@pytest.mark.parametrize("norm_type", [2.0, 1.0])
def test_torchs_own_clipping_is_seen_under_any_name(norm_type, tmp_path):
    def clipping(clip):
        def loop(rec, model, optimizer, data):
            for _ in range(4):
                optimizer.zero_grad()
                rec.loss(data, range(10)).mean().backward()
                clip(list(model.parameters()))
                optimizer.step()

        return loop

    def in_halves(parameters):
        norm = nn.utils.get_total_norm([each.grad for each in parameters], norm_type)
        nn.utils.clip_grads_with_norm_(parameters, 0.1, norm)

    untouched = dict(vars(nn.utils)), dict(vars(nn.utils.clip_grad))
    whole = partial(clip_grad_norm_, max_norm=0.1, norm_type=norm_type)
    for number, clip in enumerate([whole, in_halves]):
        run, _ = followed(tmp_path / str(number), clipping(clip))
    assert (vars(nn.utils), vars(nn.utils.clip_grad)) == untouched
    plain, optimizer, data = fresh()
    weighted = Unrecorded(plain, lambda *both: classify(*both) * (torch.arange(10) != 3))
    clipping(whole)(weighted, plain, optimizer, data)
    torch.testing.assert_close(run.retrain(drop=[3]).state_dict(), plain.state_dict())


class Wrapper:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return 2 * self.function(x)


@pytest.mark.parametrize(
    "patch",
    [
        lambda model, inner: types.MethodType(lambda self, x: 2 * inner(x), model),
        lambda model, inner: lambda x, inner=inner: 2 * inner(x),
        lambda model, inner: partial(lambda function, x: 2 * function(x), inner),
        lambda model, inner: types.MethodType(eval("lambda self, x: 2 * inner(x)", {"inner": inner}), model),
        lambda model, inner: (lambda wrapper: lambda x: wrapper(x))(Wrapper(inner)),
    ],
    ids=["closure", "default", "partial", "global", "object"],
)
def test_a_patched_forward_is_copied_with_its_model(patch):
    model, x = nn.Linear(2, 1), torch.ones(1, 2)
    model.forward = patch(model, model.forward)
    expected, twin = model(x).detach(), copy_model(model)
    nn.init.zeros_(model.weight)
    assert torch.equal(twin(x), expected)
    assert not torch.equal(model(x), expected)
