"""Evaluates a model for kernels and error bars, which need each output to be a function of its own example."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pathkernel.core import randomness
from pathkernel.core.batches import Batch, take
from pathkernel.core.calling import device_of
from pathkernel.core.errors import PathKernelError

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, F.rrelu}
_REPEATS = 8  # forward passes that must agree, where a model draws numbers that it may not use


class Evaluation:
    """Calls ``compute(model, batch)``, which gives a row for each example, and refuses what has no kernel.

    Dropout that eval mode leaves on is switched off. Outputs that are still random, or that depend on other examples
    of the batch, are refused. So are outputs that have no gradient, unless autograd is off.
    """

    def __init__(self, model: nn.Module, compute: Callable[[nn.Module, Batch], Tensor]) -> None:
        self._model, self._compute, self._device = model, compute, device_of(model)
        self._independent_rows = 0  # the largest batch whose examples were shown not to affect each other
        self._has_gradient = False

    def __call__(self, batch: Batch) -> Tensor:
        values = self._without_noise(batch)
        if not values.isfinite().all():
            raise PathKernelError("The model's output holds NaN or infinity. Look for missing values in the inputs.")
        if len(values) == 1 and not self._independent_rows:
            self._check_own_generator(batch, values.detach())
            self._independent_rows = 1
        elif len(values) > self._independent_rows:
            self._check_independent(batch, values.detach())
        if torch.is_grad_enabled() and not self._has_gradient:
            self._check_gradient(values)
        return values

    def _forward(self, batch: Batch) -> Tensor:
        # Autocast keeps a weight's cast while any block of it is open, even if that cast was made without a gradient.
        torch.clear_autocast_cache()
        return self._compute(self._model, batch)

    def _without_noise(self, batch: Batch) -> Tensor:
        before = randomness.capture(self._device)
        values = self._forward(batch)
        if not randomness.drawn_from(before, self._device):
            return values
        del values
        try:
            randomness.restore(before, self._device)
            with _WithoutDropout():
                values = self._forward(batch)
                if randomness.drawn_from(before, self._device):
                    self._check_repeatable(batch, values.detach(), _REPEATS)
        finally:
            randomness.restore(before, self._device)
        return values

    def _check_repeatable(self, batch: Batch, values: Tensor, repeats: int) -> None:
        for _ in range(repeats):
            with _Precision() as precision:
                again = self._forward(batch).detach()
            if _differ(again, values, precision.coarsest):
                raise PathKernelError(
                    "The model's output is random even in eval mode, so it has no kernel or error bars. Draw random "
                    "numbers only where `self.training` is true. Trace a TorchScript model in eval mode."
                )

    def _check_own_generator(self, batch: Batch, values: Tensor) -> None:
        """A model may draw from a generator that is not one of the global ones."""
        with _WithoutDropout(), randomness.undisturbed(self._device):
            self._check_repeatable(batch, values, 1)

    def _check_independent(self, batch: Batch, values: Tensor) -> None:
        """Half of the examples move, and take the place of the others. A batch of the same size rounds the same way."""
        count = len(values)
        rows = [count - 1 - row % ((count + 1) // 2) for row in range(count)]
        with _Precision() as precision:
            moved = self._without_noise(take(batch, rows, count)).detach()
        if _differ(moved, values[rows], precision.coarsest):
            self._check_own_generator(batch, values)
            raise PathKernelError(
                "The model's output for one example depends on the others in its batch, even in eval mode, so it has "
                "no kernel or error bars. Put the examples on the first axis (batch_first=True), and let BatchNorm "
                "keep running statistics."
            )
        if not values.eq(values[0]).all():  # copies of one example show nothing
            self._independent_rows = 2 * count

    def _check_gradient(self, values: Tensor) -> None:
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        if values.requires_grad and weights:
            try:
                gradients = torch.autograd.grad(values.sum(), weights, retain_graph=True, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise PathKernelError(
                    f"The model's gradients cannot be taken one by one: {error} Gradient checkpointing needs "
                    "use_reentrant=False."
                ) from error
            self._has_gradient = any(gradient is not None for gradient in gradients)
        if not self._has_gradient:
            raise PathKernelError(
                "The output has no gradient with respect to the model's trainable weights. Compute it from the model "
                "that it is given, without no_grad, inference_mode, argmax or .detach()."
            )


@contextmanager
def without_autocast() -> Iterator[None]:
    """The caller's autocast would round every product, and make a kernel depend on where it is called."""
    with ExitStack() as stack:
        for kind in "cpu", "cuda", "mps", "xpu":
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class _WithoutDropout(TorchFunctionMode):
    """For functional dropout that was not told of eval mode."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _DROPOUTS:
            kwargs["training"] = False
        elif function is torch.dropout:
            return args[0]
        elif function is F.scaled_dot_product_attention and len(args) > 4:
            args = *args[:4], 0.0, *args[5:]
        elif function is F.scaled_dot_product_attention:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)


class _Precision(TorchFunctionMode):
    """Finds the coarsest type that a model works in, which under autocast is not that of its weights or output."""

    coarsest = torch.float64

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.coarsest = max(self.coarsest, result.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        return result


def _differ(one: Tensor, other: Tensor, dtype: torch.dtype) -> bool:
    """By more than the rounding of ``dtype`` could explain."""
    if one.shape != other.shape:
        return True
    tolerance = torch.finfo(dtype).eps ** 0.5 * other.abs().max()
    return not (one - other).abs().max() <= tolerance
