"""A GPU idles while the host reads a value from it. These tests count such reads, with the CPU standing in for one."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from pathkernel.sweep.contributions import explain
from pathkernel.sweep.quadrature import Quadrature
from tests.training import OPTIMIZERS, Job, penalty

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten._unique2, aten.masked_select, aten.is_nonzero}


class Device(TorchDispatchMode):
    """All that is computed from the parameters is on the device."""

    def __init__(self, parameters):
        super().__init__()
        self.waits, self._memory = 0, WeakIdKeyDictionary()
        self.place(parameters)

    def place(self, values):
        self._memory.update(dict.fromkeys(storages(values)))

    def holds(self, values):
        return any(each in self._memory for each in storages(values))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if self.holds([args, kwargs]):
            masked = function is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
            self.waits += function.overloadpacket in WAITING or masked
            self.place([result, args] if "fused" in function.__name__ else result)
        return result


class Copies(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.cpu, Tensor.tolist, Tensor.numpy) and self.device.holds(args):
            self.device.waits += 1
            args = [torch.tensor(args[0].tolist(), dtype=args[0].dtype).view(args[0].shape)]
        return function(*args, **(kwargs or {}))


def storages(values):
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]


def waits(job, path, ask):
    run = job.record(path)
    with Device(run._replica.flat.tensors) as device, Copies(device):
        ask(run, job)
    return device.waits


def contributions(run, job, tolerance=1e9):
    with run._asking(job.queries, None, 10**9) as queries:
        explain(run._replica, queries, run.subject, 10**9, quadrature=Quadrature(tolerance))


QUESTIONS = {
    "explain": contributions,
    "explain, with every step split": lambda run, job: contributions(run, job, 0),
    "exact effects": lambda run, job: run.effects(job.queries, curvature="exact"),
    "gauss-newton effects": lambda run, job: run.effects(job.queries, curvature="gauss-newton"),
    "retrain": lambda run, job: run.retrain([0]),
}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    ("case", "optimizer"), [("mlp", "momentum"), ("language_model", "adamw_fused"), ("cnn_batch_norm", "adamw")]
)
def test_more_steps_between_checkpoints_add_no_waits(case, optimizer, question, tmp_path):
    jobs = (Job(case, OPTIMIZERS[optimizer], examples=8, epochs=n, clip=0.5, regularizer=penalty) for n in (3, 6))
    short, long = (waits(job, tmp_path / str(job.epochs), QUESTIONS[question]) for job in jobs)
    assert 0 < long <= short


def test_a_loss_that_reads_a_value_is_counted(tmp_path):
    def ask(run, job):
        run.explain(job.queries, lambda model, batch: (values := job.loss(model, batch)) * bool(values.max() > 0))

    short, long = (waits(Job(examples=8, epochs=n), tmp_path / str(n), ask) for n in (3, 6))
    assert long >= short + 6
