"""Runs a model over all of its training examples, in pieces that fit a budget."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.asking import can_split, gains_from_channels_last
from pathkernel.core.batches import (
    Batch,
    channels_last,
    concatenate,
    copy_batch,
    form_of,
    leaves,
    map_leaves,
    take,
    to_device,
)
from pathkernel.core.calling import logits_in
from pathkernel.core.examples import ExampleSource
from pathkernel.core.losses import Loss, log_likelihood, losses_of
from pathkernel.core.memory import SHARED_CACHE, bytes_in, how_many, within_cache
from pathkernel.core.queries import Queries, agree

PROBE = 0.5
"""A constant that is valid as a logit, a probability and a regression value."""
MOST_AT_ONCE = 1024


@dataclass(frozen=True)
class Piece:
    """Some examples, and their positions among the ids."""

    columns: Tensor
    batch: Batch

    @property
    def size(self) -> int:
        return len(self.columns)


@dataclass(frozen=True)
class PassResult:
    """``outputs`` has what the loss returned beside the losses, and what the model returned. Either can be None."""

    losses: Tensor
    outputs: tuple[Tensor | None, Tensor | None]


class _Asked:
    """A model with its loss, as `Queries` take them."""

    def __init__(self, model: nn.Module, loss: Loss, device: torch.device) -> None:
        self.model, self.loss, self.device = model, loss, device

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def plain_recurrence(self) -> AbstractContextManager:
        return nullcontext()


class Passes:
    """Iterating gives each example once. The pieces are planned on ``model``, which must be in eval mode."""

    def __init__(self, examples: ExampleSource, loss: Loss, model: nn.Module, memory: int) -> None:
        self.examples, self._loss = examples, loss
        self._device = next(model.parameters()).device
        self._room = memory // 4
        self._kept: list[Piece] | None = None
        self._at_once: int | None = None
        self._channels_last = False
        self._singly = False
        self._plan(model, memory)
        self._singly = self._reorders_rows(model)

    def __iter__(self) -> Iterator[Piece]:
        if self._kept is not None:
            yield from self._kept
            return
        kept, room = [], self._room
        for piece in self._pieces():
            room -= bytes_in(leaf for leaf in leaves(piece.batch) if isinstance(leaf, Tensor))
            if room >= 0:
                kept.append(piece)
            yield piece
        self._kept = kept if room >= 0 else None

    def evaluate(self, model: nn.Module, piece: Piece, *, constant: bool = False) -> PassResult:
        """With ``constant``, the loss gets `PROBE` in place of each number that the model returns."""
        returned = []

        def note(_: nn.Module, __: Any, result: Any) -> Any:
            returned.append(map_leaves(held_constant, result) if constant else result)
            return returned[-1]

        batch = to_device(copy_batch(piece.batch), self._device)
        with model.register_forward_hook(note):
            result = self._loss(model, channels_last(batch) if self._channels_last else batch)
        beside = result[1] if isinstance(result, tuple | list) and len(result) > 1 else None
        return PassResult(losses_of(result), (logits_in(beside), logits_in(returned[-1] if returned else None)))

    def _plan(self, model: nn.Module, memory: int) -> None:
        """Batches stay as they are where examples depend on each other, or are not on the first axis."""
        ids, batch = next(self.examples.batches())
        asked = _Asked(model, self._loss, self._device)
        queries = Queries(asked, log_likelihood(self._loss), to_device(batch, self._device), len(ids))
        if len(ids) == 1 or not can_split(queries, memory):  # a batch of one cannot show either
            return
        sample = queries[:2]
        each = queries.measured_bytes() + activation_bytes(sample) // 2
        self._at_once = how_many(each, within_cache(memory // 4, 2 * SHARED_CACHE, self._device), MOST_AT_ONCE)
        self._channels_last = gains_from_channels_last(
            lambda images: queries.output(model, copy_batch(images)), sample.batch, list(asked.trained.values())
        )

    @torch.no_grad()
    def _reorders_rows(self, model: nn.Module) -> bool:
        """Whether the outputs are in another order than the batch, as when the loss sorts sequences by length."""
        piece = next(self._pieces())
        rolled = [*range(1, piece.size), 0]
        try:
            before = self.evaluate(model, piece).outputs
            outputs = [as_rows(each, piece.size) for each in before]
            if all(each is None for each in outputs):
                return False
            after = self.evaluate(model, Piece(piece.columns, take(piece.batch, rolled, piece.size))).outputs
        except (
            RuntimeError,
            ValueError,
            IndexError,
        ):  # a batch whose rows cannot be moved, or a loss that needs a graph
            return False
        for rows, moved in zip(outputs, (as_rows(each, piece.size) for each in after), strict=True):
            if (
                rows is not None
                and moved is not None
                and not agree(rows[rolled].nan_to_num(0, 0, 0), moved.nan_to_num(0, 0, 0))
            ):
                return True
        return False

    def _pieces(self) -> Iterator[Piece]:
        if self._singly:
            yield from (Piece(self.examples.columns([id_]), example) for id_, example in self.examples.singly())
            return
        pieces = (Piece(self.examples.columns(ids), batch) for ids, batch in self.examples.batches())
        if self._at_once is None:
            yield from pieces
            return
        # A small model's time goes into calls, so batches of one form are joined. A large one's are cut.
        for _, alike in groupby(pieces, key=lambda piece: form_of(piece.batch, piece.size)):
            for first in alike:
                joined = [first, *islice(alike, max(0, self._at_once // first.size - 1))]  # noqa: B031
                columns = torch.cat([piece.columns for piece in joined])
                batch = concatenate([piece.batch for piece in joined], first.size)
                for start in range(0, len(columns), self._at_once):
                    rows = slice(start, start + self._at_once)
                    yield Piece(columns[rows], take(batch, rows, len(columns)))


def activation_bytes(queries: Queries) -> int:
    """What the layers return. Autograd saves none of that in the frozen part of a model."""
    sizes = []

    def note(_: nn.Module, __: Any, result: Any) -> None:
        sizes.append(bytes_in(leaf for leaf in leaves(result) if isinstance(leaf, Tensor)))

    with ExitStack() as hooks:
        for module in queries.asked.model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        queries()
    return 4 * max(sizes, default=0)


def held_constant(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return torch.zeros_like(value).requires_grad_() + PROBE  # the sum is no leaf, so the loss may write to it


def as_rows(value: Any, size: int) -> Tensor | None:
    """``value`` as a float32 matrix on the CPU, if it has a number or a vector for each of ``size`` examples."""
    if not isinstance(value, Tensor) or value.ndim > 2:
        return None
    if value.shape[:1] != (size,) and not value.numel() == size == 1:
        return None
    return value.detach().reshape(size, -1).float().cpu()
