"""A recorded Trainer run that takes questions, and shows examples, as text."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pathkernel.core.batches import Batch, to_device
from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.losses import Loss, Output, losses_of
from pathkernel.core.memory import Size
from pathkernel.core.models import copy_model, unwrap
from pathkernel.core.queries import Queries
from pathkernel.results import Similarity
from pathkernel.run import Run
from pathkernel.run import load as load_run
from pathkernel.store.recording import Recording
from pathkernel.transformers import losses as heads
from pathkernel.transformers.explanation import TextExplanation
from pathkernel.transformers.metadata import PASS_MODEL, RUN, Metadata
from pathkernel.transformers.occlusion import occlusion_scores
from pathkernel.transformers.text import Row, Text, collate


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    loss: Loss | None = None,
    device: str | torch.device | None = None,
    steps: int | None = None,
    memory: Size | None = None,
) -> "TextRun":
    """Opens the run in a :class:`Trainer`'s ``output_dir`` or ``run_dir``. Nothing is downloaded or executed.

    ``model`` is needed for a class that is not Transformers' own, and ``loss`` if the Trainer was given one.
    ``steps`` opens only that many: by default all, or those up to the best model with ``load_best_model_at_end``.
    """
    path = Path(path).expanduser()
    path = path / RUN if (path / RUN).is_dir() else path
    metadata = Metadata.read(path)
    if metadata.own_loss and loss is None:
        raise PathKernelError("This run was trained with a loss of your own. Pass it again as `loss=`.")
    given, model = model, metadata.build() if model is None else _without_autocast(model)
    if steps is None and metadata.best_steps and Recording(path).complete:
        steps = metadata.best_steps[-1]
    text = Text.of(model, metadata.tokenizer, metadata.task) if metadata.tokenizer else None
    shown = {"render": text.render, "classes": text.classes} if text else {}
    model = model.to(device)
    try:
        run = load_run(path, model, loss or heads.loss, steps=steps, memory=memory, **shown)  # type: ignore[arg-type]
    except ReplayError as error:
        if given is None:
            raise ReplayError(f"{error} The model was made from its configuration alone. {PASS_MODEL}") from error
        raise
    return TextRun(run, text)


class TextRun(Run):
    """A :class:`pathkernel.Run` whose methods also take, as ``queries``, one of these or a list of them:

    - a text. A language model's log-likelihood of it is explained, or a classifier's of the label that it predicts;
    - ``(prompt, answer)``, for the answer's log-likelihood alone, or ``(text, label)``;
    - a row as the dataset has it, with ``input_ids`` and ``labels``.
    """

    def __init__(self, run: Run, text: Text | None) -> None:
        vars(self).update(vars(run))
        self._text = text

    def encode(self, queries: Any) -> Batch:
        """The batch that ``queries`` stand for."""
        if isinstance(queries, Mapping) and not _is_row(queries):
            return queries
        alone = isinstance(queries, str | tuple | Mapping) or not isinstance(queries, Iterable)
        queries = [queries] if alone else list(queries)
        if not queries:
            raise PathKernelError("There is no query. Pass a text, (text, answer), or a list of them.")
        inputs = {*self.example(self.ids[0]), "attention_mask"}
        rows = [self._row(query, inputs) for query in queries]
        pad = getattr(getattr(self._replica.model, "config", None), "pad_token_id", None) or 0
        unlabelled = [row for row in rows if "labels" not in row and "input_ids" in row]
        if unlabelled and self._text and self._text.classifies and self._text.task != "regression":
            for row, label in zip(unlabelled, self._predictions(unlabelled, pad), strict=True):
                row["labels"] = label
        if any(set(row) - {"attention_mask"} != set(rows[0]) - {"attention_mask"} for row in rows):
            raise PathKernelError("Some queries have a label or an input that others lack. Ask about them apart.")
        return collate(rows, pad)

    def explain(self, queries: Any, output: Output | None = None, **options: Any) -> "TextExplanation":
        """As :meth:`pathkernel.Run.explain`. The report shows the examples' text, with their tokens highlighted."""
        why, replica, text = super().explain(queries, output, **options), self._replica, self._text
        with replica.working(), torch.no_grad():
            result = replica.loss(replica.model, to_device(self.example(self.ids[0]), replica.device))
        has_tokens = losses_of(result).ndim == 2
        if text and text.classifies and not has_tokens and isinstance(result, tuple):  # it gives the logits too
            question = cast(partial, why.split_by_token).args[0]
            why, has_tokens = replace(why, split_by_token=partial(occlusion_scores, question, text.markers)), True
        return TextExplanation(**vars(why), _text=text if has_tokens else None)

    def similar(self, queries: Any = None, output: Output | None = None, **options: Any) -> Similarity:
        """As :meth:`pathkernel.Run.similar`."""
        if queries is None or isinstance(queries, DataLoader):
            return super().similar(queries, output, **options)
        batch = self.encode(queries)
        return super().similar(batch, output or self._default_output(batch), **options)

    @contextmanager
    def _asking(self, queries: Any, output: Output | None, budget: int, *, mean: bool = False) -> Iterator[Queries]:
        if not isinstance(queries, DataLoader):
            queries = self.encode(queries)
            output = output or self._default_output(queries)
        with super()._asking(queries, output, budget, mean=mean) as asked:
            yield asked

    def _default_output(self, batch: Batch) -> Output | None:
        if not (self._text and self._text.task == "regression" and "labels" not in batch):
            return None
        if (count := self._text.config.num_labels) > 1:
            raise PathKernelError(f"The model predicts {count} values. Pass (text, values), or choose with `output=`.")
        return _value

    def _row(self, query: Any, inputs: set[str]) -> Row:
        if isinstance(query, Mapping):
            row = {"labels" if key in ("label", "label_ids") else key: value for key, value in query.items()}
            row = {key: value for key, value in row.items() if key in inputs}
            if not row:
                raise PathKernelError(f"A query has none of {', '.join(sorted(inputs))}. Tokenise it, or pass text.")
            if self._text and self._text.causal and "input_ids" in row and "labels" not in row:
                padding = torch.as_tensor(row.get("attention_mask", 1)) == 0
                row["labels"] = torch.as_tensor(row["input_ids"]).masked_fill(padding, heads.IGNORED)
            return row
        if self._text is None:
            raise PathKernelError(
                "This run has no tokenizer. Give the Trainer a fast one as `processing_class`, or pass a batch."
            )
        text, answer = query if isinstance(query, tuple) and len(query) == 2 else (query, None)
        return self._text.row(text, answer, typed="token_type_ids" in inputs)

    def _predictions(self, rows: list[Row], pad: int) -> list[Tensor]:
        replica = self._replica
        with replica.working(), torch.no_grad():
            replica.seek(self.steps)
            replica.evaluate()
            batches = (to_device(collate([row], pad), replica.device) for row in rows)
            logits = torch.cat([heads.logits_of(replica.model, batch) for batch in batches]).cpu()
        multi_label = self._text is not None and self._text.task == "multi_label_classification"
        return list((logits > 0).float() if multi_label else logits.argmax(1))


def _is_row(query: Mapping[str, Any]) -> bool:
    """One example, as opposed to a batch."""
    ids = query.get("input_ids")
    return ids is not None and len(ids) > 0 and np.shape(ids[0]) == ()


def _value(model: nn.Module, batch: Batch) -> Tensor:
    """A regression head's prediction."""
    return heads.logits_of(model, batch)[:, 0]


def _without_autocast(model: nn.Module) -> nn.Module:
    """A copy without the mixed precision that Accelerate leaves on a trained model: queries need all the digits."""
    twin = copy_model(unwrap(model), share=model.parameters())
    return extract_model_from_parallel(twin, keep_fp32_wrapper=False)
