"""The numbers to explain, evaluated on any subset of a query batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from xxhash import xxh3_64_hexdigest

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, batch_size, channels_last, copy_batch, is_image, leaves, take, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Output, check_not_broadcast, log_likelihood, losses_of, unsqueezed
from pathkernel.core.memory import saved_bytes
from pathkernel.replay.replica import Replica
from pathkernel.store.codec import raw

_SAMPLE, _AT_ONCE = 5, 32


@dataclass(frozen=True)
class Queries:
    """Call it with the replica in eval mode."""

    replica: Replica
    output: Output
    batch: Batch
    count: int
    name: str = "the output"  # in a sentence
    first: int = 0  # the number, in the user's batch, of the first query
    rows: Tensor | None = None  # of a batch that cannot be split, the rows that are wanted
    random: dict[str, Any] | None = None  # an output that samples must draw the same numbers at every point

    @staticmethod
    def of(replica: Replica, batch: Batch, output: Output | None) -> "Queries":
        """Checks the queries on the final model, and leaves the replica there."""
        size = batch_size(batch)
        if size == 0 or batch is None:
            raise PathKernelError("The query batch is empty. Pass at least one query, in the form that the loss takes.")
        if isinstance(batch, DataLoader | Iterator):
            raise PathKernelError("The queries must be one batch, not a loader. Pass next(iter(loader)), or join them.")
        if output is not None and not callable(output):
            raise PathKernelError(f"output={output!r} is not a function. Give output(model, batch) -> (Q,), or None.")
        replica.seek(replica.recording.steps)
        replica.evaluate()
        batch = to_device(copy_batch(batch), replica.device)
        whole = Queries(replica, output or log_likelihood(replica.loss), batch, size or 1)
        whole = whole if output else replace(whole, name="the log-likelihood")
        before = randomness.seed(replica.device)
        if size is not None and whole.can_split() and not randomness.drawn_from(before, replica.device):
            return whole._in_channels_last()
        try:
            values = whole()
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise PathKernelError(
                f"The {'loss' if output is None else 'output'} fails on these queries: {error!r}. Give one batch in "
                "the form that it takes, such as (inputs, labels)."
            ) from error
        if not isinstance(values, Tensor) or values.ndim != 1 or not len(values):
            raise PathKernelError(
                f"The output has shape {tuple(getattr(values, 'shape', ()))}. It must be a tensor of shape (Q,), "
                "with one number for each query."
            )
        if output is None and losses_of(replica.loss(replica.model, copy_batch(batch))).shape == (len(values),) * 2:
            check_not_broadcast(replica.model, replica.loss, batch, len(values))
        return replace(whole, count=len(values), rows=torch.arange(len(values)), random=before)

    def __call__(self) -> Tensor:
        """With autograd on, even for values alone: a loss may need it, and attention has other kernels without."""
        randomness.restore(self.random or {}, self.replica.device)
        with self.replica.plain_recurrence(), torch.enable_grad():
            values = self.output(self.replica.model, copy_batch(self.batch))
        if self.rows is None:
            return unsqueezed(values, self.count)
        return values.reshape(-1)[to_device(self.rows, values.device)]

    def __getitem__(self, rows: slice | Sequence[int]) -> "Queries":
        chosen = torch.arange(self.count)[rows if isinstance(rows, slice) else list(rows)]
        part = replace(self, count=len(chosen), first=self.first + int(chosen[0]))
        if self.rows is not None:
            return replace(part, rows=self.rows[chosen])
        return replace(part, batch=take(self.batch, rows, self.count))

    def blocks(self, size: int) -> list[slice]:
        return [slice(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def terms(self) -> Iterator[Tensor]:
        """Graphs whose values add up to the outputs, made one at a time."""
        yield self()

    def digest(self) -> str:
        """The same in processes that ask for the same outputs of the same run."""
        self.replica.seek(self.replica.recording.steps)
        self.replica.evaluate()
        return xxh3_64_hexdigest(raw(self.values()))

    def values(self) -> Tensor:
        """All outputs, without a graph."""
        return torch.cat([self[rows]().detach() for rows in self.blocks(_AT_ONCE if self.rows is None else self.count)])

    def check(self) -> int:
        """Refuses outputs without a value or a gradient. Returns the bytes that one query's graph takes."""
        check_finite(self.values(), self.first, "output")
        sample = self[:_SAMPLE]
        values, size = graph_bytes(self.replica, sample)
        trained = list(self.replica.trained.values())
        if trained and not (
            values.requires_grad
            and any(each is not None for each in torch.autograd.grad(values.sum(), trained, allow_unused=True))
        ):
            raise PathKernelError(
                "The output has no gradient with respect to the trained weights. Compute it from the model that it "
                "is given, without argmax, .item(), .detach() or no_grad."
            )
        return 3 * size // sample.count

    def can_split(self) -> bool:
        """Rows are not queries in a time-first batch, or one with offsets, and queries may depend on each other."""
        count = min(self.count, _SAMPLE)
        flat = (slice(1), slice(1, count))[:count]
        try:
            whole = self[:count]()
            return whole.shape == (count,) and _agree(whole, torch.cat([self[rows]() for rows in flat]))
        except Exception:  # the plain way is taken next, and raises what is really wrong
            return False

    def _in_channels_last(self) -> "Queries":
        sample, trained = self[:_SAMPLE], list(self.replica.trained.values())
        gains = gains_from_channels_last(lambda batch: replace(sample, batch=batch)(), sample.batch, trained)
        return replace(self, batch=channels_last(self.batch)) if gains else self


