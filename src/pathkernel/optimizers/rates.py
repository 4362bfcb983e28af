"""The cap on an adaptive optimizer's rates.

Adam and its kin divide by the size of past gradients. A weight that has seen almost none gets a huge rate, although its
step stays bounded. Whatever treats that rate as fixed, as a derivative or a kernel does, must cap it.
"""

import torch
from torch import Tensor

from pathkernel.optimizers.filter import Filter

MOST_RATE = 10
"""How many times the usual rate a weight's rate may count."""
_SAMPLE = 2039  # weights; a prime, so that the sample does not follow a matrix's columns


def usual_rate(metric: Tensor, gradient: Tensor) -> Tensor:
    """The median of ``metric`` over a sample of the weights that got a gradient. NaN if none did."""
    stride = metric.numel() // _SAMPLE | 1
    active = gradient.flatten()[::stride] != 0
    return torch.where(active, metric.flatten()[::stride], torch.nan).nanmedian()


def rate_cap(step: Filter, gradient: Tensor) -> Tensor | None:
    """The factor that brings each weight's rate down to the cap. None where all weights have one rate."""
    metric = step.metric
    if not isinstance(metric, Tensor) or metric.shape != gradient.shape or not metric.numel():
        return None
    factor = MOST_RATE * usual_rate(metric, gradient) / metric
    return factor.nan_to_num_(1.0).clamp_(max=1)
