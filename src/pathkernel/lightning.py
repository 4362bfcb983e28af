"""Records a Lightning ``Trainer``'s run: a callback, and a mark for the method that gives each example's loss."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer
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
    """Marks the module's method ``(self, batch)`` that returns one loss for each example.

    It is what ``pk.load`` needs as the loss. Without :class:`Record`, and in validation, it is an ordinary method.
    """

    @wraps(method)
    def marked(module: Any, batch: Batch) -> Any:
        callback, recorder = _recording(module)
        if callback is None or recorder is None or method is not callback.marked["loss"]:  # called through super()
            return method(module, batch)
        if callback.ids is None and len(module.trainer.fit_loop._combined_loader.flattened) > 1:
            raise RecordingError("With several training loaders the examples are unknown. Give Record `ids=`.")
        return recorder.loss(batch, callback.ids and callback.ids(batch))

    marked.pathkernel_role = "loss"  # type: ignore[attr-defined]
    return marked


def regularizer(method: Callable[[Any], Tensor]) -> Callable[..., Tensor]:
    """Marks the module's method ``(self)`` that returns a penalty on the weights, which training adds to the loss."""

    @wraps(method)
    def marked(module: Any) -> Tensor:
        callback, recorder = _recording(module)
        if callback is None or recorder is None or method is not callback.marked["regularizer"]:
            return method(module)
        return recorder.regularizer()

    marked.pathkernel_role = "regularizer"  # type: ignore[attr-defined]
    return marked


class Record(Callback):
    """Records ``trainer.fit`` into the new folder ``path``, without changing the training.

    Examples are known by their index in the dataset, or by what ``ids(batch)`` returns. With ``ckpt_path``, the
    recording goes on from that checkpoint. ``disk`` is the budget for the recording's own checkpoints. The folder
    contains the training data.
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
        self._remove_hooks(trainer)
        # No callback hook sees a loader before it is iterated over, or the clipping of gradients.
        vars(trainer.strategy)["process_dataloader"] = partial(self._follow, trainer)
        vars(trainer.precision_plugin)["clip_grad_by_norm"] = partial(self._clip, trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fitting = not trainer.fast_dev_run  # type: ignore[attr-defined]

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self.recorder(trainer)  # the loss runs inside optimizer.step, which is too late to see that step begin

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(complete=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_hooks(trainer)
        self._close(complete=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._remove_hooks(trainer)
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
            _warn_of_averaging(trainer)
            self.marked = {role: _marked(module, role) for role in ("loss", "regularizer")}
            self._recorder = record(
                self.path,
                trainer.strategy.model or module,  # with DistributedDataParallel around it, which names the processes
                trainer.optimizers,
                _on_module(self.marked["loss"]),
                regularizer=_on_module(self.marked["regularizer"]),
                resume=trainer.ckpt_path is not None,
                disk=self._disk,
                data=loader,
            )
        return self._recorder

    def _follow(self, trainer: Trainer, loader: Any) -> Any:
        loader = type(trainer.strategy).process_dataloader(trainer.strategy, loader)
        evaluating = trainer.validating or trainer.sanity_checking
        return loader if evaluating or self.ids else _Followed(loader, partial(self.recorder, trainer, loader))

    def _clip(self, trainer: Trainer, optimizer: Optimizer, clip_val: float) -> None:
        plugin, recorder = trainer.precision_plugin, self.recorder(trainer)
        if recorder is None:
            type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)
        else:
            recorder.clip_grad_norm_(clip_val, parameters=plugin.main_params(optimizer))

    def _remove_hooks(self, trainer: Trainer) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        vars(trainer.precision_plugin).pop("clip_grad_by_norm", None)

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
        generators = {getattr(each, "generator", None) for each in (loader, getattr(loader, "sampler", None))} - {None}
        states, own_states = randomness.capture(), {each: each.get_state() for each in generators}  # type: ignore[union-attr]
        started = iter(loader)
        states = randomness.drawn_from(states)

        def batches() -> Iterator[Batch]:
            nonlocal started
            if (recorder := self._recorder()) is not None:
                if isinstance(loader, DataLoader):
                    torch_private.set_persistent_workers(loader, None)  # nothing would use them again
                for generator, state in own_states.items():
                    generator.set_state(state)  # type: ignore[union-attr]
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
    trainer = module._trainer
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


def _warn_of_averaging(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            name = type(callback).__name__
            warnings.warn(f"The run explains the optimizer's weights, not the average that {name} keeps.", stacklevel=2)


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
            f"{type(module).__name__} has no method marked @pathkernel.lightning.loss. Mark one that returns a loss "
            "for each example of a batch, and call it from training_step."
        )
