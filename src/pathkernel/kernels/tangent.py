"""The tangent kernel: the dot product of two examples' parameter gradients."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pathkernel.core.asking import gains_from_channels_last
from pathkernel.core.batches import Batch, batch_size, channels_last, leaves, take
from pathkernel.core.calling import adopt, call_on_any, snapshot
from pathkernel.core.errors import PathKernelError
from pathkernel.core.evaluation import Evaluation
from pathkernel.core.memory import SHARED_CACHE, Size, saved_bytes
from pathkernel.gradients import ExampleGradients, Metric, working_dtype
from pathkernel.kernels.base import Kernel
from pathkernel.kernels.blocks import Blocks, fit
from pathkernel.kernels.products import Jacobians, for_many_products

Output = Literal["trace", "full"] | int | Callable[[Any, Batch], Tensor]

_ROWS = 512  # enough for matrix products at full speed
_FEWEST_ROWS = 64  # with fewer, they lose more than the cache gains
_ROWS_WITHOUT_RULES = 16  # the general route costs a backward pass over the whole block for each example


class _Cost(NamedTuple):
    per_example: int  # bytes
    per_pair: int
    most_rows: int  # that are worth taking in one block
    outputs: int  # rows of the result for each example


def tangent_kernel(model: nn.Module, *, output: Output = "trace", memory: Size | None = None) -> Kernel:
    """``k(x, x') = ∇f(x) · ∇f(x')`` over the trainable parameters of ``model`` as it is now, in eval mode.

    Args:
        model: Any module. It is copied, and called as ``model(batch)``, as ``model(*batch)`` for a tuple or as
            ``model(**batch)`` for a mapping. Dropout is off.
        output: What f is, where the model has C outputs for an example. ``"trace"`` sums the C outputs' kernels.
            ``"full"`` keeps all pairs of outputs, with output c of example i in row ``i C + c``. An integer takes
            that output alone. A function ``output(model, batch)`` gives one number for each example.
        memory: The bytes to work in, such as ``"2GB"``, apart from the result. It does not change the result.

    Returns:
        A `Kernel`. ``k(a, b)`` is ``(N, M)`` in the model's precision, or ``(N C, M C)`` for ``"full"``.

    Raises:
        PathKernelError: If the model has no trainable parameter, or ``output`` is none of those.

    Examples:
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
        self._values = Evaluation(model, partial(_chosen_outputs, self._output))
        self._gradients = ExampleGradients({name: value for name, value in model.named_parameters() if name in metrics})
        self._costs: dict[Hashable, _Cost] = {}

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
        rearrange = all(map(self._gains_from_channels_last, samples))
        if rearrange:  # so that the graph which is probed on the samples is that of the blocks
            samples = list(map(channels_last, samples))
        costs = list(map(self._cost, samples))
        rows, held = fit(
            self.memory,
            per_example=max(cost.per_example for cost in costs),
            per_pair=max(cost.per_pair for cost in costs),
            most=min(cost.most_rows for cost in costs),
        )

        def embed(batch: Batch) -> Jacobians:
            return self.jacobians(channels_last(batch) if rearrange else batch)

        return Blocks(embed, Jacobians.gram, rows, held, costs[0].outputs)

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

    def _gains_from_channels_last(self, sample: Batch) -> bool:
        parameters = list(self._gradients.parameters.values())
        return self._like.is_cpu and gains_from_channels_last(self._values, sample, parameters)

    def _cost(self, sample: Batch) -> _Cost:
        form = tuple(leaf.shape[1:] for leaf in leaves(sample) if isinstance(leaf, Tensor))
        if form not in self._costs:
            self._costs[form] = self._measure(sample)
        return self._costs[form]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _measure(self, sample: Batch) -> _Cost:
        self._values(sample)  # the first call makes checks, whose passes must not be counted
        values, saved = saved_bytes(partial(self._values, sample), self._model.parameters())
        found = self._differentiate(values)
        if self._gradients.layerwise(values, torch.ones_like(values)).rest:
            most, saved = _ROWS_WITHOUT_RULES, saved * _ROWS_WITHOUT_RULES
        else:
            cached = SHARED_CACHE * found.size // (saved + 1)
            most = min(_ROWS, max(_FEWEST_ROWS, cached - cached % 8))
        formed, paired = (count * found.zero.element_size() for count in found.numbers_at_work())
        per_example = (found.bytes_held() + 2 * saved) // found.size + formed + 1
        return _Cost(per_example, paired, most, found.rows // found.size)


def _chosen_outputs(output: Output, model: nn.Module, batch: Batch) -> Tensor:
    """The outputs that count, ``(B, C)``."""
    size = batch_size(batch)
    values = output(model, adopt(model, batch)) if callable(output) else call_on_any(model, batch)
    if not isinstance(values, Tensor) or (values.shape[:1] != (size,) and size != 1):  # squeeze() drops a lone row
        raise PathKernelError(
            f"The output for {size} examples is {getattr(values, 'shape', type(values).__name__)}. "
            "Give output=lambda model, batch: ..., which returns one number for each example."
        )
    values = values.reshape(size or 1, -1)
    if not isinstance(output, int):
        return values
    if not -values.shape[1] <= output < values.shape[1]:
        raise PathKernelError(f"output is {output}, but the model has {values.shape[1]}. Count from 0.")
    return values[:, output, None]
