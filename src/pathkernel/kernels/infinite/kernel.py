"""Runs a traced graph on pairs of examples."""

import math
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Literal

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch
from pathkernel.core.calling import snapshot
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import CORE_CACHE, Size, bytes_in
from pathkernel.core.torch_private import is_torchscript
from pathkernel.kernels.base import Kernel
from pathkernel.kernels.blocks import Blocks, fit
from pathkernel.kernels.infinite.layers import Input, Layer, Moments, State, same_position
from pathkernel.kernels.infinite.rules import Prior
from pathkernel.kernels.infinite.trace import place_of, refusal, trace

Summaries = dict[Layer, Tensor]

_CACHED = CORE_CACHE // 32  # numbers in a state, of which four stay in the cache
_TEMPORARIES = 12  # states alive inside one layer

# Tracing needs the shape of an example, so it waits for the first call. These are known to fail without it.
_NO_LIMIT = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.Embedding,
    nn.EmbeddingBag,
)


def nngp(
    model: nn.Module, *, weight_std: float | None = None, bias_std: float | None = None, memory: Size | None = None
) -> Kernel:
    """The covariance ``E[f(x) f(x')]`` of one output over random weights, as the hidden layers grow without bound.

    See Lee and others, "Deep Neural Networks as Gaussian Processes" (2018).

    Args:
        model: A module of Linear, Conv, average pooling, LayerNorm, sums and elementwise functions. Only its
            architecture is read, in eval mode.
        weight_std: Weights are ``N(0, weight_std² / fan_in)``. By default, the scale of torch's initialisation.
        bias_std: Biases are ``N(0, bias_std²)``. By default, the scale of torch's initialisation.
        memory: The bytes to work in, such as ``"2GB"``, apart from the result.

    Returns:
        A `Kernel`. ``k(a, b)`` is ``(N, M)``, in float64 on the CPU.

    Raises:
        PathKernelError: If a layer has no such limit. Some show only at the kernel's first call.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
        >>> nngp(model, weight_std=2**0.5, bias_std=0)(torch.eye(2))
        tensor([[1.0000, 0.3183],
                [0.3183, 1.0000]], dtype=torch.float64)
    """
    return InfiniteKernel(model, Prior(weight_std, bias_std, None), memory)


def ntk(
    model: nn.Module,
    *,
    weight_std: float | None = None,
    bias_std: float | None = None,
    parameterization: Literal["standard", "ntk"] = "standard",
    memory: Size | None = None,
) -> Kernel:
    """The tangent kernel ``∇f(x) · ∇f(x')`` of one output at random weights, as the hidden layers grow without bound.

    See Jacot, Gabriel and Hongler, "Neural Tangent Kernel" (2018).

    Args:
        model: A module of Linear, Conv, average pooling, LayerNorm, sums and elementwise functions. Only its
            architecture is read, in eval mode. Frozen parameters add nothing.
        weight_std: Weights are ``N(0, weight_std² / fan_in)``. By default, the scale of torch's initialisation.
        bias_std: Biases are ``N(0, bias_std²)``. By default, the scale of torch's initialisation.
        parameterization: ``"standard"`` differentiates by the weights as torch stores them, so it is what
            `tangent_kernel` of the module approaches, and grows with the module's widths. ``"ntk"`` differentiates by
            weights of unit variance, and widths play no part.
        memory: The bytes to work in, such as ``"2GB"``, apart from the result.

    Returns:
        A `Kernel`. ``k(a, b)`` is ``(N, M)``, in float64 on the CPU.

    Raises:
        PathKernelError: If a layer has no such limit. Some show only at the kernel's first call.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
        >>> ntk(model, weight_std=2**0.5, bias_std=0, parameterization="ntk")(torch.eye(2))
        tensor([[2.0000, 0.3183],
                [0.3183, 2.0000]], dtype=torch.float64)
    """
    if parameterization not in ("standard", "ntk"):
        raise PathKernelError(f"parameterization is {parameterization!r}. Give 'standard' or 'ntk'.")
    return InfiniteKernel(model, Prior(weight_std, bias_std, parameterization), memory)


