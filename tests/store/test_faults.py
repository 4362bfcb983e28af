import copy
import json
import multiprocessing
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.store import writer
from pathkernel.store.folder import Folder
from tests.loops import followed, fresh, step
from tests.models import classify
from tests.training import Job, assert_adds_up, assert_same_state

resource = pytest.importorskip("resource")


def train(rec, optimizer, data, steps):
    """Each step has its own batch and seed, so that any stretch can be run again."""
    for number in steps:
        torch.manual_seed(number)
        ids = torch.randperm(10)[:4]
        step(rec, optimizer, tuple(part[ids] for part in data), ids)


def unbroken(path, steps, case):
    model, optimizer, data = fresh(case)
    with pk.record(path, model, optimizer, classify) as rec:
        train(rec, optimizer, data, range(steps))
    return pk.load(path, model, classify)


def open_incomplete(path, case="mlp"):
    with pytest.warns(RuntimeWarning, match="did not end cleanly"):
        run = pk.load(path, fresh(case)[0], classify)
    assert not run.complete
    return run


def train_until_killed(path):
    writer._FLUSH_SECONDS = 0.002  # so that the kill is likely to come in the middle of a write
    model, optimizer, data = fresh()
    with pk.record(path, model, optimizer, classify, disk="20kB") as rec:
        train(rec, optimizer, data, range(10**6))


@pytest.mark.parametrize("steps", [3, 17, 40, 70])
def test_after_kill_9_the_run_opens_and_resumes(steps, tmp_path):
    process = multiprocessing.get_context("fork").Process(target=train_until_killed, args=[tmp_path / "run"])
    process.start()
    manifest = tmp_path / "run" / "run.json"
    while process.is_alive() and not (manifest.exists() and json.loads(manifest.read_text())["steps"] >= steps):
        time.sleep(0.003)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    run = open_incomplete(tmp_path / "run")
    assert run.steps >= steps
    model, optimizer, data = fresh()
    with pk.record(tmp_path / "again", model, optimizer, classify) as rec:
        train(rec, optimizer, data, range(run.steps))
    assert_same_state(run.model(), model)
    with pk.record(tmp_path / "run", model, optimizer, classify, resume=True) as rec:
        train(rec, optimizer, data, range(run.steps, run.steps + 3))
    assert_adds_up(pk.load(tmp_path / "run", model, classify).explain(data))


@pytest.mark.parametrize("case", ["transformer", "cnn_batch_norm"])
@pytest.mark.parametrize("saved_at", [0, 16, 19, 22])
def test_resuming_gives_the_explanation_of_an_unbroken_run(saved_at, case, tmp_path):
    model, optimizer, data = fresh(case)

    def interrupted(saved):
        with pk.record(tmp_path / "run", model, optimizer, classify) as rec:
            train(rec, optimizer, data, range(saved_at))
            saved += copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            train(rec, optimizer, data, range(saved_at, 22))
            rec.loss(data, range(10)).mean().backward()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted(saved := [])
    assert open_incomplete(tmp_path / "run", case).steps == 22
    model, optimizer, _ = fresh(case)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    with pk.record(tmp_path / "run", model, optimizer, classify, resume=True) as rec:
        train(rec, optimizer, data, range(saved_at, 35))
    resumed, whole = pk.load(tmp_path / "run", model, classify), unbroken(tmp_path / "whole", 35, case)
    assert (resumed.complete, resumed.steps) == (True, 35)
    queries = tuple(part[:2] for part in data)
    assert torch.equal(resumed.explain(queries).contributions, whole.explain(queries).contributions)


def test_a_resume_that_cannot_work_is_refused_and_loses_nothing(tmp_path):
    trained = unbroken(tmp_path, 5, "mlp").model().requires_grad_()
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    stranger = copy.deepcopy(trained)
    stranger[0].weight.data += 0.01
    for model, match in [(stranger, "match none"), (trained, "optimizer's state"), (fresh()[0], "would erase")]:
        with pytest.raises(pk.PathKernelError, match=match):
            pk.record(tmp_path, model, torch.optim.AdamW(model.parameters()), classify, resume=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_later_steps_stay_until_a_new_one_replaces_them(tmp_path):
    model, optimizer, data = fresh()
    rec = pk.record(tmp_path, model, optimizer, classify)
    train(rec, optimizer, data, range(6))
    rec.close(complete=False)
    with pk.record(tmp_path, *fresh()[:2], classify, resume=True):
        pass
    assert open_incomplete(tmp_path).steps == 6


def test_a_full_disk_ends_the_recording_and_training_finishes(tmp_path):
    expected = unbroken(tmp_path / "whole", 40, "mlp").model()
    model, optimizer, data = fresh()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def record():
        with pk.record(tmp_path / "run", model, optimizer, classify) as rec:
            train(rec, optimizer, data, range(5))
            rec.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # the system now refuses to grow a file
            try:
                train(rec, optimizer, data, range(5, 40))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.warns(RuntimeWarning, match="Recording stopped at step 15, and training goes on"):
        record()
    assert_same_state(model, expected)
    assert open_incomplete(tmp_path / "run").steps == 5


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]])
def test_any_damaged_file_is_named(damage, tmp_path):
    job = Job(epochs=6)
    job.record(tmp_path)
    files = [path for path in tmp_path.iterdir() if path.suffix != ".lock"]
    assert {path.name.split("-")[0] for path in files} == {"run.json", "log", "examples", "checkpoint"}
    for path in files:
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        with pytest.raises(pk.PathKernelError, match=path.name):
            job.load(tmp_path).explain(job.queries)
        path.write_bytes(whole)


