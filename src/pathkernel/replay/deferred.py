"""Numbers that the host needs from the device. Each fetch waits for the device, so they are fetched together."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_WAITING = 512


class DeferredReads:
    """Inside ``with reads:``, values wait for the end of the outermost block."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[Tensor], None]]] = []
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        """Also after an error, since a failed check among the readings is its likely cause."""
        self._depth -= 1
        if not self._depth or len(self._waiting) > _MOST_WAITING:
            self.fetch()

    def later(self, values: Tensor, use: Callable[[Tensor], None]) -> None:
        """``use`` will get the 1-d ``values`` on the CPU, maybe in a wider dtype. Calls keep their order."""
        self._waiting.append((values, use))

    def fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            found = torch.cat([values for values, _ in waiting]).cpu().split([len(values) for values, _ in waiting])
            for values, (_, use) in zip(found, waiting, strict=True):
                use(values)
