"""An index's folder: a manifest, and files of tensors that appear whole or not at all."""

import dataclasses
import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.store.codec import raw

VERSION = 1
MANIFEST = "index.json"
_WORK = "building"  # holds locks and drafts
_OWN_FILE = re.compile(r"(data|basis|curvature|(model|vectors|examples)-\d+)\.safetensors")

Source = Literal["run", "checkpoints", "stand-in path", "final weights"]


@dataclass(frozen=True)
class IndexManifest:
    """What an index was built from, and how far the build has come. Digests are XXH3."""

    architecture: dict[str, str]  # each parameter's shape and type
    trained: list[str]
    model: str  # the digest of the final weights
    data: str  # of the examples
    path: str  # of the checkpoints, or of the base
    probe: list[float]  # the losses of a few examples, by which the loss is known
    probe_device: str  # the kind on which those were found
    loss_samples: bool
    examples: int
    rows: int  # in the largest batch
    shards: list[int]  # the number of each shard's first batch, and then the number of batches
    keeps_examples: bool
    source: Source | None = None
    reason: str = ""  # why that source was taken
    models: int = 0
    complete: bool = False

    @property
    def identity(self) -> str:
        return xxh3_64_hexdigest(json.dumps([self.model, self.data, self.path, self.trained, self.shards]).encode())


class IndexFolder:
    """Several processes may build in one folder. Each piece of work belongs to the one that holds its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        return self._file(name).exists()

    def has_manifest(self) -> bool:
        return (self.path / MANIFEST).exists()

    def is_foreign(self) -> bool:
        """Whether something other than an index is at the path."""
        if not self.path.is_dir():
            return self.path.exists()
        names = {name for name in os.listdir(self.path) if not name.startswith(".")}
        return MANIFEST not in names and bool(names - {_WORK})

    def read_manifest(self) -> IndexManifest:
        file = self.path / MANIFEST
        if not file.is_file():
            raise FormatError(f"{self.path} is not an index: it has no {MANIFEST}. Give the folder that was built.")
        try:
            fields = json.loads(file.read_text(encoding="utf-8"))
            version, digest = int(fields.pop("version")), fields.pop("xxh3", None)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(file) from error
        if version > VERSION:
            raise FormatError(
                f"{self.path} has format version {version}, and this release reads up to {VERSION}. Upgrade pathkernel."
            )
        if digest != _digest_of(fields):
            raise _damaged(file)
        return IndexManifest(**fields)

    def write_manifest(self, manifest: IndexManifest) -> None:
        fields = dataclasses.asdict(manifest)
        text = json.dumps({"version": VERSION, **fields, "xxh3": _digest_of(fields)}, indent=1)
        self._publish(self.path / MANIFEST, lambda draft: draft.write_text(text, encoding="utf-8"))

    def write_note(self, name: str, content: dict[str, Any]) -> None:
        """Keeps what an adapter, such as that for Transformers, needs to open the index again."""
        if self.read_note(name) != content:
            text = json.dumps({"content": content, "xxh3": _digest_of(content)})
            with self.lock(name):
                self._publish(self.path / f"{name}.json", lambda draft: draft.write_text(text, encoding="utf-8"))

    def read_note(self, name: str) -> dict[str, Any] | None:
        file = self.path / f"{name}.json"
        if not file.is_file():
            return None
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            if stored["xxh3"] == _digest_of(stored["content"]):
                return stored["content"]
        except (ValueError, KeyError, TypeError):
            pass
        raise _damaged(file)

    def write(self, name: str, tensors: Mapping[str, Tensor], manifest: IndexManifest) -> None:
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        digests = {key: xxh3_64_hexdigest(raw(tensor)) for key, tensor in plain.items()}
        metadata = {"index": manifest.identity, "name": name, "xxh3": json.dumps(digests)}
        self._publish(self._file(name), lambda draft: safetensors.torch.save_file(plain, draft, metadata))

    def read(self, name: str, manifest: IndexManifest) -> Mapping[str, Tensor]:
        """The file's tensors, mapped into memory. Each is checked when it is first used."""
        file = self._file(name)
        try:
            with safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
                tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
            digests = json.loads(metadata["xxh3"])
        except (FileNotFoundError, SafetensorError, KeyError, ValueError) as error:
            raise _damaged(file) from error
        if (metadata.get("index"), metadata.get("name")) != (
            manifest.identity,
            name,
        ) or digests.keys() != tensors.keys():
            raise _damaged(file)
        return _Checked(file, tensors, digests)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob("*.safetensors"))

    def clear(self) -> None:
        """Deletes what a build wrote, and nothing else."""
        for file in self.path.iterdir():
            if _OWN_FILE.fullmatch(file.name):
                file.unlink()
        (self.path / MANIFEST).unlink(missing_ok=True)

    def lock(self, name: str) -> FileLock:
        """The operating system frees it when its process dies."""
        (self.path / _WORK).mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / _WORK / f"{name}.lock")

    def make(self, name: str, work: Callable[[], None], *, wait: bool = True) -> bool:
        """Calls ``work`` unless the file ``name`` exists. Returns False if another process is making it."""
        if self.has(name):
            return True
        try:
            with self.lock(name).acquire(blocking=wait):
                if not self.has(name):
                    work()
        except Timeout:
            return False
        return True

    @contextmanager
    def presence(self) -> Iterator[FileLock]:
        """Yields a lock by which other processes see that this one is building, once it has been acquired."""
        lock = self.lock(f"builder-{uuid.uuid4().hex}")
        try:
            yield lock
        finally:
            lock.release(force=True)
            Path(lock.lock_file).unlink(missing_ok=True)

    def is_being_built(self) -> bool:
        for file in (self.path / _WORK).glob("builder-*.lock"):
            try:
                with FileLock(file).acquire(blocking=False):
                    continue
            except Timeout:
                return True
        return False

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def _publish(self, file: Path, write: Callable[[Path], Any]) -> None:
        """The caller holds the file's lock, so a draft that a killed process left is written over."""
        draft = self.path / _WORK / f"{file.name}.draft"
        try:
            write(draft)
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(file)
        except (OSError, SafetensorError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise PathKernelError(
                f"{file} could not be written ({error}). Free some space on its disk, and build again: the build "
                "goes on from here."
            ) from error
        finally:
            draft.unlink(missing_ok=True)


class _Checked(Mapping[str, Tensor]):
    def __init__(self, file: Path, tensors: dict[str, Tensor], digests: dict[str, str]) -> None:
        self._file, self._tensors, self._unchecked = file, tensors, digests

    def __getitem__(self, key: str) -> Tensor:
        tensor = self._tensors[key]
        digest = self._unchecked.get(key)
        if digest is not None and xxh3_64_hexdigest(raw(tensor)) != digest:
            raise _damaged(self._file)
        self._unchecked.pop(key, None)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _digest_of(fields: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(fields).encode())


def _damaged(file: Path) -> FormatError:
    return FormatError(
        f"{file} is missing, cut short or altered. Restore it from a copy, or delete the index and build it again."
    )
