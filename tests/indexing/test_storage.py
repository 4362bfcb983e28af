"""The folder: what it refuses, and builds that are killed, shared or short of disk."""

import copy
import errno
import json
import multiprocessing
import os
import shutil
import signal

import pytest
import safetensors.torch
import torch
from torch import nn

import pathkernel as pk
from pathkernel.indexing import building
from pathkernel.indexing.files import IndexFolder
from tests.indexing.jobs import perceptron, rows
from tests.models import classify

forking = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@pytest.fixture
def folder(index, tmp_path):
    return shutil.copytree(index.path, tmp_path / "moved")


def build(folder, job, **options):
    return pk.build_index(folder, job.model, classify, job.data, **{"checkpoints": job.checkpoints} | options)


def test_a_moved_index_gives_the_same_answers_without_its_data(job, index, folder):
    again = pk.load_index(folder, copy.deepcopy(job.model).train().requires_grad_(False), classify)
    assert again.effects(job.test).values.equal(index.effects(job.test).values)
    assert again.example(9)[0][0].equal(job.data[0][9])
    assert {file.suffix for file in folder.iterdir() if file.is_file()} == {".json", ".safetensors"}


def test_examples_that_were_not_kept_come_from_the_data(job, tmp_path):
    build(tmp_path, job, keep_examples=False)
    bare = pk.load_index(tmp_path, job.model, classify)
    assert bare.similar(rows(job.data, [9])).values.argmax() == 9
    with pytest.raises(pk.PathKernelError, match="data="):
        bare.effects(rows(job.test, [0])).report(tmp_path / "page.html")
    assert pk.load_index(tmp_path, job.model, classify, data=job.data).example(9)[0][0].equal(job.data[0][9])


def one_label_changed(data):
    return data[0], data[1].index_fill(0, torch.tensor(123), (data[1][123] + 1) % 10)


def with_relu(model):
    return nn.Sequential(model[0], nn.ReLU(), model[2])


def smoothed(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none", label_smoothing=0.01)


OTHERS = {
    "architecture": (lambda job: {"model": perceptron(9)}, "0.weight is", "another model"),
    "weights": (lambda job: {"model": perceptron()}, "weights are not those", "another model"),
    "activation": (lambda job: {"model": with_relu(job.model)}, "computes something else", "another loss"),
    "loss": (lambda job: {"loss": smoothed}, "other values", "another loss"),
    "label": (lambda job: {"data": one_label_changed(job.data)}, "has changed", "other data"),
    "length": (lambda job: {"data": rows(job.data, slice(150))}, "has 150 examples", "other data"),
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_model_loss_or_data_is_refused(job, index, folder, other):
    change, on_loading, on_building = OTHERS[other]
    given = {"model": job.model, "loss": classify, "data": job.data} | change(job)
    with pytest.raises(pk.PathKernelError, match=on_loading):
        pk.load_index(folder, **given)
    with pytest.raises(pk.PathKernelError, match=on_building):
        pk.build_index(folder, **given)
    assert build(folder, job).effects(job.test).values.equal(index.effects(job.test).values)


def test_other_checkpoints_and_other_folders_are_refused(job, folder, tmp_path):
    with pytest.raises(pk.PathKernelError, match="other checkpoints"):
        build(folder, job, checkpoints=job.checkpoints[:1])
    with pytest.raises(pk.PathKernelError, match="something other than an index"):
        build(tmp_path, job)
    with pytest.raises(pk.PathKernelError, match="is not an index"):
        pk.load_index(tmp_path, job.model, classify)


@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
@pytest.mark.parametrize("name", ["vectors-0.safetensors", "model-1.safetensors", "basis.safetensors", "index.json"])
def test_a_damaged_file_is_named(job, folder, name, damage):
    content = bytearray((folder / name).read_bytes())
    (folder / name).unlink()
    content[len(content) // 2] ^= 1
    if damage != "deleted":
        (folder / name).write_bytes(content[:-20] if damage == "cut" else content)
    with pytest.raises(pk.PathKernelError, match=name):
        pk.load_index(folder, job.model, classify).effects(job.test)


def test_a_later_format_asks_for_an_upgrade(job, folder):
    manifest = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(pk.PathKernelError, match="Upgrade"):
        pk.load_index(folder, job.model, classify)


def test_too_little_disk_is_refused_beforehand_and_a_full_one_costs_no_work(job, index, tmp_path, monkeypatch, caplog):
    real = sum(file.stat().st_size for file in index.path.glob("*.safetensors"))
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=int(0.9 * real))
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(pk.PathKernelError, match=r"needs about [\d.]+ MB"):
            build(tmp_path, job)
    save = safetensors.torch.save_file

    def until_full(tensors, file, metadata):
        if "vectors" in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, file, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", until_full)
        with pytest.raises(pk.PathKernelError, match="Free some space"):
            build(tmp_path, job)
    monkeypatch.delattr(building.CurvatureRows, "inverse")
    with caplog.at_level("INFO", "pathkernel"):
        assert build(tmp_path, job).effects(job.test).values.equal(index.effects(job.test).values)
    assert "Indexing 200 examples" in caplog.text


def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


@forking
@pytest.mark.parametrize("last", ["model-1", "vectors-2"])
def test_a_killed_build_goes_on(job, index, tmp_path, monkeypatch, last):
    monkeypatch.setattr(building, "_SMALLEST_SHARD", 50)

    def dying():
        sync = os.fsync
        draft = tmp_path / "building" / f"{last}.safetensors.draft"
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if draft.exists() else sync(file)
        build(tmp_path, job)

    process = in_a_process(dying)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(pk.PathKernelError, match="unfinished"):
        pk.load_index(tmp_path, job.model, classify)
    done = {file: file.stat().st_mtime_ns for file in tmp_path.glob("vectors-*")}
    torch.testing.assert_close(build(tmp_path, job).effects(job.test).values, index.effects(job.test).values)
    assert len(done) == (2 if last == "vectors-2" else 0)
    assert done == {file: file.stat().st_mtime_ns for file in done}


@forking
def test_processes_share_a_build(job, index, tmp_path, monkeypatch):
    """Each of the first two shards waits until another process has taken the other."""
    monkeypatch.setattr(building, "_SMALLEST_SHARD", 50)
    barrier, make_shard = multiprocessing.get_context("fork").Barrier(2), building.Build._shard

    def together(self, shard, *others):
        if shard < 2:
            barrier.wait(120)
        (tmp_path / f"made {shard}").touch(exist_ok=False)
        return make_shard(self, shard, *others)

    monkeypatch.setattr(building.Build, "_shard", together)
    process = in_a_process(lambda: build(tmp_path / "index", job))
    found = build(tmp_path / "index", job)
    process.join()
    assert process.exitcode == 0
    torch.testing.assert_close(found.effects(job.test).values, index.effects(job.test).values)


def test_a_build_of_something_else_is_left_to_its_process(job, folder):
    shared = IndexFolder(folder)
    with shared.presence() as presence:
        presence.acquire()
        shared.write_manifest(building.replace(shared.read_manifest(), complete=False))
        with pytest.raises(pk.PathKernelError, match="Another process is building"):
            build(folder, job, checkpoints=job.checkpoints[:1])
    assert "1 checkpoint " in build(folder, job, checkpoints=job.checkpoints[:1]).reason
