"""A run's files: a manifest that is replaced in one move, and the checksummed files that it lists."""

import hashlib
import json
import re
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

VERSION = 1
MANIFEST = "run.json"
DATA_FILE = re.compile(r"(log|examples|checkpoint)-\d+\.safetensors")
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
Entry = dict[str, Any]
"""A file's line in the manifest: ``file``, ``size``, ``xxh3`` and what its kind adds."""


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

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        draft = self.path / f"{MANIFEST}.draft"
        try:
            draft.write_text(json.dumps({**manifest, "xxh3": _digest_of(manifest)}), encoding="utf-8")
            draft.replace(self.path / MANIFEST)
        finally:
            draft.unlink(missing_ok=True)

    def read_manifest(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).exists():
            raise FormatError(f"{self.path} is not a run: it has no {MANIFEST}. Give the folder that pk.record wrote.")
        try:
            manifest = json.loads(self._inside(MANIFEST).read_text(encoding="utf-8"))
            version, digest = int(manifest["version"]), manifest.pop("xxh3", None)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(MANIFEST) from error
        if version > VERSION:
            raise FormatError(
                f"{self.path} has format version {version}, and this release reads up to {VERSION}. Upgrade pathkernel."
            )
        if digest != _digest_of(manifest) or not _is_consistent(manifest):
            raise self._damaged(MANIFEST)
        for entry in listed(manifest):
            if not DATA_FILE.fullmatch(entry["file"]) or self._inside(entry["file"]).stat().st_size != entry["size"]:
                raise self._damaged(entry["file"])
        return manifest

    def write(self, name: str, tensors: dict[str, Tensor]) -> Entry:
        try:
            safetensors.torch.save_file(tensors, self.path / name)
        except SafetensorError as error:  # its wrapper for a failed write
            raise OSError(str(error)) from error
        return {"file": name, "size": (self.path / name).stat().st_size, "xxh3": self._digest(name)}

    def read(self, entry: Entry) -> dict[str, Tensor]:
        """The file's tensors, mapped into memory."""
        name = entry["file"]
        if name not in self._verified and self._digest(name) != entry["xxh3"]:
            raise self._damaged(name)
        self._verified.add(name)
        with safe_open(self._inside(name), "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def write_state(self, name: str, state: State) -> Entry:
        tensors: dict[str, Tensor] = {}

        def keep(data: memoryview, _: int) -> str:
            key = str(len(tensors))
            tensors[key] = as_tensor(data)
            return key

        outline = encode(_densified(vars(state)), keep)
        return self.write(name, {**tensors, "state": to_json(outline)})

    def read_state(self, entry: Entry) -> State:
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


def listed(manifest: dict[str, Any]) -> list[Entry]:
    return [*manifest["logs"], *manifest["examples"], *manifest["checkpoints"]]


def cut(manifest: dict[str, Any], step: int) -> dict[str, Any]:
    """The manifest of the first ``step`` steps."""
    logs, left = [], step
    for entry in manifest["logs"]:
        if left > 0:
            logs.append({**entry, "steps": min(left, entry["steps"])})
        left -= entry["steps"]
    checkpoints = [entry for entry in manifest["checkpoints"] if entry["step"] <= step]
    return {**manifest, "steps": step, "logs": logs, "checkpoints": checkpoints}


def _is_consistent(manifest: dict[str, Any]) -> bool:
    try:
        counts, parameters = [entry["steps"] for entry in manifest["logs"]], len(manifest["model"]["parameters"])
        return (
            all(type(count) is int and count > 0 for count in counts)
            and manifest["steps"] == sum(counts)
            and set(manifest["trained"]) <= set(range(parameters))
            and [entry["step"] for entry in manifest["checkpoints"][:1]] in ([], [0])
            and all(entry.keys() >= {"file", "size", "xxh3"} for entry in listed(manifest))
        )
    except (KeyError, TypeError, AttributeError):
        return False


def _digest_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())


def _densified(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _densified(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_densified(item) for item in value]
    return value.to_dense() if isinstance(value, Tensor) else value
