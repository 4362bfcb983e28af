"""The path kernel: the tangent kernel under the optimizer's metric, summed along training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch
from pathkernel.core.calling import call_on_any
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss, log_likelihood
from pathkernel.core.memory import bytes_in
from pathkernel.core.models import copy_model
from pathkernel.kernels.base import Kernel
from pathkernel.kernels.metrics import StepMetrics
from pathkernel.kernels.tangent import Output, TangentKernel, check_output
from pathkernel.replay.replica import Replica
from pathkernel.store.events import Update
from pathkernel.store.recording import Recording

STEPS = 10


class PathKernel(Kernel):
    """``k(x, x') = Σ_t ∇f(x; θ_t) · M_t ∇f(x'; θ_t)``, where ``M_t`` is step t's movement per unit of gradient.

    The run is cut into ``steps`` equal stretches, and the middle step of each stands for all of its steps.
    """

    def __init__(self, replica: Replica, output: Output | None, steps: int, memory: int) -> None:
        super().__init__(memory=memory)
        recording = replica.recording
        if not (recording.ids and recording.trained):
            raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
        self.stretches = list(pairwise(evenly_spaced(recording.steps, steps)))
        self.stops = dict(sorted(stop for stretch in self.stretches for stop in _stops(recording, range(*stretch))))
        if output is None:
            trained_on_tensors = isinstance(recording.example(recording.ids[0]), Tensor)
            output = log_likelihood(replica.loss) if trained_on_tensors else partial(_default_output, replica.loss)
        check_output(output)
        self._output = output
        # The steps' weights and metrics are kept where they fit. Otherwise each call replays the run.
        kept = 2 * len(self.stops) * bytes_in(replica.trained.values())
        fits = kept <= self.memory // 2
        self._working_memory = self.memory - kept if fits else self.memory
        self._terms: list[TangentKernel] | Replica = list(self._replay(replica)) if fits else replica

    def __repr__(self) -> str:
        return f"path_kernel({len(self.stops)} of {self.stretches[-1][1]} steps)"

    def terms(self) -> Iterator[TangentKernel]:
        """The kernels whose sum this is."""
        return iter(self._terms) if isinstance(self._terms, list) else self._replay(self._terms)

    def _gram(self, a: Batch, b: Batch | None) -> Tensor:
        total = None
        for term in self.terms():
            total = term.blocks(a, b).gram(a, b, total)
        assert total is not None
        return total

    def _diagonal(self, a: Batch) -> Tensor:
        return torch.stack([term.diagonal(a) for term in self.terms()]).sum(0)

    def _replay(self, replica: Replica) -> Iterator[TangentKernel]:
        previous = None
        for model, weight in zip(models_at(replica, list(self.stops)), self.stops.values(), strict=True):
            with replica.working():
                replica.play(found := StepMetrics(replica, weight))
            term = TangentKernel(model, found.metrics, self._output, self._working_memory)
            if previous is not None:
                term.reuse_routes(previous)
            yield (previous := term)


def _stops(recording: Recording, stretch: range) -> list[tuple[int, int]]:
    """The middle step, and how many it stands for. Optimizers that take turns each get their own."""
    turns: dict[frozenset[int], list[int]] = defaultdict(list)
    for step in stretch:
        events = recording.step(step) if len(recording.optimizer_names) > 1 else []
        turns[frozenset(event.optimizer for event in events if isinstance(event, Update))].append(step)
    return [(steps[(len(steps) - 1) // 2], len(steps)) for steps in turns.values()]


def evenly_spaced(last: int, stretches: int) -> list[int]:
    """The bounds of at most that many stretches of steps.

    >>> evenly_spaced(10, 4), evenly_spaced(2, 4)
    ([0, 2, 5, 7, 10], [0, 1, 2])
    """
    if not isinstance(stretches, Integral) or stretches < 1:
        raise PathKernelError(f"steps is {stretches!r}. Give how many of the run's steps to use: 1 or more.")
    count = max(1, min(int(stretches), last))
    return [last * number // count for number in range(count + 1)]


def models_at(replica: Replica, steps: Sequence[int]) -> Iterator[nn.Module]:
    """Copies of the model after each of ``steps``, which rise. The replica stands at that step when each is given."""
    trained = set(replica.recording.trained)
    frozen = [parameter for name, parameter in replica.flat.parameters.items() if name not in trained]
    for step in steps:
        with replica.working():
            if step == steps[0] or any(replica.position < saved <= step for saved in replica.recording.checkpoints):
                replica.seek(step)
            replica.advance(step)
            replica.evaluate()
            model = copy_model(replica.model, share=frozen)
        yield model


def _default_output(loss: Loss, model: nn.Module, batch: Batch) -> Tensor:
    """A lone tensor, such as scikit-learn passes, has no label to take the likelihood of."""
    return call_on_any(model, batch) if isinstance(batch, Tensor) else log_likelihood(loss)(model, batch)
