"""What to show of one example: pictures, texts and named values."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from pathkernel.core.batches import Batch, is_column, leaf_length
from pathkernel.core.errors import PathKernelError
from pathkernel.report.images import as_picture

LABEL_NAMES = ("label", "labels", "target", "targets", "y")
MOST_VALUES = 24  # of one vector; more cannot be read at a glance


@dataclass(frozen=True)
class Tokens:
    """A text in pieces, each highlighted by its score: positive for, negative against.

    The pieces are joined as they are, so they carry their own spaces. Shades are relative to the largest score.
    """

    tokens: Sequence[str]
    scores: Sequence[float] | np.ndarray

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.scores):
            raise PathKernelError(f"{len(self.tokens)} tokens have {len(self.scores)} scores. Give one score a token.")


@dataclass(frozen=True)
class View:
    """One example, ready to show. Make it with `view`."""

    images: tuple[Image.Image, ...] = ()
    texts: tuple[str | Tokens, ...] = ()
    values: Mapping[str, str] = dataclasses.field(default_factory=dict)
    label: str | None = None


Render = Callable[[Batch], Any]
"""Takes a batch of one example. Returns a str, `Tokens`, PIL image, tensor or mapping, a tuple of these, or a `View`.

A mapping is a row of named values. Its entry ``"label"``, if it has one, replaces the example's label.
"""


def view(example: Batch, render: Render | None = None, *, classes: Sequence[str] | None = None) -> View:
    """What to show of ``example``, a batch of one row in any nesting.

    Tensors shaped like images become pictures, strings stay text, and other numbers form a row of named values. The
    label is the entry named ``label``, ``labels``, ``target``, ``targets`` or ``y``, or else the first single value
    after the input. ``render`` replaces all but the label. ``classes`` names integer labels.

    >>> view((torch.tensor([[1.5, 2.0]]), torch.tensor([1])), classes=["no", "yes"])
    View(images=(), texts=(), values={'x[0]': '1.5', 'x[1]': '2'}, label='yes')
    >>> view({"text": ["Fine."], "label": torch.tensor([0])}, lambda example: example["text"][0].upper())
    View(images=(), texts=('FINE.',), values={}, label='0')
    """
    fields = [(name, leaf[0]) for name, leaf in named_leaves(example) if leaf_length(leaf) == 1]
    position = label_position(fields)
    label = None if position is None else label_text(fields.pop(position)[1], classes)
    if render is None:
        return assemble(((name, value) for name, value in fields if not name.endswith("mask")), label)
    return from_rendered(render(example), label, classes)


def from_rendered(rendered: Any, label: str | None, classes: Sequence[str] | None) -> View:
    if isinstance(rendered, View):
        return rendered
    parts: list[tuple[str, Any]] = []
    for part in rendered if isinstance(rendered, tuple | list) else (rendered,):
        if isinstance(part, Mapping):
            label = label_text(part["label"], classes) if "label" in part else label
            parts.append(("", {key: value for key, value in part.items() if key != "label"}))
        elif isinstance(part, str | Tokens | Image.Image | torch.Tensor | np.ndarray | np.generic | int | float):
            parts.append(("", part))
        else:
            raise PathKernelError(
                f"render returned {type(part).__name__}, which a report cannot show. "
                "Return a str, PIL image, tensor or mapping, or a tuple of these."
            )
    return assemble(iter(parts), label)


def named_leaves(batch: Batch, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the names that lead to it. Positions in a tuple have no name."""
    if dataclasses.is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    elif hasattr(batch, "_asdict"):
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from named_leaves(value, f"{name}.{key}" if name else str(key))
    elif isinstance(batch, list | tuple) and not is_column(batch):
        for item in batch:
            yield from named_leaves(item, name)
    else:
        yield name, batch


def label_position(fields: Sequence[tuple[str, Any]]) -> int | None:
    """Which of one example's named fields is its label."""
    single = [index for index, (_, value) in enumerate(fields) if math.prod(getattr(value, "shape", ())) == 1]
    named = [index for index in single if fields[index][0].rpartition(".")[2].lower() in LABEL_NAMES]
    unnamed = [index for index in single if index > 0 and not fields[index][0]]
    numbers = [index for index in unnamed if not isinstance(fields[index][1], str)]
    return next(iter(named + numbers + unnamed), None)


def labels_in(batch: Batch, size: int) -> list[Any]:
    """The label of each of a batch's ``size`` rows, or None for each where it has none."""
    columns = [(name, leaf) for name, leaf in named_leaves(batch) if leaf_length(leaf) == size]
    position = label_position([(name, leaf[0]) for name, leaf in columns])
    if position is None:
        return [None] * size
    leaf = columns[position][1]
    return list(leaf) if isinstance(leaf, list | tuple) else leaf.reshape(-1).tolist()


def label_text(label: Any, classes: Sequence[str] | None = None) -> str:
    value = plain(label)
    if classes is not None and isinstance(value, int | float) and value in range(len(classes)):
        return str(classes[int(value)])
    return cell(value)


def assemble(parts: Iterator[tuple[str, Any]], label: str | None) -> View:
    images, texts = [], []
    values: dict[str, str] = {}
    for name, part in parts:
        if isinstance(part, Mapping):
            values |= {str(key): cell(value) for key, value in part.items()}
        elif isinstance(part, str | Tokens):
            texts.append(part)
        elif (picture := as_picture(part)) is not None:
            images.append(picture)
        else:
            values |= numbers_in(name or unused_name(values), part)
    return View(tuple(images), tuple(texts), values, label)


def unused_name(values: Mapping[str, str]) -> str:
    count = len({name.partition("[")[0] for name in values})
    return f"x{count + 1}" if count else "x"


def numbers_in(name: str, part: Any) -> dict[str, str]:
    """A short vector of real numbers as one value each. Token ids and long vectors read better as one sequence."""
    numbers = plain(part)
    if isinstance(numbers, list) and len(numbers) <= MOST_VALUES and all(isinstance(n, float) for n in numbers):
        return {f"{name}[{index}]": cell(number) for index, number in enumerate(numbers)}
    return {name: cell(numbers)}


def plain(value: Any) -> Any:
    """Tensors and arrays as a Python value, or a flat list of them."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value
    flat = value.reshape(-1).tolist()
    return flat[0] if len(flat) == 1 else flat


def cell(value: Any) -> str:
    """``value`` as a table would show it. Missing values are empty.

    >>> cell(torch.tensor([0.1])), cell(1234567.0), cell(float("nan")), cell(torch.arange(3))
    ('0.1', '1234567', '', '0 1 2')
    """
    value = plain(value)
    if isinstance(value, list):
        rest = f" … ({len(value):,} values)" if len(value) > MOST_VALUES else ""
        return " ".join(map(cell, value[:MOST_VALUES])) + rest
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)
