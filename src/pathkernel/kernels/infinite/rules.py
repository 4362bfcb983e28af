"""Which layer each torch function stands for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pathkernel.core.batches import leaves, map_leaves
from pathkernel.kernels.infinite.activations import PROBE, Ramp, recognise
from pathkernel.kernels.infinite.layers import Input, Layer, Norm, Pointwise, Pool, Scales, WeightedSum, Weights, Window
from pathkernel.kernels.infinite.quadrature import Curve

_WEIGHTS = {"linear", "conv1d", "conv2d", "conv3d"}
_POOLS = {f"{kind}avg_pool{axes}d" for kind in ("", "adaptive_") for axes in (1, 2, 3)} | {"mean", "sum", "pad"}
_CASTS = {"float", "double", "to", "type", "type_as"}
_SUMS = {"add", "add_", "sub", "sub_", "__add__", "__iadd__", "__radd__", "__sub__", "__isub__", "__rsub__"}


class NoLimit(Exception):
    """Why a call cannot be followed. The tracer adds where it was made."""


@dataclass(frozen=True)
class Prior:
    weight_std: float | None
    bias_std: float | None
    parameterization: Literal["standard", "ntk"] | None  # None where no tangent kernel is wanted

    def trains(self, parameter: Tensor | None) -> bool:
        return self.parameterization is not None and parameter is not None and parameter.requires_grad

    def scales(self, weight: Tensor, bias: Tensor | None) -> Scales:
        fan_in = weight[0].numel()
        # torch draws both from U(-1/√fan_in, 1/√fan_in), whose variance is 1 / (3 fan_in).
        of_weight = 1 / 3 if self.weight_std is None else self.weight_std**2
        of_bias = 0 if bias is None else 1 / (3 * fan_in) if self.bias_std is None else self.bias_std**2
        gradients = (of_weight, of_bias) if self.parameterization == "ntk" else (fan_in, 1)
        return Scales(of_weight, of_bias, gradients[0] * self.trains(weight), gradients[1] * self.trains(bias))


@dataclass(frozen=True)
class Fixed:
    """A tensor that has met no parameter: ``curve(example)``."""

    curve: Curve


@dataclass(frozen=True)
class Wide:
    """A tensor with infinitely many channels: the output of ``layer``, and also ``curve(root)``, elementwise."""

    layer: Layer
    root: Layer
    curve: Curve = torch.clone


Value = Fixed | Wide | None


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Call:
    """One call of a torch function. ``operands`` are the arguments that depend on the example."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: dict[Tensor, Fixed | Wide]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    @property
    def parameters(self) -> list[Tensor]:
        others = [tensor for tensor in tensors_in((self.args, self.kwargs)) if tensor not in self.operands]
        return [tensor for tensor in others if tensor.requires_grad or isinstance(tensor, nn.Parameter)]

    def named(self, *names: str) -> dict[str, Any]:
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def curve(self, *operands: Curve, output: int = 0) -> "Replay":
        """The call as a function of one tensor, from which ``operands`` make its operands."""
        slots = {tensor: _Slot(curve) for tensor, curve in zip(self.operands, operands, strict=True)}

        def freeze(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return slots.get(leaf) or (leaf.double() if leaf.is_floating_point() else leaf)

        return Replay(self.function, map_leaves(freeze, (self.args, self.kwargs)), output)


class _Slot:
    """An argument that is made from the curve's variable."""

    def __init__(self, curve: Curve) -> None:
        self.curve = curve


@dataclass(frozen=True)
class Replay:
    function: Callable[..., Any]
    arguments: Any
    output: int

    def __call__(self, x: Tensor) -> Tensor:
        def fill(leaf: Any) -> Any:
            return leaf.curve(x).clone() if isinstance(leaf, _Slot) else leaf  # the function may work in place

        args, kwargs = map_leaves(fill, self.arguments)
        return tensors_in(self.function(*args, **kwargs))[self.output]


def read(call: Call, outputs: list[Tensor], prior: Prior) -> list[Fixed | Wide]:
    """What each output of ``call`` is."""
    values = list(call.operands.values())
    wide = [value for value in values if isinstance(value, Wide)]
    if not wide and not call.parameters:
        return [Fixed(call.curve(*(value.curve for value in values), output=i)) for i in range(len(outputs))]
    if call.name in _WEIGHTS:
        return [_start(_weights(call, outputs[0], prior))]
    if len(wide) < len(values):
        raise NoLimit("the input has a finite width. Pass it through a Linear or Conv layer first")
    if call.name == "layer_norm":
        return [_start(_norm(call, wide[0].layer, prior))]
    if len(outputs) == 1 and not call.parameters and (value := _without_parameters(call, wide, outputs[0])):
        return [value]
    raise NoLimit(
        "the layers that have one are Linear, Conv, average pooling, Flatten, LayerNorm, sums and elementwise functions"
    )


def _without_parameters(call: Call, wide: list[Wide], output: Tensor) -> Wide | None:
    operand = next(iter(call.operands))
    if call.name in _CASTS:
        return wide[0] if output.is_floating_point() else None
    if call.name in _POOLS:
        return _start(_pool(call, wide[0].layer, operand, output))
    if all(tensor.shape == output.shape for tensor in call.operands):
        if len({value.root for value in wide}) == 1 and _is_elementwise(call, output.shape):
            return _elementwise(call, wide)
        if call.name in _SUMS:
            return _start(_sum(call, wide))
    return _reshape(call, wide[0], operand, output) if len(wide) == 1 else None


def _start(layer: Layer) -> Wide:
    return Wide(layer, layer)


def _weights(call: Call, output: Tensor, prior: Prior) -> Layer:
    given = call.named("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    if not isinstance(weight, nn.Parameter) or not (bias is None or isinstance(bias, nn.Parameter)):
        raise NoLimit("its weight and bias must be plain parameters. Set their scale with weight_std and bias_std")
    if given.get("groups", 1) != 1:
        raise NoLimit("its channels are in groups. Use groups=1")
    axes, value = weight.ndim - 2, call.operands[x]
    positions = tuple(x.shape[x.ndim - axes :])
    source = Input(value.curve, positions) if isinstance(value, Fixed) else value.layer
    if x.numel() != weight.shape[1] * math.prod(positions) or (axes and source.positions != positions):
        raise NoLimit(f"it is given shape {tuple(x.shape)}. Flatten before a Linear, and put channels first for a Conv")
    windows = [_window(given, weight.shape[2 + axis], axis) for axis in range(axes)]
    return Weights(source, prior.scales(weight, bias), windows, output.shape[output.ndim - axes :])


def _window(given: dict[str, Any], size: int, axis: int) -> Window:
    def option(name: str, default: int) -> Any:
        value = given.get(name, default)
        return value if isinstance(value, int | str) else value[axis % len(value)]

    padding, dilation = option("padding", 0), option("dilation", 1)
    total = {"same": dilation * (size - 1), "valid": 0}[padding] if isinstance(padding, str) else 2 * padding
    return Window(size, option("stride", 1), dilation, (total // 2, total - total // 2))


def _norm(call: Call, source: Layer, prior: Prior) -> Layer:
    given = call.named("input", "normalized_shape", "weight", "bias", "eps")
    if math.prod(given["normalized_shape"]) != given["input"].numel():
        raise NoLimit("it must normalise over all channels and positions")
    gain, bias = prior.trains(given.get("weight")), prior.trains(given.get("bias"))
    return Norm(source, given.get("eps", 1e-5), gain=gain, bias=bias)


def _pool(call: Call, source: Layer, x: Tensor, output: Tensor) -> Layer:
    operation = call.curve(torch.detach)
    pooled = _attempt(operation, PROBE.new_zeros(2, 3, *source.positions))
    if x.shape[2:] != source.positions or pooled is None or pooled.shape[:2] != (2, 3) or pooled.any():
        raise NoLimit("it must be a linear map of positions, which leaves the channels apart")
    return Pool(source, operation, output.shape[2:], mixes=call.name != "pad")


def _sum(call: Call, wide: list[Wide]) -> Layer:
    terms: list[tuple[Layer, float]] = []
    for value in wide:
        curves = [torch.ones_like if other is value else torch.zeros_like for other in wide]
        terms.append((value.layer, float(call.curve(*curves)(PROBE[:1]))))
    if len({layer.positions for layer, _ in terms}) > 1:
        raise NoLimit("its terms were flattened from different shapes")
    while overlap := next(
        ((a, b) for (a, _), (b, _) in combinations(terms, 2) if a is not b and a.sources & b.sources), ()
    ):
        if not (inner := next((layer for layer in overlap if isinstance(layer, WeightedSum)), None)):
            raise NoLimit("its terms are not independent. End one branch with a Linear or Conv layer of its own")
        factor = sum(factor for layer, factor in terms if layer is inner)
        terms = [term for term in terms if term[0] is not inner] + [(t, factor * f) for t, f in inner.terms.items()]
    return WeightedSum({layer: sum(factor for other, factor in terms if other is layer) for layer, _ in terms})


def _elementwise(call: Call, wide: list[Wide]) -> Wide:
    root, curve = wide[0].root, call.curve(*(value.curve for value in wide))
    # The call on its own may have a closed form where the whole curve has none, as in sin(30 x).
    ways = [(wide[0].layer, call.curve(torch.clone))] if len(wide) == 1 else []
    for source, way in [*ways, (root, curve)]:
        if _attempt(way, PROBE) is None:
            continue
        activation = recognise(way)
        if isinstance(activation, Ramp) and activation.above == activation.below:
            return Wide(source if activation.above == 1 else WeightedSum({source: activation.above}), root, curve)
        alone = isinstance(source, Norm) and not source.inputs[0].gained
        if source.gaussian and (alone or not source.gained):
            return Wide(Pointwise(source, activation), root, curve)
    if root.gaussian:
        raise NoLimit("a LayerNorm's gain reaches it through other layers. Use elementwise_affine=False")
    raise NoLimit("its input is not Gaussian. Put a Linear or Conv layer between two activations, on every branch")


def _is_elementwise(call: Call, shape: torch.Size) -> bool:
    """Whether the call gives each number the same result whatever stands beside it."""
    curves = [
        partial(torch.Tensor.to, dtype=torch.float64 if t.is_floating_point() else t.dtype) for t in call.operands
    ]
    curve, probe = call.curve(*curves), PROBE.view(-1, *[1] * (len(shape) - 1))
    whole, part = _attempt(curve, probe), _attempt(curve, PROBE.flip(0)[::3])
    if whole is None or part is None or whole.shape != probe.shape or part.shape != PROBE[::3].shape:
        return False
    return torch.allclose(whole.flatten().flip(0)[::3].double(), part.double(), equal_nan=True)


def _reshape(call: Call, value: Wide, x: Tensor, output: Tensor) -> Wide | None:
    """Follows a call that keeps every number in its order."""
    probe = torch.linspace(-7, 5, x.numel(), dtype=torch.float64)
    moved = _attempt(call.curve(torch.clone), probe.view(x.shape))
    if moved is None or not torch.equal(moved.flatten(), probe):
        return None
    positions = value.layer.positions
    if output.shape[2:] == positions or output.numel() == 1 or output.shape in ((x.numel(),), (1, x.numel())):
        return value  # flattening is left to the Linear that follows, since activations still see each position
    if output.shape[:2] == (1, x.numel() // math.prod(positions)):
        return _start(Pool(value.layer, torch.detach, output.shape[2:], mixes=False))
    raise NoLimit("it turns channels into positions")


def _attempt(curve: Curve, x: Tensor) -> Tensor | None:
    try:
        return curve(x)
    except (RuntimeError, IndexError, ValueError):
        return None
