"""Token scores for a causal language model whose loss is one number."""

import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.ids import Id
from pathkernel.sweep.shares import Question
from pathkernel.sweep.tape import BackwardPass, Tape
from pathkernel.sweep.tokens import TokenSweep


def next_token_scores(question: Question, ids: list[Id]) -> dict[Id, Tensor]:
    """For each of ``ids``, ``(Q, tokens)`` scores with column t for the example's t-th token."""
    with question.replica.working():
        return _NextTokenSweep.answer(question, ids)


class _NextTokenSweep(TokenSweep):
    """Such a loss has a term at each position for the token that follows, and counts any padding on the left."""

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        ids = entry.forward.ids or []
        if any(id_ in self.scores for id_ in ids):
            mask = entry.forward.batch().get("attention_mask")
            starts = [0] * len(ids) if mask is None else mask.int().argmax(1).tolist()
            self._starts = dict(zip(ids, starts, strict=True))
            super().score(tape, entry)

    def add(self, id_: Id, scores: Tensor) -> None:
        super().add(id_, F.pad(scores, (1, 0))[:, self._starts[id_] :])
