"""The pool of example bytes, in which each distinct row is stored once."""

import copy
from array import array
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from pathkernel.core import randomness
from pathkernel.core.batches import fetch
from pathkernel.store.codec import leaf_bytes
from pathkernel.store.folder import Folder, as_tensor
from pathkernel.store.manifest import ListedFile
from pathkernel.store.origin import Fetch


class PoolWriter:
    def __init__(self, folder: Folder, entries: list[ListedFile]) -> None:
        self.pending = bytearray()
        self._start = sum(entry["bytes"] for entry in entries)
        self._new: list[bytes] = []
        self._offsets: dict[bytes, int] = {}
        for entry in entries:
            tensors = folder.read(entry)
            self._offsets |= zip(map(bytes, tensors["digests"].numpy()), tensors["offsets"].tolist(), strict=True)

    def add(self, data: memoryview, rows: int) -> array:
        """Each row's offset in the pool."""
        width, known = len(data) // rows, self._offsets
        parts = [data[start : start + width] for start in range(0, len(data), width)]
        digests = list(map(xxh3_128_digest, parts))
        if not all(map(known.__contains__, digests)):
            new = {digest: part for digest, part in zip(digests, parts, strict=True) if digest not in known}
            known.update(zip(new, count(self._start + len(self.pending), width)))
            self.pending += b"".join(new.values())
            self._new += new
        return array("q", map(known.__getitem__, digests))

    def drain(self) -> dict[str, Tensor]:
        """The tensors of the next file."""
        tensors = {
            "bytes": as_tensor(self.pending),
            "digests": as_tensor(b"".join(self._new)).view(-1, 16),
            "offsets": torch.tensor([self._offsets[digest] for digest in self._new]),
        }
        self._start += len(self.pending)
        self.pending, self._new = bytearray(), []
        return tensors


class PoolReader:
    def __init__(self, folder: Folder, entries: list[ListedFile]) -> None:
        self._starts = [0, *accumulate(entry["bytes"] for entry in entries)]
        self._file = lru_cache(4096)(lambda number: folder.read(entries[number])["bytes"].numpy().data)

    def release(self) -> None:
        """Unmaps the files. They are mapped again when they are next read."""
        self._file.cache_clear()

    def read(self, offsets: list[int], width: int) -> bytearray:
        rows = []
        for offset in offsets:
            number = bisect_right(self._starts, offset) - 1
            start = offset - self._starts[number]
            rows.append(self._file(number)[start : start + width])
        return bytearray().join(rows)


def fetch_again(dataset: Any, collate: Any, indices: list[Any], random: dict[str, Any]) -> dict[str, memoryview]:
    """The bytes of each leaf of the batch that a loader made from ``indices``, by digest."""
    with randomness.undisturbed():
        randomness.restore(random)
        batch = collate(fetch(dataset, indices))
    return leaf_bytes(batch)


def trial_fetch(made: Fetch) -> dict[str, memoryview]:
    """``fetch_again`` on a copy, so that a dataset with a generator of its own is not disturbed."""
    try:
        dataset, collate = copy.deepcopy((made.loader.dataset, made.loader.collate_fn))
        return fetch_again(dataset, collate, made.indices, made.random or {})
    except Exception:  # whatever the user's dataset raises, storing the batches still works
        return {}
