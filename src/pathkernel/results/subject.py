"""What a result is about: the training examples, the queries and the output."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.batches import Batch, one_example, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.examples import ExampleSource
from pathkernel.core.ids import Id
from pathkernel.core.queries import Pooled, Queries
from pathkernel.report import Render, View, view
from pathkernel.store.digests import digest_of
from pathkernel.store.recording import Recording

_ATTACH = "Load it with pk.load_result(path, source=run), where `run` is the run or index that it came from."


@dataclass(frozen=True)
class Display:
    """How reports show examples, unless they are told otherwise."""

    render: Render | None = None
    classes: Sequence[str] | None = None

    def overridden(self, render: Render | None, classes: Sequence[str] | None) -> "Display":
        return Display(render or self.render, self.classes if classes is None else classes)

    def view(self, example: Batch) -> View:
        return view(example, self.render, classes=self.classes)


@dataclass(frozen=True)
class Subject:
    """Without ``queries``, the training examples themselves are the rows of the result."""

    examples: ExampleSource
    display: Display = Display()
    steps: int | None = None  # of training
    queries: Sequence[tuple[Batch, int]] = ()  # batches on the CPU, each with its number of queries
    pooled: bool = False  # whether the result has one row, for the mean over the queries
    output: str = "the output"  # in a sentence
    output_code: str = ""  # a digest that tells one output from another

    def asked(self, queries: Queries) -> "Subject":
        """The same examples, asked about these queries."""
        batches = [(to_device(part.batch, torch.device("cpu")), part.count) for part in queries.parts]
        pooled, code = isinstance(queries, Pooled), digest_of(_code_of(queries.output))
        return replace(self, queries=batches, pooled=pooled, output=queries.name, output_code=code)

    def question_digest(self) -> str:
        """Equal for the same queries and output."""
        return digest_of([self.queries, self.pooled, self.output_code])

    def query_view(self, row: int, display: Display) -> View:
        if self.pooled:
            count = sum(size for _, size in self.queries)
            return View(texts=(f"The mean over {count} validation examples",))
        for batch, size in self.queries:
            if row < size:
                return display.view(one_example(batch, row, size))
            row -= size
        return self.example_view(row, display)

    def example_view(self, column: int, display: Display) -> View:
        return display.view(self.examples.example(self.examples.ids[column]))

    def to_plain(self) -> dict[str, Any]:
        """Without the training examples themselves, and without ``render``, which is code."""
        classes = None if self.display.classes is None else list(self.display.classes)
        return vars(self) | {"examples": _StoredExamples.of(self.examples).to_plain(), "display": classes}

    @staticmethod
    def from_plain(plain: dict[str, Any], source: "Subject | None") -> "Subject":
        """``source`` has the examples and the display to use, if the user has given them."""
        stored = _StoredExamples(**plain["examples"])
        subject = replace(Subject(**plain), examples=stored, display=Display(classes=plain["display"]))
        if source is None:
            return subject
        stored.check_same(source.examples)
        return replace(subject, examples=source.examples, display=source.display)


@dataclass(frozen=True)
class _StoredExamples(ExampleSource):
    """The ids of a saved result. The examples are read from their run, if that is still where it was."""

    stored_ids: list[Id]
    size: int | None
    fingerprint: str | None  # None if the examples were already out of reach
    run: tuple[str, int] | None  # its folder and its steps

    @staticmethod
    def of(examples: ExampleSource) -> "_StoredExamples":
        if isinstance(examples, _StoredExamples):
            return examples
        run = (str(examples.path), examples.steps) if isinstance(examples, Recording) else None
        try:
            fingerprint = _fingerprint(examples)
        except (PathKernelError, OSError):  # the scores must not be lost with their run
            fingerprint = None
        return _StoredExamples(list(examples.ids), examples.dataset_size, fingerprint, run)

    def to_plain(self) -> dict[str, Any]:
        return {"stored_ids": self.ids, "size": self.size, "fingerprint": self.fingerprint, "run": self.run}

    @property
    def ids(self) -> list[Id]:
        return self.stored_ids

    @property
    def dataset_size(self) -> int | None:
        return self.size

    def example(self, id_: Id) -> Batch:
        return self._recording.example(id_)

    def batches(self) -> Iterator[tuple[list[Id], Batch]]:
        return self._recording.batches()

    def check_same(self, examples: ExampleSource) -> None:
        if examples.ids != self.ids or self.fingerprint not in (None, _fingerprint(examples)):
            raise PathKernelError(f"These are not the training examples that this result is about. {_ATTACH}")

    @cached_property
    def _recording(self) -> Recording:
        if self.run is None or not Path(self.run[0]).is_dir():
            raise PathKernelError(f"This result holds scores, but not the training examples themselves. {_ATTACH}")
        recording = Recording(Path(self.run[0]), steps=self.run[1])
        self.check_same(recording)
        return recording


def _fingerprint(examples: ExampleSource) -> str:
    ids = examples.ids
    return digest_of([examples.example(ids[column]) for column in (0, len(ids) // 2, -1)])


def _code_of(function: Callable[..., Any]) -> list[Any]:
    """What a function does, as far as that can be read: its instructions, and the plain values that it uses."""
    if isinstance(function, partial):
        return [_code_of(function.func), _plain_values([*function.args, *function.keywords.values()])]
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return [type(function).__qualname__]
    code, outer = function.__code__, inspect.getclosurevars(function)
    used = [*code.co_consts, *(function.__defaults__ or ()), *outer.nonlocals.values(), *outer.globals.values()]
    return [code.co_code, list(code.co_names), _plain_values(used)]


def _plain_values(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str | Tensor)]
