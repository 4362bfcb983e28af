import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import optim
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler

import pathkernel as pk
from tests.loops import fresh
from tests.models import classify
from tests.recorder.distributed_job import EPOCHS, EXAMPLES
from tests.training import assert_adds_up

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={port}", "-m", "tests.recorder.distributed_job", str(folder)]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return folder


@pytest.mark.parametrize("case", ["mlp", "transformer", "cnn_batch_norm"])
def test_one_process_and_two_give_the_same_answer(folder, case):
    model, _, data = fresh(case, EXAMPLES)
    run, queries = pk.load(folder / case, model, classify), tuple(part[:5] for part in data)
    why, effects = run.explain(queries), run.effects(queries, curvature="exact")
    assert_adds_up(why, 1e-8)
    assert (run.steps, run.ids) == (3 * EPOCHS, list(range(EXAMPLES)))
    for id_ in run.ids:
        assert torch.equal(run.example(id_)[0][0], data[0][id_])
    ranks = [load_file(folder / f"{case}-{rank}.safetensors") for rank in range(2)]
    assert [results["sizes"].tolist() for results in ranks] == [[2], [3]]
    for results in ranks:
        torch.testing.assert_close(results["contributions"], why.contributions)
        torch.testing.assert_close(results["effects"], effects.values)
    for name, value in run.model().state_dict().items():
        torch.testing.assert_close(value, ranks[0][name])


def test_two_processes_explain_as_one_with_their_batches_joined(folder, tmp_path):
    model, optimizer, data = fresh("mlp", EXAMPLES)
    samplers = [DistributedSampler(range(EXAMPLES), 2, rank) for rank in range(2)]
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        for epoch in range(EPOCHS):
            for sampler in samplers:
                sampler.set_epoch(epoch)
            for ids in torch.tensor([list(sampler) for sampler in samplers]).split(2, 1):
                optimizer.zero_grad()
                rec.loss(tuple(part[ids.flatten()] for part in data), ids.flatten()).mean().backward()
                rec.clip_grad_norm_(0.5)
                optimizer.step()
    why = pk.load(tmp_path, model, classify).explain(tuple(part[:5] for part in data))
    torch.testing.assert_close(load_file(folder / "mlp-0.safetensors")["contributions"], why.contributions)


def test_a_process_that_asks_alone_gets_its_answer(folder):
    alone, together = (load_file(folder / f"{name}.safetensors") for name in ("alone", "cnn_batch_norm-0"))
    torch.testing.assert_close(alone["contributions"], together["contributions"])


def test_all_ranks_keep_up_with_a_checkpoint_that_rank_0_saves(folder):
    assert int((folder / "saved.txt").read_text()) >= 8


def test_sharded_parameters_are_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(fresh()[0], mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        with pytest.raises(pk.PathKernelError, match="FSDP"):
            pk.record(tmp_path, model, optim.SGD(model.parameters()), classify)
    finally:
        dist.destroy_process_group()
