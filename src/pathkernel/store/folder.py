"""A run's files: a manifest that is replaced in one move, and the checksummed files that it lists."""

import hashlib
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pathkernel.core.errors import FormatError
from pathkernel.core.models import State
from pathkernel.store.codec import decode, encode
from pathkernel.store.manifest import VERSION, ListedFile, Manifest

MANIFEST = "run.json"
DATA_FILE = re.compile(r"(log|examples|checkpoint)-\d+\.safetensors")
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_MAPPED_SIZE = 2**16
_TRIES = 20  # to replace a manifest that a reader has open, or to read one that a writer replaces


def as_tensor(data: bytes | bytearray | memoryview) -> Tensor:
    return torch.from_numpy(np.require(np.frombuffer(data, np.uint8), requirements="W"))


def to_json(value: Any) -> Tensor:
    return as_tensor(dumps(value).encode())


def from_json(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._verified: set[str] = set()

    def of_rank(self, rank: int) -> "Folder":
        """Where another process of a DistributedDataParallel job keeps its log."""
        path = self.path / f"rank-{rank}" if rank else self.path
        if rank and path.is_symlink():
            raise FormatError(f"{path} is a link. Copy the whole run folder again, with real files.")
        return Folder(path)

    def write_manifest(self, manifest: Manifest) -> None:
        values = manifest.to_json()
        draft = self.path / f"{MANIFEST}.draft"
        try:
            draft.write_text(json.dumps({**values, "xxh3": _digest_of(values)}), encoding="utf-8")
            _replace(draft, self.path / MANIFEST)
        finally:
            draft.unlink(missing_ok=True)

    def read_manifest(self) -> Manifest:
        """Checks that the files which it lists are there. A recorder may thin them out meanwhile."""
        manifest = self._parse_manifest()
        for _ in range(_TRIES):
            try:
                self._check_files(manifest)
                return manifest
            except (FormatError, FileNotFoundError):
                earlier, manifest = manifest, self._parse_manifest()
                if manifest == earlier:
                    break
        self._check_files(manifest)
        return manifest

    def _parse_manifest(self) -> Manifest:
        if not (self.path / MANIFEST).exists():
            raise FormatError(f"{self.path} is not a run: it has no {MANIFEST}. Give the folder that pk.record wrote.")
        path = self._inside(MANIFEST)
        try:
            values = json.loads(path.read_text(encoding="utf-8"))
            version = int(values["version"])
            if version <= VERSION and values.pop("xxh3") == _digest_of(values):
                manifest = Manifest.from_json(values)
                if manifest.is_consistent():
                    return manifest
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(MANIFEST) from error
        if version > VERSION:
            raise FormatError(
                f"{self.path} has format version {version}, and this release reads up to {VERSION}. Upgrade pathkernel."
            )
        raise self._damaged(MANIFEST)

    def _check_files(self, manifest: Manifest) -> None:
        for entry in manifest.entries:
            name = entry["file"]
            if not DATA_FILE.fullmatch(name) or self._inside(name).stat().st_size != entry["size"]:
                raise self._damaged(name)

    def write(self, name: str, tensors: dict[str, Tensor]) -> ListedFile:
        try:
            safetensors.torch.save_file(tensors, self.path / name)
        except SafetensorError as error:  # its wrapper for a failed write
            raise OSError(str(error)) from error
        return {"file": name, "size": (self.path / name).stat().st_size, "xxh3": self._digest(name)}

    def read(self, entry: ListedFile) -> dict[str, Tensor]:
        """The file's tensors. Large ones are mapped into memory, and Windows cannot delete a file while it is."""
        name = entry["file"]
        if name not in self._verified and self._digest(name) != entry["xxh3"]:
            raise self._damaged(name)
        self._verified.add(name)
        path = self._inside(name)
        if entry["size"] < _MAPPED_SIZE or name.startswith("log"):
            return safetensors.torch.load(path.read_bytes())
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def write_state(self, name: str, state: State) -> ListedFile:
        tensors: dict[str, Tensor] = {}

        def keep(data: memoryview, _: int) -> str:
            key = str(len(tensors))
            tensors[key] = as_tensor(data)
            return key

        outline = encode(_densified(vars(state)), keep)
        return self.write(name, {**tensors, "state": to_json(outline)})

    def read_state(self, entry: ListedFile) -> State:
        tensors = self.read(entry)
        return State(**decode(from_json(tensors["state"]), lambda key, _: tensors[key].numpy().data))

    def _digest(self, name: str) -> str:
        with self._inside(name).open("rb", buffering=0) as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    def _inside(self, name: str) -> Path:
        path = self.path / name
        if path.is_symlink() or not path.is_file():
            raise FormatError(f"{path} is missing, or is a link. Copy the whole run folder again, with real files.")
        return path

    def _damaged(self, name: str) -> FormatError:
        return FormatError(f"{self.path / name} was cut short or altered. Restore it from a copy, or record again.")


def _replace(draft: Path, target: Path) -> None:
    """Windows cannot replace a file while a reader has it open."""
    for _ in range(_TRIES):
        try:
            draft.replace(target)
            return
        except PermissionError:
            time.sleep(0.01)
    draft.replace(target)


def _digest_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())


def _densified(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _densified(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_densified(item) for item in value]
    return value.to_dense() if isinstance(value, Tensor) else value
