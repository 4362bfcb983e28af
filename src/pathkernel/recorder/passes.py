"""Calls the loss for a recorder, and makes a Forward event of what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, copy_batch
from pathkernel.core.errors import RecordingError
from pathkernel.core.losses import check_not_broadcast, losses_of, per_example, unsqueezed
from pathkernel.core.models import copy_model
from pathkernel.core.reductions import Traced, is_one_number, trace
from pathkernel.recorder.axes import probe_time_first
from pathkernel.recorder.checks import check_losses, check_not_masked
from pathkernel.recorder.ids import Found
from pathkernel.recorder.session import Session
from pathkernel.store.events import Event, Forward, Mixture

Weigh = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""From the gradient of what the loss returned: the weight of each example's loss, and of a reduced loss if needed."""


@dataclass(frozen=True)
class Called:
    """A call of the loss or the regulariser, with all that a replay needs of the moment before it."""

    result: Any
    traced: Traced | None
    batch: Batch
    buffers: list[Event]
    fields: dict[str, Any]  # of the Forward event


class LossCalls:
    def __init__(self, session: Session) -> None:
        self._session, self._flat = session, session.flat
        resumed = session.journal.step > 0
        self._is_reduced: bool | None = session.manifest.reduced if resumed else None
        self._knows_axis = self._knows_form = self._checked_width = resumed
        self._has_recurrence = any(isinstance(module, torch.nn.RNNBase) for module in self._flat.modules)

    def find_axis(self, batch: Batch, found: Found) -> None:
        """Learns from the first batch of several examples whether the batches are time-first."""
        size = len(found.origin.ids) if found.origin else 0
        if self._knows_axis or size < 2:
            return
        self._session.manifest.time_first = probe_time_first(
            self._flat, self._session.setup.loss, batch, size, was_collated=found.batch_first
        )
        self._knows_axis = True

    def call(self, batch: Batch, *, is_penalty: bool) -> Called:
        session, device = self._session, self._flat.device
        setup = session.setup
        buffers = session.journal.unrecorded_buffers()
        fields = {"mode": self._flat.mode(), "attributes": session.changed_attributes()}
        kept = copy_batch(batch)  # the loss may write to it, and loops reuse memory
        random = randomness.capture(device)
        if self._has_recurrence:  # cuDNN's dropout has a hidden state, and seeds it anew only after this
            randomness.restore({device.type: random[device.type]}, device)
        traced = None
        if is_penalty:
            assert setup.regularizer is not None
            result = setup.regularizer(setup.wrapped)
        elif self._is_reduced is False or session.is_compiled:  # compiled code would be compiled again, or hidden
            result = setup.loss(setup.wrapped, batch)
        else:
            traced = trace(setup.loss, setup.wrapped, batch)
            result = traced.result
        return Called(result, traced, kept, buffers, fields | {"random": randomness.drawn_from(random, device)})

    def penalty(self, called: Called) -> tuple[Forward, Weigh]:
        value = called.result
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise RecordingError("The regulariser must return one number, as a tensor.")
        losses = per_example(value.detach()).clone()
        return Forward(None, lambda: None, losses=losses, **called.fields), lambda weight: (weight.clone(), None)

    def examples(self, called: Called, found: Found) -> tuple[Forward, Weigh]:
        ids = found.origin.ids if found.origin else None
        returned = losses_of(called.result)
        if self._is_reduced is None and isinstance(returned, Tensor):
            self._is_reduced = self._session.manifest.reduced = is_one_number(returned)
        if ids is not None and self._is_reduced and is_one_number(returned):
            check_not_masked(called.batch, len(ids))
            losses, weigh = self._split(called, returned, len(ids))
        else:
            losses = self._checked(returned, called.batch, ids)
            weigh = lambda weights: (unsqueezed(weights, len(ids or ())).clone(), None)  # noqa: E731
        values = per_example(losses.detach()).clone()
        batch = called.batch  # the event must not refer to the result, whose hook holds it
        return Forward(ids or [], lambda: batch, losses=values, **called.fields, **_mixing(found)), weigh

    def _checked(self, losses: Any, batch: Batch, ids: list[Any] | None) -> Tensor:
        if isinstance(losses, Tensor) and losses.ndim == 2 and len(losses) > 1 and not self._checked_width:
            self._checked_width = True
            if losses.shape[0] == losses.shape[1]:
                check_not_broadcast(self._flat.model, self._session.setup.loss, batch, len(losses))
        losses = unsqueezed(losses, len(ids or ()))
        check_losses(losses, ids)
        return losses

    def _split(self, called: Called, total: Tensor, size: int) -> tuple[Tensor, Weigh]:
        if called.traced is None and total.requires_grad and not self._knows_form:
            self._note_form(self._traced_on_a_twin(called.batch))
        if called.traced is None or not total.requires_grad:
            return total.expand(size), lambda weight: ((weight / size).repeat(size), weight.clone())
        self._note_form(called.traced)
        with torch.no_grad():
            split = called.traced.split(size, time_first=self._session.manifest.time_first)

        def weigh(weight: Tensor) -> tuple[Tensor, Tensor | None]:
            return split.weights(weight), None if split.rounds_alike(weight) else weight.clone()

        return split.losses, weigh

    def _note_form(self, traced: Traced) -> None:
        manifest = self._session.manifest
        manifest.penalised |= bool(traced.expression.penalties)
        manifest.nonlinear |= not traced.expression.is_linear
        self._knows_form = True

    def _traced_on_a_twin(self, batch: Batch) -> Traced:
        """Compiled code hides its operations."""
        twin = copy_model(self._flat.model, share=self._flat.tensors)
        with randomness.undisturbed(self._flat.device), torch.compiler.set_stance("force_eager"):
            for shared, own in zip(twin.parameters(), self._flat.tensors, strict=True):
                shared.requires_grad = own.requires_grad
            return trace(self._session.setup.loss, twin, copy_batch(batch))


def _mixing(found: Found) -> dict[str, Any]:
    """The fields of a Forward event that say how its rows were mixed."""
    mixing = found.mixing
    if mixing is None or found.origin is None:
        return {}
    fields: dict[str, Any] = {}
    if mixing.partners is not None and mixing.shares is not None:
        fields["mixture"] = Mixture([found.origin.ids[row] for row in mixing.partners], mixing.shares)
    unmixed = found.origin.batch if mixing.unmixed is None else mixing.unmixed
    if unmixed is not None:
        kept = copy_batch(unmixed)
        fields["unmixed"] = lambda: kept
    return fields
