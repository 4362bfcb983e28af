"""Records a Lightning ``Trainer``'s run: a callback, and a mark for the method that gives the loss."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pathkernel.core import randomness, torch_private
from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError, RecordingError
from pathkernel.core.memory import Size
from pathkernel.core.models import unwrap
from pathkernel.recorder.recorder import Recorder, record
from pathkernel.store.folder import MANIFEST

__all__ = ["Record", "loss", "regularizer"]


def loss(method: Callable[[Any, Batch], Any]) -> Callable[..., Any]:
    """Marks the module's method that computes the loss, which ``training_step`` then calls.

    Without ``Record``, and in validation, it is an ordinary method. A replay calls it on a copy of the module that
    has no trainer, so logging stays in ``training_step``.

    Args:
        method: ``method(self, batch)`` returns one number, ``(B,)`` losses or ``(B, tokens)`` losses, or a tuple
            that begins with those.

    Returns:
        The marked method. It is what ``pk.load`` takes as the loss.

    Examples:
        >>> class Model(LightningModule):
        ...     @loss
        ...     def error(self, batch):
        ...         return (self(batch[0]) - batch[1]).square().mean()
        ...     def training_step(self, batch):
        ...         return self.error(batch)
    """

    @wraps(method)
    def marked(module: Any, batch: Batch) -> Any:
        callback, recorder = _recording(module)
        if callback is None or recorder is None or method is not callback.marked["loss"]:  # called through super()
            return method(module, batch)
        if callback.ids is None and _count_training_loaders(module.trainer) > 1:
            raise RecordingError("With several training loaders the examples are unknown. Give Record `ids=`.")
        return recorder.loss(batch, callback.ids and callback.ids(batch))

    marked.pathkernel_role = "loss"  # type: ignore[attr-defined]
    return marked


def regularizer(method: Callable[[Any], Tensor]) -> Callable[..., Tensor]:
    """Marks the module's method that computes a term without examples, which ``training_step`` adds to the loss.

    Args:
        method: ``method(self)`` returns one number, such as a penalty on the weights.

    Returns:
        The marked method. It is what ``pk.load`` takes as ``regularizer``.

    Examples:
        >>> class Model(LightningModule):
        ...     @regularizer
        ...     def penalty(self):
        ...         return 1e-4 * self.head.weight.abs().sum()
    """

    @wraps(method)
    def marked(module: Any) -> Tensor:
        callback, recorder = _recording(module)
        if callback is None or recorder is None or method is not callback.marked["regularizer"]:
            return method(module)
        return recorder.regularizer()

    marked.pathkernel_role = "regularizer"  # type: ignore[attr-defined]
    return marked


class Record(Callback):
    """Records ``trainer.fit``, without changing the training.

    The module marks its loss with ``@pathkernel.lightning.loss``. With ``ckpt_path``, the recording goes on from that
    checkpoint. The average that a ``WeightAveraging`` callback keeps is recorded too.

    Args:
        path: A new or empty folder. It will contain the training data.
        ids: ``ids(batch)`` gives each example's integer or string. By default it is the index in the dataset.
        disk: The budget for the recording's own checkpoints, such as ``"20GB"``.

    Raises:
        PathKernelError: From ``fit``, if the folder is in use, no method is marked, or the strategy shards the model.

    Examples:
        >>> trainer = Trainer(callbacks=[Record("runs/first")], logger=False)  # doctest: +SKIP
    """

    def __init__(
        self, path: str | os.PathLike[str], *, ids: Callable[[Batch], Any] | None = None, disk: Size | None = None
    ) -> None:
        self.path, self.ids, self._disk = path, ids, disk
        self.marked: dict[str, Any] = {}  # the function in each role, while recording
        self._recorder: Recorder | None = None
        self._fitting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _check(trainer, pl_module)
        _intercept_loaders(trainer, partial(self._follow, trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fitting = not trainer.fast_dev_run  # type: ignore[attr-defined]

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self.recorder(trainer)  # the loss runs inside optimizer.step, which is too late to see that step begin

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(complete=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _intercept_loaders(trainer, None)
        self._close(complete=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _intercept_loaders(trainer, None)
            self._close(complete=True)

    def recorder(self, trainer: Trainer, loader: Any = None) -> Recorder | None:
        """Opens the recording at the first need of it, by when a checkpoint has been restored."""
        if self._recorder is None and self._fitting and _callback_of(trainer) is self:
            module = trainer.lightning_module
            if trainer.ckpt_path is None and Path(self.path, MANIFEST).expanduser().exists():
                raise RecordingError(
                    f"{self.path} holds a run, and recording never overwrites. Delete it, choose another folder, or "
                    "go on with it: fit(..., ckpt_path=...)."
                )
            self.marked = {role: _marked(module, role) for role in ("loss", "regularizer")}
            self._recorder = record(
                self.path,
                trainer.strategy.model or module,  # with DistributedDataParallel around it, which names the processes
                trainer.optimizers,
                _on_module(self.marked["loss"]),
                regularizer=_on_module(self.marked["regularizer"]),
                ema=_average_of(trainer),
                resume=trainer.ckpt_path is not None,
                disk=self._disk,
                data=loader,
            )
        return self._recorder

    def _follow(self, trainer: Trainer, loader: Any) -> Any:
        loader = type(trainer.strategy).process_dataloader(trainer.strategy, loader)
        evaluating = trainer.validating or trainer.sanity_checking
        return loader if evaluating or self.ids else _Followed(loader, partial(self.recorder, trainer, loader))

    def _close(self, *, complete: bool) -> None:
        recorder, self._recorder, self._fitting, self.marked = self._recorder, None, False, {}
        if recorder is not None:
            recorder.close(complete=complete)


class _Followed:
    """Stands in for a training loader, whose attributes Lightning reads and sets."""

    def __init__(self, loader: Any, recorder: Callable[[], Recorder | None]) -> None:
        vars(self).update(_loader=loader, _recorder=recorder)

    def __iter__(self) -> Iterator[Batch]:
        try:
            recorder = self._recorder()
            return self._started_early() if recorder is None else iter(recorder.batches(self._loader))
        except (PathKernelError, OSError) as error:  # raised here, Lightning's teardown would hide it behind its own
            return _raising(error)

    def _started_early(self) -> Iterator[Batch]:
        """``estimated_stepping_batches`` starts the loader before there is an optimizer to record.

        Starting draws seeds, so it must happen now. The recorder starts it again later, from the same random state.
        """
        loader = self._loader
        own_states = {}
        for holder in (loader, getattr(loader, "sampler", None)):
            generator: Any = getattr(holder, "generator", None)
            if generator is not None:
                own_states[generator] = generator.get_state()
        states = randomness.capture()
        started = iter(loader)
        states = randomness.drawn_from(states)

        def batches() -> Iterator[Batch]:
            nonlocal started
            recorder = self._recorder()
            if recorder is not None:
                if isinstance(loader, DataLoader):
                    torch_private.set_persistent_workers(loader, None)  # nothing would use them again
                for generator, state in own_states.items():
                    generator.set_state(state)
                with randomness.undisturbed():
                    randomness.restore(states)
                    started = iter(recorder.batches(loader))
            yield from started

        return batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


def _raising(error: Exception) -> Iterator[Batch]:
    yield from ()
    raise error


def _callback_of(trainer: Any) -> Record | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Record)), None)


def _recording(module: Any) -> tuple[Record | None, Recorder | None]:
    """None outside training, and for the copies that a replay works on, which have no trainer."""
    trainer: Any = _trainer_of(module)
    callback = _callback_of(trainer) if trainer is not None and trainer.training else None
    return callback, None if callback is None else callback.recorder(trainer)


def _marked(module: LightningModule, role: str) -> Any:
    """The function under the module's mark, or None."""
    members = {name: getattr(type(module), name, None) for name in dir(type(module))}
    found = {name: member for name, member in members.items() if getattr(member, "pathkernel_role", None) == role}
    if len(set(found.values())) > 1:
        raise RecordingError(f"{' and '.join(found)} are both marked as the {role}. Join them in one method.")
    return next((member.__wrapped__ for member in found.values()), None)  # type: ignore[union-attr]


