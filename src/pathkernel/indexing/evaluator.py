"""Evaluates a loss or an output on a batch, in chunks that suit the memory and the function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.asking import can_split, gains_from_channels_last
from pathkernel.core.batches import Batch, batch_size, channels_last, copy_batch, leaves, take, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.losses import losses_of, unsqueezed
from pathkernel.core.memory import SHARED_CACHE, bytes_in, how_many, saved_bytes, within_cache
from pathkernel.core.queries import SAMPLE, Queries
from pathkernel.core.torch_private import operation
from pathkernel.gradients.graph import nodes_behind
from pathkernel.indexing.corpus import reseed
from pathkernel.indexing.path import ModelPath

DRAWS = 8
"""For a function that samples, the draws that one example's gradient is averaged over at each model."""
_CROSS_ENTROPIES = ("log_softmax", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_UNLIKELIEST = 10  # a loss that is larger for all examples is a sum over many labels


@dataclass(frozen=True)
class Chunk:
    """Rows of a batch that go through the model together."""

    batch: Batch
    count: int | None  # None where the batch does not show it
    repeated: bool = False  # one example, once for each of DRAWS


@dataclass(frozen=True)
class _Traits:
    splits: bool = False  # each row is an example, whose value does not depend on the others
    samples: bool = False
    takes_channels_last: bool = False
    bytes_per_element: float = 0.0  # of the graph, for each element of the batch
    couples: bool = False  # each row is an example, but their values depend on each other


class Evaluator:
    """Calls ``function(model, batch)``, which gives one value for each example, or one for each of its tokens.

    A function that samples, such as a VAE's loss, meets every example with the same random numbers. So an example's
    gradient does not depend on its place in a batch, and a copy has the gradient of its original.

    Args:
        path: The model.
        function: The loss or the output.
        name: The loss may have a value for each token, and an output may not.
    """

    def __init__(self, path: ModelPath, function: Callable[[Any, Batch], Any], name: Literal["loss", "output"]) -> None:
        self._path, self.function, self.name = path, function, name
        # A pass reads all weights, so a chunk that is small beside them wastes its time on that.
        cache = max(SHARED_CACHE, 2 * bytes_in(path.final.values()))
        self._room = within_cache(path.memory // 8, cache, path.device)
        self._traits: _Traits | None = None  # known once there has been a batch of several
        self._single: _Traits | None = None
        self._has_gradient = False
        # A convolution's per-example gradients are formed in full, and copied once.
        filters = bytes_in(each for each in path.trained.values() if each.ndim > 2)
        self._most_rows = how_many(2 * filters, path.memory // 4)

    @property
    def sign(self) -> int:
        """Of the output that the function stands for. The default output is minus the loss."""
        return -1 if self.name == "loss" else 1

    @property
    def samples(self) -> bool:
        """Whether the function has been seen to draw random numbers."""
        return (self._traits or self._single or _Traits()).samples

    @property
    def splits(self) -> bool:
        """Whether the function has been seen to treat each row of a batch as an example of its own."""
        return (self._traits or self._single or _Traits()).splits

    @property
    def couples(self) -> bool:
        """Whether it has been seen to compare the examples of a batch with each other, as a contrastive loss does."""
        return (self._traits or _Traits()).couples

    def chunks(self, batch: Batch, count: int | None = None, *, repeat: bool = True) -> Iterator[Chunk]:
        """Cuts a batch of ``count`` examples. Without ``count``, the function's result says how many there are.

        With ``repeat=False`` a function that samples meets each example once, as it does in training.
        """
        batch = to_device(batch, self._path.device)
        size = count or batch_size(batch) or 1
        traits = self._traits_for(batch, size)
        if traits.takes_channels_last:
            batch = channels_last(batch)
        if not traits.splits:
            yield Chunk(batch, count)
        elif traits.samples and repeat:
            for row in range(size):
                yield Chunk(take(batch, [row] * DRAWS, size), 1, repeated=True)
        else:
            most = how_many(int(traits.bytes_per_element * _elements(batch) / size), self._room, self._most_rows)
            step = -(-size // -(-size // most))  # chunks of nearly one size
            for start in range(0, size, step):
                yield Chunk(take(batch, slice(start, start + step), size), min(step, size - start))

    def count_if_whole(self, batch: Batch) -> int | None:
        """The number of examples in a batch that cannot be cut along its first axis. None for one that can."""
        chunk = next(self.chunks(batch))
        return None if chunk.count else len(self.raw(chunk))

    def classifies(self, ids: Sequence[Id], batch: Batch) -> bool:
        """Whether, on these examples, the function is the cross-entropy of one label for each."""
        losses = self.raw(next(self.chunks(batch, len(ids))))
        if losses.numel() != len(losses) or not 0 <= losses.min() < _UNLIKELIEST:
            return False
        return any(operation(node) in _CROSS_ENTROPIES for node in nodes_behind([losses]))

    def values(self, chunk: Chunk, seed: int = 0, model: nn.Module | None = None, mask: Tensor | None = None) -> Tensor:
        """Each example's value, summed over its tokens, with the graph. By default the model is the path's."""
        values = self.raw(chunk, seed, model)
        if mask is not None and mask.shape[1:] == values.shape[1:]:
            values = values * mask.to(values.device)
        return values.sum()[None] / DRAWS if chunk.repeated else _summed(values)

    def raw(self, chunk: Chunk, seed: int = 0, model: nn.Module | None = None) -> Tensor:
        """What the function returns, with a row for each draw of a repeated example."""
        if self.samples or self._traits is None:
            reseed(seed, self._path.device)
        try:
            values = self._call(chunk.batch, model)
        except (torch.OutOfMemoryError, PathKernelError):
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise PathKernelError(
                f"The {self.name} fails on these examples: {error!r}. Give batches in the form that it takes, with "
                "their labels, such as (inputs, labels)."
            ) from error
        rows = DRAWS if chunk.repeated else chunk.count
        values = unsqueezed(values, rows or batch_size(chunk.batch) or 0)
        if not isinstance(values, Tensor) or not values.ndim or len(values) != (rows or len(values)):
            found = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise PathKernelError(
                f"The {self.name} returned {found}. It must return a tensor with one row for each example: pass "
                'reduction="none" to a loss of torch, and give batches, with the examples on the first axis.'
            )
        if self.name == "output" and values.ndim > 1:
            raise PathKernelError(
                f"The output has shape {tuple(values.shape)}. It must be a tensor of shape (Q,), with one number for "
                "each query."
            )
        if model is None and not self._reaches_the_weights(values):
            raise PathKernelError(
                f"The {self.name} has no gradient with respect to the trained weights. Compute it from the model "
                "that it is given, without argmax, .item(), .detach() or no_grad."
            )
        return values

    def _reaches_the_weights(self, values: Tensor) -> bool:
        """A function may use the user's own model, in place of the copy that it is given."""
        if values.requires_grad and not self._has_gradient:
            trained = list(self._path.trained.values())
            found = torch.autograd.grad(values.sum(), trained, retain_graph=True, allow_unused=True)
            self._has_gradient = any(gradient is not None for gradient in found)
        return values.requires_grad and self._has_gradient

    def _call(self, batch: Batch, model: nn.Module | None = None) -> Any:
        model = self._path.model if model is None else model
        return losses_of(self.function(model, to_device(copy_batch(batch), next(model.parameters()).device)))

    def _traits_for(self, batch: Batch, size: int) -> _Traits:
        if self._traits is None and size > 1:
            self._traits = self._examine(batch, size)
        elif self._traits is None and self._single is None:
            self._single = self._examine(batch, size)
        return self._traits or self._single or _Traits()

    def _examine(self, batch: Batch, size: int) -> _Traits | None:
        """None if the function fails, so that one bad query decides nothing about the next."""
        count = min(size, SAMPLE)
        sample = take(batch, slice(count), size)
        before = randomness.seed(self._path.device)
        try:
            values, graph = saved_bytes(lambda: self._call(sample), self._path.flat.tensors)
            drew = randomness.drawn_from(before, self._path.device)
            # Some models draw numbers that they use only in training.
            samples = bool(drew) and not values.equal(self._call(sample))
            has_rows = len(unsqueezed(values, count)) == count and (count == 1 or self._has_rows(sample, count))
            splits = has_rows and (count == 1 or samples or self._are_independent(sample, count))
        except Exception:  # the whole batch is tried next, and raises what is really wrong
            return None
        trained = list(self._path.trained.values())
        faster = splits and not samples and gains_from_channels_last(self._call, sample, trained)
        return _Traits(splits, samples, faster, graph / _elements(sample), couples=has_rows and not splits)

    def _has_rows(self, sample: Batch, count: int) -> bool:
        return len(self._call(take(sample, [0] * DRAWS, count))) == DRAWS

    def _are_independent(self, sample: Batch, count: int) -> bool:
        def output(model: nn.Module, batch: Batch) -> Tensor:
            return _summed(unsqueezed(self._call(batch, model), batch_size(batch) or 0))

        return can_split(Queries(self._path, output, sample, count))


def _summed(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def _elements(batch: Batch) -> int:
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]
    return max(sum(tensor.numel() for tensor in tensors), batch_size(batch) or 1)
