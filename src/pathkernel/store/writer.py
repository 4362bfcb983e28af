"""Writes steps and checkpoints, so that the folder is a whole run at every moment."""

import shutil
import time
import warnings
from contextlib import suppress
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
from pathkernel.store.folder import DATA_FILE, Folder, as_tensor, dumps
from pathkernel.store.manifest import ListedFile, Manifest
from pathkernel.store.origin import Fetch, Origin
from pathkernel.store.pool import PoolWriter, trial_fetch

DEFAULT_DISK = 10**9
_LEAST_CHECKPOINTS = 8  # the default budget grows to hold this many, since fewer make the sweep replay much more
_MOST_CHECKPOINTS = 1024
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


class Writer:
    def __init__(self, folder: Folder, manifest: Manifest, seen: set[Id], disk: int | None) -> None:
        self.manifest = manifest
        self.steps: int = manifest.steps
        self.spared: set[str] = set()  # files to keep, although the manifest no longer lists them
        self._seen = seen
        self._folder, self._disk = folder, disk
        self._pool = PoolWriter(folder, manifest.examples)
        self._table = {as_tuples(row): number for number, row in enumerate(manifest.table)}
        self._checkpoint: ListedFile | None = None  # written, and listed once its step is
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
            self.manifest.checkpoints.append(self._checkpoint)
            self._checkpoint = None
            self._thin()

    def checkpoint_due(self, step: int) -> bool:
        return step % self.manifest.interval == 0

    def has_checkpoint(self, step: int) -> bool:
        """Whether one waits for that step to be added."""
        return self._checkpoint is not None and self._checkpoint["step"] == step

    def keep_checkpoints_within(self, horizon: int) -> None:
        """A replay drifts too far in more steps than that."""
        self.manifest.horizon = horizon
        while self.manifest.interval > horizon:
            self.manifest.interval //= 2

    def write_checkpoint(self, step: int, state: State) -> None:
        """The checkpoint of a step that is not added yet waits for it. The first and the last are never thinned."""
        self._has_litter |= self._checkpoint is not None
        entry: ListedFile = {**self._folder.write_state(self._name("checkpoint"), state), "step": step}
        if step > self.steps:
            self._checkpoint = entry
        else:
            earlier = [other for other in self.manifest.checkpoints if other["step"] < step]
            self.manifest.checkpoints = [*earlier, entry]

    def flush_if_due(self) -> None:
        held = len(self._inline) + len(self._pool.pending)
        late = time.monotonic() - self._started > _FLUSH_SECONDS
        if late or self._has_litter or len(self._log) >= _FLUSH_STEPS or held > _FLUSH_BYTES:
            self.flush()

    def flush(self, *, complete: bool = False) -> None:
        manifest = self.manifest
        size = len(self._pool.pending)
        if size:
            entry = self._folder.write(self._name("examples"), self._pool.drain())
            manifest.examples.append({**entry, "bytes": size})
        if self._log:
            tensors = {
                "steps": _json_list(self._log),
                "firsts": _json_list(self._firsts),
                "bytes": as_tensor(self._inline),
            }
            manifest.logs.append({**self._folder.write(self._name("log"), tensors), "steps": len(self._log)})
        manifest.steps, manifest.complete = self.steps, complete
        self._folder.write_manifest(manifest)
        if self._has_litter:
            self.remove_unlisted()
        self._start_log()

    def remove_unlisted(self) -> None:
        """Deletes thinned checkpoints, and what a crash left behind."""
        kept = {entry["file"] for entry in self._folder.read_manifest().entries} | self.spared
        if self._checkpoint is not None:
            kept.add(self._checkpoint["file"])
        for path in self._folder.path.iterdir():
            if DATA_FILE.fullmatch(path.name) and path.name not in kept:
                with suppress(PermissionError):  # on Windows, while a reader maps it. The next call tries again
                    path.unlink()

    def _start_log(self) -> None:
        self._log: list[str] = []
        self._firsts: list[str] = []
        self._inline = bytearray()
        self._places: dict[Any, Any] = {}
        self._has_litter = False
        self._started = time.monotonic()

    def _name(self, kind: str) -> str:
        self.manifest.files += 1
        return f"{kind}-{self.manifest.files:06}.safetensors"

    def _thin(self) -> None:
        """Doubles the interval until the checkpoints after the first fit the budget, with room for the next."""
        first, *later = self.manifest.checkpoints
        largest = max((entry["size"] for entry in later), default=0)
        budget = self._disk or max(DEFAULT_DISK, (_LEAST_CHECKPOINTS + 1) * largest)
        while later:
            size = sum(entry["size"] for entry in later) + largest
            if len(later) <= _MOST_CHECKPOINTS and size <= budget:
                break
            if self._must_stay_close(size):
                break
            self.manifest.interval *= 2
            later = [entry for entry in later if self.checkpoint_due(entry["step"])]
            self._has_litter = True
        self.manifest.checkpoints = [first, *later]

    def _must_stay_close(self, size: int) -> bool:
        """For a run that drifts, the default budget grows to a quarter of the free disk."""
        interval, horizon = self.manifest.interval, self.manifest.horizon
        if horizon is None or not interval <= horizon < 2 * interval:
            return False
        if self._disk is None and size <= shutil.disk_usage(self._folder.path).free / 4:
            return True
        warnings.warn(
            f"A replay of this run drifts by 1% in {horizon} steps, and the disk budget now puts checkpoints further "
            "apart. Answers state their drift. A larger `disk=` lessens it.",
            stacklevel=2,
        )
        return False

    def _encode(self, event: Event) -> list[Any]:
        fields = vars(event)
        shared = {key: self._intern(fields[key]) for key in ("parameters", "groups") if key in fields}
        skipped = {*shared, *(key for key, value in fields.items() if value is None)}
        own = {key: encode(value, self._keep_inline) for key, value in fields.items() if key not in skipped}
        return [type(event).__name__, own, shared]

    def _encode_forward(self, event: Forward, origin: Origin | None, number: int) -> list[Any]:
        own = {key: encode(getattr(event, key), self._keep_inline) for key in ("random", "losses", "attributes")}
        own |= {"ids": event.ids, "fetched": None}
        if event.mixture is not None:
            own["mixture"] = [event.mixture.partners, event.mixture.shares]
        if self._note_firsts(event.ids or [], origin, number):
            own["batch"] = encode(event.batch(), self._keep_pooled)
            if event.unmixed is not None:
                own["unmixed"] = encode(event.unmixed(), self._keep_pooled)
        else:
            own |= self._encode_later_view(event, origin)
        return ["Forward", own, self._mode(event.mode)]

    def _note_firsts(self, ids: list[Id], origin: Origin | None, number: int) -> bool:
        """Lists the examples that forward pass ``number`` is the first to bring. Returns whether there are any."""
        if self._seen.issuperset(ids):
            return False
        contents = (origin and origin.contents) or [None] * len(ids)
        firsts = [(id_, row, contents[row]) for row, id_ in enumerate(ids) if id_ not in self._seen]
        self._firsts.append(dumps([self.steps, number, firsts]))
        self._seen.update(ids)
        return True

    def _encode_later_view(self, event: Forward, origin: Origin | None) -> dict[str, Any]:
        own = {}
        keep: Keep = self._keep_pooled
        if origin is not None and origin.fetch is not None:
            fetchable = self._fetchable(origin.batch, origin.fetch)
            if fetchable:
                keep = self._keep_unless(fetchable)
                own["fetched"] = encode((origin.fetch.indices, origin.fetch.random), self._keep_inline)
        before = len(self._pool.pending)
        own["batch"] = encode(event.batch(), keep)
        self.manifest.view_bytes += len(self._pool.pending) - before
        return own

    def _fetchable(self, yielded: Any, fetch: Fetch) -> set[str]:
        """Past a quarter of the budget, new views of old examples are left to the loader that can make them again."""
        if self.manifest.view_bytes <= (self._disk or DEFAULT_DISK) / 4 or not fetch.random or yielded is None:
            return set()
        digests = set(leaf_bytes(yielded))
        if self._can_fetch is None:
            self._can_fetch = digests <= set(trial_fetch(fetch))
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
        return {"mode": self._intern((mode.evaluating, mode.frozen, mode.autocast, mode.autocast_cache))}

    def _intern(self, value: tuple) -> int:
        if value not in self._table:
            self._table[value] = len(self._table)
            self.manifest.table.append(value)
        return self._table[value]


def _json_list(items: list[str]) -> Tensor:
    return as_tensor(f"[{','.join(items)}]".encode())