class InfiniteKernel(Kernel):
    def __init__(self, model: nn.Module, prior: Prior, memory: Size | None) -> None:
        super().__init__(memory=memory)
        for name, scale in (("weight_std", prior.weight_std), ("bias_std", prior.bias_std)):
            if scale is not None and not 0 <= scale < math.inf:
                raise PathKernelError(f"{name} is {scale}. Give a finite number that is not negative.")
        model = snapshot(model).cpu()
        for name, module in model.named_modules():
            if is_torchscript(module):
                raise refusal(place_of(name, module), "TorchScript hides its layers. Give the module it was made from")
            if isinstance(module, _NO_LIMIT):
                raise refusal(place_of(name, module), "replace it with Linear, Conv, average pooling or LayerNorm")
        if not list(model.parameters()):
            raise refusal(type(model).__name__, "it has no Linear or Conv layer")
        self._model, self._prior = model, prior
        self._graphs: dict[torch.Size, _Graph] = {}

    def __repr__(self) -> str:
        return f"{'ntk' if self._prior.parameterization else 'nngp'}({type(self._model).__name__})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_graphs": {}}  # they hold torch's built-in functions, and are quickly traced again

    def _gram(self, a: Batch, b: Batch | None) -> Tensor:
        a, b = _examples(a), None if b is None else _examples(b)
        if b is not None and a.shape[1:] != b.shape[1:]:
            raise PathKernelError(f"The batches have shapes {tuple(a.shape)} and {tuple(b.shape)}. Give like examples.")
        return self._blocks(a).gram(a, b)

    def _diagonal(self, a: Batch) -> Tensor:
        a = _examples(a)
        graph = self._graph(a)
        return torch.cat([graph.alone(part)[1] for part in self._blocks(a).batches(a)])

    def _graph(self, examples: Tensor) -> "_Graph":
        if (shape := examples.shape[1:]) not in self._graphs:
            last = trace(self._model, examples[:1], self._prior)
            if self._prior.parameterization and not last.trained:
                raise PathKernelError("Every parameter is frozen, so the NTK is zero. Call model.requires_grad_().")
            self._graphs[shape] = _Graph(last)
        return self._graphs[shape]

    def _blocks(self, examples: Tensor) -> Blocks[Summaries]:
        graph = self._graph(examples)
        rows, held = fit(
            self.memory,
            per_example=bytes_in(graph.embed(examples[:1]).values()),
            per_pair=8 * _TEMPORARIES * graph.largest,
            most=math.isqrt(_CACHED // graph.largest),
        )
        return Blocks(graph.embed, graph.pair, rows, held)


class _Graph:
    def __init__(self, last: Layer) -> None:
        edges, waiting = {}, [last]
        while waiting:
            layer = waiting.pop()
            edges[layer] = layer.inputs
            waiting += [source for source in layer.inputs if source not in edges]
        self.layers: list[Layer] = list(TopologicalSorter(edges).static_order())
        self.last_reader = {source: layer for layer in self.layers for source in layer.inputs}
        self.all_pairs = dict.fromkeys(self.layers, False)
        for layer in reversed(self.layers):
            for source in layer.inputs:
                self.all_pairs[source] |= layer.needs_all_pairs(self.all_pairs[layer])
        self.largest = max(math.prod(layer.positions) ** (1 + self.all_pairs[layer]) for layer in self.layers)

    def alone(self, examples: Tensor) -> tuple[Summaries, Tensor]:
        """Each layer's summary, and the kernel of each example with itself."""
        summaries: Summaries = {}
        means: dict[Layer, Tensor] = {}

        def sides(layer: Layer, inputs: list[State]) -> tuple[Tensor, Tensor]:
            if isinstance(layer, Input):
                summaries[layer] = layer.read(examples)
                means[layer] = summaries[layer].mean(0)
            else:
                squares = [same_position(state[0])[:, 0, :, 0] for state in inputs]
                moments = list(map(Moments, (means[source] for source in layer.inputs), squares))
                means[layer], summaries[layer] = layer.describe(moments)
            return summaries[layer][..., None], summaries[layer][..., None]

        return summaries, self._run(sides)[:, 0]

    def embed(self, examples: Tensor) -> Summaries:
        return self.alone(examples)[0]

    def pair(self, a: Summaries, b: Summaries) -> Tensor:
        return self._run(lambda layer, _: (a[layer][..., None], b[layer][:, :, None]))

    def _run(self, sides: Callable[[Layer, list[State]], tuple[Tensor, Tensor]]) -> Tensor:
        states: dict[Layer, State] = {}
        for layer in self.layers:
            inputs = [
                states.pop(source) if self.last_reader[source] is layer else states[source] for source in layer.inputs
            ]
            if not layer.needs_all_pairs(self.all_pairs[layer]):
                inputs = [list(map(same_position, state)) for state in inputs]
            left, right = sides(layer, inputs)
            states[layer] = layer.apply(inputs, left[:, :, None], right.unsqueeze(1 if self.all_pairs[layer] else 2))
        kernel = same_position(states[self.layers[-1]][-1])[:, 0]
        return kernel[0] if len(kernel) == 1 else kernel.mean(0)


def _examples(batch: Batch) -> Tensor:
    if not isinstance(batch, Tensor):
        raise PathKernelError(
            f"An infinite-width kernel takes one tensor or array of numbers, but got a {type(batch).__name__} of other "
            "things. Give the inputs alone, with any text encoded as numbers."
        )
    batch = batch.cpu().double()
    if not batch.sum().isfinite():
        raise PathKernelError("The examples hold NaN or infinity. Fill in or drop those values.")
    return batch
