"""Budgets of memory and disk, and the sizes of the pieces that work is cut into. All are in bytes."""

import re
import tempfile
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError

Size = int | float | str
"""A number of bytes, or text such as ``"500MB"`` or ``"2 GiB"``."""
Result = TypeVar("Result")

DEFAULT_MEMORY = 8 * 10**9
CORE_CACHE = 2**21
"""What one core of a CPU keeps at hand. Several passes over a piece of this size cost little more than one."""
SHARED_CACHE = 2**25
"""What a CPU's last cache holds. A forward and backward pass slows down once its activations outgrow it."""


def parse_size(size: Size) -> int:
    """Bytes in ``size``.

    >>> parse_size("1.5 kB"), parse_size("2MiB"), parse_size(10)
    (1500, 2097152, 10)
    """
    count = 0.0
    if not isinstance(size, str):
        count = size
    elif match := re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", size.strip().lower()):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = float(number) * base ** " kmgt".index(prefix or " ")
    if not 1 <= count < float("inf"):
        raise PathKernelError(f"{size!r} is not a size. Give a positive number of bytes, or text such as '2GB'.")
    return int(count)


def memory_budget(memory: Size | None, device: torch.device | None = None) -> int:
    """Bytes to work in: ``memory``, or by default 8 GB, or half of what is free on a GPU."""
    if memory is not None:
        return parse_size(memory)
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return DEFAULT_MEMORY


def how_many(each: int, room: int, most: int | None = None) -> int:
    """How many items of ``each`` bytes to take at once: those that fit in ``room``, and at least one.

    >>> how_many(300, 1000), how_many(300, 1000, most=2), how_many(300, 10)
    (3, 2, 1)
    """
    fitting = room // max(1, each)
    return max(1, fitting if most is None else min(fitting, most))


def within_cache(room: int, cache: int, device: torch.device) -> int:
    """On a CPU, pieces that stay in the ``cache`` are fastest. A GPU is fastest with all the ``room`` that it has."""
    return min(room, cache) if device.type == "cpu" else room


def bytes_in(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def saved_bytes(compute: Callable[[], Result], weights: Iterable[Tensor]) -> tuple[Result, int]:
    """What ``compute`` returns, and the size of the activations that autograd saved for it, apart from ``weights``."""
    resident = {weight.untyped_storage().data_ptr() for weight in weights}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in resident:
                saved[storage.data_ptr()] = min(storage.nbytes(), tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = compute()
    return result, sum(saved.values())


def allocate(shape: tuple[int, ...], dtype: torch.dtype, budget: int) -> Tensor:
    """Zeros on the CPU. If they would take over half of the budget, they are mapped from a temporary file."""
    if torch.Size(shape).numel() * dtype.itemsize <= budget / 2 or 0 in shape:
        return torch.zeros(shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, str(dtype).removeprefix("torch."), "w+", shape=shape))


def accumulator_dtype(device: torch.device) -> torch.dtype:
    """The widest type for long sums on ``device``. Apple's MPS has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def accumulated(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.device))
