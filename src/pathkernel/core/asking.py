"""Turns what a user passes as queries into ``Queries``, and finds out how they may be computed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from pathkernel.core import randomness
from pathkernel.core.batches import (
    Batch,
    batch_size,
    channels_last,
    concatenate,
    copy_batch,
    fetch,
    form_of,
    is_image,
    leaves,
    to_device,
)
from pathkernel.core.data import Batches
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Output, check_not_broadcast, log_likelihood, losses_of
from pathkernel.core.memory import DEFAULT_MEMORY, SHARED_CACHE, how_many
from pathkernel.core.queries import SAMPLE, AskedModel, Chained, Pooled, Queries, agree
from pathkernel.core.rows import collate_in_order

_MOST_AT_ONCE = 256


def ask(asked: AskedModel, queries: Any, output: Output | None, memory: int = DEFAULT_MEMORY) -> Queries:
    """The queries in a batch, a Dataset or a loader, checked on the model as it stands, which must be in eval mode.

    This draws from the global generators, so shield the caller's.
    """
    check_ordered(queries)
    return _in_any_order(asked, in_dataset_order(queries), output, memory)


def ask_mean(asked: AskedModel, queries: Any, output: Output | None, memory: int = DEFAULT_MEMORY) -> Pooled:
    """One query: the mean of the outputs."""
    return Pooled.over(_in_any_order(asked, queries, output, memory))


def check_ordered(queries: Any) -> None:
    """Refuses a loader that goes through its dataset in an order that the user has not written down."""
    if not isinstance(queries, DataLoader) or isinstance(queries.dataset, IterableDataset):
        return
    sampler = getattr(queries.batch_sampler, "sampler", queries.batch_sampler or queries.sampler)
    if isinstance(sampler, SequentialSampler | Sequence):
        return
    if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler) or not _rises(sampler):
        raise PathKernelError(
            "The loader of the queries shuffles, so no row of the result could be traced to its query. "
            "Pass one with shuffle=False."
        )


def in_dataset_order(queries: Any) -> Any:
    """Where a loader's collate_fn sorts a batch, its queries come singly, so that each keeps its number."""
    if not isinstance(queries, DataLoader) or isinstance(queries.dataset, IterableDataset):
        return queries
    if queries.batch_sampler is None or queries.collate_fn is default_collate:
        return queries
    return _unsorted_batches(queries)


def is_loader(queries: Any) -> bool:
    return isinstance(queries, DataLoader | Dataset | Iterator)


