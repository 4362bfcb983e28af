"""What an elementwise function φ does to Gaussian inputs u and v: E[φ(u) φ(v)] and E[φ'(u) φ'(v)]."""

import math
from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.gradients.matmul import AVX512
from pathkernel.kernels.infinite.quadrature import TERMS, Curve, GaussianQuadrature

_MAGNITUDES = torch.logspace(-4, 6, 401, dtype=torch.float64)
PROBE = torch.cat([-_MAGNITUDES.flip(0), _MAGNITUDES])
"""Two curves that agree on these points are taken to be the same."""

_ONE = torch.ones((), dtype=torch.float64)
_ERF_SCALES = torch.logspace(math.log10(0.26), math.log10(2.0), 12, dtype=torch.float64)


class Activation(ABC):
    @abstractmethod
    def curve(self, x: Tensor) -> Tensor: ...

    def summary(self, variance: Tensor, *, slopes: bool) -> Tensor:
        """What ``expect`` needs of one example, stacked on a new first axis."""
        return variance[None]

    def mean(self, summary: Tensor) -> Tensor:
        return torch.zeros_like(summary[0])

    @abstractmethod
    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        """New tensors: E[φ(u) φ(v)], and then E[φ'(u) φ'(v)] at least where ``slopes`` is set."""

    def slope(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            y = self.curve(x)
            return torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(y)


class Ramp(Activation):
    """A straight line on each side of zero: ReLU, LeakyReLU, abs. Cho and Saul (2009)."""

    def __init__(self, above: float, below: float) -> None:
        self.above, self.below = above, below

    def curve(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, self.above * x, self.below * x)

    def summary(self, variance: Tensor, *, slopes: bool) -> Tensor:
        return _std(variance)[None]

    def mean(self, summary: Tensor) -> Tensor:
        return summary[0] * ((self.above - self.below) / math.sqrt(2 * math.pi))

    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        bend = (self.above - self.below) ** 2 / (2 * math.pi)
        scale = left[0] * right[0]
        cosine = _correlation(covariance, scale)
        # NumPy's is four times as fast as torch's with AVX-512, and a third as fast without.
        angle = torch.from_numpy(np.arccos(cosine.numpy())) if AVX512 else cosine.acos()
        slope = torch.sub(_ONE * (self.above * self.below + math.pi * bend), angle, alpha=bend, out=angle)
        sine = torch.addcmul(_ONE, cosine, cosine, value=-1, out=cosine).sqrt_()
        return [torch.mul(covariance, slope).addcmul_(scale, sine, value=bend), slope]


class Erf(Activation):
    """Williams (1997)."""

    def curve(self, x: Tensor) -> Tensor:
        return x.erf()

    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        root = _root(covariance, left[0], right[0], 0.5)
        return [covariance.atan2(root).mul_(2 / math.pi), (2 / math.pi) / root]


class Gelu(Activation):
    """Tsuchida and others (2021). The second moment is the first one's derivative by the covariance."""

    def curve(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def mean(self, summary: Tensor) -> Tensor:
        return summary[0] / (2 * math.pi * (1 + summary[0])).sqrt()

    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        product, shifted = left[0] * right[0], (1 + left[0]) * (1 + right[0])
        root = _root(covariance, left[0], right[0], 1)
        angle = covariance.atan2(root).add_(math.pi / 2)
        value = covariance * angle + (covariance.square() / root + product * root) / shifted
        slope = angle + covariance / root * (root**-2 + (1 - product) / shifted + 1)
        return [value.div_(2 * math.pi), slope.div_(2 * math.pi)]


class Sine(Activation):
    def curve(self, x: Tensor) -> Tensor:
        return x.sin()

    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        decay = (left[0] + right[0]) / -2
        same, opposite = (decay + covariance).exp_(), (decay - covariance).exp_()
        return [(same - opposite).div_(2), (same + opposite).div_(2)]


class Numerical(Activation):
    """Any other curve, by quadrature."""

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self._rules = [GaussianQuadrature(self.curve), GaussianQuadrature(self.slope)]

    def curve(self, x: Tensor) -> Tensor:
        return self._curve(x).double()

    def summary(self, variance: Tensor, *, slopes: bool) -> Tensor:
        std = _std(variance)
        return torch.cat([std[None], *(rule.series(std) for rule in self._rules[: 1 + slopes])])

    def mean(self, summary: Tensor) -> Tensor:
        return summary[2]

    def expect(self, covariance: Tensor, left: Tensor, right: Tensor, *, slopes: bool) -> list[Tensor]:
        correlation = _correlation(covariance, left[0] * right[0])
        series = zip(left[1:].split(1 + TERMS), right[1:].split(1 + TERMS), strict=True)
        return [
            rule.expect(correlation, (left[0], right[0]), sides)
            for rule, sides in zip(self._rules[: 1 + slopes], series, strict=True)
        ]


class Sigmoid(Numerical):
    """``middle + height · tanh(rate · x)``, whose hard pairs are integrated over a mixture of error functions.

    The logistic distribution is a scale mixture of normals, so tanh is a mixture of ``erf(s x)``.
    """

    def __init__(self, middle: float, height: float, rate: float) -> None:
        self._middle, self._height, self._rate = middle, height, rate
        super().__init__(self._tanh)
        self._rules = [GaussianQuadrature(self.curve, self._values), GaussianQuadrature(self.slope, self._slopes)]

    @staticmethod
    def like(curve: Curve) -> "Sigmoid":
        """The one that ``curve`` is, if it is one."""
        low, middle, above, high = curve(PROBE.new_tensor([-1e9, 0, 0.01, 1e9])).double()
        height = (high - low) / 2
        return Sigmoid(float(middle), float(height), float(((above - middle) / height).atanh() / 0.01))

    def _tanh(self, x: Tensor) -> Tensor:
        return self._middle + self._height * (self._rate * x).tanh()

    def _values(self, correlation: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return self._middle**2 + self._mixture(correlation, left, right, 0)

    def _slopes(self, correlation: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return self._mixture(correlation, left, right, 1)

    def _mixture(self, correlation: Tensor, left: Tensor, right: Tensor, derivative: int) -> Tensor:
        scales = self._rate * _ERF_SCALES[:, None]
        weights = self._height * _erf_weights()[:, None] * scales**derivative
        total, v = torch.zeros_like(correlation), scales * right
        for weight, scale in zip(weights, scales, strict=True):
            u = scale * left
            each = Erf().expect(correlation * u * v, u.square()[None], v.square()[None], slopes=True)[derivative]
            total += weight * (weights * each).sum(0)
        return total


@cache
def _erf_weights() -> Tensor:
    """``tanh(x) = Σ weight · erf(scale · x)``, to within 3e-8."""
    x = torch.linspace(0, 20, 2001, dtype=torch.float64)[:, None]
    return torch.linalg.lstsq((x * _ERF_SCALES).erf(), x.tanh(), driver="gelsd").solution[:, 0]


def recognise(curve: Curve) -> Activation:
    """The closed form that has the values of ``curve``, however it was spelled, or else quadrature.

    >>> type(recognise(lambda x: x.clamp(min=0))).__name__, type(recognise(F.relu6)).__name__
    ('Ramp', 'Numerical')
    """
    below, above = curve(PROBE.new_tensor([-1, 1])).double().tolist()
    values = curve(PROBE).double()
    for known in (Ramp(above, -below), Erf(), Gelu(), Sine(), Sigmoid.like(curve)):
        if torch.allclose(values, known.curve(PROBE), rtol=1e-12, atol=1e-14):
            return known
    return Numerical(curve)


def _std(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-280).sqrt()  # never zero, so that a zero input has correlation 0 and not NaN


def _correlation(covariance: Tensor, scale: Tensor) -> Tensor:
    # Equal inputs must get exactly 1: the arc cosine would turn an error of 1e-16 there into one of 1e-8.
    return torch.addcdiv(_ONE * 0, covariance, scale, value=1 + 1e-14).clamp_(-1, 1)


def _root(covariance: Tensor, left: Tensor, right: Tensor, shift: float) -> Tensor:
    """``√((left + shift)(right + shift) − covariance²)``, in an order that large variances do not make negative."""
    return (left * right - covariance.square()).clamp_min_(0).add_(shift * (left + right + shift)).sqrt_()
