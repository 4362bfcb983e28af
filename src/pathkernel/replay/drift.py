"""Tells rounding, which a replay may add, from a replay that has gone wrong."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pathkernel.core.errors import ReplayError
from pathkernel.store.events import Forward
from pathkernel.store.manifest import Manifest

_MOST_DRIFT = 0.1
_JUMP = 100  # rounding grows by far less than this in one step
_RESTORED = {"threads"}  # a replay sets these itself
CAUSES = {
    "losses": "The model or the loss is not the recorded one, or it depends on something that is not in the batch: "
    "a global model, a counter, a generator of its own, or random numbers drawn under torch.compile. Pass the same "
    "model and loss, and keep schedules in the batch or on the model.",
    "gradients": "A term was added outside the loss, or a gradient was edited by hand or by a hook. Put the term in "
    "the loss or in `regularizer=`, and clip by norm.",
    "weights": "Gradients or the optimizer's state were edited outside optimizer.step(), a term was added outside the "
    "loss, or the optimizer keeps something outside its `state` and `param_groups`.",
    "buffers": "The model's buffers depend on something that is not in the batch. Pass the same model and loss.",
}


def environment(device: torch.device) -> dict[str, Any]:
    """What decides the rounding, beside torch's switches."""
    return {
        "device": device.type,
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "processor": torch.backends.cpu.get_cpu_capability(),
    }


def distance(one: Mapping[str, Tensor], other: Mapping[str, Tensor] | None = None) -> float:
    """The Euclidean distance over the keys of ``one``, where a missing tensor is zero."""
    gaps = []
    for key, tensor in one.items():  # one at a time, since all at once would take four copies of a model
        values = tensor.detach().to_dense()
        wide = torch.float64 if values.is_cpu else torch.promote_types(values.dtype, torch.float32)  # MPS has no other
        values = values.to(wide)
        if other is not None and key in other:
            values = values - other[key].detach().to_dense().to(values.device)
        gaps.append(torch.linalg.vector_norm(values))
    return math.hypot(*torch.stack(gaps).tolist()) if gaps else 0.0


class Drift:
    """A replay starts from recorded weights, so its first difference must be small. Training then amplifies it."""

    def __init__(self, manifest: Manifest, device: torch.device, eps: float) -> None:
        self.eps = eps
        self.worst = 0.0
        self.noise = manifest.noise
        self._devices = {manifest.environment["device"], device.type}
        now = environment(device)
        self._changes = {
            key: was for key, was in manifest.environment.items() if key not in _RESTORED and now.get(key) != was
        }
        self._largest: dict[str, float] = {}
        self.restart()

    @property
    def is_exact(self) -> bool:
        """Whether a replay should give the recorded bits."""
        return self._devices == {"cpu"} and not self._changes and not self.noise

    def restart(self) -> None:
        """The replay stands on a checkpoint."""
        self._amplified = False

    def resume(self) -> None:
        """The replay stands on a state that it had reached itself."""
        self._amplified = not self.is_exact or self.worst > 0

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
        self._amplified |= not self.is_exact

    def check(self, what: str, step: int, gap: float, size: float) -> None:
        """Raises unless ``gap`` is drift, relative to ``size``."""
        if gap == 0:
            return
        # Losses and gradients that have converged to nearly zero keep the rounding of their earlier size.
        size = max(size, 0.01 * self._largest.get(what, 0.0))
        error = gap / size if size else math.inf
        if not error <= self._allowance():
            raise ReplayError(
                f"Step {step} replays with {what} that differ from the recording by {error:.2g} of their size. "
                f"{CAUSES[what]}{self._other_environment()}"
            )
        self._amplified = True
        self.worst = max(self.worst, error)

    def _allowance(self) -> float:
        rounding = math.sqrt(self.eps) * (1 if self._devices == {"cpu"} else 30)
        if not self._amplified:
            return max(min(_MOST_DRIFT, rounding), 10 * self.noise)
        if self.noise or self._devices != {"cpu"}:  # it was accepted so, and answers with its drift stated
            return math.inf
        grown = min(_MOST_DRIFT, 300 * rounding)
        return grown if self.is_exact else max(grown, _JUMP * self.worst)

    def _other_environment(self) -> str:
        if not self._changes:
            return ""
        changes = ", ".join(f"{key} {was}" for key, was in self._changes.items())
        return f" It was also recorded with {changes}, and random masks differ between devices."
