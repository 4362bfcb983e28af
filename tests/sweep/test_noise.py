"""A what-if says when the run is too chaotic for it, and verification tells that from a poor forecast."""

from dataclasses import replace

import pytest
import torch
from torch import optim

import pathkernel as pk
from pathkernel.sweep import stability
from tests.training import OPTIMIZERS, Job


@pytest.fixture
def calm():
    return Job("regression", OPTIMIZERS["sgd"], examples=40, batch=10, epochs=4)


def test_a_chaotic_run_says_so_first_and_is_not_blamed_on_the_forecast(tmp_path):
    job = Job("mlp", lambda p: optim.SGD(p, lr=4.0), examples=40, batch=4, epochs=8)
    weights = torch.ones(3, 40).double()
    weights[1:, 0] = torch.tensor([0.999, 0])
    base, nudged, dropped = (job.loss(job.train(each), job.data).detach() for each in weights)
    assert (nudged - base).norm() > 0.5 * (dropped - base).norm()
    run = job.record(tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="cannot be forecast"):
        effects = run.effects(job.queries, curvature="gauss-newton")
    assert effects.swamped
    assert repr(effects).startswith("This seed's what-if cannot be forecast")
    assert "cannot be forecast" in effects.report(tmp_path / "effects.html").read_text()
    assert effects.verify().verdict == "noisy run"


def test_on_a_smooth_run_a_wrong_forecast_is_blamed(calm, tmp_path):
    effects = calm.record(tmp_path).effects(calm.queries)
    assert effects.noise < 0.05
    assert effects.verify(queries=[0], random=2).verdict == "holds"
    check = replace(effects, values=-effects.values).verify(queries=[0], random=2)
    assert (check.verdict, round(check.ceiling, 3)) == ("poor forecast", 1)


def test_the_measurement_is_kept_with_the_run_and_for_its_steps_alone(calm, tmp_path, monkeypatch):
    first = calm.record(tmp_path).effects(calm.queries)
    assert calm.load(tmp_path, steps=9).effects(calm.queries).noise != first.noise
    with monkeypatch.context() as no_retraining:
        no_retraining.delattr(stability, "retrain")
        again = calm.load(tmp_path).effects(calm.queries)
    assert (again.noise, again.reason) == (first.noise, first.reason)
    (tmp_path / "measured.json").write_text("[1, 2")
    assert calm.load(tmp_path).effects(calm.queries).noise == first.noise


def test_verification_can_use_the_users_own_training(calm, tmp_path):
    effects, seen = calm.record(tmp_path).effects(calm.queries), []

    def train(kept, seed):
        seen.append(seed)
        return calm.train(torch.zeros(40).double().index_fill(0, torch.tensor(kept), 1))

    own, replayed = (effects.verify(2, queries=[1], random=1, train=each, seeds=2) for each in (train, None))
    assert seen == [0, 1] * 4
    assert own.to_frame().real.tolist() == pytest.approx(replayed.to_frame().real.tolist())
    with pytest.raises(pk.PathKernelError, match="Return the trained"):
        effects.verify(train=lambda kept, seed: None)


def test_noise_that_the_strongest_examples_stand_out_from_is_only_stated(calm, tmp_path, monkeypatch):
    monkeypatch.setattr(stability, "NOISY", 0)
    assert not calm.record(tmp_path / "held").effects(calm.queries).swamped
    monkeypatch.setattr(stability, "_LEAST_SLOPE", 2)
    with pytest.warns(RuntimeWarning, match="failed a trial"):
        calm.record(tmp_path / "failed").effects(calm.queries)