def test_a_strangers_run_reaches_nothing_outside_its_folder(tmp_path):
    job, folder = Job(), Folder(tmp_path / "run")
    job.record(folder.path)
    manifest = folder.read_manifest()
    first = manifest.checkpoints[0]
    shutil.copy(folder.path / first["file"], tmp_path)
    for changes, match in [
        ({"version": 3}, "format version 3.*Upgrade"),
        ({"steps": 3}, "altered"),
        ({"trained": [99]}, "altered"),
        ({"environment": {"processes": 10**9}}, "rank-1 is not a run"),
        ({"checkpoints": [first | {"file": f"../{first['file']}"}]}, "altered"),
        ({"optimizers": [replace(manifest.optimizers[0], name="os.system")]}, "register_optimizer"),
    ]:
        folder.write_manifest(replace(manifest, **changes))
        with pytest.raises(pk.PathKernelError, match=match):
            job.load(folder.path)
    folder.write_manifest(manifest)
    (folder.path / first["file"]).unlink()
    (folder.path / first["file"]).symlink_to(tmp_path / first["file"])
    with pytest.raises(pk.PathKernelError, match="is a link"):
        job.load(folder.path)


def test_two_writers_cannot_share_a_folder(tmp_path):
    with pk.record(tmp_path, *fresh()[:2], classify), pytest.raises(pk.PathKernelError, match="Another recorder"):
        pk.record(tmp_path, *fresh()[:2], classify, resume=True)


def size_of(path, kind):
    return sum(file.stat().st_size for file in path.glob(f"{kind}-*"))


def test_checkpoints_thin_themselves_and_examples_are_stored_once(tmp_path):
    Job("grouped", epochs=1).record(tmp_path / "short")
    Job("grouped", epochs=70).record(tmp_path / "long", disk="60kB")
    first = min((tmp_path / "long").glob("checkpoint-*")).stat().st_size
    assert 30_000 < size_of(tmp_path / "long", "checkpoint") - first <= 60_000
    assert size_of(tmp_path / "long", "examples") == size_of(tmp_path / "short", "examples")


class Noisy(TensorDataset):
    def __init__(self, x, y, private=False):
        super().__init__(x, y)
        self.generator = torch.Generator().manual_seed(0) if private else None

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(x.shape, generator=self.generator) + 0.1 * torch.rand(()), y


def augmented(rec, optimizer, loader):
    for _ in range(12):
        for batch in rec.batches(loader):
            step(rec, optimizer, batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_augmented_views_past_the_budget_are_made_again_from_the_data(workers, tmp_path):
    def record(path, **options):
        model, optimizer, data = fresh("grouped")
        loader = DataLoader(Noisy(*data), 5, shuffle=True, num_workers=workers)
        with pk.record(path, model, optimizer, classify, **options) as rec:
            augmented(rec, optimizer, loader)
        return model, data, loader

    record(tmp_path / "stored")
    with pytest.warns(UserWarning, match="data=loader"):
        model, data, loader = record(tmp_path / "remade", disk="10kB")
    assert size_of(tmp_path / "remade", "examples") < size_of(tmp_path / "stored", "examples") / 4
    expected = pk.load(tmp_path / "stored", model, classify).explain(data).contributions
    torch.testing.assert_close(
        pk.load(tmp_path / "remade", model, classify, data=loader).explain(data).contributions, expected
    )
    for given, match in [(None, "data=loader"), (TensorDataset(*data), "does not give the batches")]:
        with pytest.raises(pk.PathKernelError, match=match):
            pk.load(tmp_path / "remade", model, classify, data=given).explain(data)


def test_views_that_cannot_be_made_again_are_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "DEFAULT_DISK", 1000)

    def loop(rec, model, optimizer, data):
        augmented(rec, optimizer, DataLoader(Noisy(*data, private=True), 5))

    followed(tmp_path, loop, case="grouped")


def test_a_run_of_format_version_1_opens_whole():
    folder = Path(__file__).parent / "format_1"
    expected = json.loads((folder / "expected.json").read_text())
    job = Job("cnn_batch_norm", regularizer=lambda model: 0.01 * model[8].weight.square().sum())
    run = job.load(folder / "run")
    queries = (torch.tensor(expected["x"], dtype=torch.float64), torch.tensor(expected["y"]))
    assert (run.complete, run.steps, run.ids) == (True, expected["steps"], expected["ids"])
    found = run.explain(queries)
    assert_adds_up(found, 1e-7)
    torch.testing.assert_close(found.contributions, torch.tensor(expected["naive"]).double(), atol=2e-3, rtol=0.02)
    torch.testing.assert_close(found.prediction, torch.tensor(expected["prediction"], dtype=torch.float64))
