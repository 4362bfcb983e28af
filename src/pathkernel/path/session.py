"""One recording from start to end: opens the folder, and passes the journal's steps to the writer."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pathkernel.errors import RecordingError
from pathkernel.optimizers import optimizer_name
from pathkernel.path.drift import environment
from pathkernel.path.events import Id, Update
from pathkernel.path.folder import DATA_FILE, MANIFEST, Folder, cut, listed
from pathkernel.path.journal import Journal
from pathkernel.path.recording import Recording
from pathkernel.path.rehearsal import STEPS, Rehearsal
from pathkernel.path.replay import Loss, Regularizer, Replica, plain
from pathkernel.path.resume import matching_step
from pathkernel.path.state import Parts, copy_model, is_compiled
from pathkernel.path.team import Team
from pathkernel.path.validation import check_same_model, group_indices
from pathkernel.path.writer import LOCK, Writer, lock_folder, new_manifest


class Session:
    def __init__(
        self,
        path: Path,
        parts: Parts,
        optimizers: Sequence[Optimizer],
        loss: Loss,
        regularizer: Regularizer | None,
        wrapped: nn.Module,
    ) -> None:
        """``wrapped`` is the model as the loop calls it. Only the first of its processes writes checkpoints."""
        self.team, self._compiled = Team.training(wrapped), is_compiled(wrapped)
        self._path, self._folder = path, Folder(path).of_rank(self.team.rank)
        self.parts, self.optimizers = parts, optimizers
        self._loss, self._regularizer = loss, regularizer
        self._attributes, self._leader_stamp = parts.attributes(), (0, 0)
        self._rehearsal: Rehearsal | None = None
        self._resumed: dict[str, Any] | None = None  # the manifest as it was found
        self.examples: dict[Id, str | None] = {}  # those trained on before this session

    def open(self, *, resume: bool, disk: int | None, data: Any) -> None:
        self._data, manifest, device = data, new_manifest(**self._describe()), self.parts.device
        resume = self.team.together(lambda: self._will_resume(resume), device)
        with ExitStack() as on_failure:
            self.team.together(lambda: self._claim(resume, on_failure), device)
            if resume:
                self.team.together(lambda: self._resume(disk), device)
            else:
                self._writer = Writer(self._folder, manifest, set(), disk)
                self.journal = Journal(self.parts, self.optimizers, 0, ())
                self._checkpoint(0, self.parts.names)
            if not resume or self.team.size > 1:
                self.team.together(self._writer.flush, device)
            if self.team.rank == 0:
                build = self._builder(self._recording())
                self._rehearsal = Rehearsal(build, self.parts, self.optimizers, self.journal.step)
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
    def rehearsing(self) -> bool:
        return self._rehearsal is not None or self.journal.step < self._first_step + STEPS

    def changed_attributes(self) -> dict[str, Any]:
        """Also notes each one's first and latest value in the manifest."""
        now, ends = self.parts.attributes(), self._writer.manifest["attributes"]
        for name, value in now.items() if ends or now != self._attributes else ():
            if name in ends or value != self._attributes[name]:
                ends[name] = [ends.get(name, [self._attributes[name]])[0], value]
        return {name: now[name] for name in ends if name in now}

    def before_update(self, number: int, unscale: float | None) -> Update:
        if number in self.journal.updated:
            self.end_step()
        event = self.journal.before_update(number, unscale)
        if self._rehearsal is not None:
            self._rehearsal.saw_gradients(self.journal.owned(number), unscale or 1)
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
        if self._rehearsal is None and self.journal.step > self._first_step + STEPS:
            self._writer.spared = set()
            self._writer.flush() if self._leader_has_flushed() else self._writer.flush_if_due()
            return
        self._writer.flush()
        # Other processes have surely written a step only once they have taken part in the next.
        alone = self.team.size == 1
        if self._rehearsal is not None and self._rehearsal.position < self.journal.step - (not alone):
            intact = alone and intact and self.journal.weights_intact()
            self.journal.check_bystanders(thorough=True)
            at_rest = not self.journal.buffers_changed()
            if not self._rehearsal.follow(self._recording(), weights_intact=intact, buffers_intact=at_rest):
                self._rehearsal = None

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
        self._rehearsal, self._writer.spared = None, set()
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
        if self.team.rank == 0:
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
        check_same_model(recording.manifest["model"], self.parts)
        if (processes := recording.manifest["environment"].get("processes", 1)) != self.team.size:
            raise RecordingError(f"This run was recorded by {processes} processes. Resume it with as many.")
        replica = self._builder(recording)(copy_model(self.parts.model))
        with replica.working():
            replica.parts.set_parameters(recording.checkpoint(0).parameters)
            step = matching_step(replica, self.parts, self.optimizers)
        self._resumed = self._folder.read_manifest()
        self.examples = {id_: first.content for id_, first in recording.firsts.items() if first.step < step}
        self._writer = Writer(self._folder, cut(copy.deepcopy(self._resumed), step), set(self.examples), disk)
        self._writer.spared = {entry["file"] for entry in listed(self._resumed)}
        self.journal = Journal(self.parts, self.optimizers, step, recording.manifest["trained"])
        self.journal.resume()

    def _builder(self, recording: Recording) -> Callable[[nn.Module], Replica]:
        return lambda model: Replica(recording, model, self._loss, self._regularizer)

    def _checkpoint(self, step: int, names: list[str] | None = None) -> None:
        if self.team.rank == 0:
            names = names or [self.parts.names[index] for index in sorted(self.journal.trained)]
            self._writer.write_checkpoint(step, self.parts.state(names, self.optimizers))

    def _recording(self) -> Recording:
        return Recording(self._path, device=self.parts.device, data=self._data)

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
                "parameters": sum(group_indices(self.parts, optimizer), ()),
            }
            for optimizer in self.optimizers
        ]
        rounding = environment(self.parts.device)
        rounding |= {"processes": self.team.size} if self.team.size > 1 else {}
        rounding |= {"compiler": "torch.compile"} if self._compiled else {}
        return {"model": self.parts.describe(), "optimizers": optimizers, "environment": rounding}


def _is_content(path: Path) -> bool:
    """The other ranks' folders are judged by the processes that write to them."""
    return path.name != LOCK and not (path.is_dir() and re.fullmatch(r"rank-\d+", path.name))
