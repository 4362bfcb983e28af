"""One recording from start to end: opens the folder, and passes the journal's steps to the writer."""

import copy
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.layout import state_shapes
from pathkernel.core.losses import Loss, Regularizer
from pathkernel.core.models import FlatModel, State, copy_model, is_compiled
from pathkernel.core.processes import Processes
from pathkernel.recorder.average import MovingAverage
from pathkernel.recorder.checks import group_indices
from pathkernel.recorder.journal import Journal
from pathkernel.recorder.resume import matching_step
from pathkernel.recorder.trial_replay import STEPS, TrialReplay
from pathkernel.replay import backends
from pathkernel.replay.checks import check_same_model, describe_model
from pathkernel.replay.drift import environment
from pathkernel.replay.optimizers import describe_optimizer
from pathkernel.replay.replica import Replica
from pathkernel.store.events import Event, Update
from pathkernel.store.folder import DATA_FILE, MANIFEST, Folder
from pathkernel.store.manifest import VERSION, Manifest
from pathkernel.store.recording import Recording
from pathkernel.store.writer import LOCK, Writer, lock_folder


@dataclass(frozen=True)
class Setup:
    """What ``record`` was given."""

    wrapped: nn.Module  # the model as the loop calls it
    flat: FlatModel
    optimizers: Sequence[Optimizer]
    loss: Loss
    regularizer: Regularizer | None
    average: MovingAverage | None
    by_hand: bool  # whether the loop takes the steps of SGD itself
    forward_autocast: str | None
    may_make_repeatable: bool


