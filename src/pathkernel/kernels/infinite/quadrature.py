"""E[f(u) f(v)] for jointly Gaussian u and v, and any elementwise f.

Mehler's formula makes it a power series in the correlation ρ, ``Σ_k a_k(u) a_k(v) ρ^k``, whose Hermite coefficients are
integrals over one example. So a pair costs one polynomial. The terms left out are bounded, and the pairs for which that
bound is too large (ρ near ±1, with a kink or a saturated f) are integrated directly.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError

Curve = Callable[[Tensor], Tensor]

TERMS = 256
_MANY_TERMS = 4096  # for one example, these cost about as much as 8 direct integrals
TOLERANCE = 1e-7  # relative to the diagonal
_REACH = 9  # standard deviations
_NODES_AT_ONCE = 2**17
_MOST_KNOTS = 2000
_NODES, _WEIGHTS = (torch.from_numpy(array) for array in np.polynomial.legendre.leggauss(8))


class GaussianQuadrature:
    """``shortcut(correlation, left, right)`` is a quick form of the direct integral, for a curve that has one."""

    def __init__(self, curve: Curve, shortcut: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None) -> None:
        self.curve, self._shortcut = curve, shortcut
        self._knots: dict[float, Tensor] = {}

    def series(self, std: Tensor, terms: int = TERMS) -> Tensor:
        """``E[f²]`` and then the first Hermite coefficients, on a new first axis. Negligible ones are zero."""
        knots = self._knots_for(std)
        series, spacing = std.new_zeros(1 + terms, std.numel()), 8 / math.sqrt(terms)  # about one wave of the last term
        step = max(1, _NODES_AT_ONCE // round(32 * (2 * _REACH / spacing + len(knots))))
        for part, out in zip(std.reshape(-1, 1).split(step), series.split(step, dim=1), strict=True):
            x, weights = _rule(knots / part, spacing=spacing)
            values = self.curve(part * x)
            out[0] = (weights * values.square()).sum(1)
            tail, before, now = out[0].clone(), torch.zeros_like(x), weights * values
            for k in range(terms):
                out[1 + k] = now.sum(1)
                if (tail.sub_(out[1 + k].square()) <= TOLERANCE**1.5 * out[0]).all():
                    break
                before, now = now, before.mul_(-math.sqrt(k / (k + 1))).addcmul_(x, now, value=(k + 1) ** -0.5)
        if not series.isfinite().all():
            raise PathKernelError("An activation overflows or is undefined on its inputs. Standardise the inputs.")
        return series.view(-1, *std.shape)

    def expect(self, correlation: Tensor, stds: tuple[Tensor, Tensor], series: tuple[Tensor, Tensor]) -> Tensor:
        left, right = series
        terms = max(1, min(_terms_in(left), _terms_in(right)))
        total = torch.zeros_like(correlation)
        for k in range(terms, 0, -1):
            total.mul_(correlation).addcmul_(left[k], right[k])
        left_out = [(1 - side[1 : 1 + terms].square().sum(0) / side[0]).nan_to_num().clamp_min(0) for side in series]
        if (left_out[0].max() * left_out[1].max()).sqrt() > TOLERANCE:
            hard = correlation.abs().pow(terms) * (left_out[0] * left_out[1]).sqrt() > TOLERANCE
            if not self._shortcut and len(left) <= _MANY_TERMS and hard.sum() > 8 * (stds[0].numel() + stds[1].numel()):
                longer = self.series(stds[0], _MANY_TERMS), self.series(stds[1], _MANY_TERMS)
                return self.expect(correlation, stds, longer)
            direct = self._shortcut or self._direct
            for where in (hard & (correlation.abs() == 1), hard & (correlation.abs() < 1)):
                if where.any():
                    total[where] = direct(correlation[where], *(std.expand_as(total)[where] for std in stds))
        return total

    def _direct(self, correlation: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """With x and y independent, ``u = left x`` and ``v = right (ρ x + √(1 − ρ²) y)``."""
        knots = self._knots_for(torch.maximum(left, right))
        on_a_line = bool((correlation.abs() == 1).all())
        step = max(1, _NODES_AT_ONCE // (8 * (_REACH + 2 * len(knots))) ** (1 if on_a_line else 2))
        results = []
        for rho, u, v in zip(*(part[:, None].split(step) for part in (correlation, left, right)), strict=True):
            spread = v * (1 - rho.square()).sqrt()
            # Averaging over y rounds each corner of f off, over a width of `spread`.
            rounded = spread * rho.new_tensor([-5, -2, 2, 5])
            corners = torch.cat([knots.expand(len(v), -1), rounded], 1)
            x, weights = _rule(torch.cat([knots / u, corners / (v * rho)], 1), spacing=2)
            centre = v * rho * x
            if on_a_line:
                inner = self.curve(centre)
            else:
                centre, spread = centre[..., None], spread[..., None]
                y, inner_weights = _rule((knots - centre) / spread, spacing=2)
                inner = (inner_weights * self.curve(torch.addcmul(centre, spread, y))).sum(-1)
            results.append((weights * self.curve(u * x) * inner).sum(1))
        return torch.cat(results)

    def _knots_for(self, std: Tensor) -> Tensor:
        reach = 2.0 ** math.ceil(math.log2(max(1.0, _REACH * float(std.max()))))
        if reach not in self._knots:
            self._knots[reach] = _find_knots(self.curve, reach)
        return self._knots[reach]


def _terms_in(series: Tensor) -> int:
    used = series.flatten(1).any(1).nonzero()
    return int(used.max()) if len(used) else 0


def _rule(knots: Tensor, *, spacing: float) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a standard normal: Gauss-Legendre on even panels, cut again at each row's ``knots``."""
    grid = torch.linspace(-_REACH, _REACH, round(2 * _REACH / spacing) + 1, dtype=torch.float64)
    inside = knots.abs() < _REACH
    knots = torch.where(inside, knots, _REACH).sort().values[..., : int(inside.sum(-1).max())]
    edges = torch.cat([grid.expand(*knots.shape[:-1], -1), knots], -1).sort().values[..., None]
    half = edges.diff(dim=-2) / 2
    nodes = edges[..., :-1, :] + half * (1 + _NODES)
    weights = nodes.square().mul_(-0.5).exp_().mul_(half).mul_(_WEIGHTS / math.sqrt(2 * math.pi))
    return nodes.flatten(-2), weights.flatten(-2)


