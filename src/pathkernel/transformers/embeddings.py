"""Queries of a Sentence Transformers model: two texts, whose similarity is explained."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError
from pathkernel.transformers.losses import text_columns
from pathkernel.transformers.text import is_text
from pathkernel.transformers.trainer_loss import model_in


def similarity(module: nn.Module, batch: Batch) -> Tensor:
    """``(B,)``: between the embeddings of the first two columns, by the model's own measure."""
    model: Any = model_in(module)
    embeddings = []
    for column in text_columns(batch)[:2]:
        prefix = f"{column}_"
        features = {key.removeprefix(prefix): value for key, value in batch.items() if key.startswith(prefix)}
        embeddings.append(model(features)["sentence_embedding"])
    return model.similarity_pairwise(*embeddings)


def collate_pairs(queries: Sequence[Any], example: Batch, collator: Any) -> dict[str, Any]:
    """The texts take the names of the training ``example``'s first two columns, and with them their prompts."""
    columns = text_columns(example)[:2]
    if len(columns) < 2:
        raise PathKernelError("This run was trained on single texts. Pass a batch, and choose a number with `output=`.")
    rows = []
    for query in queries:
        texts = [query.get(column) for column in columns] if isinstance(query, Mapping) else query
        if not (isinstance(texts, tuple | list) and len(texts) == 2 and all(map(is_text, texts))):
            raise PathKernelError(
                f"The query {query!r:.60} is not a pair of texts. Pass (first, second), or a row with "
                f"{columns[0]!r} and {columns[1]!r}."
            )
        rows.append(dict(zip(columns, texts, strict=True)))
    if "dataset_name" in example:
        rows = [row | {"dataset_name": example["dataset_name"]} for row in rows]
    return collator(rows)
