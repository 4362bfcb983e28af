"""The regressor."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import check_array
from torch import Tensor, nn

from pathkernel.core.errors import PathKernelError
from pathkernel.results.explanation import Explanation
from pathkernel.sklearn.base import PathKernelEstimator
from pathkernel.sklearn.intervals import ErrorModel
from pathkernel.sklearn.network import TableNetwork, evaluate
from pathkernel.sklearn.training import select
from pathkernel.sklearn.validation import Validation
from pathkernel.tabular.features import Inputs
from pathkernel.uncertainty.laplace import Posterior, posterior
from pathkernel.uncertainty.likelihoods import Gaussian
from pathkernel.uncertainty.predictions import Prediction


class PathKernelRegressor(RegressorMixin, PathKernelEstimator):
    """A small network that predicts a number with error bars, and can say which training rows made a prediction.

    Args:
        encoder: The name or folder of a pretrained text or image model to put in front.
        keep: Columns to use although they look like identifiers.
        steps: The least length of training. By default it is chosen on held-out rows.
        calibrate: False holds no rows out. That is faster, and leaves the error bars uncalibrated.
        record: False gives up `explain` and `audit`.
        random_state: The seed.

    Attributes:
        columns_: The kind of each column in use.
        ignored_: Why each other column is not used.
        held_out_: The RMSE, R² and coverage of 90% intervals on held-out rows.

    Examples:
        >>> X = np.linspace(0, 1, 100)[:, None]
        >>> model = PathKernelRegressor(steps=50).fit(X, 1000 * X[:, 0])
        >>> mean, std = model.predict([[0.5], [9.0]], return_std=True)
        >>> bool(abs(mean[0] - 500) < 20), bool(std[1] > std[0])
        (True, True)
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predicts a value for each row.

        Args:
            X: The N rows.
            return_std: Whether to return the standard deviations of the errors too.

        Returns:
            The predictions (N,), or a pair of those and the standard deviations.
        """
        if not return_std:
            return self._targets(self._evaluate(X)[0][:, 0].numpy())
        predicted, deviations, _ = self._forecast(X)
        return self._targets(predicted), self._fitted.target["scale"] * deviations

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Bounds that hold the true value, at low predictions as often as at high ones.

        They follow the held-out errors, so they can be lopsided. If no training value was negative, no bound is.

        Args:
            X: The N rows.
            coverage: The share of true values that the bounds should hold.

        Returns:
            The lower and the upper bounds, each (N,).

        Raises:
            PathKernelError: If ``coverage`` is not between 0 and 1.
        """
        if not 0 < coverage < 1:
            raise PathKernelError(f"coverage is {coverage!r}. Give a share between 0 and 1, such as 0.9.")
        predicted, deviations, errors = self._forecast(X)
        low, high = map(self._targets, errors.bounds(predicted, deviations, coverage))
        if self._fitted.target.get("never_negative"):
            return np.maximum(low, 0), np.maximum(high, 0)
        return low, high

    def _forecast(self, X: Any) -> tuple[np.ndarray, np.ndarray, ErrorModel]:
        """Standardised predictions, with the standard deviations and the model of their errors."""
        outputs, hidden = self._evaluate(X)
        belief = Posterior.from_state_dict(self._fitted.tensors["posterior"], self.network_.head, Gaussian())
        found = belief.predict(hidden.float())
        noise = float(found.noise.mean())
        errors = error_model({"noise": noise, "spread": noise} | self._fitted.target)
        predicted = outputs[:, 0].numpy()
        return predicted, errors.deviation(predicted, leverage(found).numpy()), errors

    def output(self, model: nn.Module, batch: Inputs) -> Tensor:
        """The prediction less the training mean, which would round the small steps of training away if it is large."""
        return self._fitted.target["scale"] * model(**batch)[:, 0]

    def explain(self, X: Any, y: Any = None) -> Explanation:
        """Splits the prediction for each row of ``X`` into one contribution for each training row."""
        why, mean = super().explain(X, y), self._fitted.target["mean"]
        return dataclasses.replace(why, initial=why.initial.double() + mean, prediction=why.prediction.double() + mean)

    def _describe_target(self, y: np.ndarray) -> dict[str, Any]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return {"mean": float(y.mean()), "scale": float(y.std()) or 1.0, "never_negative": bool(y.min() >= 0)}

    def _labels(self, y: np.ndarray, target: dict[str, Any]) -> Tensor:
        return torch.from_numpy((y.astype(float) - target["mean"]) / target["scale"]).float()

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        return self._fitted.target["mean"] + self._fitted.target["scale"] * labels.astype(float)

    def _posterior(self, network: TableNetwork, data: Inputs) -> dict[str, Tensor]:
        return last_layer_posterior(network, data).state_dict()

    def _calibrate(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        predicted = validation.outputs[:, 0].double().numpy()
        residuals = validation.labels.double().numpy() - predicted
        counted = validation.weights.numpy() > 1e-9
        counted |= not counted.any()
        leverages = held_out_leverages(validation, data)
        return dataclasses.asdict(ErrorModel.fit(predicted[counted], residuals[counted], leverages[counted]))

    def _quality(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        labels, predicted, errors = validation.labels, validation.outputs[:, 0].numpy(), error_model(target)
        low, high = errors.bounds(predicted, errors.deviation(predicted, held_out_leverages(validation, data)), 0.9)
        squared_error = validation.mean(validation.misses)
        variance = validation.mean((labels - validation.mean(labels)).square())
        return {
            "rows": len(labels),
            "rmse": target["scale"] * math.sqrt(squared_error),
            "baseline_rmse": target["scale"] * math.sqrt(variance),
            "typical_error": target["scale"] * math.sqrt(validation.misses.median()),
            "r2": 1 - squared_error / variance if variance else 0.0,
            "coverage_90": validation.mean(torch.from_numpy((low <= labels.numpy()) & (labels.numpy() <= high))),
        }


def error_model(target: dict[str, Any]) -> ErrorModel:
    curves = (target.get(name, []) for name in ("knots", "sizes", "quantiles"))
    return ErrorModel(target["noise"], target["spread"], *curves)


def held_out_leverages(validation: Validation, data: Inputs) -> np.ndarray:
    parts = []
    for trial in validation.trials:
        hidden = evaluate(trial.network, select(data, trial.fold.held_out))[1]
        belief = last_layer_posterior(trial.network, select(data, trial.fold.trained_on))
        parts.append(leverage(belief.predict(hidden)))
    return torch.cat(parts).numpy()


def leverage(prediction: Prediction) -> Tensor:
    """Model uncertainty in units of the noise, which carries over from the trial networks to the final one."""
    return prediction.model_uncertainty / prediction.noise.clamp(min=1e-30)


def last_layer_posterior(network: TableNetwork, data: Inputs) -> Posterior:
    return posterior(network.head, (evaluate(network, data)[1], data["labels"]), Gaussian())
