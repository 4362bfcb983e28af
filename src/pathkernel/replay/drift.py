"""Tells rounding, which a replay may add, from a replay that has gone wrong."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.errors import ReplayError
from pathkernel.store.events import Forward

_MOST_DRIFT = 0.1
CAUSES = {
    "losses": "The model or the loss is not the recorded one, or it depends on something that is not in the batch: "
    "a global model, a counter, a generator of its own, or random numbers drawn under torch.compile. Or weights were "
    "edited between steps. Pass the same model and loss, and keep schedules in the batch or on the model.",
    "gradients": "A term was added outside the loss, or a gradient was edited by hand or by a hook. Put the term in "
    "the loss or in `regularizer=`, and clip with rec.clip_grad_norm_.",
    "weights": "Weights, gradients or the optimizer's state were edited outside optimizer.step(), or a term was added "
    "outside the loss. Leave them to the optimizer, and use a parametrization for constraints.",
    "buffers": "The model's buffers depend on something that is not in the batch. Pass the same model and loss.",
}


def environment(device: torch.device) -> dict[str, Any]:
    """What decides the rounding."""
    return {
        "device": device.type,
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "processor": torch.backends.cpu.get_cpu_capability(),
    }


def distance(one: Mapping[str, Tensor], other: Mapping[str, Tensor] | None = None) -> float:
    """The Euclidean distance over the keys of ``one``, where a missing tensor is zero."""

    def gap(key: str) -> Tensor:  # one at a time, since all at once would take four copies of a model
        values = one[key].detach().to_dense().double()
        return torch.linalg.vector_norm(values - other[key].to(values.device) if other and key in other else values)

    return math.hypot(*torch.stack([gap(key) for key in one]).tolist()) if one else 0.0


class Drift:
    """A replay starts from recorded weights, so its first difference must be small. Training then amplifies it."""

    def __init__(self, recorded: Mapping[str, Any], device: torch.device, eps: float) -> None:
        self.eps = eps
        self.worst = 0.0
        self._recorded, self._current = recorded, environment(device)
        self._reproducible = device.type == "cpu" and recorded == self._current
        self._largest: dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        """The replay stands on a checkpoint."""
        self._amplified = False

    def check_losses(self, step: int, event: Forward, replayed: Tensor) -> None:
        recorded = event.losses.flatten()
        if "losses" in self._largest and torch.equal(replayed, recorded.to(replayed.dtype)):
            return
        finite = recorded.isfinite()  # a step that GradScaler skipped, or a loss that the loop masked
        size = float(recorded[finite].double().norm())
        if event.ids is not None:
            self._largest.setdefault("losses", size)
        self.check("losses", step, float((replayed - recorded)[finite].double().norm()), size)

    def check_gradients(self, step: int, recorded: float, sizes: Tensor) -> None:
        """``sizes`` are the replayed gradients' norms, before an update."""
        self._largest.setdefault("gradients", recorded)
        self.check("gradients", step, abs(math.hypot(*sizes.tolist()) - recorded), recorded)
        self._amplified |= not self._reproducible

    def check(self, what: str, step: int, gap: float, size: float) -> None:
        """Raises unless ``gap`` is drift, relative to ``size``."""
        if gap == 0:
            return
        # Losses and gradients that have converged to nearly zero keep the rounding of their earlier size.
        size = max(size, 0.01 * self._largest.get(what, 0.0))
        error = gap / size if size else math.inf
        first = math.sqrt(self.eps) * (30 if "cuda" in (self._recorded["device"], self._current["device"]) else 1)
        if not error <= min(_MOST_DRIFT, first * (300 if self._amplified else 1)):
            raise ReplayError(
                f"Step {step} replays with {what} that differ from the recording by {error:.2g} of their size. "
                f"{CAUSES[what]}{self._other_environment()}"
            )
        self._amplified = True
        self.worst = max(self.worst, error)

    def _other_environment(self) -> str:
        changes = [f"{key} {was}" for key, was in self._recorded.items() if self._current.get(key) != was]
        if not changes:
            return ""
        return (
            f" It was also recorded with {', '.join(changes)}. Random masks differ between devices, and rounding can "
            "grow large between checkpoints: replay as it was recorded, or record with a larger `disk=`."
        )
