"""A stand-in for the training path of a model whose checkpoints are gone.

The final model has learned its examples, so their gradients are nearly zero there and say little. Those of models that
are still learning say much more, and they need not be the very ones that training went through.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pathkernel.core.memory import bytes_in
from pathkernel.core.progress import progress
from pathkernel.indexing.building import Route
from pathkernel.indexing.checkpoints import differences
from pathkernel.indexing.corpus import ROWS, Corpus, Labelled, reseed, spread
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.path import ModelPath, Weights, is_large


class _Setback(NamedTuple):
    """All three are shares of a weight matrix's root mean square."""

    kept: float
    noise: float
    learning_rate: float


_GENTLE, _HARSH = _Setback(0.4, 0.2, 0.035), _Setback(0.2, 0.5, 0.05)
_LEAST_STEPS, _MOST_STEPS = 32, 256
_RESTARTS = 3
_HELD_OUT = 128  # examples
# Shares of the way from the loss of a model that knows nothing to that of the user's.
_RECOVERED, _UNHARMED = 0.2, 0.9
_ON_THE_LINE = (1 / 3, 2 / 3)
_ZERO_AT_FIRST = ("lora_B", "lora_embedding_A")  # the half of a LoRA adapter that starts at zero


def most_stand_ins(path: ModelPath) -> int:
    return 2 if is_large(path.model) else 2 * _RESTARTS


def stand_in(path: ModelPath, loss: Evaluator, corpus: Corpus, base: Weights | None) -> Route:
    """Models to average over before the final one, or none where that alone is better."""
    if base is not None or _adapters(path):
        origin = "the base" if base else "zero"
        reason = f"a stand-in path of {len(_ON_THE_LINE) + 1} models on the line from {origin} to the final weights"
        return Route("stand-in path", reason, line_from(path, _before_fine_tuning(path, base or {})))
    if sum(each.ndim > 1 for each in path.trained.values()) <= 1:
        return _alone("one layer was trained, and where it ends does not depend on its path")
    if _is_pretrained(path.model):
        return _alone("the model may be pretrained; give the base that it was fine-tuned from for a path")
    if (4 + most_stand_ins(path)) * bytes_in(path.trained.values()) > path.memory:
        return _alone("training a stand-in path does not fit in the memory budget")
    earlier = _retrained(path, loss, corpus)
    if not earlier:
        return _alone("a stand-in did not recover; give checkpoints, or the base of a fine-tuned model, for a path")
    return Route("stand-in path", f"a stand-in path of {len(earlier) + 1} models", earlier)


def _alone(why: str) -> Route:
    return Route("final weights", f"the final weights alone ({why})", [])


def _adapters(path: ModelPath) -> list[str]:
    return [name for name in path.trained if not set(_ZERO_AT_FIRST).isdisjoint(name.split("."))]


def _is_pretrained(model: nn.Module) -> bool:
    """Transformers and timm note where a model's weights came from. Shrinking those would ruin what they know."""
    return any(getattr(each, "name_or_path", "") or hasattr(each, "pretrained_cfg") for each in model.modules())


def line_from(path: ModelPath, start: Weights) -> Iterator[Weights]:
    """Models between ``start`` and the final one. Fine-tuning moves so little that they serve as well as real ones."""
    moving = {name: each for name, each in start.items() if each.is_floating_point()}
    for share in _ON_THE_LINE:
        yield {name: torch.lerp(each.to(path.final[name]), path.final[name], share) for name, each in moving.items()}


def _before_fine_tuning(path: ModelPath, base: Weights) -> Weights:
    # Beside an adapter, a matrix without a base may be a copy of a pretrained one. Otherwise it is a new head.
    new = _adapters(path) or [name for name, each in path.trained.items() if each.ndim > 1 and name not in base]
    return {name: torch.zeros_like(path.final[name]) for name in new} | dict(base)


