"""The rules of torch's optimizers. Each is a pure function that autograd can differentiate."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from pathkernel.optimizers.filter import SPARSE_ROWS, Filter, Rule, Settings, State
from pathkernel.optimizers.muon import muon


def sgd(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    common, beta = {"rate": settings["lr"], **_decay(settings, parameter)}, settings["momentum"]
    if beta == 0:
        return Filter(**common)
    first = state.get("momentum_buffer") is None
    return Filter(
        buffer="momentum_buffer",
        momentum=beta,
        gain=1.0 if first else 1 - settings["dampening"],
        from_momentum=beta if settings["nesterov"] else 1.0,
        from_gradient=1.0 if settings["nesterov"] else 0.0,
        **common,
    )


def adam(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    (beta1, beta2), step = settings["betas"], _step(state)
    square = _mean_square(state, "exp_avg_sq", _direction(settings, parameter, gradient), beta2)
    scaling = {"exp_avg_sq": square}
    if settings["amsgrad"]:
        square = scaling["max_exp_avg_sq"] = torch.maximum(_held(state, "max_exp_avg_sq", square), square)
    correction = math.sqrt(1 - beta2**step)  # kept among the numbers, since each pass over a tensor counts
    rate = torch.div(settings["lr"] * correction / (1 - beta1**step), _root(square) + settings["eps"] * correction)
    return _averaged(settings, parameter, rate, scaling)


def adamw(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    """Before torch 2.7, its settings do not say that the decay is decoupled."""
    return adam({**settings, "decoupled_weight_decay": True}, state, parameter, gradient)


def sparse_adam(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    """Adam for the rows that the gradient lists. The others keep their weights and both moments."""
    (beta1, beta2), step = settings["betas"], _step(state)
    listed = torch.zeros_like(parameter)
    listed[tuple(state[SPARSE_ROWS])] = 1
    square = _held(state, "exp_avg_sq", gradient).lerp(gradient.square(), (1 - beta2) * listed)
    size = settings["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return Filter(
        rate=size * listed / (_root(square) + settings["eps"]),
        buffer="exp_avg",
        momentum=1 - (1 - beta1) * listed,
        gain=1 - beta1,
        from_momentum=1.0,
        from_gradient=0.0,
        sign=_sign(settings),
        scaling={"exp_avg_sq": square},
    )


def adamax(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    beta1, beta2 = settings["betas"]
    size = _direction(settings, parameter, gradient).abs() + settings["eps"]
    largest = torch.maximum(beta2 * _held(state, "exp_inf", size), size)
    return _averaged(settings, parameter, settings["lr"] / (1 - beta1 ** _step(state)) / largest, {"exp_inf": largest})


def nadam(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    (beta1, beta2), step = settings["betas"], _step(state)
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * settings["momentum_decay"])) for t in (step, step + 1))
    product = float(state.get("mu_product", torch.tensor(1.0)) * mu)  # rounded as torch rounds it
    square = _mean_square(state, "exp_avg_sq", _direction(settings, parameter, gradient), beta2)
    rate = settings["lr"] / (_root(square / (1 - beta2**step)) + settings["eps"])
    return _averaged(
        settings, parameter, rate, {"exp_avg_sq": square}, mu_next / (1 - product * mu_next), (1 - mu) / (1 - product)
    )


def radam(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    (beta1, beta2), step = settings["betas"], _step(state)
    square = _mean_square(state, "exp_avg_sq", _direction(settings, parameter, gradient), beta2)
    rate, correction = settings["lr"] / (1 - beta1**step), 1 - beta2**step
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / correction
    if rho > 5:
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        rate = rate * math.sqrt(rectifier * correction) / (_root(square) + settings["eps"])
    return _averaged(settings, parameter, rate, {"exp_avg_sq": square})


def rmsprop(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    direction = _direction(settings, parameter, gradient)
    variance = _mean_square(state, "square_avg", direction, settings["alpha"])
    scaling = {"square_avg": variance}
    if settings["centered"]:
        scaling["grad_avg"] = _average(state, "grad_avg", direction, settings["alpha"])
        variance = variance - scaling["grad_avg"].square()
    inverse = 1 / (_root(variance) + settings["eps"])
    if settings["momentum"] == 0:
        return Filter(rate=settings["lr"] * inverse, scaling=scaling, **_decay(settings, parameter))
    return Filter(
        rate=settings["lr"],
        buffer="momentum_buffer",
        momentum=settings["momentum"],
        gain=inverse,
        from_momentum=1.0,
        from_gradient=0.0,
        scaling=scaling,
        **_decay(settings, parameter),
    )


def adagrad(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    total = state.get("sum", settings["initial_accumulator_value"]) + _direction(settings, parameter, gradient).square()
    rate = settings["lr"] / (1 + (_step(state) - 1) * settings["lr_decay"]) / (_root(total) + settings["eps"])
    return Filter(rate=rate, scaling={"sum": total}, **_decay(settings, parameter))


def adadelta(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    direction, rho, eps = _direction(settings, parameter, gradient), settings["rho"], settings["eps"]
    square = _mean_square(state, "square_avg", direction, rho)
    ratio = ((_held(state, "acc_delta", square) + eps) / (square + eps)).sqrt()
    scaling = {"square_avg": square, "acc_delta": _mean_square(state, "acc_delta", ratio * direction, rho)}
    return Filter(rate=settings["lr"] * ratio, scaling=scaling, **_decay(settings, parameter))


def adafactor(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    step, lr, square = _step(state), settings["lr"], gradient.square()
    floor, least_size = settings["eps"]
    floor = torch.finfo(parameter.dtype).eps if floor is None else floor
    beta = 1 - step ** settings["beta2_decay"]
    if gradient.ndim > 1:
        rows = _average(state, "row_var", square.mean(-1, keepdim=True), beta)
        columns = _average(state, "col_var", square.mean(-2, keepdim=True), beta)
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        scaling = {"row_var": rows, "col_var": columns}
    else:
        variance = _average(state, "variance", square, beta)
        scaling = {"variance": variance}
    inverse = variance.clamp(min=floor**2).rsqrt()
    size = _root(parameter.square().mean()).clamp(min=least_size) * min(lr, step**-0.5)
    excess = (_root((inverse * gradient).square().mean()) / settings["d"]).clamp(min=1)
    decay = _shrinkage(settings, parameter)
    return Filter(rate=inverse * (size / excess), decay=decay, sign=_sign(settings), scaling=scaling)


def asgd(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    rate = float(state.get("eta", torch.tensor(settings["lr"])))  # rounded as torch rounds it
    return Filter(rate=rate, decay=settings["lambd"] * rate, **_decay(settings, parameter))


def rprop(settings: Settings, state: State, parameter: Tensor, gradient: Tensor) -> Filter:
    """Each weight moves by its own step size, which examples share in proportion to their gradients."""
    shrink, grow = settings["etas"]
    agreement = (_sign(settings) * gradient * _held(state, "prev", gradient)).sign()
    factor = torch.ones_like(gradient).masked_fill(agreement > 0, grow).masked_fill(agreement < 0, shrink)
    size = (state.get("step_size", settings["lr"]) * factor).clamp(*settings["step_sizes"])
    moves = (gradient != 0) & (agreement >= 0)
    return Filter(rate=torch.where(moves, size / gradient.abs(), 0), sign=_sign(settings))


STOCK: dict[type[optim.Optimizer], Rule] = {
    optim.SGD: sgd,
    optim.Adam: adam,
    optim.AdamW: adamw,
    optim.SparseAdam: sparse_adam,
    optim.Adamax: adamax,
    optim.NAdam: nadam,
    optim.RAdam: radam,
    optim.RMSprop: rmsprop,
    optim.Adagrad: adagrad,
    optim.Adadelta: adadelta,
    optim.Adafactor: adafactor,
    optim.ASGD: asgd,
    optim.Rprop: rprop,
}
if hasattr(optim, "Muon"):  # from torch 2.9
    STOCK[optim.Muon] = muon
ELEMENTWISE = set(STOCK.values()) - {adafactor, muon}
"""Rules in which each element's scaling depends on that element alone, and on θ only through the penalty."""
SCALAR: set[Rule] = {sgd, asgd}
"""Rules that scale all elements alike."""
SIGN_ONLY: set[Rule] = {rprop}
"""Rules whose step depends on the gradient's sign alone, so that training has no derivative."""


