"""Chosen examples' contributions, split by the tokens of their loss."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.losses import losses_of
from pathkernel.store.events import Backward
from pathkernel.sweep.shares import Question, ShareSweep
from pathkernel.sweep.tape import BackwardPass, Tape


class TokenSweep(ShareSweep):
    """Gathers ``(Q, tokens)`` scores for each of ``ids``."""

    def __init__(self, question: Question, ids: list[Id]) -> None:
        super().__init__(question)
        self.routes = None  # a layer's rows are input positions, which are not the loss's tokens
        self.scores = {id_: self.accumulator(self.count, 0) for id_ in ids}

    @classmethod
    def answer(cls, question: Question, ids: list[Id], **options: Any) -> dict[Id, Tensor]:
        question.replica.recording.columns(ids)
        found = question.answer(f"Scoring the tokens of {len(ids)} examples", partial(cls, ids=ids, **options))
        return {id_: found[repr(id_)] for id_ in ids}

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        ids = entry.forward.ids or []
        rows = [row for row, id_ in enumerate(ids) if id_ in self.scores]
        if not rows:
            return
        if entry.forward.mixture is not None:
            raise PathKernelError("This run mixed its examples, so a token belongs to no one of them. Use the totals.")
        losses = losses_of(self.forward_again(tape, entry))
        chosen = torch.cat([losses[row] for row in rows])
        weights = torch.cat([entry.weights[row] for row in rows])
        found = self.general_scores(chosen, weights, self.with_adjoints(self.unfrozen()))
        for row, scores in zip(rows, found.view(self.count, len(rows), -1).unbind(1), strict=True):
            self.add(ids[row], scores)

    def add(self, id_: Id, scores: Tensor) -> None:
        width = max(self.scores[id_].shape[1], scores.shape[1])  # padding differs between batches
        so_far, scores = (F.pad(part, (0, width - part.shape[1])) for part in (self.scores[id_], scores))
        self.scores[id_] = so_far + scores

    def results(self) -> dict[str, Tensor]:
        return {repr(id_): scores for id_, scores in self.scores.items()}


def token_scores(question: Question, ids: list[Id]) -> dict[Id, Tensor]:
    replica = question.replica
    weights = (each for event in replica.recording.step(0) if isinstance(event, Backward) for each in event.weights)
    if not any(each.ndim == 2 for each in weights):
        raise PathKernelError("The loss is not per token. Record with a loss that returns (B, tokens).")
    with replica.working():
        return TokenSweep.answer(question, ids)
