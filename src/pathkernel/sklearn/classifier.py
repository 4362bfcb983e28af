"""The classifier."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pathkernel.audit.classes import pair_counts
from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn.base import PathKernelEstimator, checked_weights
from pathkernel.sklearn.validation import Validation
from pathkernel.tabular.features import Inputs

MOST_CLASSES = 1000
MOST_CONFUSIONS = 200


class PathKernelClassifier(ClassifierMixin, PathKernelEstimator):
    """A small network for tables, texts and images, which can say which training rows made a prediction.

    Args:
        encoder: The name or folder of a pretrained text or image model to put in front.
        keep: Columns to use although they look like identifiers.
        steps: The least length of training. By default it is chosen on held-out rows.
        calibrate: False holds no rows out. That is faster, and leaves the probabilities uncalibrated.
        record: False gives up `explain` and `audit`.
        class_weight: How much the rows of each class count: a mapping, or "balanced" to make all classes count alike.
        random_state: The seed.

    Attributes:
        columns_: The kind of each column in use.
        ignored_: Why each other column is not used.
        held_out_: The accuracy, log loss, recall of each class and commonest confusions on held-out rows.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = PathKernelClassifier(steps=30).fit(X, y)
        >>> model.predict(X[[0, 60]]).tolist(), model.explain(X[:2]).contributions.shape
        ([0, 1], torch.Size([2, 150]))
    """

    def __init__(
        self,
        *,
        encoder: str | None = None,
        keep: Collection[str] = (),
        steps: int | None = None,
        calibrate: bool = True,
        record: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            encoder=encoder, keep=keep, steps=steps, calibrate=calibrate, record=record, random_state=random_state
        )
        self.class_weight = class_weight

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

    def _class_weights(self, y: np.ndarray) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        return checked_weights(compute_sample_weight(self.class_weight, y), len(y))

    def _calibrate(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        return {"temperature": validation.temperature()}

    def _quality(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        names = target["classes"]
        labels, predicted = validation.labels.numpy(), validation.outputs.argmax(1).numpy()
        counts = pair_counts(labels, predicted, len(names))
        weights = np.bincount(labels, validation.weights.numpy(), len(names))
        hits = np.bincount(labels, validation.weights.numpy() * (labels == predicted), len(names))
        classes = [
            {"label": name, "rows": int(rows), "recall": float(hits[index] / weights[index]) if rows else None}
            for index, (name, rows) in enumerate(zip(names, counts.sum(1), strict=True))
        ]
        np.fill_diagonal(counts, 0)
        commonest = np.argsort(-counts, axis=None, kind="stable")[: min(MOST_CONFUSIONS, np.count_nonzero(counts))]
        confusions = [
            {"label": names[given], "predicted": names[taken], "rows": int(counts[given, taken])}
            for given, taken in zip(*np.unravel_index(commonest, counts.shape), strict=True)
        ]
        return {
            "rows": len(labels),
            "accuracy": float(hits.sum() / weights.sum()),
            "baseline_accuracy": float(weights.max() / weights.sum()),
            "log_loss": validation.log_loss(target["temperature"]),
            "classes": classes,
            "confusions": confusions,
        }