def _retrained(path: ModelPath, loss: Evaluator, corpus: Corpus) -> list[Weights]:
    """The middles and the ends of a few short trainings, each from shrunken and noisy weights, until one fails."""
    batches = len(corpus.groups)
    per_batch = len(corpus.ids) / batches
    held_out = spread(batches, min(math.ceil(_HELD_OUT / per_batch), max(1, batches // 8)))
    kept = sorted(set(range(batches)) - set(held_out)) or held_out
    accumulated = max(1, round(ROWS / 2 / per_batch))
    steps = min(max(batches // accumulated, _LEAST_STEPS), _MOST_STEPS)

    def held_out_loss(weights: Weights) -> float:
        path.take(weights)
        chunks = (chunk for ids, batch in corpus.read_each(held_out) for chunk in loss.chunks(batch, len(ids)))
        total = sum(float(loss.values(chunk).detach().float().sum()) for chunk in chunks)
        path.take({})
        return total

    learned = held_out_loss({})
    blank = held_out_loss({name: torch.zeros_like(each) for name, each in path.trained.items() if each.ndim > 1})
    middles, ends, setback = [], [], _GENTLE
    restarts = most_stand_ins(path) // 2
    with progress("Training a stand-in path", restarts * steps) as advance:
        for seed in range(restarts):
            reseed(seed, path.device)
            trainee = _Trainee(path, loss, setback)
            ignorant = min(held_out_loss(trainee.weights()), math.inf if math.isnan(blank) else blank)
            stream = corpus.read_each(_shuffled(kept, steps * accumulated), view=seed + 1)
            for step in range(steps):
                trainee.step([next(stream) for _ in range(accumulated)], seed * steps + step)
                if step + 1 == steps // 2:
                    middles.append(trainee.weights())
                advance()
            ends.append(trainee.weights())
            gained = ignorant - held_out_loss(ends[-1])
            if not gained >= _RECOVERED * (ignorant - learned):
                return [*middles[:-1], *ends[:-1]]
            if gained >= _UNHARMED * (ignorant - learned):  # too like the final model to add much
                setback = _HARSH
    return [*middles, *ends]


def _shuffled(numbers: Sequence[int], count: int) -> list[int]:
    epochs = [torch.randperm(len(numbers)) for _ in range(math.ceil(count / len(numbers)))]
    return [numbers[place] for place in torch.cat(epochs)[:count].tolist()]


class _Trainee:
    """A copy of the final model that has forgotten most of what it knew, and learns it again with Adam."""

    def __init__(self, path: ModelPath, loss: Evaluator, setback: _Setback) -> None:
        self._path, self._loss = path, loss
        self._twin = ModelPath(path.model, path.loss, list(path.trained), path.memory)
        for module in self._twin.model.modules():
            # A frozen layer keeps its statistics.
            own = list(module.parameters(recurse=False))
            module.training = not own or any(each.requires_grad for each in own)
        parameters = list(self._twin.trained.values())
        sizes = [_root_mean_square(each) if each.ndim > 1 else 0.0 for each in parameters]
        typical = statistics.median([size for size in sizes if size] or [1.0])
        groups = []
        with torch.no_grad():
            for parameter, size in zip(parameters, sizes, strict=True):
                if size:
                    parameter.mul_(setback.kept).add_(torch.randn_like(parameter), alpha=setback.noise * size)
                groups.append({"params": [parameter], "lr": setback.learning_rate * (size or typical)})
        self._optimizer = torch.optim.Adam(groups)

    def step(self, batches: Sequence[Labelled], seed: int) -> None:
        self._optimizer.zero_grad()
        for ids, batch in batches:
            for chunk in self._loss.chunks(batch, len(ids), repeat=False):
                self._loss.raw(chunk, seed, self._twin.model).sum().div(ROWS).backward()
        for parameter in self._twin.trained.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        self._optimizer.step()

    def weights(self) -> Weights:
        tensors = self._twin.trained | self._twin.flat.buffers()
        state = {name: each.detach().clone() for name, each in tensors.items() if name in self._path.final}
        return differences(state, self._path)


def _root_mean_square(weight: Tensor) -> float:
    return float(weight.detach().float().square().mean().sqrt())
