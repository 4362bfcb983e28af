"""What a GPU, a Mac or Windows does, imitated on a CPU."""

import json
import pathlib
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import pathkernel as pk
from pathkernel.replay import backends
from pathkernel.replay.drift import distance
from pathkernel.store.folder import Folder
from tests.loops import followed, fresh, full_batch, replayed, step
from tests.models import Apply, classify
from tests.training import assert_adds_up, assert_same_state, penalty, relative_error

_atomics = torch.Generator().manual_seed(0)


def tf32(values):
    return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Backward(torch.autograd.Function):
    """The identity, whose gradient passes through a function."""

    @staticmethod
    def forward(context, values, function):
        context.function = function
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.function(gradient), None


def network(*, has_deterministic_form):
    """One kernel adds with atomics, and the layers before it round to TF32."""

    def atomic(gradient):
        if has_deterministic_form and torch.are_deterministic_algorithms_enabled():
            return gradient
        return gradient * (1 + 1e-7 * torch.randn(gradient.shape, generator=_atomics))

    def forward(model, x):
        for layer in model.layers:
            x = layer(Backward.apply(x + (tf32(x.detach()) - x.detach()), tf32)).relu()
        return model.head(Backward.apply(x, atomic))

    torch.manual_seed(0)
    return Apply(forward, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(4)), head=nn.Linear(32, 3))


def train(path, model, steps, **options):
    data = torch.randn(64, 32), torch.randint(3, (64,))
    optimizer = optim.Adam(model.parameters(), lr=0.03)
    with pk.record(path, model, optimizer, classify, **options) as rec:
        for _ in range(steps):
            ids = torch.randperm(64)[:32]
            step(rec, optimizer, (data[0][ids], data[1][ids]), ids)
    return data


def test_a_recording_is_made_repeatable_where_torch_can(tmp_path):
    model = network(has_deterministic_form=True)
    with pytest.warns(UserWarning, match="turned on torch's deterministic algorithms.*times as long"):
        train(tmp_path, model, 40)
    assert not torch.are_deterministic_algorithms_enabled()
    replica = replayed(tmp_path, model, classify)
    with replica.working():
        replica.seek(1)
        replica.advance(40)
    assert_same_state(replica.model, model)
    assert not torch.are_deterministic_algorithms_enabled()


def test_checkpoints_stay_close_where_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr("pathkernel.store.writer.DEFAULT_DISK", 1000)
    monkeypatch.setattr("pathkernel.store.writer._LEAST_CHECKPOINTS", 1)
    model = network(has_deterministic_form=False)
    train(tmp_path, model, 150)
    manifest = Folder(tmp_path).read_manifest()
    assert manifest.noise > 0
    assert manifest.horizon / 2 < manifest.interval <= manifest.horizon < 150


def test_an_accepted_run_answers_and_states_its_drift(tmp_path):
    model = network(has_deterministic_form=True)
    with warnings.catch_warnings(action="ignore"):
        data = train(tmp_path, model, 90, disk=1, repeatable=False)
        why = pk.load(tmp_path, model, classify).explain((data[0][:1], data[1][:1]))
    assert why.drift > 0.1


def test_noise_does_not_hide_a_term_outside_the_loss(tmp_path):
    model, data = network(has_deterministic_form=False), (torch.randn(8, 32), torch.randint(3, (8,)))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    rec = pk.record(tmp_path, model, optimizer, classify)
    (rec.loss(data, range(8)).mean() + penalty(model)).backward()
    optimizer.step()
    with pytest.raises(pk.PathKernelError, match="outside the loss"):
        rec.close()


@pytest.mark.filterwarnings("ignore:The residual is")
def test_a_compiler_that_keeps_more_precision_than_autocast_is_accepted(tmp_path):
    def backend(graph, inputs):  # as the default backend does inside its fused kernels
        return torch.autocast("cpu", enabled=False)(graph)

    model, optimizer, data = fresh("cnn_batch_norm", dtype=torch.float32)
    with pk.record(tmp_path, torch.compile(model, backend=backend), optimizer, classify) as rec:
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = rec.loss(data, range(10)).mean()
            loss.backward()
            optimizer.step()
    assert 0 < pk.load(tmp_path, model, classify).explain(data).drift < 0.2


def test_the_switches_of_training_are_set_for_the_replay_alone(tmp_path):
    def loss(model, batch):
        seen.append(backends.current())
        return classify(model, batch)

    usual, seen = backends.current(), []
    changed = {"threads": 2, "cuda.matmul": "tf32", "cudnn.benchmark": True, "attention.flash": False}
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, loss) as rec, backends.set_to(changed):
        full_batch(rec, optimizer, data, 3)
    seen.clear()
    replayed(tmp_path, model, loss)
    assert seen == [usual | changed] * len(seen)
    assert backends.current() == usual


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_cudnn_can_be_turned_off_after_the_precision_was_set(tmp_path):
    followed(tmp_path, lambda rec, _, optimizer, data: full_batch(rec, optimizer, data, 1), case="gru")
    replica = replayed(tmp_path, fresh("gru")[0], classify)
    replica.device = torch.device("cuda")
    with backends.set_to({"cudnn.conv": "ieee"}), replica.plain_recurrence():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled


def test_dropout_with_a_hidden_state_replays_from_any_checkpoint(tmp_path, monkeypatch):
    """cuDNN seeds that state from the global generator at first use, and after each set_rng_state."""
    hidden, set_state = [], torch.set_rng_state
    monkeypatch.setattr(torch, "set_rng_state", lambda state: (hidden.clear(), set_state(state)))

    def forward(model, x):
        if model.training and not hidden:
            hidden.append(torch.Generator().manual_seed(int(torch.randint(2**31, ()))))
        states = model.recurrent(x)[0][:, -1]
        return states * (torch.rand(states.shape, generator=hidden[0]) > 0.3) if model.training else states

    model, data = Apply(forward, recurrent=nn.GRU(4, 3, batch_first=True)), fresh("gru", dtype=torch.float32)[2]
    optimizer = optim.Adam(model.parameters())
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 20)
    assert pk.load(tmp_path, model, classify).explain(data).drift == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would open on the GPU")
