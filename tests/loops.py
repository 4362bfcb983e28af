"""A small model and data for tests that write their own loop."""

import copy

import torch
from torch import optim

import pathkernel as pk
from pathkernel.replay.opening import open_replica
from tests.models import MODELS, classify
from tests.training import assert_adds_up, assert_same_state


def fresh(case="mlp", examples=10, dtype=torch.float64, optimizer=lambda p: optim.AdamW(p, lr=0.01)):
    torch.manual_seed(0)
    model = MODELS[case].model().to(dtype)
    x, y = MODELS[case].data(examples)
    return model, optimizer(model.parameters()), (x.to(dtype) if x.is_floating_point() else x, y)


def step(rec, optimizer, batch, ids=None):
    optimizer.zero_grad()
    rec.loss(batch, ids).mean().backward()
    optimizer.step()


def full_batch(rec, optimizer, data, steps):
    for _ in range(steps):
        step(rec, optimizer, data, range(len(data[0])))


class Unrecorded:
    """The recorder's interface, with plain torch behind it."""

    def __init__(self, model, loss):
        self.loss = lambda batch, ids=None: loss(model, batch)
        self.clip_grad_norm_ = lambda norm: torch.nn.utils.clip_grad_norm_(model.parameters(), norm)
        self.batches = iter


def followed(path, loop, *, loss=classify, queries=None, tolerance=1e-10, **options):
    """Runs `loop(rec, model, optimizer, data)` plainly and recorded. Checks the weights, the replay and the sum."""
    plain, optimizer, data = fresh(**options)
    loop(Unrecorded(plain, loss), plain, optimizer, data)
    after_plain = torch.get_rng_state()
    model, optimizer, data = fresh(**options)
    untrained = copy.deepcopy(model)
    with pk.record(path, model, optimizer, loss) as rec:
        loop(rec, model, optimizer, data)
    assert_same_state(model, plain)
    assert torch.equal(torch.get_rng_state(), after_plain)
    run = pk.load(path, untrained, loss)
    assert_same_state(run.model(), model)
    why = run.explain(queries(data) if queries else tuple(part[:3] for part in data))
    assert why.drift == 0
    assert_adds_up(why, tolerance)
    assert torch.equal(torch.get_rng_state(), after_plain)
    return run, why


def replayed(path, model, loss, regularizer=None, **options):
    """A replica that has taken every step from the start, with all checks and no help from checkpoints."""
    replica = open_replica(path, model, loss, regularizer=regularizer, data=None, steps=None, **options)
    with replica.working():
        replica.seek(0)
        replica.advance(replica.recording.steps)
    return replica
