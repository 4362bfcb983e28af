"""The recorder that a training loop holds."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, copy_batch
from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.losses import Loss, Regularizer, check_not_broadcast, losses_of, per_example, unsqueezed
from pathkernel.core.memory import Size, parse_size
from pathkernel.core.models import FlatModel, unwrap
from pathkernel.core.torch_private import after_backward
from pathkernel.recorder.checks import check_losses, check_setup
from pathkernel.recorder.ids import Sources
from pathkernel.recorder.journal import NotFiniteError, Slot
from pathkernel.recorder.session import Session
from pathkernel.store.events import Clip, Event, Forward, Update
from pathkernel.store.origin import Origin


def record(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    loss: Loss,
    *,
    regularizer: Regularizer | None = None,
    resume: bool = False,
    disk: Size | None = None,
    data: Any = None,
) -> "Recorder":
    """Records the training loop inside a ``with`` block into the new folder ``path``, without changing the training.

    ``loss(model, batch)`` returns losses, ``(B,)`` or ``(B, tokens)``, or a pair ``(losses, outputs)``.
    ``regularizer(model)`` is a penalty that the loop adds with ``rec.regularizer()``. ``resume=True`` goes on from
    the recorded step that the model's weights match, and takes ``data`` as ``load`` does. ``disk`` is the budget
    for checkpoints: by default 1 GB, or eight checkpoints if that is more. The folder contains the training data.

    >>> import tempfile
    >>> model, x = nn.Linear(2, 1), torch.randn(8, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with record(folder, model, optimizer, lambda model, x: model(x)[:, 0] ** 2) as rec:
    ...         optimizer.zero_grad()
    ...         rec.loss(x, ids=range(8)).mean().backward()
    ...         optimizer.step()
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    flat = FlatModel(unwrap(model))
    check_setup(flat, optimizers)
    session = Session(Path(path).expanduser().absolute(), flat, optimizers, loss, regularizer, model)
    try:
        session.open(resume=resume, disk=None if disk is None else parse_size(disk), data=data)
    except OSError as error:
        raise RecordingError(
            f"Recording cannot start in {path}: {error}. Free some space, or choose another folder."
        ) from error
    return Recorder(session, model, loss, regularizer)


class Recorder:
    """What ``record`` returns. Once it is closed or has failed, its methods only pass calls through."""

    def __init__(self, session: Session, model: nn.Module, loss: Loss, regularizer: Regularizer | None) -> None:
        self._session: Session | None = session
        self._model, self._flat, self._loss, self._regularizer = model, session.flat, loss, regularizer
        self._journal, self._processes, self._closed = session.journal, session.processes, False
        self._sources = Sources(session.examples, session.processes)
        self._reached: list[tuple[Slot, Sequence[Event], Tensor]] = []
        self._update: Update | None = None
        self._checked_shape = False
        self._guard = _Guard(self._survives)
        self._hooks = []
        for number, optimizer in enumerate(session.optimizers):
            self._hooks += [
                optimizer.register_step_pre_hook(partial(self._before_step, number)),
                optimizer.register_step_post_hook(self._after_step),
                optimizer.register_state_dict_pre_hook(lambda _: self.flush()),
            ]

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(complete=kind is None)

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The loader's batches, unchanged, while the recorder learns each example's index in the dataset.

        A stream has no indices: its examples are numbered as they first appear, and known again by their content.
        """
        return (_SizedBatches if isinstance(loader, Sized) else _Batches)(self._sources, loader)

    @property
    def ids(self) -> list[Id]:
        """The ids of the latest batch from ``batches``, for loops that split or reorder it."""
        if self._sources.latest is None:
            raise RecordingError("rec.ids is set by rec.batches(loader), which has not yielded a batch yet.")
        return self._sources.latest.ids

    @property
    def steps(self) -> int:
        """The number of steps recorded so far."""
        return self._journal.step + bool(self._journal.updated)

    def loss(self, batch: Batch, ids: Any = None) -> Any:
        """Calls the loss and returns what it returns. ``ids`` are integers or strings, one for each example."""
        origin = self._sources.find(batch) if ids is None else Origin(as_ids(ids))
        return self._forward(lambda: self._loss(self._model, batch), batch, origin)

    def regularizer(self) -> Tensor:
        """The penalty, to add to the loss."""
        if self._regularizer is None:
            raise RecordingError("There is no regulariser. Pass one to pk.record as `regularizer=`.")
        return self._forward(partial(self._regularizer, self._model), _PENALTY, None)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | None = None
    ) -> Tensor:
        """Torch's ``clip_grad_norm_``, by default on all of the model's parameters. Returns the norm."""
        chosen = self._flat.tensors if parameters is None else list(parameters)
        if self._session is not None:
            with self._guard:
                indices = tuple(self._flat.index[id(parameter)] for parameter in chosen)
                self._session.journal.before_clip(Clip(indices, float(max_norm), float(norm_type)))
        norm = nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)
        if self._session is not None:
            self._session.journal.accept_gradients()
        return norm

    def flush(self) -> None:
        """Puts all whole steps on disk now. ``optimizer.state_dict()`` calls it, so a checkpoint can be resumed."""
        if self._session is not None:
            with self._guard:
                self._session.flush()

    def close(self, *, complete: bool = True) -> None:
        """Ends the recording, as leaving the ``with`` block does."""
        replaced = self._session is not None and complete and not self._journal.weights_intact(thorough=True)
        try:
            if self._session is not None and complete:
                with self._guard:
                    self._session.finish(complete=True)
                    self._stop(flush=False)
            elif self._session is not None:
                self._stop(flush=True, undo=self._session.journal.step == 0 and not self._session.journal.updated)
        finally:
            for hook in self._hooks:  # not in _stop, which may run while torch is going through the hooks
                hook.remove()
        if complete and not self._closed:  # so that any process can open the whole run next
            self._processes.together(lambda: None, self._flat.device)
        self._closed = True
        if replaced:
            warnings.warn(
                "The weights were changed after the last step, and the run ends with those of that step. To explain "
                "an earlier model, open it with pk.load(..., steps=n).",
                stacklevel=3,
            )

    def _forward(self, call: Callable[[], Any], batch: Batch, origin: Origin | None) -> Any:
        self._reached = []  # left over if a backward pass raised
        if self._session is not None and torch.is_grad_enabled():
            with self._guard:
                self._session.end_step()
        if self._session is None or not torch.is_grad_enabled():
            return call()
        journal, device, penalty = self._session.journal, self._flat.device, batch is _PENALTY
        buffers, mode = journal.unrecorded_buffers(), self._flat.mode()
        attributes = self._session.changed_attributes()
        kept = None if penalty else copy_batch(batch)  # the loss may write to it, and loops reuse memory
        random = randomness.capture(device)
        result = call()
        random = randomness.drawn_from(random, device)
        losses = losses_of(result)
        with self._guard:
            if penalty and not (isinstance(losses, Tensor) and losses.numel() == 1):
                raise RecordingError("The regulariser must return one number, as a tensor.")
            if not penalty:
                self._check(losses, kept, origin)
            slot = journal.open_slot(bool(buffers))
            if losses.requires_grad:
                ids = None if penalty else origin.ids if origin else []
                values = unsqueezed(per_example(losses.detach()), len(ids or ())).clone()
                forward = Forward(ids, lambda: kept, mode, random, values, attributes)
                losses.register_hook(partial(self._on_gradient, slot, [*buffers, forward], origin))
        return result

    def _check(self, losses: Any, batch: Batch, origin: Origin | None) -> None:
        if isinstance(losses, Tensor) and losses.ndim == 2 and not self._checked_shape and len(losses) > 1:
            self._checked_shape = True
            if losses.shape[0] == losses.shape[1]:
                check_not_broadcast(self._flat.model, self._loss, batch, len(losses))
        check_losses(unsqueezed(losses, len(origin.ids) if origin else 0), batch, origin.ids if origin else None)

    def _on_gradient(self, slot: Slot, events: list[Any], origin: Origin | None, weights: Tensor | None) -> None:
        if self._session is None or weights is None:
            return
        with self._guard:
            if events[-1].ids is not None:
                slot.origin = self._sources.train_on(origin)
            if not self._reached:
                self._session.journal.before_backward()
                after_backward(lambda: after_backward(self._end_backward))  # after DistributedDataParallel's own
            self._reached.append((slot, events, unsqueezed(weights.detach(), len(events[-1].ids or ())).clone()))

    def _end_backward(self) -> None:
        reached, self._reached = self._reached, []
        if self._session is not None:
            with self._guard:
                self._session.journal.after_backward(reached)

    def _before_step(self, number: int, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._before_update(number, optimizer)

        def followed() -> Any:
            result = closure()
            self._before_update(number, optimizer)
            return result

        return args[:1], {**kwargs, "closure": followed}

    def _before_update(self, number: int, optimizer: Optimizer) -> None:
        self._update, self._reached = None, []
        if self._session is None or getattr(optimizer, "found_inf", False):  # how GradScaler tells a fused optimizer
            return
        scale = getattr(optimizer, "grad_scale", None)
        with self._guard:
            self._update = self._session.before_update(number, None if scale is None else 1 / float(scale))

    def _after_step(self, *_: object) -> None:
        if self._session is not None and self._update is not None:
            with self._guard:
                self._session.after_update(self._update)
        elif self._session is not None:
            self._session.journal.accept_gradients()

    def _survives(self, error: Exception) -> bool:
        """A loop that cannot be followed fails at once. A later failure must not cost the training."""
        assert self._session is not None
        if isinstance(error, NotFiniteError):
            self._stop(flush=True)
            return False
        if self._session.on_trial and not isinstance(error, OSError):
            self._stop(flush=False, undo=True)
            return False
        self._stop(flush=isinstance(error, PathKernelError))
        message = f"Recording stopped at step {self._journal.step}, and training goes on. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return True

    def _stop(self, *, flush: bool, undo: bool = False) -> None:
        session, self._session = self._session, None
        assert session is not None
        try:
            if flush:
                session.finish(complete=False)
        except (OSError, PathKernelError):  # what stopped the recording is the error to report
            undo |= session.on_trial
        finally:
            with suppress(OSError, PathKernelError):
                session.close(undo=undo)


_PENALTY = object()


@dataclass(frozen=True)
class _Guard:
    """Surrounds the recorder's own work. A class, as ``contextmanager`` costs too much for seven uses a step."""

    survives: Callable[[Exception], bool]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, Exception) and self.survives(error)


@dataclass(frozen=True)
class _Batches:
    sources: Sources
    loader: Any

    def __iter__(self) -> Iterator[Batch]:
        return self.sources.follow(self.loader)


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self.loader)