def test_masks_from_an_absent_device_are_refused_by_name(tmp_path, monkeypatch):
    capture = pk.core.randomness.capture
    with monkeypatch.context() as patch:
        patch.setattr("pathkernel.core.randomness.capture", lambda *device: capture() | {"cuda": capture()["cpu"]})
        model, optimizer, data = fresh("transformer")
        with pk.record(tmp_path, model, optimizer, classify) as rec:
            full_batch(rec, optimizer, data, 2)
    manifest = Folder(tmp_path).read_manifest()
    Folder(tmp_path).write_manifest(replace(manifest, environment=manifest.environment | {"device": "cuda"}))
    with pytest.raises(pk.PathKernelError, match="dropout masks, on a cuda device"):
        pk.load(tmp_path, model, classify)


class WithoutFloat64(TorchFunctionMode):
    """As on MPS: all that is computed from the parameters is on a device without float64, until it is copied."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_device = any(isinstance(x, nn.Parameter) or getattr(x, "on_device", False) for x in tree_leaves(args))
        if getattr(getattr(function, "__self__", None), "__name__", "") == "is_cpu":
            return not on_device
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.cpu:
            return result.clone()
        for tensor in tree_leaves(result) if on_device else ():
            if isinstance(tensor, torch.Tensor):
                tensor.on_device = True
                if tensor.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


def test_recording_and_replay_need_no_float64_on_the_device(tmp_path):
    model, optimizer, data = fresh("cnn_batch_norm", dtype=torch.float32)
    with WithoutFloat64():
        with pytest.raises(TypeError, match="MPS"):
            model[0].weight.detach().double()
        assert distance({"a": model[0].bias}, {"a": model[0].bias + 1}) == pytest.approx(3**0.5)
        with pk.record(tmp_path, model, optimizer, classify) as rec:
            full_batch(rec, optimizer, data, 3)
        assert_same_state(replayed(tmp_path, model, classify).model, model)


@pytest.mark.skipif(not pathlib.Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_refused_run_is_removed_where_mapped_files_cannot_be(tmp_path, monkeypatch):
    unlink = pathlib.Path.unlink

    def windows_unlink(path, missing_ok=False):
        if str(path) in pathlib.Path("/proc/self/maps").read_text():
            raise PermissionError(13, "Access is denied", str(path))
        unlink(path, missing_ok)

    monkeypatch.setattr(pathlib.Path, "unlink", windows_unlink)
    model, data = nn.Linear(9000, 3), (torch.randn(10, 9000), torch.randint(3, (10,)))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    rec = pk.record(tmp_path, model, optimizer, classify)
    (rec.loss(data, range(10)).mean() + model.weight.sum()).backward()
    optimizer.step()
    with pytest.raises(pk.PathKernelError, match="outside the loss"):
        rec.close()
    assert {path.name for path in tmp_path.iterdir()} <= {"writer.lock"}


@pytest.mark.parametrize("callers_autocast", [False, True])
@pytest.mark.filterwarnings("ignore:The output's gradient misses")  # bfloat16 makes the output move in jumps
def test_autocast_inside_the_model_never_sees_stale_weights(callers_autocast, tmp_path):
    found = []
    for cache in (False, True):

        def loss(model, batch, cache=cache):
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
                return classify(model, batch).float()

        model, optimizer, data = fresh(dtype=torch.float32)
        before = -loss(model, data).detach()
        with pk.record(tmp_path / str(cache), model, optimizer, loss) as rec:
            full_batch(rec, optimizer, data, 6)
        with torch.autocast("cpu", enabled=callers_autocast):
            found.append(pk.load(tmp_path / str(cache), model, loss).explain(data))
            assert torch.is_autocast_enabled("cpu") == callers_autocast
        assert torch.equal(found[-1].initial, before)
        assert torch.equal(found[-1].prediction, -loss(model, data).detach())
    assert relative_error(found[1].contributions, found[0].contributions) < 1e-6


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_any_global_generator_of_numpy_replays(kind, tmp_path):
    def loss(model, batch):
        return classify(model, (batch[0] * (random.random() + np.random.randn()), batch[1]))

    usual, ours = np.random.get_bit_generator(), kind(0)
    model, optimizer, data = fresh()
    np.random.set_bit_generator(ours)
    try:
        with pk.record(tmp_path, model, optimizer, loss) as rec:
            full_batch(rec, optimizer, data, 3)
        assert np.random.get_bit_generator() is ours
    finally:
        np.random.set_bit_generator(usual)
    assert_same_state(replayed(tmp_path, model, loss).model, model)
    assert np.random.get_bit_generator() is usual


def test_a_run_that_is_opened_while_it_records_survives_thinning(tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify, disk="20kB") as rec:
        full_batch(rec, optimizer, data, 50)
        rec.flush()
        with pytest.warns(RuntimeWarning, match="first 50 steps"):
            early = pk.load(tmp_path, model, classify)
        listed = {entry["file"] for entry in json.loads((tmp_path / "run.json").read_text())["checkpoints"]}
        full_batch(rec, optimizer, data, 100)
    assert not all((tmp_path / name).exists() for name in listed)
    why = early.explain(data)
    assert_adds_up(why)
    torch.testing.assert_close(
        why.contributions, pk.load(tmp_path, model, classify, steps=50).explain(data).contributions
    )
