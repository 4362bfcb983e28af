"""Writes steps and checkpoints, so that the folder is a whole run at every moment."""

import time
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from pathkernel.core.errors import RecordingError
from pathkernel.core.ids import Id
from pathkernel.core.models import Mode, State
from pathkernel.store.codec import Keep, as_tuples, encode, leaf_bytes
from pathkernel.store.events import Event, Forward, Step
from pathkernel.store.folder import DATA_FILE, VERSION, Entry, Folder, as_tensor, dumps, listed
from pathkernel.store.origin import Origin
from pathkernel.store.pool import PoolWriter, trial_fetch

DEFAULT_DISK = 10**9
_LEAST_CHECKPOINTS = 8  # the default budget grows to hold this many, since fewer make the sweep replay much more
_MOST_CHECKPOINTS = 1024
FIRST_INTERVAL = 16
_FLUSH_SECONDS, _FLUSH_STEPS, _FLUSH_BYTES = 2.0, 1024, 2**26
_POOLED_ROW = 32  # bytes; smaller rows cost less in the log than their offset and digest would
LOCK = "writer.lock"


def lock_folder(path: Path) -> FileLock:
    lock = FileLock(path / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise RecordingError(f"Another recorder is writing to {path}. Wait for it, or choose a new folder.") from None
    return lock


def new_manifest(**description: Any) -> dict[str, Any]:
    lists: dict[str, list] = {key: [] for key in ("trained", "table", "logs", "examples", "checkpoints")}
    counts = {"steps": 0, "files": 0, "interval": FIRST_INTERVAL, "view_bytes": 0}
    return {"version": VERSION, "complete": False, "attributes": {}, **counts, **description, **lists}


class Writer:
    def __init__(self, folder: Folder, manifest: dict[str, Any], seen: set[Id], disk: int | None) -> None:
        self.manifest = manifest
        self.steps: int = manifest["steps"]
        self.spared: set[str] = set()  # files to keep, although the manifest no longer lists them
        self._seen = seen
        self._folder, self._disk = folder, disk
        self._pool = PoolWriter(folder, manifest["examples"])
        self._table = {as_tuples(row): number for number, row in enumerate(manifest["table"])}
        self._checkpoint: Entry | None = None  # written, and listed once its step is
        self._can_fetch: bool | None = None
        self._start_log()

    def add_step(self, step: Step, origins: list[Origin | None]) -> None:
        """``origins`` has one item for each Forward event."""
        encoded, forwards = [], 0
        for event in step:
            if isinstance(event, Forward):
                encoded.append(self._encode_forward(event, origins[forwards], forwards))
                forwards += 1
            else:
                encoded.append(self._encode(event))
        self._log.append(dumps(encoded))  # as text, which the garbage collector need not visit
        self.steps += 1
        if self._checkpoint is not None:
            self.manifest["checkpoints"].append(self._checkpoint)
            self._checkpoint = None
            self._thin()

    def checkpoint_due(self, step: int) -> bool:
        return step % self.manifest["interval"] == 0

    def write_checkpoint(self, step: int, state: State) -> None:
        """The checkpoint of a step that is not added yet waits for it. The first and the last are never thinned."""
        self._has_litter |= self._checkpoint is not None
        entry = {**self._folder.write_state(self._name("checkpoint"), state), "step": step}
        if step > self.steps:
            self._checkpoint = entry
        else:
            earlier = [other for other in self.manifest["checkpoints"] if other["step"] < step]
            self.manifest["checkpoints"] = [*earlier, entry]

    def flush_if_due(self) -> None:
        held = len(self._inline) + len(self._pool.pending)
        late = time.monotonic() - self._started > _FLUSH_SECONDS
        if late or self._has_litter or len(self._log) >= _FLUSH_STEPS or held > _FLUSH_BYTES:
            self.flush()

    def flush(self, *, complete: bool = False) -> None:
        manifest = self.manifest
        if size := len(self._pool.pending):
            entry = self._folder.write(self._name("examples"), self._pool.drain())
            manifest["examples"].append({**entry, "bytes": size})
        if self._log:
            tensors = {
                "steps": _json_list(self._log),
                "firsts": _json_list(self._firsts),
                "bytes": as_tensor(self._inline),
            }
            manifest["logs"].append({**self._folder.write(self._name("log"), tensors), "steps": len(self._log)})
        manifest.update(steps=self.steps, complete=complete)
        self._folder.write_manifest(manifest)
        if self._has_litter:
            self.remove_unlisted()
        self._start_log()

    def remove_unlisted(self) -> None:
        """Deletes thinned checkpoints, and what a crash left behind."""
        kept = {entry["file"] for entry in [*listed(self._folder.read_manifest()), self._checkpoint] if entry}
        for path in self._folder.path.iterdir():
            if DATA_FILE.fullmatch(path.name) and path.name not in kept and path.name not in self.spared:
                path.unlink()

    def _start_log(self) -> None:
        self._log: list[str] = []
        self._firsts: list[str] = []
        self._inline = bytearray()
        self._places: dict[Any, Any] = {}
        self._has_litter = False
        self._started = time.monotonic()

    def _name(self, kind: str) -> str:
        self.manifest["files"] += 1
        return f"{kind}-{self.manifest['files']:06}.safetensors"

    def _thin(self) -> None:
        """Doubles the interval until the checkpoints after the first fit the budget, with room for the next."""
        first, *later = self.manifest["checkpoints"]
        largest = max((entry["size"] for entry in later), default=0)
        budget = self._disk or max(DEFAULT_DISK, (_LEAST_CHECKPOINTS + 1) * largest)
        while len(later) > _MOST_CHECKPOINTS or (later and sum(entry["size"] for entry in later) + largest > budget):
            self.manifest["interval"] *= 2
            later = [entry for entry in later if self.checkpoint_due(entry["step"])]
            self._has_litter = True
        self.manifest["checkpoints"] = [first, *later]

    def _encode(self, event: Event) -> list[Any]:
        fields = vars(event)
        shared = {key: self._intern(fields[key]) for key in ("parameters", "groups") if key in fields}
        own = {key: encode(value, self._keep_inline) for key, value in fields.items() if key not in shared}
        return [type(event).__name__, own, shared]

    def _encode_forward(self, event: Forward, origin: Origin | None, number: int) -> list[Any]:
        ids = event.ids or []
        if new := not self._seen.issuperset(ids):
            contents = (origin and origin.contents) or [None] * len(ids)
            firsts = [(id_, row, contents[row]) for row, id_ in enumerate(ids) if id_ not in self._seen]
            self._firsts.append(dumps([self.steps, number, firsts]))
            self._seen.update(ids)
        keep: Keep = self._keep_pooled
        fetched = None
        if not new and origin is not None and (fetchable := self._fetchable(origin)):
            keep, fetched = self._keep_unless(fetchable), encode((origin.ids, origin.random), self._keep_inline)
        before = len(self._pool.pending)
        batch = encode(event.batch(), keep)
        self.manifest["view_bytes"] += 0 if new else len(self._pool.pending) - before
        own = {key: encode(getattr(event, key), self._keep_inline) for key in ("random", "losses", "attributes")}
        return ["Forward", {**own, "ids": event.ids, "batch": batch, "fetched": fetched}, self._mode(event.mode)]

    def _fetchable(self, origin: Origin) -> set[str]:
        """Past a quarter of the budget, new views of old examples are left to the loader that can make them again."""
        if self.manifest["view_bytes"] <= (self._disk or DEFAULT_DISK) / 4 or not origin.random or origin.batch is None:
            return set()
        digests = set(leaf_bytes(origin.batch))
        if self._can_fetch is None:
            self._can_fetch = digests <= set(trial_fetch(origin.loader, origin.ids, origin.random))
            if self._can_fetch:
                warnings.warn(
                    "Augmented views have used their share of the disk budget, and from here on are not stored. "
                    "Give the loader again when you open the run: pk.load(..., data=loader).",
                    stacklevel=2,
                )
        return digests if self._can_fetch else set()

    def _keep_unless(self, fetchable: set[str]) -> Keep:
        def keep(data: memoryview, rows: int) -> Any:
            digest = xxh3_64_hexdigest(data)
            return digest if digest in fetchable else self._keep_pooled(data, rows)

        return keep

    def _keep_inline(self, data: memoryview, _: int = 1) -> int:
        digest = xxh3_128_digest(data)
        if digest not in self._places:
            self._places[digest] = len(self._inline)
            self._inline += data
        return self._places[digest]

    def _keep_pooled(self, data: memoryview, rows: int) -> Any:
        if len(data) < _POOLED_ROW * max(rows, 1):
            return self._keep_inline(data)
        key = xxh3_128_digest(data), rows  # a full-batch run then skips the work for each row
        if key not in self._places:
            self._places[key] = [self._keep_inline(memoryview(self._pool.add(data, rows)).cast("B")), rows]
        return self._places[key]

    def _mode(self, mode: Mode) -> dict[str, int]:
        return {"mode": self._intern((mode.evaluating, mode.frozen, mode.autocast))}

    def _intern(self, value: tuple) -> int:
        if value not in self._table:
            self._table[value] = len(self._table)
            self.manifest["table"].append(value)
        return self._table[value]


def _json_list(items: list[str]) -> Tensor:
    return as_tensor(f"[{','.join(items)}]".encode())
