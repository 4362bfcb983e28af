"""Pictures of predictions. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.uncertainty.examples import as_targets
from pathkernel.uncertainty.predictions import CategoricalPrediction, Prediction, RealPrediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def band(x: Any, prediction: Prediction, *, level: float = 0.9, data: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The mean over ``x``, inside a band for the model's uncertainty and one that adds the noise.

    Args:
        x: One number for each predicted input, ``(N,)`` or ``(N, 1)``.
        prediction: What ``predict`` returned, for one real target.
        level: The probability that each band holds.
        data: A pair ``(x, y)`` to show as points.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        PathKernelError: If the prediction is of classes or of several targets, or ``x`` has another length.
    """
    x = _vector(x)
    if not isinstance(prediction, RealPrediction) or prediction.batch_shape != x.shape:
        raise PathKernelError("A band needs a prediction of one real target, and one number in `x` for each input.")
    order, (low, high) = x.argsort(), prediction.interval(level)
    x, mean = x[order], prediction.mean[order]
    reach = prediction.model_uncertainty[order].sqrt() * torch.special.ndtri(torch.tensor((1 + level) / 2))
    ax = _axes(ax)
    (line,) = ax.plot(x, mean, label="Mean")
    style: dict[str, Any] = {"color": line.get_color(), "linewidth": 0}
    ax.fill_between(x, mean - reach, mean + reach, alpha=0.35, label=f"{level:.0%}: model uncertainty", **style)
    ax.fill_between(x, low[order], high[order], alpha=0.15, label=f"{level:.0%}: with noise", **style)
    if data is not None:
        ax.plot(*map(_vector, data), ".", color="0.3", markersize=4, label="Data")
    ax.legend(frameon=False)
    return ax


def calibration(prediction: Prediction, targets: Any, *, points: int = 10, ax: "Axes | None" = None) -> "Axes":
    """How often the prediction held for held-out ``targets``, against how often it said that it would.

    Args:
        prediction: What ``predict`` returned.
        targets: The true targets, one for each predicted input.
        points: How many points the curve has.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes, with the numbers of `calibration_curve`.
    """
    stated, observed = calibration_curve(prediction, targets, points=points)
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], "--", color="0.6", linewidth=1)
    ax.plot(stated, observed, "o-", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", xlabel="Stated probability", ylabel="Observed frequency")
    return ax


def calibration_curve(prediction: Prediction, targets: Any, *, points: int = 10) -> tuple[Tensor, Tensor]:
    """Stated and observed frequencies: of central intervals, of the likeliest class, or of a Bernoulli label being 1.

    Args:
        prediction: What ``predict`` returned.
        targets: The true targets, one for each predicted input.
        points: How many levels are tried. Probabilities of classes are pooled in so many groups of equal size.

    Returns:
        The stated and the observed frequencies, as two vectors.

    Raises:
        PathKernelError: If the targets do not have the prediction's shape.
    """
    targets = prediction.align(targets)
    if targets.shape != prediction.batch_shape:
        raise PathKernelError(
            f"The prediction has shape {tuple(prediction.batch_shape)}, but the targets have {tuple(targets.shape)}. "
            "Give the targets of the predicted inputs."
        )
    if isinstance(prediction, RealPrediction):
        levels = (torch.arange(points, dtype=torch.float64) + 0.5) / points
        needed = (2 * prediction.cdf(targets) - 1).abs().flatten()
        return levels, (needed <= levels[:, None]).double().mean(1)
    if isinstance(prediction, CategoricalPrediction):
        stated, held = prediction.probs.amax(1), (prediction.mode == targets).double()
    else:
        stated, held = prediction.mean.flatten(), targets.flatten()
    groups = stated.argsort().tensor_split(min(points, len(stated)))
    return torch.stack([stated[rows].mean() for rows in groups]), torch.stack([held[rows].mean() for rows in groups])


def _vector(values: Any) -> Tensor:
    return as_targets(values).detach().cpu().double().flatten()


def _axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot  # slow, and it picks a backend

    return pyplot.subplots()[1] if ax is None else ax
