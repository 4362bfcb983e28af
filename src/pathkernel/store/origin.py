"""Where a batch came from, which decides how it is stored."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from pathkernel.core.batches import Batch
from pathkernel.core.ids import Id


@dataclass(frozen=True)
class Origin:
    """Where a batch came from."""

    ids: list[Id]
    loader: DataLoader | None = None  # with `random`, what is needed to fetch it again
    random: dict[str, Any] | None = None
    batch: Batch = None  # as the loader yielded it, where the loop has not written to it since
    contents: list[str | None] | None = None  # for examples from a stream, what they are known by
