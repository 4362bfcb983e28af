"""Nested Python values as JSON, with the bytes of their tensors kept apart. Decoding builds only plain containers."""

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from xxhash import xxh3_64_hexdigest

from pathkernel.core.batches import to_device
from pathkernel.core.errors import RecordingError

Keep = Callable[[memoryview, int], Any]
"""``keep(data, rows)`` stores bytes that consist of that many equal rows, and returns where, as JSON."""
Fetch = Callable[[Any, int], bytearray | memoryview]
"""``fetch(where, size)`` reads them back."""

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
NUMBERS = {type(None), bool, int, float}
_LONG_TEXT = 32  # characters; shorter strings cost less in the log than a reference to them would


class Fields(dict):
    """Stands in for a batch's own mapping class, which loading must not import."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device: torch.device, **_: Any) -> "Fields":
        return to_device(self, device)


def raw(value: Tensor | np.ndarray) -> memoryview:
    """The bytes of ``value``, in row-major order."""
    if isinstance(value, Tensor):
        value = (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def encode(value: Any, keep: Keep) -> Any:
    """The commonest kinds come first, as this runs many times in each step."""
    kind = type(value)
    if kind in NUMBERS or (kind is str and len(value) <= _LONG_TEXT):
        return value
    if kind is dict:
        return ["dict", _pairs(value, keep)]
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        order = None if value.is_contiguous() else value.dim_order()  # kernels, and so rounding, follow the layout
        shape = tuple(value.shape)
        where = keep(raw(value), shape[0] if shape else 1)
        return ["tensor", _NAMES[value.dtype], shape, where, order, value.is_cpu, value.requires_grad]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", value._fields, [encode(item, keep) for item in value]]
    if isinstance(value, (list, tuple)):
        return ["list" if isinstance(value, list) else "tuple", [encode(item, keep) for item in value]]
    if isinstance(value, Mapping):
        return ["fields", _pairs(value, keep)]
    if kind is str:
        data = value.encode(errors="surrogatepass")
        return ["text", len(data), keep(memoryview(data), 1)]
    if isinstance(value, bytes):
        return ["bytes", len(value), keep(memoryview(value), 1)]
    if isinstance(value, np.generic):
        return value.item() if type(value.item()) in NUMBERS else str(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["objects", value.shape, [encode(item, keep) for item in value.flat]]
    if isinstance(value, np.ndarray) and value.dtype.fields is None:
        return ["array", value.dtype.str, value.shape, keep(raw(value), len(value) if value.ndim else 1)]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return ["dataclass", names, [encode(getattr(value, name), keep) for name in names]]
    name = "sparse or nested tensor" if isinstance(value, Tensor) else kind.__name__
    raise RecordingError(
        f"A {name} cannot be stored without pickle. Make batches of dense tensors, arrays, numbers and strings, in "
        "tuples, lists, mappings or dataclasses, and build other objects inside the loss."
    )


def _pairs(mapping: Mapping, keep: Keep) -> list[list[Any]]:
    return [[encode(key, keep), encode(item, keep)] for key, item in mapping.items()]


def decode(encoded: Any, fetch: Fetch, place: Callable[[bool], torch.device] | None = None) -> Any:
    """``place(was_on_cpu)`` is the device for a tensor."""
    if not isinstance(encoded, list):
        return encoded
    match encoded:
        case ["tensor", name, shape, where, order, was_on_cpu, requires_grad]:
            dtype, count = DTYPES[name], torch.Size(shape).numel()
            flat = torch.frombuffer(fetch(where, count * dtype.itemsize), dtype=dtype) if count else torch.empty(0)
            # The copy also gives the alignment of a fresh tensor, which matrix products' rounding depends on.
            tensor = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype).copy_(flat.view(shape))
            return (to_device(tensor, place(was_on_cpu)) if place else tensor).requires_grad_(requires_grad)
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(decode(item, fetch, place) for item in items)
        case ["dict" | "fields" as kind, pairs]:
            mapping = dict if kind == "dict" else Fields
            return mapping((decode(key, fetch), decode(item, fetch, place)) for key, item in pairs)
        case ["namedtuple" | "dataclass" as kind, names, items]:
            return _stand_in(kind, tuple(names))(*(decode(item, fetch, place) for item in items))
        case ["text", size, where]:
            return str(fetch(where, size), errors="surrogatepass")
        case ["bytes", size, where]:
            return bytes(fetch(where, size))
        case ["objects", shape, items]:
            return np.fromiter((decode(item, fetch) for item in items), object).reshape(shape)
        case ["array", name, shape, where]:
            return np.frombuffer(fetch(where, torch.Size(shape).numel() * np.dtype(name).itemsize), name).reshape(shape)
    raise ValueError(f"unknown value {encoded[:1]}")


@cache
def _stand_in(kind: str, names: tuple[str, ...]) -> Any:
    """Both makers refuse names that are not identifiers."""
    if kind == "dataclass":
        return dataclasses.make_dataclass("Batch", names)
    return PackedSequence if names == PackedSequence._fields else namedtuple("Batch", names, rename=True)


def as_tuples(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def leaf_bytes(value: Any) -> dict[str, memoryview]:
    """The bytes of each tensor, array and long text in ``value``, by digest."""
    found: dict[str, memoryview] = {}
    encode(value, lambda data, _: found.update({xxh3_64_hexdigest(data): data}))
    return found
