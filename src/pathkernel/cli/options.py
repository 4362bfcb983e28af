"""What users can choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from pathkernel.tabular.style import Task


class Score(StrEnum):
    EFFECTS = "effects"
    SIMILAR = "similar"


@dataclass(frozen=True)
class Training:
    target: str | None = None
    task: Task | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    encoder: str | None = None
    seed: int = 0
