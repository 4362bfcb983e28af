"""Figures that cost trainings to measure, kept in the run's folder so that no later process measures them again."""

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from pathkernel.store.digests import digest_of
from pathkernel.store.events import Update
from pathkernel.store.recording import Recording

FILE = "measured.json"


class Memo:
    """The file is only a cache: where it is missing, damaged or cannot be written, figures are measured again."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._path = recording, recording.path / FILE
        self._figures: dict[str, float] = {}

    def figure(self, name: str, measure: Callable[[], float]) -> float:
        key = f"{self._run}/{name}"
        if key not in self._figures:
            self._figures |= self._read()
        if key not in self._figures:
            self._figures[key] = measure()
            self._write()
        return self._figures[key]

    @cached_property
    def _run(self) -> str:
        """A run that is opened up to another step, or resumed, has other figures."""
        steps = self._recording.steps
        updates = [event for event in self._recording.step(steps - 1) if isinstance(event, Update)]
        return digest_of([steps, *(update.weight_norm for update in updates)])

    def _read(self) -> dict[str, float]:
        with suppress(OSError, ValueError, AttributeError):
            if not self._path.is_symlink():
                stored = json.loads(self._path.read_text(encoding="utf-8"))
                return {key: value for key, value in stored.items() if type(value) is float and not math.isnan(value)}
        return {}

    def _write(self) -> None:
        draft = self._path.with_name(f"{FILE}.{os.getpid()}.draft")
        with suppress(OSError):
            with draft.open("x", encoding="utf-8") as file:
                json.dump(self._figures, file)
            draft.replace(self._path)
        with suppress(OSError):
            draft.unlink(missing_ok=True)
