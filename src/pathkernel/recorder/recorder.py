"""The recorder that a training loop holds."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import randomness
from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.ids import Id, as_ids
from pathkernel.core.losses import Loss, Regularizer, losses_of
from pathkernel.core.memory import Size, parse_size
from pathkernel.core.models import FlatModel, unwrap
from pathkernel.core.torch_private import after_backward
from pathkernel.recorder import clipping
from pathkernel.recorder.average import MovingAverage
from pathkernel.recorder.checks import check_model, check_optimizers
from pathkernel.recorder.ids import Found, Sources
from pathkernel.recorder.journal import NotFiniteError, Reached, Slot
from pathkernel.recorder.passes import Called, LossCalls, Weigh
from pathkernel.recorder.session import Session, Setup
from pathkernel.recorder.transforms import ConfusedIdsError
from pathkernel.replay import backends
from pathkernel.replay.mixed_precision import accelerate_autocast
from pathkernel.replay.optimizers import is_stock, unwrap_optimizer
from pathkernel.store.events import Clip, Event, Update


def record(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    loss: Loss,
    *,
    regularizer: Regularizer | None = None,
    ema: Any = None,
    resume: bool = False,
    disk: Size | None = None,
    data: Any = None,
    repeatable: bool = True,
) -> "Recorder":
    """Records the training loop inside a ``with`` block, without changing the training.

    The loop takes its batches from ``rec.batches(loader)`` and its loss from ``rec.loss(batch)``. The first two
    steps are replayed at once, so a loop that cannot be followed fails in seconds.

    Args:
        path: A new or empty folder. It will contain the training data.
        model: The model as the loop calls it, with any ``torch.compile`` or ``DistributedDataParallel`` around it.
        optimizer: Any optimizer, or a list of them. None for a loop that takes plain SGD steps itself.
        loss: ``loss(model, batch)`` returns one number, or one loss for each example, ``(B,)``, or for each token,
            ``(B, tokens)``. It may return a tuple that begins with those. It depends on nothing but its arguments
            and the global random-number generators.
        regularizer: ``regularizer(model)`` is a term without examples, which the loop takes from
            ``rec.regularizer()``.
        ema: A copy of the model that the loop keeps as a moving average of the weights, a module that holds one, or
            diffusers' ``EMAModel``.
        resume: Whether to go on with the folder's run, from the step that the model's weights match.
        disk: The budget for checkpoints, such as ``"20GB"``. By default 1 GB, or eight checkpoints if that is more.
        data: The training loader, to resume a run whose augmented views were not all stored.
        repeatable: Whether to turn on torch's deterministic algorithms if the first steps do not repeat exactly
            without them.

    Returns:
        The ``Recorder``, to use in a ``with`` block or to ``close``.

    Raises:
        PathKernelError: If the folder is in use, or the model or the loop cannot be followed. The message names the
            fix.

    Examples:
        >>> import tempfile
        >>> model, x = nn.Linear(2, 1), torch.randn(8, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with record(folder, model, optimizer, lambda model, x: model(x).square().mean()) as rec:
        ...         optimizer.zero_grad()
        ...         rec.loss(x, ids=range(8)).backward()
        ...         optimizer.step()
    """
    flat = FlatModel(unwrap(model))
    check_model(flat)
    given: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if optimizer is None:
        given = [torch.optim.SGD([parameter for parameter in flat.tensors if parameter.requires_grad], lr=0.0)]
    optimizers = list(map(unwrap_optimizer, given))
    check_optimizers(optimizers)
    setup = Setup(
        wrapped=model,
        flat=flat,
        optimizers=optimizers,
        loss=loss,
        regularizer=regularizer,
        average=None if ema is None else MovingAverage(flat, ema),
        by_hand=optimizer is None,
        forward_autocast=accelerate_autocast(flat.model, given[0]),
        may_make_repeatable=repeatable,
    )
    session = Session(Path(path).expanduser().absolute(), setup)
    try:
        session.open(resume=resume, disk=None if disk is None else parse_size(disk), data=data)
    except OSError as error:
        raise RecordingError(
            f"Recording cannot start in {path}: {error}. Free some space, or choose another folder."
        ) from error
    return Recorder(session)


class Recorder:
    """Follows one training loop. ``record`` makes it.

    If recording fails after the first steps, as on a full disk, it warns and training goes on. Once it is closed or
    has failed, its methods only pass calls through.
    """

    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._setup, self._flat = session.setup, session.flat
        self._journal, self._processes = session.journal, session.processes
        self._sources = Sources(session.examples, session.processes)
        self._sources.dataset_size = session.manifest.dataset_size
        self._calls = LossCalls(session)
        self._reached: list[Reached] = []
        self._update: Update | None = None
        self._is_clipping = self._closed = False
        self._switches = ExitStack()  # open from a forward pass to the end of its backward pass
        self._guard = _Guard(self._survives)
        self._hooks = ExitStack()
        self._hooks.callback(clipping.listen(self._clipping))
        for number, optimizer in enumerate(self._setup.optimizers):
            self._hooks.enter_context(optimizer.register_step_pre_hook(partial(self._before_step, number)))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
            self._hooks.enter_context(optimizer.register_state_dict_pre_hook(lambda _: self.flush()))
        self._draws = [not is_stock(optimizer) for optimizer in self._setup.optimizers]
        self._depth = 0  # of calls to `step`: a subclass's may call its base's, and torch hooks both

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(complete=kind is None)

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The loader's batches, unchanged, while the recorder learns each example's index in the dataset.

        Args:
            loader: A ``DataLoader``, Accelerate's too, or any iterable of batches. A stream has no indices: its
                examples are numbered as they first appear, and known again by their content.

        Returns:
            An iterable with the loader's length. Wrappers such as ``tqdm`` go around it.
        """
        return (_SizedBatches if isinstance(loader, Sized) else _Batches)(self._sources, loader)

    @property
    def ids(self) -> list[Id]:
        """The ids of the latest batch from ``batches``, for loops that split it."""
        ids = self._sources.latest_ids
        if ids is None:
            raise RecordingError("rec.ids is set by rec.batches(loader), which has not yielded a batch yet.")
        return ids

    @property
    def steps(self) -> int:
        """The number of steps recorded so far."""
        is_pending = self._journal.kept_gradients and self._journal.weights.changed()
        return self._journal.step + bool(self._journal.updated or is_pending)

    def loss(self, batch: Batch, ids: Any = None) -> Any:
        """Calls the loss on the model. The examples are recorded if the result is backpropagated.

        Args:
            batch: What the loss takes. The loop may have moved, transformed, sorted or mixed it.
            ids: An integer or a string for each example, in a loop without ``batches``.

        Returns:
            What the loss returns.
        """
        found = self._sources.find(batch) if ids is None else self._sources.given(batch, as_ids(ids))
        if self._begins_pass():
            with self._guard:
                self._calls.find_axis(batch, found)
        if self._session is None or not torch.is_grad_enabled():
            return self._setup.loss(self._setup.wrapped, batch)
        called = self._calls.call(batch, is_penalty=False)
        with self._guard:
            self._await_backward(called, found)
        return called.result

    def regularizer(self) -> Tensor:
        """Calls the regulariser on the model.

        Returns:
            One number, to add to the loss or to backpropagate by itself.
        """
        if self._setup.regularizer is None:
            raise RecordingError("There is no regulariser. Pass one to pk.record as `regularizer=`.")
        if not self._begins_pass():
            return self._setup.regularizer(self._setup.wrapped)
        called = self._calls.call(None, is_penalty=True)
        with self._guard:
            self._await_backward(called, None)
        return called.result

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | None = None
    ) -> Tensor:
        """Torch's ``clip_grad_norm_``, which the loop may as well call itself.

        Args:
            max_norm: The greatest norm that the gradients keep.
            norm_type: The order of that norm.
            parameters: Whose gradients to clip. By default all of the model's.

        Returns:
            The norm before clipping.
        """
        chosen = self._flat.tensors if parameters is None else list(parameters)
        with self._clipping(chosen, float(max_norm), float(norm_type)):
            return nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)

    def flush(self) -> None:
        """Puts all whole steps on disk now. ``optimizer.state_dict()`` calls it, so a checkpoint can be resumed."""
        if self._session is not None:
            with self._guard:
                self._session.flush()

    def close(self, *, complete: bool = True) -> None:
        """Ends the recording, as leaving the ``with`` block does.

        Args:
            complete: Whether training ended as planned. Otherwise the run warns when it is opened.
        """
        journal, is_replaced = self._journal, False
        self._switches.close()
        with self._hooks:  # not closed in _stop, which may run while torch is going through the hooks
            if self._session is not None and complete:
                with self._guard:
                    self._session.finish(complete=True)
                    is_replaced = self._session.holds_other_weights()
                    self._stop(flush=False)
            elif self._session is not None:
                self._stop(flush=True, undo=journal.step == 0 and not journal.updated)
        if complete and not self._closed:  # so that any process can open the whole run next
            self._processes.together(lambda: None, self._flat.device)
        self._closed = True
        if is_replaced:
            warnings.warn(
                "The weights were changed after the last step, and the run ends with those of that step. To explain "
                "a moving average, pass it to pk.record as `ema=`.",
                stacklevel=3,
            )

    def _begins_pass(self) -> bool:
        """Ends the step before. Returns whether the pass that follows is recorded."""
        self._reached, self._depth = [], 0  # left over if a backward pass or a step raised
        self._switches.close()
        if self._session is not None and torch.is_grad_enabled():
            with self._guard:
                self._session.before_forward()
        if self._session is None or not torch.is_grad_enabled():
            return False
        if self._session.repeatable:
            self._switches.enter_context(backends.set_to(self._session.repeatable))
        return True

    def _await_backward(self, called: Called, found: Found | None) -> None:
        """``found`` is None for the regulariser."""
        slot = self._journal.open_slot(bool(called.buffers))
        forward, weigh = self._calls.penalty(called) if found is None else self._calls.examples(called, found)
        returned = losses_of(called.result)
        if returned.requires_grad:
            returned.register_hook(partial(self._on_gradient, slot, [*called.buffers, forward], found, weigh))

    def _on_gradient(
        self, slot: Slot, events: list[Event], found: Found | None, weigh: Weigh, gradient: Tensor | None
    ) -> None:
        if self._session is None or gradient is None:
            return
        with self._guard:
            if found is not None:
                self._train_on(slot, found)
            if not self._reached:
                self._journal.before_backward()
                after_backward(lambda: after_backward(self._end_backward))  # after DistributedDataParallel's own
            self._reached.append(Reached(slot, events, *weigh(gradient.detach())))

    def _train_on(self, slot: Slot, found: Found) -> None:
        assert self._session is not None
        manifest = self._session.manifest
        slot.origin = self._sources.train_on(found)
        manifest.dataset_size = self._sources.dataset_size
        if found.mixing is not None:
            manifest.unknown_partners |= found.mixing.partners is None
            manifest.mixed_views |= found.mixing.unmixed is None

    def _end_backward(self) -> None:
        reached, self._reached = self._reached, []
        self._switches.close()
        if self._session is not None:
            with self._guard:
                self._journal.after_backward(reached)

    @contextmanager
    def _clipping(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Iterator[None]:
        """Surrounds any clipping, that of other models and of replays too."""
        indices = [self._flat.index.get(id(parameter)) for parameter in parameters]
        if self._session is None or self._is_clipping or all(index is None for index in indices):
            yield
            return
        with self._guard:
            if any(index is None and each.grad is not None for index, each in zip(indices, parameters, strict=True)):
                raise RecordingError("Gradients were clipped together with some that are not the recorded model's.")
            ours = tuple(index for index in indices if index is not None)
            self._journal.before_clip(Clip(ours, max_norm, norm_type))
        self._is_clipping = True
        try:
            yield
        finally:
            self._is_clipping = False
        self._journal.accept_gradients()

    def _before_step(self, number: int, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._before_update(number, optimizer)

        def followed() -> Any:
            result = closure()
            self._depth = 1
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
            if self._draws[number]:
                self._update = replace(self._update, random=randomness.capture(self._flat.device))

    def _after_step(self, *_: object) -> None:
        self._depth = max(0, self._depth - 1)
        if self._session is None or self._depth > 0:
            return
        update = self._update
        if update is None:
            self._journal.after_skipped_update()
            return
        with self._guard:
            if update.random is not None:
                update = replace(update, random=randomness.drawn_from(update.random, self._flat.device) or None)
            self._session.after_update(update)

    def _survives(self, error: Exception) -> bool:
        """A loop that cannot be followed fails at once. A later failure must not cost the training."""
        assert self._session is not None
        self._switches.close()
        if isinstance(error, NotFiniteError):
            self._stop(flush=True)
            return False
        if self._session.on_trial and not isinstance(error, OSError):
            self._stop(flush=False, undo=True)
            return False
        is_wrong = isinstance(error, ConfusedIdsError)
        self._stop(flush=isinstance(error, PathKernelError) and not is_wrong, undo=is_wrong)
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
