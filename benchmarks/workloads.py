"""The training jobs that the benchmarks share. Each runs the same loop plainly or under a recorder."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, TensorDataset

import pathkernel as pk
from benchmarks import networks
from benchmarks.data import FASHION_MNIST, idx_images
from benchmarks.speed.floors import Passes, Work

OPTIMIZERS = {
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9),
    "adamw": partial(optim.AdamW, lr=1e-3, weight_decay=0.01),
}


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def next_token(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="none").view_as(batch[1])


def margin(model, batch):
    """The label's logit minus the logsumexp of the others."""
    logits, labels = model(batch[0]), batch[1][:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)


def log_likelihood(model, batch):
    return -next_token(model, batch).sum(1)


@dataclass(frozen=True)
class Workload:
    name: str
    network: Callable[[], nn.Module]
    optimizer: Callable
    data: tuple[torch.Tensor, ...]
    test: tuple[torch.Tensor, ...]
    loss: Callable = cross_entropy
    output: Callable = margin
    epochs: int = 10
    batch: int = 64
    clip: float | None = None
    schedule: Callable | None = None  # takes the optimizer and the number of steps
    dataset: Callable[..., Dataset] | None = None  # for jobs that load their data through a DataLoader
    device: str = "cpu"
    memory: str | None = None  # the budget for questions

    def queries(self, count=64):
        return tuple(part[:count].to(self.device, copy=True) for part in self.test)

    def subset(self, rows):
        return replace(self, data=tuple(part[rows] for part in self.data))

    def loader(self):
        return DataLoader((self.dataset or TensorDataset)(*self.data), self.batch, shuffle=True)

    def start(self, seed):
        torch.manual_seed(seed)
        model = self.network().to(self.device)
        return model, self.optimizer(model.parameters())

    def train(self, seed=0, *, weights=None, checkpoints=None):
        """The trained model. `weights` multiply the losses, and `checkpoints` gets a copy after each epoch."""
        model, optimizer = self.start(seed)

        def loss(batch, ids):
            losses = self.loss(model, batch)
            return losses if weights is None else losses * weights[ids].view(-1, *(1,) * (losses.ndim - 1))

        for _ in self._epochs(optimizer, loss, lambda norm: nn.utils.clip_grad_norm_(model.parameters(), norm)):
            if checkpoints is not None:
                checkpoints.append(copy.deepcopy(model).eval())
        return model.eval()

    def record(self, path, seed=0):
        model, optimizer = self.start(seed)
        with pk.record(path, model, optimizer, self.loss) as rec:
            for _ in self._epochs(optimizer, rec.loss, rec.clip_grad_norm_, rec.batches):
                pass
        return model.eval()

    def load(self, path, **options):
        return pk.load(path, self.network().to(self.device), self.loss, data=self.loader(), **options)

    def shortened(self, steps):
        """About that many steps. It keeps the epochs and loses examples, down to four batches."""
        batches = min(max(4, steps // self.epochs), steps, len(self.loader()))
        rows = torch.arange(min(batches * self.batch, len(self.data[0])))
        return replace(self.subset(rows), epochs=steps // batches)

    def fit(self, folder, clock):
        with clock:
            return self.record(folder) if folder else self.train()

    def opened(self, folder, count):
        return partial(self.load, folder, memory=self.memory), self.queries(count), self.output

    def work(self, folder=None):
        examples, batches = len(self.data[0]), len(self.loader())
        model = self.network()
        passes = Passes.count(model, self.loss, tuple(part[:2] for part in self.data))
        adaptive = not isinstance(self.optimizer(model.parameters()), optim.SGD)
        return Work(passes, examples, self.epochs * batches, examples / batches, adaptive=adaptive)

    def _epochs(self, optimizer, loss, clip, follow=iter):
        """Batches are sliced from tensors where possible: the fastest plain loop is the fair one to compare with."""
        loader = self.loader()
        schedule = self.schedule and self.schedule(optimizer, self.epochs * len(loader))
        for epoch in range(self.epochs):
            for batch, ids in ((batch, None) for batch in follow(loader)) if self.dataset else self._slices():
                optimizer.zero_grad()
                loss(batch if self.device == "cpu" else [part.to(self.device) for part in batch], ids).mean().backward()
                if self.clip:
                    clip(self.clip)
                optimizer.step()
                if schedule:
                    schedule.step()
            yield epoch

    def _slices(self):
        for ids in torch.randperm(len(self.data[0])).split(self.batch):
            yield tuple(part[ids] for part in self.data), ids


def fashion(folder=FASHION_MNIST, examples=5000):
    """The first training images and all test images, standardised."""
    (x, y), (x_test, y_test) = idx_images(folder, "train", examples), idx_images(folder, "t10k")
    return ((x - x.mean()) / x.std(), y), ((x_test - x.mean()) / x.std(), y_test)


def mlp(optimizer="momentum", *, activation=nn.ReLU, folder=FASHION_MNIST):
    network = partial(networks.image_perceptron, activation)
    return Workload(f"mlp, {optimizer}", network, OPTIMIZERS[optimizer], *fashion(folder))


def cnn(*, folder=FASHION_MNIST):
    return Workload("cnn", networks.pooled_convolutions, partial(optim.AdamW, lr=3e-3), *fashion(folder))


def gpt(data, *, examples=1024, length=32, epochs=4):
    """A character model on the first passages of Tiny Shakespeare. The last passages are the test set."""
    text = torch.tensor(list((Path(data) / "tiny-shakespeare" / "input.txt").read_bytes()))
    alphabet, codes = text.unique(return_inverse=True)
    passages = codes.unfold(0, length + 1, length)
    train, test = ((part[:, :-1].clone(), part[:, 1:].clone()) for part in (passages[:examples], passages[-1000:]))
    return Workload(
        "gpt",
        partial(networks.GPT, len(alphabet), length),
        partial(optim.AdamW, lr=1e-3),
        train,
        test,
        next_token,
        log_likelihood,
        epochs=epochs,
        clip=1.0,
    )


class Augmented(TensorDataset):
    """Random crops and flips."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left, flip = (int(torch.randint(high, ())) for high in (9, 9, 2))
        image = F.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        return image.flip(2) if flip else image, label


def resnet(train, test, *, epochs=30):
    """`train` and `test` are CIFAR-10's standardised images with their labels."""
    return Workload(
        "resnet",
        networks.residual_network,
        partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
        train,
        test,
        epochs=epochs,
        batch=128,
        schedule=optim.lr_scheduler.CosineAnnealingLR,
        dataset=Augmented,
    )
