"""An index's results with the tokens that their scores rest on."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch, take, to_device
from pathkernel.core.ids import Id, as_ids
from pathkernel.indexing.cosines import Whitened
from pathkernel.indexing.directions import Direction
from pathkernel.indexing.projection import Projector
from pathkernel.indexing.results import SketchedSimilarity
from pathkernel.report import Entry, Ranking, View, view
from pathkernel.results import Effects
from pathkernel.results.scores import Scores
from pathkernel.transformers import losses as heads
from pathkernel.transformers.text import Text

_MOST_SPANS = 16  # a longer text is hidden a few tokens at a time
_TOKENS_AT_ONCE = 1024


def predicted_parts(direction: Direction, shares: dict[int, float], example: Batch, score: float) -> Tensor:
    """A language model's score is a sum over the tokens that it predicts, at each of the models in ``shares``."""
    example = to_device(_without_padding(example), direction.path.device)

    def losses(model: nn.Module) -> Tensor:
        return heads.loss(model, example)[0][0]

    parts = torch.stack([share * direction.derivatives(losses, model) for model, share in shares.items()]).sum(0)
    return parts * (score / parts.sum()) if parts.sum() else parts


def hidden_parts(projector: Projector, query: Whitened, markers: Sequence[int], example: Batch, score: float) -> Tensor:
    """A classifier's score, shared out by how much less the example is like the query when a token is hidden.

    Only directions are compared, and the loss's derivative stays as it was. Otherwise hiding a telling word would
    raise the score, since a model that is unsure has larger gradients.
    """
    path = projector.path
    example = to_device(_without_padding(example), path.device)
    tokens, mask = example["input_ids"][0], example["attention_mask"][0]
    words = (~torch.isin(tokens, tokens.new_tensor(markers))).nonzero()[:, 0]
    spans = words.tensor_split(min(_MOST_SPANS, len(words))) if len(words) else ()
    masks = torch.stack([mask, *(mask.index_fill(0, span, 0) for span in spans)])
    path.go_to(path.middle)
    losses, logits = heads.loss(path.model, example)
    (slope,) = torch.autograd.grad(losses.sum(), logits)
    likenesses = []
    for block in masks.split(max(1, _TOKENS_AT_ONCE // len(tokens))):
        versions = take(example, [0] * len(block), 1) | {"attention_mask": block}
        gradients = projector.example_gradients((heads.logits_of(path.model, versions) * slope).sum(1))
        likenesses.append(query.cosines(Whitened(projector.basis, gradients, len(block)))[0])
    whole, *hidden = torch.cat(likenesses)
    parts = whole.new_zeros(len(tokens))
    for span, likeness in zip(spans, hidden, strict=True):
        parts[span.cpu()] = whole.sign() * (whole - likeness) / len(span)
    return parts * (score / parts.abs().sum()) if parts.any() else parts


def _without_padding(example: Batch) -> Batch:
    mask = example.get("attention_mask", torch.ones_like(example["input_ids"]))
    kept = {**example, "attention_mask": mask}
    for key, value in kept.items():
        if getattr(value, "shape", None) == mask.shape and not (key == "labels" and value.is_floating_point()):
            kept[key] = value[:, mask[0].bool()]
    return kept


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class WithTokens(Scores):
    """Scores whose report shades the examples' tokens. That needs the model, so a saved result comes back without."""

    _text: Text
    _parts: Callable[[int, Sequence[Id], Sequence[float]], list[Tensor]]  # of one query, for those ids and scores
    _shades: bool = field(default=True)

    def tokens(self, ids: Iterable[Id]) -> dict[Id, Tensor]:
        """Splits some examples' scores by token.

        A language model's parts add up to the score. A classifier's score is shared out by how much less the example
        is like the query when each token is hidden from attention, and the parts' sizes add up to its size.

        Args:
            ids: The training examples.

        Returns:
            For each id, ``(Q, tokens)``, without padding.
        """
        ids = as_ids(ids)
        scores = self._matrix[:, self.subject.examples.columns(ids)]
        by_query = [self._parts(row, ids, each.tolist()) for row, each in enumerate(scores)]
        return {id_: torch.stack(parts) for id_, parts in zip(ids, zip(*by_query, strict=True), strict=True)}

    def report(self, path: str | os.PathLike[str], *, tokens: bool = True, **options: Any) -> Path:
        """Writes one self-contained HTML page that shows the top examples' text.

        Args:
            path: The file to write.
            tokens: Whether to shade tokens, which takes a few passes for each example that is shown.
            **options: ``render``, ``classes``, ``top`` and ``queries``, as for any result.

        Returns:
            The path.
        """
        shown = replace(self, _shades=tokens and options.get("render") is None)
        return Scores.report(shown, path, **options)

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        ranking = super()._ranking(row, show, top)
        if not self._shades:
            return ranking
        ids = [entry.id for entry in (*ranking.supporting, *ranking.opposing)]
        scores = self._matrix[row, self.subject.examples.columns(ids)].tolist()
        parts = dict(zip(ids, self._parts(row, ids, scores), strict=True))
        supporting = [self._shaded(entry, parts[entry.id]) for entry in ranking.supporting]
        opposing = [self._shaded(entry, parts[entry.id]) for entry in ranking.opposing]
        return replace(ranking, supporting=supporting, opposing=opposing)

    def _shaded(self, entry: Entry, parts: Tensor) -> Entry:
        shown = view(self.subject.examples.example(entry.id), partial(self._text.highlighted, scores=parts.tolist()))
        return replace(entry, view=replace(shown, label=entry.view.label) if self._text.classifies else shown)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TextEffects(WithTokens, Effects):
    """``Effects`` that can be split by token."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TextSimilarity(WithTokens, SketchedSimilarity):
    """``Similarity`` that can be split by token."""
