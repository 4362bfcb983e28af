"""The model's outputs for its training examples, and what the loss makes of them."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathkernel.core.batches import Batch, channels_last, copy_batch, is_image, leaves, map_leaves
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import losses_of
from pathkernel.core.memory import bytes_in
from pathkernel.replay.queries import Queries, graph_bytes
from pathkernel.replay.replica import Replica
from pathkernel.store.first_views import FirstViews

PROBE = 0.5  # valid as a logit, a probability and a regression value
MOST_FEATURES = 256
MOST_JOINED = 8
CACHED = 2**23  # bytes


def is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def logits_in(returned: Any) -> Any:
    named = returned.get("logits") if isinstance(returned, dict) else getattr(returned, "logits", None)
    return next((leaf for leaf in leaves(returned if named is None else named) if is_real(leaf)), None)


def has_rows(value: Any, size: int) -> bool:
    return is_real(value) and value.ndim <= 2 and (value.shape[:1] == (size,) or value.numel() == size == 1)


class Outputs:
    """Outputs are what the loss returns beside the losses or, failing that, what the model returns."""

    def __init__(self, replica: Replica, views: FirstViews) -> None:
        self._replica, self._views = replica, views
        self._source = 0
        self._at_once, self._channels_last = passes_for(replica, next(iter(views))[0])

    def pulls(self) -> Tensor | None:
        """Minus the loss's derivative, (N, outputs), where all outputs are `PROBE`. None if there are no such outputs.

        This is where each label pulls the model, however the batch states it and whatever the model has learned.
        """
        self._go_to(0)
        try:
            return self._pulls()
        except (RuntimeError, ValueError):  # a loss that constant outputs break, say by a Cholesky, has no classes
            return None

    def _pulls(self) -> Tensor | None:
        found: list[Tensor] = []
        for losses, candidates, size in self._passes(constant=True):
            if not found and slope_of(losses, candidates[0], size) is None:
                self._source = 1
            slope = slope_of(losses, candidates[self._source], size)
            if slope is None or (found and slope.shape[1] != found[0].shape[1]):
                return None
            found.append(-slope)
        return self._by_id(found).nan_to_num()

    def at(self, step: int, *, features: bool = False) -> tuple[Tensor, Tensor | None]:
        """The outputs after ``step`` steps and, if asked for, unit vectors whose dot product is a learned kernel.

        That is the tangent kernel of the last linear layer, centred and normalised.
        """
        self._go_to(step)
        outputs, vectors, inputs = [], [], []
        with ExitStack() as hooks, torch.no_grad():
            for layer in self._replica.flat.modules:
                if features and isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])))
            for _, candidates, size in self._passes():
                outputs.append(candidates[self._source].reshape(size, -1).float().cpu())
                if features:
                    vectors.append(inputs[-1].float().cpu() if inputs and has_rows(inputs[-1], size) else outputs[-1])
                    vectors[-1] = self._narrowed(vectors[-1].reshape(size, -1))
                    inputs.clear()
        values = self._by_id(outputs).nan_to_num(torch.nan, torch.inf, -1e4)  # -inf masks a class
        if len(broken := (~values.isfinite()).any(1).nonzero()):
            raise PathKernelError(
                f"The output for example {self._views.recording.ids[int(broken[0])]!r} is NaN or infinite after step "
                f"{step}. Check that example for NaN."
            )
        if not features:
            return values, None
        joined = torch.cat(vectors)
        joined = self._by_id([joined[:, joined.any(0)]])  # dead units, often half of all, only slow the search
        return values, F.normalize(joined - joined.mean(0), dim=1)

    def _passes(self, *, constant: bool = False) -> Iterator[tuple[Any, list[Any], int]]:
        """For each batch: the losses, the two things that may be the outputs, and the size."""
        returned: list[Any] = []

        def note(_: nn.Module, __: Batch, result: Any) -> Any:
            returned[:] = [map_leaves(held_constant, result) if constant else result]
            return returned[0]

        with self._replica.model.register_forward_hook(note):
            for batch, size in self._views.merged(self._at_once):
                returned.clear()
                batch = copy_batch(channels_last(batch) if self._channels_last else batch)
                result = self._replica.loss(self._replica.model, batch)
                beside = result[1:] if isinstance(result, tuple | list) else ()
                yield losses_of(result), [logits_in(found[0]) if found else None for found in (beside, returned)], size

    def _go_to(self, step: int) -> None:
        self._replica.seek(step)
        self._replica.evaluate()

    def _by_id(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)[self._views.rows]

    def _narrowed(self, vectors: Tensor) -> Tensor:
        """Wide features are hashed into fewer, with random signs, which keeps dot products in expectation."""
        if vectors.shape[1] <= MOST_FEATURES:
            return vectors
        generator = torch.Generator().manual_seed(0)
        slots = torch.randint(2 * MOST_FEATURES, vectors.shape[1:], generator=generator)
        added, subtracted = vectors.new_zeros(len(vectors), 2 * MOST_FEATURES).index_add_(1, slots, vectors).chunk(2, 1)
        return added - subtracted


def passes_for(replica: Replica, batch: Batch) -> tuple[int, bool]:
    """How many such batches to join, since a small model's time goes into calls, and whether it takes channels-last."""
    try:
        queries = Queries.of(replica, batch, None)
    except PathKernelError:
        return 1, False
    # Examples may depend on each other, or not be on the first axis. A batch of one cannot show that.
    if queries.rows is not None or queries.count == 1:
        return 1, False
    tensors = [leaf for leaf in leaves(queries.batch) if isinstance(leaf, Tensor)]
    size = graph_bytes(replica, queries)[1] + bytes_in([*tensors, *replica.flat.tensors])
    return min(max(CACHED // size, 1), MOST_JOINED), any(is_image(leaf) and leaf.stride(1) == 1 for leaf in tensors)


def held_constant(value: Any) -> Any:
    # Adding to a leaf lets the loss write to the result in place.
    return torch.zeros_like(value).requires_grad_() + PROBE if is_real(value) else value


def slope_of(losses: Tensor, outputs: Any, size: int) -> Tensor | None:
    if not (has_rows(outputs, size) and outputs.requires_grad and losses.requires_grad):
        return None
    (slope,) = torch.autograd.grad(losses.sum(), outputs, allow_unused=True, retain_graph=True)
    return None if slope is None else slope.reshape(size, -1).float().cpu()


def classes_in(pulls: Tensor, stated: list[Any], *, probabilities: bool) -> Tensor | None:
    """Each example's class, or -1 where its loss is ignored. None unless the outputs are class scores."""
    idle = (pulls == 0).all(1)
    if pulls.shape[1] == 1:
        # A loss that pulls every example equally hard at `PROBE` is absolute error, or squared error on 0 and 1.
        uneven = len(pulls[~idle].abs().unique()) > 1
        values = {label for label, skip in zip(stated, idle.tolist(), strict=True) if not skip}
        two = len(pulls[~idle].unique() if values == {None} else values) == 2
        scored, classes = two and (uneven or probabilities), (pulls[:, 0] > 0).long()
    else:  # one class is pulled up or, with soft labels, the pulls cancel
        cancel = pulls.sum(1).abs() <= 1e-3 * pulls.abs().sum(1)
        scored, classes = bool((((pulls > 0).sum(1) == 1) | cancel).all()), pulls.argmax(1)
    return classes.masked_fill(idle, -1) if scored and len(classes[~idle].unique()) > 1 else None


def are_probabilities(outputs: Tensor) -> bool:
    normalised = outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < 1e-2).all())
    return normalised and bool(((outputs >= 0) & (outputs <= 1)).all())


def as_logits(outputs: Tensor, *, probabilities: bool) -> Tensor:
    """One column for each class, also where the model has one output for two."""
    if outputs.shape[1] == 1:
        outputs = torch.cat([1 - outputs if probabilities else torch.zeros_like(outputs), outputs], 1)
    return outputs.clamp_min(1e-12).log() if probabilities else outputs
