"""Budgets of memory and disk, in bytes."""

import re
from collections.abc import Iterable

import torch

from pathkernel.core.errors import PathKernelError

Size = int | float | str
"""A number of bytes, or text such as ``"500MB"`` or ``"2 GiB"``."""

DEFAULT_MEMORY = 8 * 10**9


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
        count = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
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


def bytes_in(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
