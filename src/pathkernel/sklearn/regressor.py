"""The regressor."""

import dataclasses
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from torch import Tensor, nn

from pathkernel.results.explanation import Explanation
from pathkernel.sklearn.base import PathKernelEstimator
from pathkernel.sklearn.network import Network, evaluate
from pathkernel.sklearn.training import select
from pathkernel.sklearn.validation import Validation, variance_terms
from pathkernel.tabular.features import Inputs
from pathkernel.uncertainty.laplace import Posterior, posterior
from pathkernel.uncertainty.likelihoods import Gaussian
from pathkernel.uncertainty.predictions import Prediction

HALF_WIDTH_90 = NormalDist().inv_cdf(0.95)


class PathKernelRegressor(RegressorMixin, PathKernelEstimator):
    """`PathKernelClassifier`'s twin for a numeric target, with the same options, and with error bars.

    >>> X = np.linspace(0, 1, 100)[:, None]
    >>> mean, std = PathKernelRegressor(steps=50).fit(X, 1000 * X[:, 0]).predict([[0.5], [9.0]], return_std=True)
    >>> bool(abs(mean[0] - 500) < 20), bool(std[1] > std[0])
    (True, True)
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictions and, with ``return_std``, the standard deviations of their errors.

        The variance comes from the posterior of the last layer, with its two terms refitted on held-out rows.
        """
        outputs, hidden = self._evaluate(X)
        mean, target = self._targets(outputs[:, 0].numpy()), self._fitted.target
        if not return_std:
            return mean
        belief = Posterior.from_state_dict(self._fitted.tensors["posterior"], self.network_.head, Gaussian())
        found = belief.predict(hidden.float())
        variance = target.get("noise", found.noise) + target.get("spread", found.noise) * leverage(found)
        return mean, target["scale"] * variance.sqrt().numpy()

    def output(self, model: nn.Module, batch: Inputs) -> Tensor:
        """The prediction less the training mean, which would round the small steps of training away if it is large."""
        return self._fitted.target["scale"] * model(**batch)[:, 0]

    def explain(self, X: Any, y: Any = None) -> Explanation:
        """Splits the prediction for each row of ``X`` into one contribution for each training row."""
        why, mean = super().explain(X, y), self._fitted.target["mean"]
        return dataclasses.replace(why, initial=why.initial.double() + mean, prediction=why.prediction.double() + mean)

    def _describe_target(self, y: np.ndarray) -> dict[str, Any]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return {"mean": float(y.mean()), "scale": float(y.std()) or 1.0}

    def _labels(self, y: np.ndarray, target: dict[str, Any]) -> Tensor:
        return torch.from_numpy((y.astype(float) - target["mean"]) / target["scale"]).float()

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        return self._fitted.target["mean"] + self._fitted.target["scale"] * labels.astype(float)

    def _posterior(self, network: Network, data: Inputs) -> dict[str, Tensor]:
        return last_layer_posterior(network, data).state_dict()

    def _calibrate(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> tuple[dict, dict]:
        parts = []
        for trial in validation.trials:
            hidden = evaluate(trial.network, select(data, trial.held_out))[1]
            belief = last_layer_posterior(trial.network, select(data, trial.trained_on))
            parts.append(leverage(belief.predict(hidden)))
        labels, outputs = validation.labels.double().numpy(), validation.outputs[:, 0].double().numpy()
        residuals, variances = labels - outputs, torch.cat(parts).numpy()
        noise, spread = variance_terms(residuals, variances)
        return {"noise": noise, "spread": spread}, {
            "rows": len(labels),
            "rmse": target["scale"] * float(np.sqrt(np.mean(residuals**2))),
            "baseline_rmse": target["scale"] * float(labels.std()),
            "r2": float(r2_score(labels, outputs)),
            "coverage_90": float(np.mean(abs(residuals) <= HALF_WIDTH_90 * np.sqrt(noise + spread * variances))),
        }


def leverage(prediction: Prediction) -> Tensor:
    """Model uncertainty in units of the noise, which carries over from the trial networks to the final one."""
    return prediction.model_uncertainty / prediction.noise.clamp(min=1e-30)


def last_layer_posterior(network: Network, data: Inputs) -> Posterior:
    return posterior(network.head, (evaluate(network, data)[1], data["labels"]), Gaussian())
