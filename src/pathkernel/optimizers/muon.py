"""The rule of Muon, which orthogonalises its momentum.

Newton-Schulz iterations multiply the momentum M by a polynomial in M Mᵀ. An example's share of the result is not
unique. The convention here freezes that polynomial, as Adam's second moment is frozen: all examples' terms of M are
multiplied by the same matrix.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pathkernel.optimizers.filter import Filter, Settings, State


def muon(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    beta, nesterov = settings["momentum"], settings["nesterov"]
    earlier = state.get("momentum_buffer")
    momentum = (1 - beta) * gradient if earlier is None else earlier.lerp(gradient, 1 - beta)
    update = gradient.lerp(momentum, beta) if nesterov else momentum
    linear = Filter(
        rate=settings["lr"] * _shape_factor(settings["adjust_lr_fn"], *parameter.shape),
        preconditioner=_newton_schulz(settings, update),
        buffer="momentum_buffer",
        momentum=beta,
        gain=1 - beta,
        from_momentum=beta if nesterov else 1.0,
        from_gradient=1 - beta if nesterov else 0.0,
        decay=settings["lr"] * settings["weight_decay"],
        scaling={"momentum_buffer": momentum},
    )
    # Torch iterates in bfloat16. What that rounding adds to the step belongs to no example.
    with torch.no_grad():
        offset = _real_step(settings, earlier, parameter, gradient) - linear.step(parameter, gradient, earlier)[0]
    return replace(linear, offset=offset)


def _newton_schulz(settings: Settings, update: Tensor) -> Tensor:
    """The symmetric matrix that orthogonalises ``update`` when it multiplies the shorter side."""
    a, b, c = settings["ns_coefficients"]
    rows, columns = update.shape
    wide = update if rows <= columns else update.T
    wide = wide.to(torch.promote_types(wide.dtype, torch.float32))
    identity = torch.eye(len(wide), dtype=wide.dtype, device=wide.device)
    matrix = identity / wide.norm().clamp(min=settings["eps"])
    iterate = matrix @ wide
    for _ in range(settings["ns_steps"]):
        gram = iterate @ iterate.T
        factor = a * identity + b * gram + c * gram @ gram
        matrix, iterate = factor @ matrix, factor @ iterate
    return matrix


def _shape_factor(adjustment: str | None, rows: int, columns: int) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    if adjustment == "spectral_unclamped":
        return math.sqrt(rows / columns)
    return math.sqrt(max(1, rows / columns))


def _real_step(settings: Settings, momentum: Tensor | None, parameter: Tensor, gradient: Tensor) -> Tensor:
    twin = parameter.clone()
    twin.grad = gradient.clone()
    optimizer = torch.optim.Muon([twin], **settings)
    if momentum is not None:
        optimizer.state[twin]["momentum_buffer"] = momentum.clone()
    optimizer.step()
    return twin - parameter
