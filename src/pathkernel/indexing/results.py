"""The results that only an index gives."""

from dataclasses import dataclass
from typing import Any, NoReturn

from pathkernel.core.errors import PathKernelError
from pathkernel.results import Effects, Similarity


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Candidates(Effects, saved_as="candidates"):
    """Adding candidate j to the training data changes the mean validation output by about ``values[0, j]``.

    The ids are positions among the candidates.
    """

    def verify(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuses, since no candidate was trained on."""
        raise PathKernelError("verify() drops training examples. To check candidates, train with the best of them.")

    def _summary(self) -> str:
        return "\n".join([f"Effects of adding each of {len(self.ids)} candidates on the mean output", *self._notes()])

    def _notes(self) -> list[str]:
        return ["These examples were not trained on. Adding one changes the output by its score.", *super()._notes()]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SketchedSimilarity(Similarity, saved_as="sketched similarity"):
    """Cosines of whitened gradients, estimated from the index's sketches."""

    note: str
    """Which of them are exact."""

    def _summary(self) -> str:
        return "\n".join([super()._summary(), self.note])

    def _notes(self) -> list[str]:
        return [self.note]
