"""The tangent kernel: the dot product of two examples' parameter gradients."""

import copy
from collections.abc import Callable, Hashable, Mapping
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch, batch_size, channels_last, leaves, take
from pathkernel.core.calling import adopt, call_on_any, snapshot
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import Size, bytes_in
from pathkernel.gradients import ExampleGradients, Metric, working_dtype
from pathkernel.kernels.base import Kernel
from pathkernel.kernels.blocks import Blocks, fit
from pathkernel.kernels.products import Jacobians, for_many_products
from pathkernel.replay.queries import gains_from_channels_last

Output = Literal["trace", "full"] | int | Callable[[Any, Batch], Tensor]

_ROWS = 512  # enough for matrix products at full speed
_ROWS_WITHOUT_RULES = 16  # the general route costs a backward pass over the whole block for each example
_CACHED = 2**25  # bytes of activations in a block; beyond the cache, a backward pass slows down


def tangent_kernel(model: nn.Module, *, output: Output = "trace", memory: Size | None = None) -> Kernel:
    """``k(x, x') = ∇f(x) · ∇f(x')`` over the trainable parameters of ``model`` as it is now, in eval mode.

    The model is called as ``model(batch)``, ``model(*batch)`` for a tuple or ``model(**batch)`` for a mapping. With C
    outputs for an example, ``output`` chooses:

    - ``"trace"``: the sum of the C outputs' kernels, ``(N, M)``;
    - ``"full"``: all pairs of outputs, ``(N C, M C)``, with output c of example i in row ``i C + c``;
    - an integer: that output alone;
    - a function ``output(model, batch)`` that gives one number for each example.

    >>> tangent_kernel(nn.Linear(2, 1, bias=False))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([[ 5., 11.],
            [11., 25.]])
    """
    model = snapshot(model)
    metrics = {name: 1.0 for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not metrics:
        raise PathKernelError("The model has no trainable parameter. Call requires_grad_() on those that should count.")
    return TangentKernel(model, metrics, output, memory)


def check_output(output: Output) -> None:
    if not (callable(output) or isinstance(output, Integral) or output in ("trace", "full")):
        raise PathKernelError(f"output is {output!r}. Give 'trace', 'full', an index or a function of (model, batch).")


class TangentKernel(Kernel):
    """``∇f(x) · M ∇f(x')`` for a diagonal M, whose entries ``metrics`` holds for each parameter that counts."""

    def __init__(self, model: nn.Module, metrics: Mapping[str, Metric], output: Output, memory: Size | None) -> None:
        check_output(output)
        self._like = next(model.parameters()).detach().new_zeros(())
        super().__init__(memory=memory, device=self._like.device)
        self._model, self._metrics = model, metrics
        self._output = int(output) if isinstance(output, Integral) else output
        self._gradients = ExampleGradients({name: value for name, value in model.named_parameters() if name in metrics})
        self._costs: dict[Hashable, tuple[int, int, int, int]] = {}

    def reuse_routes(self, other: "TangentKernel") -> None:
        """Skips probing the model again, where ``other`` has the same one at another step."""
        parameters, self._gradients = self._gradients.parameters, copy.copy(other._gradients)
        self._gradients.parameters = parameters

    def __repr__(self) -> str:
        return f"tangent_kernel({type(self._model).__name__})"

    def _gram(self, a: Batch, b: Batch | None) -> Tensor:
        return self.blocks(a, b).gram(a, b)

    def _diagonal(self, a: Batch) -> Tensor:
        blocks = self.blocks(a)
        return torch.cat([blocks.embed(part).squared_norms.cpu() for part in blocks.batches(a)])

    def blocks(self, *batches: Batch | None) -> Blocks[Jacobians]:
        """Blocks that suit all of ``batches``."""
        samples = [take(batch, slice(3)) for batch in batches if batch is not None]
        per_example, per_pair, most, outputs = zip(*map(self._cost, samples), strict=True)
        rows, held = fit(self.memory, per_example=max(per_example), per_pair=max(per_pair), most=min(most))
        arrange = channels_last if all(map(self._gains_from_channels_last, samples)) else lambda batch: batch
        return Blocks(lambda batch: self.jacobians(arrange(batch)), Jacobians.gram, rows, held, outputs[0])

    def jacobians(self, batch: Batch) -> Jacobians:
        with torch.inference_mode(False), torch.enable_grad():
            return self._differentiate(self._values(batch))

    def _differentiate(self, values: Tensor) -> Jacobians:
        gradients: dict[str, list[Any]] = {}
        for column in range(values.shape[1]):
            weights = torch.zeros_like(values)
            weights[:, column] = 1
            for name, gradient in self._gradients(values, weights).items():
                gradients.setdefault(name, []).append(for_many_products(gradient, self._metrics[name]))
        zero = self._like.to(working_dtype(self._like.dtype))
        return Jacobians(gradients, self._metrics, len(values), values.shape[1], self._output == "full", zero)

    def _values(self, batch: Batch) -> Tensor:
        """The outputs that count, ``(B, C)``."""
        model, size = self._model, batch_size(batch)
        values = self._output(model, adopt(model, batch)) if callable(self._output) else call_on_any(model, batch)
        if not isinstance(values, Tensor) or (values.shape[:1] != (size,) and size != 1):  # squeeze() drops a lone row
            raise PathKernelError(
                f"The output for {size} examples is {getattr(values, 'shape', type(values).__name__)}. "
                "Give output=lambda model, batch: ..., which returns one number for each example."
            )
        values = values.reshape(size or 1, -1)
        if not values.isfinite().all():
            raise PathKernelError("The model's output holds NaN or infinity. Check the examples and the weights.")
        if not isinstance(self._output, int):
            return values
        if not -values.shape[1] <= self._output < values.shape[1]:
            raise PathKernelError(f"output is {self._output}, but the model has {values.shape[1]}. Count from 0.")
        return values[:, self._output, None]

    def _gains_from_channels_last(self, sample: Batch) -> bool:
        parameters = list(self._gradients.parameters.values())
        return self._like.is_cpu and gains_from_channels_last(self._values, sample, parameters)

    def _cost(self, sample: Batch) -> tuple[int, int, int, int]:
        """Bytes for each example and each pair, the most rows worth a block, and the result's rows for an example."""
        key = tuple(leaf.shape[1:] for leaf in leaves(sample) if isinstance(leaf, Tensor))
        if key not in self._costs:
            with torch.inference_mode(False), torch.enable_grad():
                values, saved = self._values_and_saved_bytes(sample)
                found = self._differentiate(values)
                general = self._gradients.layerwise(values, torch.ones_like(values)).rest
            formed, paired = (count * found.zero.element_size() for count in found.numbers_at_work())
            each = (found.bytes_held() + 2 * saved * (_ROWS_WITHOUT_RULES if general else 1)) // found.size + formed
            cached = _CACHED * found.size // (saved + 1)
            most = _ROWS_WITHOUT_RULES if general else min(_ROWS, max(64, cached - cached % 8))
            self._costs[key] = each + 1, paired, most, found.rows // found.size
        return self._costs[key]

    def _values_and_saved_bytes(self, sample: Batch) -> tuple[Tensor, int]:
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.data_ptr()] = tensor
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            values = self._values(sample)
        weights = {parameter.data_ptr() for parameter in self._model.parameters()}
        return values, bytes_in(tensor for address, tensor in saved.items() if address not in weights)
