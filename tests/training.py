"""One small training job, run plainly, under a recorder, or under the naive reference."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import optim

import pathkernel as pk
from tests.models import MODELS
from tests.reference import Naive

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, lr=0.05),
    "momentum": lambda p: optim.SGD(p, lr=0.03, momentum=0.9, weight_decay=0.05),
    "dampened": lambda p: optim.SGD(p, lr=0.03, momentum=0.8, dampening=0.3, foreach=True),
    "nesterov": lambda p: optim.SGD(p, lr=0.02, momentum=0.8, nesterov=True, weight_decay=0.05, foreach=True),
    "ascent": lambda p: optim.SGD(p, lr=0.01, momentum=0.5, weight_decay=0.1, maximize=True, fused=True),
    "adam": lambda p: optim.Adam(p, lr=0.01, weight_decay=0.05),
    "amsgrad": lambda p: optim.Adam(p, lr=0.01, betas=(0.8, 0.7), amsgrad=True, maximize=True),
    "adam_without_momentum": lambda p: optim.Adam(p, lr=torch.tensor(0.01).double(), betas=(0.0, 0.9)),
    "adamw": lambda p: optim.AdamW(p, lr=0.01, weight_decay=0.3),
    "adamw_fused": lambda p: optim.AdamW(p, lr=0.01, weight_decay=0.3, fused=True),
    "adamax": lambda p: optim.Adamax(p, lr=0.01, weight_decay=0.05),
    "nadam": lambda p: optim.NAdam(p, lr=0.01, weight_decay=0.05),
    "nadam_decoupled": lambda p: optim.NAdam(p, lr=0.01, weight_decay=0.3, decoupled_weight_decay=True, foreach=True),
    "radam": lambda p: optim.RAdam(p, lr=0.03, betas=(0.9, 0.9), weight_decay=0.05),
    "radam_decoupled": lambda p: optim.RAdam(p, lr=0.03, weight_decay=0.3, decoupled_weight_decay=True),
    "rmsprop": lambda p: optim.RMSprop(p, lr=0.002, weight_decay=0.05),
    "rmsprop_centered": lambda p: optim.RMSprop(p, lr=0.002, alpha=0.9, momentum=0.7, centered=True, weight_decay=0.05),
    "adagrad": lambda p: optim.Adagrad(p, lr=0.02, lr_decay=0.1, weight_decay=0.05, initial_accumulator_value=0.1),
    "adadelta": lambda p: optim.Adadelta(p, lr=2.0, weight_decay=0.05),
    "adafactor": lambda p: optim.Adafactor(p, lr=0.02, weight_decay=0.3),
    "adafactor_clipped": lambda p: optim.Adafactor(p, lr=0.02, d=1.0, eps=(1e-4, 1.0), maximize=True, foreach=True),
    "asgd": lambda p: optim.ASGD(p, lr=0.05, lambd=0.5, weight_decay=0.05),
}


def penalty(model):
    return 0.02 * sum(p.pow(4).sum() for p in model.parameters() if p.requires_grad)


@dataclass
class Job:
    """Shuffled batches with a short last one, on a schedule. The optimizer's factory may return a list."""

    case: str = "mlp"
    optimizer: Callable = OPTIMIZERS["adamw"]
    examples: int = 11
    batch: int = 4
    epochs: int = 3
    accumulate: int = 1
    clip: float | None = None
    regularizer: Callable | None = None
    reduce: Callable = torch.mean
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    trained: torch.nn.Module = field(init=False)

    def __post_init__(self):
        case = MODELS[self.case]
        self.initial, self.loss = case.model().to(self.device, self.dtype), case.loss
        self.data, self.queries = (tuple(map(self._cast, case.data(size))) for size in (self.examples, 3))

    def _cast(self, tensor):
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def start(self):
        self.trained = copy.deepcopy(self.initial)
        made = self.optimizer(self.trained.parameters())
        return self.trained, made if isinstance(made, list) else [made]

    def loop(self, optimizers, backward, clip, step, zero_grad):
        torch.manual_seed(1)
        schedules = [optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
        for _ in range(self.epochs):
            for ids in torch.randperm(self.examples).split(self.batch):
                zero_grad()
                for part in ids.chunk(self.accumulate):
                    backward(tuple(tensor[part] for tensor in self.data), part)
                if self.clip:
                    clip(self.clip)
                step()
            for schedule in schedules:
                schedule.step()

    def train(self, example_weights=None):
        """Without a recorder. `example_weights` multiply the examples' losses."""
        model, optimizers = self.start()

        def backward(batch, ids):
            losses = self.loss(model, batch)
            if example_weights is not None:
                losses = losses * example_weights[ids].view(-1, *(1,) * (losses.ndim - 1))
            (self.reduce(losses) + (self.regularizer(model) if self.regularizer else 0)).backward()

        def clip(max_norm):
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

        self.loop(optimizers, backward, clip, lambda: [each.step() for each in optimizers], model.zero_grad)
        return model

    def record(self, path, **options):
        model, optimizers = self.start()
        with pk.record(path, model, optimizers, self.loss, regularizer=self.regularizer, **options) as rec:

            def backward(batch, ids):
                (self.reduce(rec.loss(batch, ids)) + (rec.regularizer() if self.regularizer else 0)).backward()

            self.loop(
                optimizers, backward, rec.clip_grad_norm_, lambda: [o.step() for o in optimizers], model.zero_grad
            )
        return self.load(path)

    def load(self, path, **options):
        untrained = MODELS[self.case].model().to(self.device, self.dtype)
        return pk.load(path, untrained, self.loss, regularizer=self.regularizer, **options)

    def naive(self, **options):
        model, optimizers = self.start()
        naive = Naive(
            model, optimizers, self.loss, self.examples, self.queries, regularizer=self.regularizer, **options
        )
        backward = lambda batch, ids: naive.backward(batch, ids, self.reduce)  # noqa: E731
        self.loop(optimizers, backward, naive.clip, naive.step, naive.zero_grad)
        return naive


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_adds_up(why, tolerance=1e-10):
    """From the terms themselves, not from the residual that the result states."""
    terms = torch.cat([why.contributions, torch.stack([why.initial, why.regularization, why.unattributed], 1)], 1)
    assert ((terms.double().sum(1) - why.prediction).abs() <= tolerance * terms.abs().sum(1)).all()
    assert why.relative_residual.max() <= tolerance
