"""One recording from start to end: opens the folder, and passes the journal's steps to the writer."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.losses import Loss, Regularizer
from pathkernel.core.models import FlatModel, copy_model, is_compiled
from pathkernel.core.processes import Processes
from pathkernel.optimizers import optimizer_name
from pathkernel.recorder.checks import group_indices
from pathkernel.recorder.journal import Journal
from pathkernel.recorder.resume import matching_step
from pathkernel.recorder.trial_replay import STEPS, TrialReplay
from pathkernel.replay.checks import check_same_model
from pathkernel.replay.drift import environment
from pathkernel.replay.replica import Replica, plain
from pathkernel.store.events import Update
from pathkernel.store.folder import DATA_FILE, MANIFEST, Folder, cut, listed
from pathkernel.store.recording import Recording
from pathkernel.store.writer import LOCK, Writer, lock_folder, new_manifest


class Session:
    def __init__(
        self,
        path: Path,
        flat: FlatModel,
        optimizers: Sequence[Optimizer],
        loss: Loss,
        regularizer: Regularizer | None,
        wrapped: nn.Module,
    ) -> None:
        """``wrapped`` is the model as the loop calls it. Only the first of its processes writes checkpoints."""
        self.processes, self._compiled = Processes.training(wrapped), is_compiled(wrapped)
        self._path, self._folder = path, Folder(path).of_rank(self.processes.rank)
        self.flat, self.optimizers = flat, optimizers
        self._loss, self._regularizer = loss, regularizer
        self._attributes, self._leader_stamp = flat.attributes(), (0, 0)
        self._trial: TrialReplay | None = None
        self._resumed: dict[str, Any] | None = None  # the manifest as it was found
        self.examples: dict[Id, str | None] = {}  # those trained on before this session

    def open(self, *, resume: bool, disk: int | None, data: Any) -> None:
        self._data, manifest, device = data, new_manifest(**self._describe()), self.flat.device
        resume = self.processes.together(lambda: self._will_resume(resume), device)
        with ExitStack() as on_failure:
            self.processes.together(lambda: self._claim(resume, on_failure), device)
            if resume:
                self.processes.together(lambda: self._resume(disk), device)
            else:
                self._writer = Writer(self._folder, manifest, set(), disk)
                self.journal = Journal(self.flat, self.optimizers, 0, ())
                self._checkpoint(0, self.flat.names)
            if not resume or self.processes.size > 1:
                self.processes.together(self._writer.flush, device)
            if self.processes.rank == 0:
                build = self._builder(self._recording())
                self._trial = TrialReplay(build, self.flat, self.optimizers, self.journal.step)
            self._first_step = self.journal.step
            on_failure.pop_all()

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

    @property
    def on_trial(self) -> bool:
        return self._trial is not None or self.journal.step < self._first_step + STEPS

    def changed_attributes(self) -> dict[str, Any]:
        """Also notes each one's first and latest value in the manifest."""
        now, ends = self.flat.attributes(), self._writer.manifest["attributes"]
        for name, value in now.items() if ends or now != self._attributes else ():
            if name in ends or value != self._attributes[name]:
                ends[name] = [ends.get(name, [self._attributes[name]])[0], value]
        return {name: now[name] for name in ends if name in now}

    def before_update(self, number: int, unscale: float | None) -> Update:
        if number in self.journal.updated:
            self.end_step()
        event = self.journal.before_update(number, unscale)
        if self._trial is not None:
            self._trial.saw_gradients(self.journal.owned(number), unscale or 1)
        return event

    def after_update(self, event: Update) -> None:
        self.journal.after_update(event)
        if self._writer.checkpoint_due(self.journal.step + 1):
            self._checkpoint(self.journal.step + 1)

    def end_step(self, *, last: bool = False) -> None:
        """Ends the open step, if an optimizer has taken part in it."""
        if not self.journal.updated:
            return
        intact = not last or self.journal.weights_intact(thorough=True)  # the best weights may have been restored
        trailing = self.journal.unrecorded_buffers() if last and intact else []
        self._writer.manifest["trained"] = sorted(self.journal.trained)
        self._writer.add_step(*self.journal.end_step(trailing))
        if self._trial is None and self.journal.step > self._first_step + STEPS:
            self._writer.spared = set()
            self._writer.flush() if self._leader_has_flushed() else self._writer.flush_if_due()
            return
        self._writer.flush()
        # Other processes have surely written a step only once they have taken part in the next.
        alone = self.processes.size == 1
        if self._trial is not None and self._trial.position < self.journal.step - (not alone):
            intact = alone and intact and self.journal.weights_intact()
            self.journal.check_bystanders(thorough=True)
            at_rest = not self.journal.buffers_changed()
            if not self._trial.follow(self._recording(), weights_intact=intact, buffers_intact=at_rest):
                self._trial = None

    def flush(self) -> None:
        self.end_step()
        if self._writer.steps > self._writer.manifest["steps"]:
            self._writer.flush()

    def finish(self, *, complete: bool) -> None:
        """Writes out the whole steps."""
        self.end_step(last=complete)
        if self._resumed is not None and self.journal.step == self._first_step < self._resumed["steps"]:
            self._folder.write_manifest(self._resumed)  # no new step has come to replace the later ones
            return
        if complete and self.journal.step and self.journal.is_at_rest():
            self._checkpoint(self.journal.step)
        self._writer.flush(complete=complete)

    def close(self, *, undo: bool = False) -> None:
        """Leaves the run as it was last flushed or, with ``undo``, the folder as it was found."""
        self._trial, self._writer.spared = None, set()
        try:
            if undo and self._resumed is None:
                self._erase()
                return
            if undo and self._resumed is not None:
                self._folder.write_manifest(self._resumed)
            self._writer.remove_unlisted()
        finally:
            self._lock.release()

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
        check_same_model(recording.manifest["model"], self.flat)
        if (processes := recording.manifest["environment"].get("processes", 1)) != self.processes.size:
            raise RecordingError(f"This run was recorded by {processes} processes. Resume it with as many.")
        replica = self._builder(recording)(copy_model(self.flat.model))
        with replica.working():
            replica.flat.set_parameters(recording.checkpoint(0).parameters)
            step = matching_step(replica, self.flat, self.optimizers)
        self._resumed = self._folder.read_manifest()
        self.examples = {id_: first.content for id_, first in recording.firsts.items() if first.step < step}
        self._writer = Writer(self._folder, cut(copy.deepcopy(self._resumed), step), set(self.examples), disk)
        self._writer.spared = {entry["file"] for entry in listed(self._resumed)}
        self.journal = Journal(self.flat, self.optimizers, step, recording.manifest["trained"])
        self.journal.resume()

    def _builder(self, recording: Recording) -> Callable[[nn.Module], Replica]:
        return lambda model: Replica(recording, model, self._loss, self._regularizer)

    def _checkpoint(self, step: int, names: list[str] | None = None) -> None:
        if self.processes.rank == 0:
            names = names or [self.flat.names[index] for index in sorted(self.journal.trained)]
            self._writer.write_checkpoint(step, self.flat.state(names, self.optimizers))

    def _recording(self) -> Recording:
        return Recording(self._path, device=self.flat.device, data=self._data)

    def _check_vacant(self, path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(_is_content(child) for child in path.iterdir())):
            raise RecordingError(
                f"{self._path} already exists, and recording never overwrites. Choose a new folder, delete this one, "
                "or pass resume=True to go on with its run."
            )

    def _describe(self) -> dict[str, Any]:
        optimizers = [
            {
                "class": optimizer_name(type(optimizer)),
                "defaults": {key: plain(value) for key, value in optimizer.defaults.items()},
                "parameters": sum(group_indices(self.flat, optimizer), ()),
            }
            for optimizer in self.optimizers
        ]
        rounding = environment(self.flat.device)
        rounding |= {"processes": self.processes.size} if self.processes.size > 1 else {}
        rounding |= {"compiler": "torch.compile"} if self._compiled else {}
        return {"model": self.flat.describe(), "optimizers": optimizers, "environment": rounding}


def _is_content(path: Path) -> bool:
    """The other ranks' folders are judged by the processes that write to them."""
    return path.name != LOCK and not (path.is_dir() and re.fullmatch(r"rank-\d+", path.name))
