"""Where a result's training examples come from: a recording, an index's data, or a user's own dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.batches import Batch, one_example, to_device
from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id


class ExampleSource(ABC):
    """Training examples by id. Column j of every result belongs to ``ids[j]``.

    A source can be pickled, and holds no model.
    """

    @property
    @abstractmethod
    def ids(self) -> list[Id]:
        """All ids, sorted."""

    @abstractmethod
    def example(self, id_: Id) -> Batch:
        """One example, as a batch of one in the form that the loss takes."""

    @abstractmethod
    def batches(self) -> Iterator[tuple[list[Id], Batch]]:
        """Each example once, in the order that is quickest to read: a batch, after the ids of its rows."""

    @property
    def dataset_size(self) -> int | None:
        """The length of the dataset in which the ids are positions. None where that is unknown, or they are not."""
        return None

    def singly(self) -> Iterator[tuple[Id, Batch]]:
        """Each id with its example, in the order of ``batches``."""
        for ids, batch in self.batches():
            for row, id_ in enumerate(ids):
                yield id_, one_example(batch, row, len(ids))

    def columns(self, ids: Iterable[Id], device: torch.device | None = None) -> Tensor:
        """The positions of ``ids`` in ``self.ids``."""
        try:
            positions = np.fromiter(map(self._columns.__getitem__, ids), np.int64)
        except KeyError as error:
            raise PathKernelError(f"No example with id {error} was trained on. Choose from run.ids.") from None
        columns = torch.from_numpy(positions)
        return columns if device is None else to_device(columns, device)

    @cached_property
    def _columns(self) -> dict[Id, int]:
        return {id_: column for column, id_ in enumerate(self.ids)}
