"""What users can choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"


@dataclass(frozen=True)
class Training:
    target: str | None = None
    task: Task | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    encoder: str | None = None
    seed: int = 0
