"""Rewrites of torch functions whose stock kernels lack a derivative that effects need, or have a wrong one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pathkernel.core.torch_private import is_fused_weight_norm
from pathkernel.gradients.factors import widened

_SQUASHING = {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}


class Differentiable(TorchFunctionMode):
    """Inside it, BatchNorm's running statistics are variables: ``before`` holds leaves, ``after`` what they became."""

    def __init__(self, buffers: Callable[[], Mapping[str, Tensor]]) -> None:
        super().__init__()
        self._buffers = buffers
        self.before: dict[str, Tensor] = {}
        self.after: dict[str, Tensor] = {}
        self.squashed: list[tuple[Tensor, Tensor]] = []  # the input and result of each softmax and sigmoid

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.batch_norm:
            function = self._batch_norm
        elif is_fused_weight_norm(function):
            function = _weight_norm
        else:
            function = _REWRITES.get(function, function)
        result = function(*args, **(kwargs or {}))
        if args and getattr(function, "__name__", None) in _SQUASHING:
            self.squashed.append((args[0], result))
        return result

    def _batch_norm(self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
        names = {id(buffer): name for name, buffer in self._buffers().items()}
        if mean is None or variance is None or id(mean) not in names or id(variance) not in names:
            return F.batch_norm(x, mean, variance, **options)
        keys = names[id(mean)], names[id(variance)]
        for key, buffer in zip(keys, (mean, variance), strict=True):
            if key not in self.before:
                self.before[key] = self.after[key] = buffer.clone().requires_grad_()
        if options["training"]:
            batch_variance, batch_mean = torch.var_mean(x.to(mean.dtype), [0, *range(2, x.ndim)])
            for key, value in zip(keys, (batch_mean, batch_variance), strict=True):
                self.after[key] = torch.lerp(self.after[key], value, options["momentum"])
            return F.batch_norm(x, mean, variance, **options)
        by_channel = -1, *(1,) * (x.ndim - 2)
        mean, variance = (self.after[key].view(by_channel) for key in keys)
        result = (x - mean) * (variance + options["eps"]).rsqrt()
        if options["weight"] is not None:
            result = result * options["weight"].view(by_channel)
        if options["bias"] is not None:
            result = result + options["bias"].view(by_channel)
        return result.to(x.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's second derivative takes the norms for constants."""
    squares = widened(v).square().sum_to_size(g.shape)
    return (v * (g * squares.rsqrt())).to(v.dtype)


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    result = F.relu6(x + 3) / 6
    return x.copy_(result) if inplace else result


def _cdist(a: Tensor, b: Tensor, p: float = 2.0, **_: Any) -> Tensor:
    if p == 2:
        return torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, dim=-1)


def _multi_margin_loss(scores: Tensor, target: Tensor, *, weight: Tensor | None, **options: Any) -> Tensor:
    labels = target[..., None]
    hinges = (options["margin"] - scores.gather(-1, labels) + scores).relu() ** options["p"]
    losses = hinges.scatter(-1, labels, 0).mean(-1)
    if weight is not None:
        losses = losses * weight[target]
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[options["reduction"]]


def _embedding_bag(indices: Tensor, weight: Tensor, *, offsets: Tensor | None, mode: str, **options: Any) -> Tensor:
    if options["scale_grad_by_freq"]:  # that gradient is no derivative, so only the stock kernel can give it
        return F.embedding_bag(indices, weight, offsets, mode=mode, **options)
    flat = indices.flatten()
    positions = torch.arange(len(flat), device=flat.device)
    if offsets is None:
        count, bags = len(indices), positions // indices.shape[1]
    else:
        count = len(offsets) - options["include_last_offset"]
        bags = torch.bucketize(positions, offsets, right=True) - 1
    rows = F.embedding(flat, weight, max_norm=options["max_norm"], norm_type=options["norm_type"])
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"].reshape(-1, 1)
    kept = bags < count
    if options["padding_idx"] is not None:
        kept &= flat != options["padding_idx"] % len(weight)
    rows = rows[kept]
    places = bags[kept, None].expand_as(rows)
    reduction = "amax" if mode == "max" else mode
    return rows.new_zeros(count, rows.shape[1]).scatter_reduce(0, places, rows, reduction, include_self=False)


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    F.hardsigmoid: _hardsigmoid,
    F.embedding_bag: _embedding_bag,
    F.multi_margin_loss: _multi_margin_loss,
    torch.cdist: _cdist,
}