def _sign(settings: Settings) -> float:
    return -1.0 if settings["maximize"] else 1.0


def _decay(settings: Settings, parameter: Tensor) -> dict[str, Any]:
    sign = _sign(settings)
    if settings.get("decoupled_weight_decay"):
        return {"sign": sign, "decay": _shrinkage(settings, parameter)}
    return {"sign": sign, "penalty": settings["weight_decay"]}


def _shrinkage(settings: Settings, parameter: Tensor) -> float:
    """Torch multiplies by ``1 - decay`` in single precision, which changes a small decay by up to all of it."""
    decay = settings["lr"] * settings["weight_decay"]
    unrounded = parameter.dtype == torch.float64 or (settings.get("fused") and parameter.is_cuda)  # that one subtracts
    return decay if unrounded else 1 - float(np.float32(1 - decay))


def _direction(settings: Settings, parameter: Tensor, gradient: Tensor) -> Tensor:
    direction = -gradient if settings["maximize"] else gradient
    penalty = _decay(settings, parameter).get("penalty")
    return direction.add(parameter, alpha=penalty) if penalty else direction


def _averaged(
    settings: Settings,
    parameter: Tensor,
    rate: Tensor | float,
    scaling: State,
    from_momentum: float = 1.0,
    from_gradient: float = 0.0,
) -> Filter:
    """The filter of the Adam family, whose momentum is a moving average."""
    beta = settings["betas"][0]
    return Filter(
        rate=rate,
        buffer="exp_avg",
        momentum=beta,
        gain=1 - beta,
        from_momentum=from_momentum,
        from_gradient=from_gradient,
        scaling=scaling,
        **_decay(settings, parameter),
    )


def _step(state: State) -> float:
    return float(state.get("step", 0)) + 1


def _held(state: State, key: str, like: Tensor) -> Tensor:
    return state[key] if key in state else torch.zeros_like(like)


def _average(state: State, key: str, value: Tensor, beta: float) -> Tensor:
    return torch.lerp(_held(state, key, value), value, 1 - beta)


def _mean_square(state: State, key: str, value: Tensor, beta: float) -> Tensor:
    return (_held(state, key, value) * beta).addcmul_(value, value, value=1 - beta)


def _root(value: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not NaN: the value is zero there because its gradients are."""
    return value.clamp(min=torch.finfo(value.dtype).tiny).sqrt_()
