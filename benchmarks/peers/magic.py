"""bergson's MAGIC, which differentiates through its own trainer, one query at a time.

Only bergson's command line starts an experiment tracker, and this calls the trainer directly.
"""

from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
import torchopt
from bergson.magic import BackwardState, Trainer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.measure import Clock

EPS_ROOT = 1e-17  # bergson's default


class Stream:
    """The plain run's batches and random states, in the form of bergson's DataStream."""

    def __init__(self, workload):
        self.data, self.steps = workload.data, []
        self.weights = torch.ones(len(self.data[0]), requires_grad=True)

        def noting(model, batch):
            self.steps.append((batch[-1], torch.get_rng_state()))
            return workload.loss(model, batch)

        replace(workload, data=(*self.data, torch.arange(len(self.weights))), loss=noting).train()

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, step):
        ids, random = self.steps[step]
        batch = tuple(part[ids] for part in self.data)
        return {"batch": batch, "weights": self.weights[ids], "random": random, "shift_loss_mask": torch.ones(len(ids))}


class WeightedLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch, weights, random, shift_loss_mask):
        torch.set_rng_state(random)
        return (self.loss(self.model, batch).reshape(len(weights), -1).mean(1) * weights).mean()


def differentiable(optimizer):
    group = optimizer.defaults
    if isinstance(optimizer, torch.optim.SGD):
        return torchopt.sgd(group["lr"], group["momentum"], weight_decay=group["weight_decay"])
    return torchopt.adamw(group["lr"], group["betas"], group["eps"], group["weight_decay"], eps_root=EPS_ROOT)


def magic(workload, queries, clock):
    """The scores, and the outputs at which its trainer ended. Its forward training is left out of `clock`."""
    stream, (model, optimizer) = Stream(workload), workload.start(0)
    trainer, state = Trainer.initialize(WeightedLoss(model, workload.loss), differentiable(optimizer))
    options = {"inplace": True, "max_grad_norm": workload.clip}
    with TemporaryDirectory() as folder, sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        state = trainer.train(state, stream, save_dir=folder, **options)
        with clock:
            with state.activate(trainer.model) as parameters:
                outputs, weights = workload.output(model.eval(), queries), list(parameters.values())
                gradients = [torch.autograd.grad(each, weights, retain_graph=True) for each in outputs]
            model.train()
            scores = []
            for gradient in gradients:
                moments = [torch.zeros_like(each) for each in state.differentiable_tensors()[len(parameters) :]]
                named = dict(zip(parameters, gradient, strict=True))
                end = BackwardState(named, moments, torch.zeros_like(stream.weights))
                scores.append(trainer.backward(folder, stream, end, state, cleanup=False, **options).weight_grads)
    return torch.stack(scores), outputs.detach()


def trials(workload, checkpoints, queries):
    """The setting says how far its trainer ended from the plain run, whose retraining it is asked to predict."""
    scores, outputs = magic(workload, queries, clock := Clock())
    with torch.no_grad():
        plain = workload.output(checkpoints[-1], queries)
    yield f"outputs drift {(outputs - plain).norm() / plain.norm():.0e}", scores, clock.seconds
