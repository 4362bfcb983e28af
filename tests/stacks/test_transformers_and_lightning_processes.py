"""Both stacks under DistributedDataParallel, in two gloo processes on loopback."""

import multiprocessing
import os
import socket

import pytest
import torch

import pathkernel as pk

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytest.importorskip("lightning")

from accelerate.state import AcceleratorState  # noqa: E402

from pathkernel.lightning import Record  # noqa: E402
from pathkernel.store.folder import Folder  # noqa: E402
from pathkernel.transformers import Trainer, load, record  # noqa: E402
from tests.stacks import test_lightning, test_transformers, tiny  # noqa: E402
from tests.stacks import test_transformers_subclasses as subclasses  # noqa: E402

pytestmark = [
    *test_lightning.pytestmark,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="forking saves the imports"),
]


def in_two_processes(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def join(rank):
        job = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in job.items()})
        work()

    torch.multiprocessing.start_processes(join, nprocs=2, start_method="fork")


def test_the_trainer_records_all_processes_as_one_run(tmp_path):
    def work():
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
        ours, stock = (
            test_transformers.trained(kind, tmp_path, tiny.gpt2, tiny.written(24), settings, test_transformers.LANGUAGE)
            for kind in (Trainer, transformers.Trainer)
        )
        assert test_lightning.same_weights(ours.model, stock.model)
        ours.save_model()

    in_two_processes(work)
    run, saved = load(tmp_path), transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert (run.ids, run.steps) == (list(range(24)), 4)
    torch.testing.assert_close(*map(test_transformers.weights, (run.model(), saved)))
    assert run.explain(tiny.FACTS).relative_residual.max() < 1e-5


@pytest.mark.parametrize("kind", [subclasses.Preferring, subclasses.Supervised])
def test_a_trainer_that_gathers_its_metrics_is_replayed_by_one_process(tmp_path, monkeypatch, kind):
    pytest.importorskip("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 4, "bf16": False}

    def work():
        AcceleratorState._reset_state(reset_partial_state=True)
        loop = kind(gentle=False, settings=settings | {"ddp_backend": "gloo", "ddp_find_unused_parameters": False})
        stock = subclasses.built(loop, tmp_path)
        stock.train()
        ours = record(subclasses.built(loop, tmp_path))
        ours.train()
        assert test_lightning.same_weights(ours.model, stock.model)

    in_two_processes(work)
    loop = kind(gentle=False, settings=settings)
    run = subclasses.opened(loop, tmp_path)
    assert (run.ids, run.steps) == (list(range(6)), 4)
    assert run.explain(loop.query).relative_residual < 1e-3


def test_every_process_has_written_the_steps_up_to_a_checkpoint(tmp_path):
    """Only the first process saves the optimizer, and a job that is killed must still resume."""

    class Looking(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = Folder(tmp_path / "_run").of_rank(args.process_index)
            assert folder.read_manifest().steps == state.global_step

    def work():
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = {"ddp_backend": "gloo", "max_steps": 5, "save_strategy": "steps", "save_steps": 5}
        test_transformers.trained(Trainer, tmp_path, settings=settings, callbacks=[Looking()])

    in_two_processes(work)


def test_lightning_records_all_processes_as_one_run(tmp_path):
    kind = test_lightning.Penalised

    def work():
        options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
        model = test_lightning.fit(kind, Record(tmp_path / "run"), **options)
        assert test_lightning.same_weights(model, test_lightning.fit(kind, **options))
        torch.save(test_transformers.weights(model), tmp_path / f"{os.environ['RANK']}.pt")

    in_two_processes(work)
    run = pk.load(tmp_path / "run", kind(), kind.losses, regularizer=kind.penalty)
    assert (run.ids, run.steps) == (list(range(22)), 6)
    torch.testing.assert_close(test_transformers.weights(run.model()), torch.load(tmp_path / "0.pt"))
    assert run.explain(test_lightning.QUERIES).relative_residual.max() < 1e-5
