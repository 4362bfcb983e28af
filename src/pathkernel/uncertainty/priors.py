"""One Gaussian prior on the weights, ``N(0, std²)``, in the three ways that people state it."""

import math

from pathkernel.core.errors import PathKernelError


def weight_decay(prior_std: float, *, examples: int) -> float:
    """The coupled weight decay, ``1 / (N std²)``, that is this prior under a mean negative log-likelihood.

    It is the ``weight_decay`` of SGD and Adam. AdamW's decoupled decay is no prior.

    Args:
        prior_std: The prior's standard deviation.
        examples: N, the size of the training set.

    Examples:
        >>> weight_decay(0.5, examples=1000)
        0.004
    """
    check_positive(prior_std=prior_std, examples=examples)
    return 1 / (examples * prior_std**2)


def ridge(prior_std: float, *, noise: float) -> float:
    """The penalty, ``noise² / std²``, that is this prior under a summed squared error: scikit-learn's ``alpha``.

    Args:
        prior_std: The prior's standard deviation.
        noise: The standard deviation of the targets' noise.

    Examples:
        >>> ridge(2.0, noise=0.5)
        0.0625
    """
    check_positive(prior_std=prior_std, noise=noise)
    return (noise / prior_std) ** 2


def prior_std(
    *,
    weight_decay: float | None = None,
    examples: int | None = None,
    ridge: float | None = None,
    noise: float | None = None,
) -> float:
    """The prior's width, from ``weight_decay`` and ``examples``, or from ``ridge`` and ``noise``.

    Args:
        weight_decay: The coupled weight decay of SGD or Adam, on a mean negative log-likelihood.
        examples: The size of the training set.
        ridge: The penalty on a summed squared error.
        noise: The standard deviation of the targets' noise.

    Raises:
        PathKernelError: Unless exactly one of the two pairs is given, with positive numbers.

    Examples:
        >>> prior_std(weight_decay=0.004, examples=1000), prior_std(ridge=0.0625, noise=0.5)
        (0.5, 2.0)
    """
    if weight_decay is not None and examples is not None and ridge is None and noise is None:
        check_positive(weight_decay=weight_decay, examples=examples)
        return 1 / math.sqrt(examples * weight_decay)
    if ridge is not None and noise is not None and weight_decay is None and examples is None:
        check_positive(ridge=ridge, noise=noise)
        return noise / math.sqrt(ridge)
    raise PathKernelError("prior_std takes either weight_decay and examples, or ridge and noise.")


def check_positive(**values: float | None) -> None:
    """Refuses any of ``values`` that is given and is not a positive, finite number."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise PathKernelError(f"{name} must be a positive number, but got {value}.")
