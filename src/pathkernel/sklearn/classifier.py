"""The classifier."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn.base import PathKernelEstimator
from pathkernel.sklearn.validation import Validation, temperature
from pathkernel.tabular.features import Inputs

MOST_CLASSES = 1000


class PathKernelClassifier(ClassifierMixin, PathKernelEstimator):
    """A small network for tables, texts and images, which can say which training rows made a prediction.

    ``encoder`` names a pretrained text or image model. ``keep`` lists columns to use although they look like
    identifiers. ``steps`` is the least length of training, by default chosen on held-out rows. ``calibrate=False``
    holds none out: it is faster, and leaves the probabilities uncalibrated. ``record=False`` gives up `explain` and
    `audit`. After fitting, ``columns_``, ``ignored_`` and ``held_out_`` say what was used and how well it did.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = PathKernelClassifier(steps=30).fit(X, y)
    >>> model.predict(X[[0, 60]]).tolist(), model.explain(X[:2]).contributions.shape
    ([0, 1], torch.Size([2, 150]))
    """

    @property
    def classes_(self) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self._fitted.target["classes"], self._fitted.target["dtype"])

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, at a temperature that was fitted on held-out rows."""
        return (self._evaluate(X)[0] / self._fitted.target["temperature"]).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def output(self, model: nn.Module, batch: Inputs) -> Tensor:
        """The log-odds of each query's label, as `predict_proba` gives them."""
        logits, labels = model(**batch) / self._fitted.target["temperature"], batch["labels"][:, None]
        return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)

    def _describe_target(self, y: np.ndarray) -> dict[str, Any]:
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise PathKernelError(f"There is only one class, {classes.tolist()[0]!r}. Add examples of another.")
        if len(classes) > MOST_CLASSES:
            raise PathKernelError(f"There are {len(classes):,} classes, and the limit is {MOST_CLASSES:,}. Merge some.")
        return {"classes": classes.tolist(), "dtype": classes.dtype.str, "temperature": 1.0}

    def _labels(self, y: np.ndarray, target: dict[str, Any]) -> Tensor:
        indices = pd.Index(target["classes"]).get_indexer(pd.Index(y))
        if (indices < 0).any():
            raise PathKernelError(f"Training had no class {y[indices < 0].tolist()[0]!r}. Give labels from classes_.")
        return torch.from_numpy(indices).long()

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        return self.classes_[labels.astype(int)]

    def _calibrate(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> tuple[dict, dict]:
        logits, labels = validation.outputs, validation.labels
        divisor = temperature(logits, labels)
        return {"temperature": divisor}, {
            "rows": len(labels),
            "accuracy": float((logits.argmax(1) == labels).double().mean()),
            "baseline_accuracy": int(labels.bincount().max()) / len(labels),
            "log_loss": float(F.cross_entropy(logits / divisor, labels)),
        }
