"""What each of two processes does in test_distributed.py. It is started by torchrun."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pathkernel as pk
from pathkernel.core import processes
from pathkernel.sweep.contributions import ContributionSweep
from tests.loops import fresh, full_batch
from tests.models import classify

EXAMPLES, EPOCHS = 12, 7


def train(path, case, model, optimizer, epochs, **options):
    data = fresh(case, EXAMPLES)[2]
    sampler = DistributedSampler(TensorDataset(*data))
    loader = DataLoader(sampler.dataset, 2, sampler=sampler)
    with pk.record(path, DistributedDataParallel(model), optimizer, classify, **options) as rec:
        for epoch in epochs:
            sampler.set_epoch(epoch)
            torch.manual_seed(10 * epoch + dist.get_rank())
            for batch in rec.batches(loader):
                optimizer.zero_grad()
                rec.loss(batch).mean().backward()
                rec.clip_grad_norm_(0.5)
                optimizer.step()


def steps_on_disk_after_rank_0_saves(path):
    model, optimizer, data = fresh()
    with pk.record(path, DistributedDataParallel(model), optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 8)
        if dist.get_rank() == 0:
            optimizer.state_dict()
        full_batch(rec, optimizer, data, 2)
        dist.barrier()
        steps = pk.describe(path)["steps"]
        dist.barrier()
    return steps


def main(folder):
    dist.init_process_group("gloo")
    for case in ("mlp", "transformer", "cnn_batch_norm"):
        model, optimizer, data = fresh(case, EXAMPLES)
        train(folder / case, case, model, optimizer, range(3))
        train(folder / case, case, model, optimizer, range(3, EPOCHS), resume=True)
        sizes, start = [], ContributionSweep.__init__
        ContributionSweep.__init__ = lambda self, question, **options: (
            sizes.append(question.queries.count) or start(self, question, **options)  # noqa: B023
        )
        run, queries = pk.load(folder / case, model, classify), tuple(part[:5] for part in data)
        results = {"contributions": run.explain(queries).contributions, "sizes": torch.tensor(sizes)}
        ContributionSweep.__init__ = start
        results["effects"] = run.effects(queries, curvature="exact").values
        save_file({**results, **model.state_dict()}, folder / f"{case}-{dist.get_rank()}.safetensors")
    (folder / "saved.txt").write_text(str(steps_on_disk_after_rank_0_saves(folder / "saved")))
    processes._PATIENCE = 0.1
    if dist.get_rank() == 0:
        save_file({"contributions": run.explain(queries).contributions}, folder / "alone.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
