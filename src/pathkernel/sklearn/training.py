"""The training loop, with and without a recording."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pathkernel as pk
from pathkernel.core.progress import progress
from pathkernel.sklearn.network import Shape, TableNetwork, untrained
from pathkernel.tabular.features import Inputs

LEARNING_RATE = 0.02
DECAY_OVER_RUN = 2.0  # learning rate times weight decay times steps, at most; long runs must not forget their start
EPOCHS = 5
FEWEST_STEPS = 50


def loss(model: nn.Module, batch: Inputs) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the outputs. The labels are class indices, or standardised targets.

    This is the loss that `pathkernel.load` needs for an estimator's run.
    """
    outputs, labels = model(**batch), batch["labels"]
    if labels.is_floating_point():
        losses = F.mse_loss(outputs[:, 0], labels.to(outputs), reduction="none") / 2
    else:
        # In float32, the gradient of a row that is fitted well is mostly rounding, and so is its contribution.
        losses = F.cross_entropy(outputs.double(), labels, reduction="none")
    return losses * batch["importance"] if "importance" in batch else losses, outputs


def batches_per_epoch(rows: int) -> int:
    return math.ceil(rows / (512 if rows > 20_000 else 256))


def shortest_training(rows: int) -> int:
    return max(FEWEST_STEPS, EPOCHS * batches_per_epoch(rows))


def shuffled(rows: Tensor, steps: int, seed: int) -> list[Tensor]:
    """Whole epochs of nearly equal batches, at least ``steps`` in all, so that every row is seen equally often."""
    random, count = torch.Generator().manual_seed(seed), batches_per_epoch(len(rows))
    epochs = (rows[torch.randperm(len(rows), generator=random)] for _ in range(math.ceil(steps / count)))
    return [batch for epoch in epochs for batch in epoch.tensor_split(count)]


def learning_rates(steps: int) -> Iterator[float]:
    """Up for the first tenth of training, then down to zero."""
    return (LEARNING_RATE * min(1, (step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps)) for step in range(steps))


def select(data: Inputs, rows: Tensor | np.ndarray) -> Inputs:
    return {name: tensor.index_select(0, torch.as_tensor(rows)) for name, tensor in data.items()}


@torch.enable_grad()
def train(
    shape: Shape, data: Inputs, rows: np.ndarray, *, steps: int, seed: int, record: Path | None = None
) -> TableNetwork:
    """A new network, trained on those ``rows`` of ``data``. In the recording, an example's id is its row."""
    network, batches = untrained(shape, seed), shuffled(torch.from_numpy(rows), steps, seed)
    decay = min(0.3, DECAY_OVER_RUN / (LEARNING_RATE * len(batches)))
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95), weight_decay=decay, fused=True)
    recording = nullcontext() if record is None else pk.record(record, network, optimizer, loss)
    with recording as recorder, progress("Training", len(batches)) as advance:
        for ids, rate in zip(batches, learning_rates(len(batches)), strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            batch = select(data, ids)
            losses, _ = loss(network, batch) if recorder is None else recorder.loss(batch, ids=ids)
            losses.mean().backward()
            optimizer.step()
            advance()
    return network.eval()
