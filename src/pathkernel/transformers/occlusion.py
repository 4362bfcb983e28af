"""Which of its tokens an example's contribution to a classifier rests on, found by hiding each in turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathkernel.core.batches import Batch, take
from pathkernel.core.ids import Id
from pathkernel.core.memory import accumulated
from pathkernel.gradients import ExampleGradients
from pathkernel.sweep.shares import Question
from pathkernel.sweep.tape import BackwardPass, Point, Tape
from pathkernel.sweep.tokens import TokenSweep

MOST_SPANS = 32  # a longer text is hidden a few tokens at a time, which bounds the passes that it takes


def occlusion_scores(question: Question, ids: list[Id], markers: Sequence[int]) -> dict[Id, Tensor]:
    """For each of ``ids``, ``(Q, tokens)``: what its contribution loses when attention cannot see that token.

    The path and the loss's derivative stay as they were, so only the example's likeness to the query changes.
    Otherwise hiding a telling word would raise the loss, and with it the contribution. ``markers`` are never hidden.
    """
    with question.replica.working():
        return _OcclusionSweep.answer(question, ids, markers=markers)


class _OcclusionSweep(TokenSweep):
    def __init__(self, question: Question, ids: list[Id], markers: Sequence[int]) -> None:
        super().__init__(question, ids)
        self._gradients_of = ExampleGradients(self.parameters)
        self._markers = torch.tensor(markers, dtype=torch.long, device=self.replica.device)

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        ids = entry.forward.ids or []
        for row, id_ in enumerate(ids):
            if id_ not in self.scores:
                continue
            Point(tape.before.parameters, entry.buffers).put_into(self.replica)
            self.replica.evaluate()  # dropout would differ between the versions of the text
            example = _trimmed(take(entry.forward.batch(), [row], len(ids)))
            self.add(id_, self._by_token(example, len(ids)) * entry.weights[row])

    def _by_token(self, example: Batch, batch_size: int) -> Tensor:
        losses, logits = self.replica.loss(self.replica.model, example)
        (derivative,) = torch.autograd.grad(losses.sum(), logits)
        mask = example["attention_mask"][0]
        is_marker = torch.isin(example["input_ids"][0], self._markers)
        words = (mask.bool() & ~is_marker).nonzero()[:, 0]
        spans = words.tensor_split(min(MOST_SPANS, len(words))) if len(words) else ()
        masks = torch.stack([mask, *(mask.index_fill(0, span, 0) for span in spans)])
        parts = [self._under(example, part, derivative) for part in masks.split(batch_size)]
        found = accumulated(torch.cat(parts, 1))
        scores = found.new_zeros(self.count, len(mask))
        for number, span in enumerate(spans, 1):
            scores[:, span] = (found[:, :1] - found[:, number, None]) / len(span)
        return scores[:, mask.bool()]

    def _under(self, example: Batch, masks: Tensor, derivative: Tensor) -> Tensor:
        """The example's ``(Q, masks)`` scores under each attention mask."""
        versions = take(example, [0] * len(masks), 1) | {"attention_mask": masks}
        _, logits = self.replica.loss(self.replica.model, versions)
        scores = self.layerwise_scores(self._gradients_of((logits * derivative).sum(1)))
        return torch.stack(list(scores.values())).sum(0)


def _trimmed(example: Batch) -> Batch:
    """Without the padding on the right. That on the left sets the tokens' positions."""
    mask = example.get("attention_mask", torch.ones_like(example["input_ids"]))
    end = int(mask.cumsum(1).argmax()) + 1
    trimmed = {**example, "attention_mask": mask}
    for key, value in trimmed.items():
        if key != "labels" and getattr(value, "shape", ()) == mask.shape:
            trimmed[key] = value[:, :end]
    return trimmed