def _find_knots(curve: Curve, reach: float) -> Tensor:
    """Points between which ``curve`` is close to a polynomial, found by halving."""
    angles = torch.linspace(0, math.pi, 25, dtype=torch.float64)
    places = (1 - angles.cos() * (1 - 1e-9)) / 2  # just inside, so that a jump at a knot is on neither side
    chebyshev = torch.cos(torch.arange(11) * angles[:, None])
    roughness = torch.eye(25) - chebyshev @ chebyshev.pinverse()
    floor = curve(torch.linspace(-1, 1, 101, dtype=torch.float64)).abs().max()
    knots, starts, width = [torch.zeros(1, dtype=torch.float64)], places.new_tensor([-reach, 0]), reach
    while len(starts) and width > 1e-8:
        values = curve(starts[:, None] + width * places)
        rough = (values @ roughness).abs().amax(1) > TOLERANCE * values.abs().amax(1).clamp_min(floor)
        may_hide_a_bend = ((starts == 0) | (starts == -width)) & (width > 16)  # activations bend near zero
        starts = starts[rough | may_hide_a_bend]
        width /= 2
        knots.append(starts + width)
        starts = torch.cat([starts, starts + width])
        if sum(map(len, knots)) > _MOST_KNOTS:
            raise PathKernelError(
                f"An activation varies too fast to integrate out to ±{reach:g}. Scale the inputs down."
            )
    return torch.cat(knots)