def _on_module(method: Any) -> Any:
    """Lightning calls ``training_step`` from inside the wrapper's forward pass, so the method needs none of its own."""
    return method and (lambda model, *batch: method(unwrap(model), *batch))


def _average_of(trainer: Any) -> nn.Module | None:
    for callback in trainer.callbacks:
        if isinstance(callback, WeightAveraging):
            return _averaged_model(callback)
        if isinstance(callback, StochasticWeightAveraging):
            warnings.warn(
                "The run explains the optimizer's weights, not the average that StochasticWeightAveraging keeps. "
                "That of WeightAveraging is recorded.",
                stacklevel=2,
            )
    return None


def _check(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and strategy.root_device.type != "xla"
    if not plain or isinstance(strategy, DeepSpeedStrategy):
        raise RecordingError(f'{type(strategy).__name__} cannot be recorded. Train on one device, or with "ddp".')
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise RecordingError(
            'gradient_clip_algorithm="value" cannot be recorded: examples have no share of a clamped gradient. '
            'Clip by "norm".'
        )
    if _marked(module, "loss") is None:
        raise RecordingError(
            f"{type(module).__name__} has no method marked @pathkernel.lightning.loss. Mark the one that returns the "
            "loss of a batch, and call it from training_step."
        )


# What Lightning does not promise to keep.


def _intercept_loaders(trainer: Trainer, process: Callable[[Any], Any] | None) -> None:
    """No callback hook sees a loader before it is iterated over. None puts the strategy's own method back."""
    vars(trainer.strategy).pop("process_dataloader", None)
    if process is not None:
        vars(trainer.strategy)["process_dataloader"] = process


def _trainer_of(module: Any) -> Trainer | None:
    """The public property raises without a trainer."""
    return module._trainer


def _count_training_loaders(trainer: Any) -> int:
    return len(trainer.fit_loop._combined_loader.flattened)


def _averaged_model(callback: Any) -> nn.Module:
    return callback._average_model
