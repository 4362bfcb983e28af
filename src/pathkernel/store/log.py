"""Reads the steps that one process recorded."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from pathkernel.core.batches import Batch
from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.models import Mode
from pathkernel.store.codec import as_tuples, decode
from pathkernel.store.events import KINDS, Event, Forward, Mixture, Step
from pathkernel.store.folder import Folder, from_json
from pathkernel.store.manifest import Manifest
from pathkernel.store.pool import PoolReader, fetch_again


class Log:
    def __init__(self, folder: Folder, manifest: Manifest, device: torch.device, data: Any) -> None:
        self._folder, self._manifest, self._device, self._data = folder, manifest, device, data
        self._table = as_tuples(manifest.table)
        self._starts = [0, *accumulate(entry["steps"] for entry in manifest.logs)]
        self._pool = PoolReader(folder, manifest.examples)
        self._file = lru_cache(4)(self._read_log)

    def release(self) -> None:
        self._pool.release()

    def firsts(self) -> Iterator[list[Any]]:
        """The forward passes that brought new examples: the step, the pass's number, and the examples."""
        for entry, end in zip(self._manifest.logs, self._starts[1:], strict=True):
            found = from_json(self._folder.read(entry)["firsts"])
            yield from (first for first in found if first[0] < end)  # a log may have been cut short

    def step(self, index: int, *kinds: type) -> Step:
        """With ``kinds``, just the events of those."""
        number = bisect_right(self._starts, index) - 1
        steps, inline = self._file(number)
        events = steps[index - self._starts[number]]
        return [self._decode(event, inline) for event in events if not kinds or KINDS[event[0]] in kinds]

    def forwards(self, index: int) -> list[Forward]:
        return [event for event in self.step(index, Forward) if isinstance(event, Forward)]

    def _read_log(self, number: int) -> tuple[list[Any], np.ndarray]:
        tensors = self._folder.read(self._manifest.logs[number])
        return from_json(tensors["steps"]), tensors["bytes"].numpy()

    def _decode(self, encoded: list[Any], inline: np.ndarray) -> Event:
        def fetch(where: int, size: int) -> bytearray:
            return bytearray(inline[where : where + size].data)

        kind, own, shared = encoded
        shared = {key: self._table[number] for key, number in shared.items()}
        if kind != "Forward":
            return KINDS[kind](**{key: decode(value, fetch) for key, value in own.items()}, **shared)
        return Forward(
            ids=own["ids"],
            batch=partial(self._batch, own, "batch", fetch),
            mode=Mode(*shared["mode"]),
            random=decode(own["random"], fetch),
            losses=decode(own["losses"], fetch),
            attributes=decode(own["attributes"], fetch),
            mixture=Mixture(*own["mixture"]) if "mixture" in own else None,
            unmixed=partial(self._batch, own, "unmixed", fetch) if "unmixed" in own else None,
        )

    def _batch(self, own: dict[str, Any], key: str, inline: Callable[[int, int], bytearray]) -> Batch:
        remade = cache(lambda: self._fetch_again(*decode(own["fetched"], inline)))

        def fetch(where: Any, size: int) -> bytearray:
            if isinstance(where, int):
                return inline(where, size)
            if isinstance(where, list):
                start, rows = where
                offsets = np.frombuffer(inline(start, 8 * rows), np.int64)
                return self._pool.read(offsets.tolist(), size // rows)
            if where not in remade():
                raise ReplayError(
                    "`data` does not give the batches that were trained on. Pass the training loader, with the same "
                    "dataset, transforms and collate function."
                )
            return bytearray(remade()[where])

        return decode(own[key], fetch, self._place)

    def _place(self, was_on_cpu: bool) -> torch.device:
        """A tensor that a loop on an accelerator left on the CPU must stay there."""
        if was_on_cpu and self._manifest.environment["device"] != "cpu":
            return torch.device("cpu")
        return self._device

    def _fetch_again(self, indices: list[Any], random: dict[str, Any]) -> dict[str, memoryview]:
        if self._data is None:
            raise PathKernelError(
                "This run's augmented views outgrew the disk budget, so they are made again from the data. "
                "Pass the training loader: pk.load(..., data=loader)."
            )
        if isinstance(self._data, DataLoader):
            return fetch_again(self._data.dataset, self._data.collate_fn, indices, random)
        return fetch_again(self._data, default_collate, indices, random)
