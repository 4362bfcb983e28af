"""Where a batch came from, which decides how it is stored."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from pathkernel.core.batches import Batch
from pathkernel.core.ids import Id


@dataclass(frozen=True)
class Fetch:
    """What a loader needs to make a batch again."""

    loader: DataLoader
    indices: list[Any]
    random: dict[str, Any] | None  # the states of the generators that it drew from


@dataclass(frozen=True)
class Origin:
    ids: list[Id]
    fetch: Fetch | None = None
    batch: Batch = None  # as the loader yielded it
    contents: list[str | None] | None = None  # for examples from a stream, what they are known by