@dataclass(frozen=True)
class Pooled(Queries):
    """One query: the mean output over many, which go through the model a few at a time."""

    flat: Sequence[Queries] = ()

    @staticmethod
    def over(wholes: Sequence[Queries]) -> "Pooled":
        if not wholes:
            raise PathKernelError("The validation set is empty. Pass at least one example.")
        flat = [whole[rows] for whole in wholes for rows in whole.blocks(256 if whole.rows is None else whole.count)]
        return Pooled(flat[0].replica, flat[0].output, flat[0][:1].batch, 1, flat[0].name, flat=flat)

    def __call__(self) -> Tensor:
        return torch.stack(list(self.terms())).sum(0)

    def __getitem__(self, rows: slice | Sequence[int]) -> "Pooled":
        return self

    def terms(self) -> Iterator[Tensor]:
        count = sum(part.count for part in self.flat)
        return (part().sum()[None] / count for part in self.flat)

    def check(self) -> int:
        check_finite(torch.cat([part.values() for part in self.flat]), 0, "output")
        return self.flat[0].check() * self.flat[0].count


def gains_from_channels_last(compute: Callable[[Batch], Tensor], sample: Batch, parameters: Sequence[Tensor]) -> bool:
    """Whether there are images, and the model takes them in that layout. One that calls ``view`` may not."""
    if not any(map(is_image, leaves(sample))):
        return False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            expected, found = compute(sample), compute(channels_last(sample))
            torch.autograd.grad(found.sum(), parameters, allow_unused=True)
    except Exception:  # the plain layout is taken then
        return False
    return _agree(expected, found)


def _agree(one: Tensor, other: Tensor) -> bool:
    tolerance = torch.finfo(one.dtype).eps ** 0.5
    return one.shape == other.shape and torch.allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)


def graph_bytes(replica: Replica, compute: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the size of the activations that autograd saved for it."""
    return saved_bytes(compute, replica.flat.tensors)


def check_finite(values: Tensor, first: int, what: str) -> None:
    """``values`` has a row for each query, from number ``first``."""
    broken = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()
    if len(broken):
        raise PathKernelError(
            f"The {what} of query {first + int(broken[0])} is NaN or infinite. Check that query for NaN, or choose "
            "an output that stays finite along the training path, such as a logit or a log-probability."
        )
