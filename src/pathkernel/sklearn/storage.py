"""A fitted estimator on disk: JSON, safetensors and a run folder."""

import dataclasses
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.sklearn.network import Shape
from pathkernel.tabular.columns import Category, Number
from pathkernel.tabular.features import Features
from pathkernel.tabular.images import Patches
from pathkernel.tabular.pretrained import Pretrained
from pathkernel.tabular.text import Terms

VERSION = 2
"""Format 2 added class weights and the shape of a regressor's errors. Format 1 lacks those entries, and no more."""
DESCRIPTION, TENSORS, RUN = "model.json", "model.safetensors", "run"
ENCODERS = {kind.__name__: kind for kind in (Number, Category, Terms, Patches, Pretrained)}


@dataclass(frozen=True)
class Fitted:
    """All that fitting finds, but for the recording.

    ``target`` describes the target and its calibration. ``tensors`` holds the groups ``network``, ``reference`` (the
    sample that new inputs are compared with) and, for regression, ``posterior``.
    """

    features: Features
    shape: Shape
    names: list[str]
    named: bool
    rows: int
    steps: int
    target: dict[str, Any]
    held_out: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]


class RunFolder:
    """Where an estimator's run is. By default a temporary folder, which lives as long as this object."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            scratch = Path(tempfile.mkdtemp(prefix="pathkernel-"))
            weakref.finalize(self, _remove_own, scratch, os.getpid())
            path = scratch / RUN
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies carry the files, since joblib returns estimators from processes that then end."""
        files = (file for file in self.path.rglob("*") if file.is_file())
        return RunFolder, (), {str(file.relative_to(self.path)): file.read_bytes() for file in files}

    def __setstate__(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must not remove its parent's run
        shutil.rmtree(folder, ignore_errors=True)


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PathKernelError(f"{folder} already exists, and nothing is overwritten. Choose a new folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files move into ``folder`` only if all of them were written."""
    check_free(folder)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pathkernel-", dir=folder if folder.exists() else folder.parent) as draft:
        yield Path(draft)
        files = list(Path(draft).iterdir())
        if taken := [file.name for file in files if (folder / file.name).exists()]:
            raise PathKernelError(f"{folder / taken[0]} appeared meanwhile, and is kept. Choose a new folder.")
        folder.mkdir(exist_ok=True)
        for file in files:
            file.rename(folder / file.name)


def write(folder: Path, estimator: dict[str, Any], fitted: Fitted, recording: RunFolder | None) -> None:
    plain = dataclasses.asdict(dataclasses.replace(fitted, tensors={}))
    for stored, encoder in zip(plain["features"]["encoders"], fitted.features.encoders, strict=True):
        stored["type"] = type(encoder).__name__
    tensors = {f"{group}/{name}": value for group, state in fitted.tensors.items() for name, value in state.items()}
    with new_folder(folder) as draft:
        (draft / DESCRIPTION).write_text(json.dumps({"version": VERSION, **estimator, "fitted": plain}), "utf-8")
        save_file(tensors, draft / TENSORS)
        if recording is not None:
            shutil.copytree(recording.path, draft / RUN)


def read(folder: Path) -> tuple[dict[str, Any], Fitted, RunFolder | None]:
    if not (folder / DESCRIPTION).is_file():
        raise FormatError(f"{folder} holds no fitted model. Give a folder that `pathkernel fit` or `save` wrote.")
    with reading(folder):
        stored = json.loads((folder / DESCRIPTION).read_text("utf-8"))
        if stored["version"] not in (1, VERSION):
            raise FormatError(f"{folder} has format {stored['version']}, and this one reads 1 and {VERSION}. Upgrade.")
        plain = stored.pop("fitted")
        encoders: list[Any] = [
            ENCODERS[encoder.pop("type")](**encoder) for encoder in plain["features"].pop("encoders")
        ]
        for key, tensor in load_file(folder / TENSORS).items():
            group, name = key.split("/")
            plain["tensors"].setdefault(group, {})[name] = tensor.clone()
        parts = {"features": Features(**plain["features"], encoders=encoders), "shape": Shape(**plain["shape"])}
        return stored, Fitted(**plain | parts), RunFolder(folder.resolve() / RUN) if (folder / RUN).is_dir() else None


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turns what a damaged file raises into one message."""
    try:
        yield
    except PathKernelError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        raise FormatError(f"{folder} is damaged ({type(error).__name__}: {error}). Fit it again.") from None
