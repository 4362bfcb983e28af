"""What an index keeps of its data: the ids, a digest of each batch, and the examples themselves if they are small."""

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.indexing.corpus import Corpus, Labelled
from pathkernel.indexing.files import IndexFolder, IndexManifest
from pathkernel.store.codec import decode, encode


def pack(values: Sequence[Any]) -> dict[str, Tensor]:
    """Nested values, such as batches, as three tensors. Each value can be read back without the others."""
    content = bytearray()

    def keep(data: memoryview, _rows: int) -> int:
        content.extend(data)
        return len(content) - len(data)

    outlines = [json.dumps(encode(value, keep)).encode() for value in values]
    ends = np.cumsum([0, *map(len, outlines)])
    return {"content": _as_tensor(content), "outlines": _as_tensor(b"".join(outlines)), "ends": torch.tensor(ends)}


def unpack(tensors: Mapping[str, Tensor], number: int) -> Any:
    start, end = tensors["ends"][number : number + 2].tolist()
    content = tensors["content"].numpy()
    outline = json.loads(tensors["outlines"][start:end].numpy().tobytes())
    return decode(outline, lambda where, size: bytearray(content[where : where + size]))


def _as_tensor(data: bytes | bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


class StoredCorpus(Corpus):
    """The examples in an index's folder. It knows the ids even where the examples were too large to keep."""

    def __init__(self, folder: IndexFolder, manifest: IndexManifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._data = folder.read("data", manifest)
        self._shard = lru_cache(maxsize=None)(self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCorpus, (self._folder, self._manifest)

    @staticmethod
    def tensors(corpus: Corpus, digests: Sequence[str], probe: Labelled | None) -> dict[str, Tensor]:
        """The file ``data``, which describes ``corpus``."""
        facts = {"ids": json.dumps(corpus.ids), "digests": " ".join(digests), "dataset_size": corpus.dataset_size}
        return {
            **pack([facts, probe]),
            "columns": corpus.columns(id_ for group in corpus.groups for id_ in group),
            "sizes": torch.tensor([len(group) for group in corpus.groups]),
        }

    @cached_property
    def ids(self) -> list[Id]:
        return json.loads(self._facts["ids"])

    @cached_property
    def groups(self) -> Sequence[Sequence[Id]]:
        groups = self._data["columns"].split(self._data["sizes"].tolist())
        return [[self.ids[column] for column in group.tolist()] for group in groups]

    @property
    def dataset_size(self) -> int | None:
        return self._facts["dataset_size"]

    @property
    def digests(self) -> list[str]:
        """Of each batch."""
        return self._facts["digests"].split()

    @property
    def probe(self) -> Labelled | None:
        """A few examples on which the loss is checked."""
        return unpack(self._data, 1)

    def read(self, number: int, view: int = 0) -> Labelled:
        if not self._manifest.keeps_examples:
            raise PathKernelError(
                "This needs the training examples, which were too large to keep in the index. Pass them to "
                "pk.load_index as `data=`."
            )
        shard = bisect_right(self._manifest.shards, number) - 1
        return unpack(self._shard(shard), number - self._manifest.shards[shard])

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return unpack(self._data, 0)

    def _open(self, shard: int) -> Mapping[str, Tensor]:
        return self._folder.read(f"examples-{shard}", self._manifest)