def can_split(queries: Queries, memory: int = DEFAULT_MEMORY) -> bool:
    """Whether each row of the batch is a query whose output depends on that row alone.

    Rows are not queries in a time-first batch, or one with offsets. An in-batch contrastive loss couples them.
    """
    spread = list(range(queries.count))[:: -(-queries.count // SAMPLE)]
    # A good model gives every in-batch loss nearly zero, coupled or not. No model can tell a query from its copy.
    rows = [spread[0], *spread]
    try:
        singly = torch.cat([queries[[row]]().detach() for row in spread])
        if singly.shape != (len(spread),):
            return False
    except Exception:  # the whole batch is tried next, and raises what is really wrong
        return False
    try:
        together = queries[rows]().detach()
        if not agree(together, torch.cat([singly[:1], singly])):
            return False
        if queries.count > len(spread) and queries.count * queries.measured_bytes() <= max(memory, SHARED_CACHE):
            whole = queries().detach()
            return agree(whole, torch.cat([queries[:1](), queries[1:]()]).detach())
    except Exception:
        return queries.count == 1  # a model or an output that is written for one example
    return True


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
    return agree(expected, found)


def _unsorted_batches(loader: DataLoader) -> Iterator[Batch]:
    for positions in loader.batch_sampler or ():
        batch, order = collate_in_order(loader.collate_fn, fetch(loader.dataset, positions))
        if order == list(range(len(positions))):
            yield batch
            continue
        for position in positions:
            yield loader.collate_fn(fetch(loader.dataset, [position]))


def _rises(sampler: Iterable[Any]) -> bool:
    with randomness.undisturbed():
        order = [index for drawn in sampler for index in np.ravel(drawn)]
    return order == sorted(order)


def _in_any_order(asked: AskedModel, queries: Any, output: Output | None, memory: int) -> Queries:
    if output is not None and not callable(output):
        raise PathKernelError(f"output={output!r} is not a function. Give output(model, batch) -> (Q,), or None.")
    if not is_loader(queries):
        return _one_batch(asked, queries, output, memory)
    parts: list[Queries] = []
    count = 0
    for _, alike in groupby(Batches(queries), key=lambda batch: form_of(batch, batch_size(batch) or 0)):
        for part in _joined(asked, list(alike), output, memory):
            parts.append(replace(part, first=count))
            count += part.count
    if not parts:
        raise PathKernelError("The loader is empty. Pass at least one query.")
    if len(parts) == 1:
        return parts[0]
    largest = max(part.graph_bytes for part in parts)
    return Chained(asked, parts[0].output, None, count, parts[0].name, graph_bytes=largest, batches=parts)


def _joined(asked: AskedModel, batches: list[Batch], output: Output | None, memory: int) -> list[Queries]:
    """Batches of one form become one, so that they share a sweep, unless that would change their outputs."""
    first = _one_batch(asked, batches[0], output, memory)
    if first.rows is None and len(batches) > 1:
        whole = _one_batch(asked, concatenate(batches, first.count), output, memory)
        if whole.rows is None:
            return [whole]
    return [first, *(_one_batch(asked, batch, output, memory) for batch in batches[1:])]


def _one_batch(asked: AskedModel, batch: Batch, output: Output | None, memory: int) -> Queries:
    size = batch_size(batch)
    if size == 0 or batch is None:
        raise PathKernelError("The query batch is empty. Pass at least one query, in the form that the loss takes.")
    batch = to_device(copy_batch(batch), asked.device)
    name = "the output" if output else "the log-likelihood"
    queries = Queries(asked, output or log_likelihood(asked.loss), batch, size or 1, name)
    random = randomness.seed(asked.device)
    if size is not None and can_split(queries, memory) and not randomness.drawn_from(random, asked.device):
        queries = _in_fastest_layout(queries)
    else:
        count = _count_whole(queries, is_loss=output is None)
        queries = replace(queries, count=count, rows=torch.arange(count), random=random)
    graph_bytes = queries.measured_bytes()
    return replace(queries, graph_bytes=graph_bytes, at_once=how_many(graph_bytes, memory // 4, _MOST_AT_ONCE))


def _count_whole(queries: Queries, *, is_loss: bool) -> int:
    """The number of queries in a batch that cannot be split, which only its outputs show."""
    try:
        values = queries()
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise PathKernelError(
            f"The {'loss' if is_loss else 'output'} fails on these queries: {error!r}. Give one batch in "
            "the form that it takes, such as (inputs, labels)."
        ) from error
    if not isinstance(values, Tensor) or values.ndim != 1 or not len(values):
        raise PathKernelError(
            f"The output has shape {tuple(getattr(values, 'shape', ()))}. It must be a tensor of shape (Q,), "
            "with one number for each query."
        )
    count, model, loss = len(values), queries.asked.model, queries.asked.loss
    if is_loss and losses_of(loss(model, copy_batch(queries.batch))).shape == (count, count):
        check_not_broadcast(model, loss, queries.batch, count)
    return count


def _in_fastest_layout(queries: Queries) -> Queries:
    sample = queries[:SAMPLE]
    trained = list(queries.asked.trained.values())
    if gains_from_channels_last(lambda batch: replace(sample, batch=batch)(), sample.batch, trained):
        return replace(queries, batch=channels_last(queries.batch))
    return queries