class Session:
    """Only the first of a job's processes writes checkpoints, and replays the first steps."""

    def __init__(self, path: Path, setup: Setup) -> None:
        self.setup, self.flat = setup, setup.flat
        self.processes = Processes.training(setup.wrapped)
        self.is_compiled = is_compiled(setup.wrapped)
        self.examples: dict[Id, str | None] = {}  # those trained on before this session
        self.repeatable: dict[str, Any] = {}  # the switches to train with, so that steps can be repeated
        self._path, self._folder = path, Folder(path).of_rank(self.processes.rank)
        self._attributes = self.flat.attributes()
        self._leader_stamp = (0, 0)
        self._trial: TrialReplay | None = None
        self._is_checking = False  # whether one of the first steps is being replayed
        self._resumed: Manifest | None = None  # the manifest as it was found

    def open(self, *, resume: bool, disk: int | None, data: Any) -> None:
        self._data = data
        manifest, device = self._describe(), self.flat.device
        resume = self.processes.together(lambda: self._will_resume(resume), device)
        with ExitStack() as on_failure:
            self.processes.together(lambda: self._claim(resume, on_failure), device)
            if resume:
                self.processes.together(lambda: self._resume(disk), device)
            else:
                self._writer = Writer(self._folder, manifest, set(), disk)
                self.journal = self._new_journal(0, ())
                self._checkpoint(0, self.flat.names)
            if not resume or self.processes.size > 1:
                self.processes.together(self._writer.flush, device)
            self._first_step = self.journal.step
            if self.processes.rank == 0:
                self._trial = TrialReplay(self._replica, self.flat, self._recording())
                self._trial.start(self._state(()), self._first_step)
            on_failure.pop_all()

    @property
    def manifest(self) -> Manifest:
        return self._writer.manifest

    @property
    def on_trial(self) -> bool:
        """Whether the loop has yet to show that it can be followed."""
        position = self.journal.step if self._trial is None else self._trial.position
        return position < self._first_step + STEPS or self._is_checking

    def changed_attributes(self) -> dict[str, Any]:
        """Also notes each one's first and latest value in the manifest."""
        now, ends = self.flat.attributes(), self.manifest.attributes
        if not ends and now == self._attributes:
            return {}
        for name, value in now.items():
            if name in ends:
                ends[name] = [ends[name][0], value]
            elif value != self._attributes[name]:
                ends[name] = [self._attributes[name], value]
        return {name: now[name] for name in ends if name in now}

    def before_forward(self) -> None:
        self.end_step(may_overwrite=True)
        if self.journal.step == 0:  # loops set the switches after `record` too, or only around the loss
            self.manifest.backends = backends.current() | self.repeatable

    def before_update(self, number: int, unscale: float | None) -> Update:
        if number in self.journal.updated:
            self.end_step(may_overwrite=True)
        event = self.journal.before_update(number, unscale)
        if self._trial is not None:
            self._trial.saw_gradients(self.journal.gradients_of(number), unscale or 1)
        return event

    def after_update(self, event: Update) -> None:
        self.journal.after_update(event)
        # If the loop goes on to edit weights or to average them, the checkpoint waits for that.
        is_final = not (self.journal.weights.has_edits or self.setup.average or self.setup.by_hand)
        if is_final and self._writer.checkpoint_due(self.journal.step + 1):
            self._checkpoint(self.journal.step + 1)

    def end_step(self, *, may_overwrite: bool, last: bool = False) -> None:
        """Ends the open step, if it has changed any weights.

        ``may_overwrite`` is false where the loop may have other weights in the model for a while, as to save them.
        """
        journal = self.journal
        self._follow_step_by_hand()
        changes = self._changes_after_updates(may_overwrite=may_overwrite)
        if not journal.updated and not changes:
            return
        step = journal.step + 1
        is_due = self._writer.checkpoint_due(step) and (bool(changes) or not self._writer.has_checkpoint(step))
        if (is_due or last) and not journal.weights.changed():  # the best weights may have been restored
            changes = [*journal.unrecorded_buffers(), *changes]
            if is_due:
                self._checkpoint(step)
        self.manifest.trained = sorted(journal.trained)
        self._writer.add_step(*journal.end_step(changes))
        if self._trial is not None or journal.step <= self._first_step + STEPS:
            self._writer.flush()
            self._follow_trial()
            return
        self._writer.spared = set()
        if not self.setup.by_hand:
            journal.weights.drop_copies()
        if self._leader_has_flushed():
            self._writer.flush()
        else:
            self._writer.flush_if_due()

    def holds_other_weights(self) -> bool:
        """Whether the model's weights are neither those of a recorded step, nor their recorded average."""
        if not self.journal.weights.changed() or self.journal.weights_are_earlier_ones():
            return False
        return self.setup.average is None or not self.setup.average.is_in_the_model()

    def flush(self) -> None:
        self.end_step(may_overwrite=self.manifest.unknown_edits)
        if self._writer.steps > self.manifest.steps:
            self._writer.flush()

    def finish(self, *, complete: bool) -> None:
        """Writes out the whole steps."""
        self.end_step(may_overwrite=complete and self.manifest.unknown_edits, last=complete)
        if self._resumed is not None and self.journal.step == self._first_step < self._resumed.steps:
            self._folder.write_manifest(self._resumed)  # no new step has come to replace the later ones
            return
        if complete and self.journal.step and self.journal.is_at_rest():
            self._checkpoint(self.journal.step)
        self._writer.flush(complete=complete)

    def close(self, *, undo: bool = False) -> None:
        """Leaves the run as it was last flushed or, with ``undo``, the folder as it was found."""
        self._end_trial()
        self._writer.spared = set()
        try:
            if undo and self._resumed is None:
                self._erase()
                return
            if undo and self._resumed is not None:
                self._folder.write_manifest(self._resumed)
            self._writer.remove_unlisted()
        finally:
            self._lock.release()

    def _follow_step_by_hand(self) -> None:
        event = self.journal.update_by_hand()
        if event is not None:
            if self._trial is not None:
                self._trial.saw_gradients(self.journal.gradients_of(0), 1)
            self.after_update(event)

    def _changes_after_updates(self, *, may_overwrite: bool) -> list[Event]:
        journal = self.journal
        changes: list[Event] = []
        if not journal.is_accumulating:
            thorough = self.on_trial or self._writer.checkpoint_due(journal.step + 1)
            edit = journal.edit(may_overwrite=may_overwrite, thorough=thorough)
            if edit is not None:
                changes.append(edit)
                self.manifest.unknown_edits |= bool(edit.values)
        average = self.setup.average and self.setup.average.update()
        return [*changes, average] if average else changes

    def _follow_trial(self) -> None:
        trial, journal = self._trial, self.journal
        alone = self.processes.size == 1
        # Other processes have surely written a step only once they have taken part in the next.
        if trial is None or trial.position >= journal.step - (not alone):
            return
        recording = self._recording()
        live = self._state(recording.trained) if alone and not journal.weights.changed() else None
        self._is_checking = trial.position < self._first_step + STEPS
        goes_on = trial.follow(recording, live, buffers_intact=not journal.buffers_changed())
        self._is_checking = False
        self._take_findings(trial)
        if not goes_on:
            self._end_trial()

    def _take_findings(self, trial: TrialReplay) -> None:
        findings, manifest = trial.findings, self.manifest
        manifest.noise = max(manifest.noise, findings.noise)
        manifest.unknown_partners |= findings.mixes_in_the_loss
        if manifest.environment["device"] == "cuda" and manifest.backends.get("cudnn.benchmark"):
            manifest.noise = manifest.noise or torch.finfo().eps  # another process may time other kernels as fastest
        if findings.horizon is not None:
            self._writer.keep_checkpoints_within(findings.horizon)
        may_switch = self.setup.may_make_repeatable and self.processes.size == 1
        if findings.repeatable is not None and not self.repeatable and may_switch:
            self.repeatable = findings.repeatable
            manifest.backends = manifest.backends | self.repeatable
            if self.journal.is_at_rest():
                self._checkpoint(self.journal.step)
            warnings.warn(
                "This model's gradients differ from one run to the next, so pathkernel has turned on torch's "
                f"deterministic algorithms for its training passes. A step took {findings.slowdown:.2f} times as long "
                "with them. With pk.record(..., repeatable=False) they stay off, and answers drift by rounding.",
                stacklevel=6,
            )

    def _end_trial(self) -> None:
        if self._trial is not None:
            self._trial.release()
        self._trial = None

    def _will_resume(self, asked: bool) -> bool:
        if asked and (self._path / MANIFEST).exists():
            return True
        self._check_vacant(self._path)
        return False

    def _claim(self, resume: bool, on_failure: ExitStack) -> None:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(self._folder.path)
        on_failure.callback(self._lock.release)
        if not resume:
            self._check_vacant(self._folder.path)  # another recorder may have come and gone
            on_failure.callback(self._erase)

    def _leader_has_flushed(self) -> bool:
        """Usually rank 0 alone saves the user's checkpoints. The others must keep up, or those cannot be resumed."""
        if self.processes.rank == 0:
            return False
        status = (self._path / MANIFEST).stat()
        seen, self._leader_stamp = self._leader_stamp, (status.st_mtime_ns, status.st_size)
        return seen != self._leader_stamp

    def _erase(self) -> None:
        """A loop that failed at once can then be corrected and run again."""
        for path in self._folder.path.iterdir():
            if DATA_FILE.fullmatch(path.name) or path.name.startswith(MANIFEST):
                path.unlink()

    def _resume(self, disk: int | None) -> None:
        recording = self._recording()
        found = recording.manifest
        check_same_model(found.model, self.flat)
        if found.processes != self.processes.size:
            raise RecordingError(f"This run was recorded by {found.processes} processes. Resume it with as many.")
        if found.average != (self.setup.average is not None):
            raise RecordingError(
                f"This run was recorded {'with' if found.average else 'without'} `ema=`. Resume it so."
            )
        step = matching_step(recording, self._replica, self.flat, self.setup.optimizers)
        self._resumed = self._folder.read_manifest()
        self.examples = {id_: first.content for id_, first in recording.firsts.items() if first.step < step}
        manifest = replace(copy.deepcopy(self._resumed).cut(step), version=VERSION, complete=False)
        self._writer = Writer(self._folder, manifest, set(self.examples), disk)
        self._writer.spared = {entry["file"] for entry in self._resumed.entries}
        self.journal = self._new_journal(step, found.trained)
        self.journal.resume()
        recording.release()

    def _new_journal(self, step: int, trained: Sequence[int]) -> Journal:
        return Journal(self.flat, self.setup.optimizers, step, trained, by_hand=self.setup.by_hand)

    def _replica(self, recording: Recording, model: nn.Module | None = None) -> Replica:
        setup = self.setup
        model = copy_model(self.flat.model) if model is None else model
        return Replica(recording, model, setup.loss, setup.regularizer, list(map(type, setup.optimizers)))

    def _state(self, names: Sequence[str]) -> State:
        state = self.flat.state(names, self.setup.optimizers)
        return replace(state, average=self.setup.average.values()) if self.setup.average else state

    def _checkpoint(self, step: int, names: list[str] | None = None) -> None:
        if self.processes.rank == 0:
            names = names or [self.flat.names[index] for index in sorted(self.journal.trained)]
            self._writer.write_checkpoint(step, self._state(names))

    def _recording(self) -> Recording:
        return Recording(self._path, device=self.flat.device, data=self._data)

    def _check_vacant(self, path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(_is_content(child) for child in path.iterdir())):
            raise RecordingError(
                f"{self._path} already exists, and recording never overwrites. Choose a new folder, delete this one, "
                "or pass resume=True to go on with its run."
            )

    def _describe(self) -> Manifest:
        optimizers = []
        for optimizer in self.setup.optimizers:
            indices = sum(group_indices(self.flat, optimizer), ())
            optimizers.append(describe_optimizer(optimizer, indices))
        rounding = environment(self.flat.device)
        if self.processes.size > 1:
            rounding["processes"] = self.processes.size
        if self.is_compiled:
            rounding["compiler"] = "torch.compile"
        return Manifest(
            describe_model(self.flat),
            optimizers,
            rounding,
            states=state_shapes(self.flat.model),
            average=self.setup.average is not None,
            forward_autocast=self.setup.forward_autocast,
        )


def _is_content(path: Path) -> bool:
    """The other ranks' folders are judged by the processes that write to them."""
    return path.name != LOCK and not (path.is_dir() and re.fullmatch(r"rank-\d+", path.name))
