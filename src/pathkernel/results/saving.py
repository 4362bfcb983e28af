"""Results in one safetensors file, without pickle."""

import dataclasses
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64

from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.results.subject import Subject
from pathkernel.store.codec import decode, encode
from pathkernel.store.folder import as_tensor, from_json, to_json

VERSION = 1
_KINDS: dict[str, type["Saveable"]] = {}
LIVE = {"live": True}
"""The metadata of a field that holds a model or a function, and is left out of a saved or pickled result."""


class Saveable:
    """What all results share: they can be saved, and pickled.

    A new kind of result is a dataclass of plain data that names itself: ``class New(Saveable, saved_as="new")``. A kind
    that is no dataclass overrides ``to_plain`` and ``from_plain``.
    """

    _saved_as: ClassVar[str]

    def __init_subclass__(cls, *, saved_as: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if saved_as is not None:
            cls._saved_as = saved_as
            _KINDS[saved_as] = cls

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the result to one safetensors file, which ``pk.load_result`` reads.

        The file holds the scores, the ids and the queries. It holds neither the training examples nor a model.

        Args:
            path: The file to write. An earlier one is replaced only once the new one is whole.

        Returns:
            The path.
        """
        path = Path(path).expanduser()
        tensors: dict[str, Tensor] = {}

        def keep(data: memoryview, _: int) -> str:
            key = str(len(tensors))
            tensors[key] = as_tensor(data)
            return key

        tensors["outline"] = to_json(encode(self.to_plain(), keep))
        header = {"result": self._saved_as, "version": str(VERSION), "xxh3": _digest(tensors)}
        draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(tensors, draft, header)
            draft.replace(path)
        except (OSError, SafetensorError) as error:
            raise PathKernelError(f"{path} cannot be written ({error}). Free some space, or choose another.") from error
        finally:
            draft.unlink(missing_ok=True)
        return path

    def to_plain(self) -> dict[str, Any]:
        """The result as tensors, numbers and strings in plain containers."""
        plain = {}
        for field in dataclasses.fields(_KINDS[self._saved_as]):  # type: ignore[arg-type]
            if not field.metadata.get("live"):
                value = getattr(self, field.name)
                plain[field.name] = value.to_plain() if isinstance(value, Subject) else value
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any], source: Subject | None) -> Self:
        if "subject" in plain:
            plain = plain | {"subject": Subject.from_plain(plain["subject"], source)}
        return cls(**plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._saved_as, self.to_plain(), None)


def load_result(path: str | os.PathLike[str], *, source: Any = None) -> Any:
    """Reads a result that ``save`` wrote. No code from the file is executed.

    Scores and tables work at once. Reports also need the training examples, and read them from the run's folder if
    that is still where it was. ``verify`` and ``tokens`` need the model, so call them before saving.

    Args:
        path: The file.
        source: The run or index that the result came from. Give it if the run has moved, for a result of an index, or
            to show examples with that run's ``render``.

    Returns:
        A result of the kind that was saved, such as an ``Explanation``.

    Raises:
        PathKernelError: If the file is not a whole result, or ``source`` has other examples.

    Examples:
        >>> run.explain(queries).save("why.safetensors")  # doctest: +SKIP
        >>> pk.load_result("why.safetensors").top(5)  # doctest: +SKIP
    """
    if source is not None and not hasattr(source, "subject"):
        raise PathKernelError(f"source is a {type(source).__name__}. Give the run or index that the result came from.")
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            header = file.metadata() or {}
            kind, version = header["result"], int(header["version"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise FormatError(f"{path} is not a whole result. Give a file that a result's save() wrote.") from error
    if version > VERSION or kind not in _KINDS:
        raise FormatError(f"{path} was saved by a later release. Upgrade pathkernel.")
    if header.get("xxh3") != _digest(tensors):
        raise FormatError(f"{path} was altered. Restore it from a copy, or ask the question again.")
    plain = decode(from_json(tensors["outline"]), lambda key, _: tensors[key].numpy().data)
    return _restored(kind, plain, None if source is None else source.subject)


def _restored(kind: str, plain: dict[str, Any], source: Subject | None) -> Saveable:
    return _KINDS[kind].from_plain(plain, source)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = xxh3_64()
    for key in sorted(tensors):
        digest.update(tensors[key].numpy().data)
    return digest.hexdigest()
