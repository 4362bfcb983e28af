"""What the classifier and the regressor share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor, nn

from pathkernel.core.batches import concatenate
from pathkernel.core.errors import PathKernelError
from pathkernel.report import Render
from pathkernel.results.audit import Audit
from pathkernel.results.explanation import Explanation
from pathkernel.run import Run, load
from pathkernel.sklearn import novelty, storage
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.folds import as_column
from pathkernel.sklearn.holding import Holding
from pathkernel.sklearn.labels import BY_LEFT_OUT, judge_rows
from pathkernel.sklearn.network import Shape, TableNetwork, evaluate, untrained
from pathkernel.sklearn.selection import muted_columns, selective
from pathkernel.sklearn.storage import Fitted, RunFolder
from pathkernel.sklearn.training import loss, select, shortest_training, train
from pathkernel.sklearn.validation import FEWEST_ROWS, Validation, validate
from pathkernel.tabular.features import Features, Inputs
from pathkernel.tabular.tables import as_table, check_size, has_names, shown


@dataclass(frozen=True)
class Encoded:
    table: pd.DataFrame
    inputs: Inputs


class PathKernelEstimator(BaseEstimator, ABC):
    def __init__(
        self,
        *,
        encoder: str | None = None,
        keep: Collection[str] = (),
        steps: int | None = None,
        calibrate: bool = True,
        record: bool = True,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.encoder = encoder
        self.keep = keep
        self.steps = steps
        self.calibrate = calibrate
        self.record = record
        self.random_state = random_state

    @abstractmethod
    def _describe_target(self, y: np.ndarray) -> dict[str, Any]:
        """What `_labels` needs to know, as plain data."""

    @abstractmethod
    def _labels(self, y: np.ndarray, target: dict[str, Any]) -> Tensor: ...

    @abstractmethod
    def _targets(self, labels: np.ndarray) -> np.ndarray:
        """The inverse of `_labels`."""

    @abstractmethod
    def _calibrate(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        """More entries for ``target``."""

    @abstractmethod
    def _quality(self, validation: Validation, data: Inputs, target: dict[str, Any]) -> dict[str, Any]:
        """How well the trials did, once they are calibrated."""

    def _class_weights(self, y: np.ndarray) -> np.ndarray | None:
        return None

    def _posterior(self, network: TableNetwork, data: Inputs) -> dict[str, Tensor]:
        return {}

    @abstractmethod
    def output(self, model: nn.Module, batch: Inputs) -> Tensor:
        """The number that is explained, for the methods of ``run_``."""

    @abstractmethod
    def predict(self, X: Any) -> Any: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Measures the quality on held-out rows, and then trains on all rows.

        Args:
            X: A DataFrame, a 2-D array, or a list of texts, image paths or PIL images.
            y: A label for each row.
            sample_weight: How much each row counts, in training and in ``held_out_``.
            groups: For each row, whom or what it is about, where new rows will be about others. The rows of a group are
                held out together, as copies always are.
            time: For each row, a date or a number, where new rows will come later. The latest rows are held out.

        Returns:
            The estimator.

        Raises:
            PathKernelError: If the data cannot be learned from, or nothing can be held out as asked.
        """
        if self.steps is not None and not (isinstance(self.steps, Integral) and self.steps > 0):
            raise PathKernelError(f"steps must be a positive integer or None, but got {self.steps!r}.")
        table = as_table(X)
        check_size(*table.shape)
        y = checked_target(table, y)
        target = self._describe_target(y)
        seed = seed_from(self.random_state)
        features = Features.fit(table, keep=self.keep, encoder=self.encoder, seed=seed)
        data = features(table) | {"labels": self._labels(y, target), "row": torch.arange(len(y))}
        weights = None if sample_weight is None else checked_weights(sample_weight, len(y))
        data |= importance(weights, self._class_weights(y))
        shape = Shape.of(features, data, len(target.get("classes", [None])))
        steps = int(self.steps or shortest_training(len(y)))
        held_out: dict[str, Any] = {}
        if self.calibrate and len(y) >= FEWEST_ROWS:
            holding = Holding.of(table, Layout(data, features), groups, time)
            validation = validate(shape, features, data, holding.folds(seed), steps=self.steps, seed=seed)
            steps = int(validation.steps)
            if validation.shapes[0].number_gains:
                shape = selective(shape, features, data, np.arange(len(y)), seed)
            target |= self._calibrate(validation, data, target)
            held_out = self._quality(validation.weighted(weights), data, target) | holding.facts()
            held_out["muted"] = muted_columns(shape, features)
            if drift := holding.drift(validation, shape, seed):
                held_out["latest"] = self._quality(drift.validation.weighted(weights), data, target) | {"by": drift.by}
        recording = RunFolder() if self.record else None
        path = recording.path if recording else None
        network = train(shape, data, np.arange(len(y)), steps=steps, seed=seed, record=path)
        tensors = {
            "network": dict(network.state_dict()),
            "reference": novelty.reference_sample(data, features, seed),
            "posterior": self._posterior(network, data),
        }
        fitted = Fitted(features, shape, list(table.columns), has_names(X), len(y), steps, target, held_out, tensors)
        return self._adopt(fitted, recording)

    def _adopt(self, fitted: Fitted, recording: RunFolder | None) -> Self:
        self._fitted, self._recording = fitted, recording
        self.network_ = untrained(fitted.shape, 0).eval()
        self.network_.load_state_dict(fitted.tensors["network"])
        self.columns_, self.ignored_, self.held_out_ = fitted.features.kinds, fitted.features.ignored, fitted.held_out
        self.n_features_in_ = len(fitted.names)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.named:
            self.feature_names_in_ = np.array(fitted.names, object)
        return self

    def _table(self, X: Any) -> pd.DataFrame:
        """Columns are matched by name where both sides have names, and otherwise by position."""
        check_is_fitted(self)
        table = as_table(X)
        if self._fitted.named and has_names(X):
            return table
        if table.shape[1] != self.n_features_in_:
            raise PathKernelError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input. Give the columns that it was fitted on."
            )
        return table.set_axis(self._fitted.names, axis=1)

    def encode(self, X: Any) -> Encoded:
        """Does the slow part for images and pretrained encoders once. The result serves as ``X`` after fitting."""
        if isinstance(X, Encoded):
            return X
        table = self._table(X)
        return Encoded(table, self._fitted.features(table))

    def _evaluate(self, X: Any) -> tuple[Tensor, Tensor]:
        inputs = self.encode(X).inputs
        return evaluate(self.network_, inputs, exact=True)

    def unfamiliar(self, X: Any) -> np.ndarray:
        """For each row, why it is unlike the training data, such as "island is new". Familiar rows get ``""``."""
        rows, fitted = self.encode(X), self._fitted
        return novelty.unfamiliar(rows.table, rows.inputs, fitted.tensors.get("reference", {}), fitted.features)

    @property
    def run_(self) -> Run:
        """The recorded training, as a `pathkernel.Run`. Its ids are the positions of the training rows."""
        check_is_fitted(self)
        if self._recording is None:
            raise NotRecordedError("This estimator was fitted with record=False. Fit it with record=True.")
        return load(self._recording.path, self.network_, loss)

    def queries(self, X: Any, y: Any = None) -> Inputs:
        """``X`` as a batch for the methods of ``run_``, labelled with ``y`` or else with the predictions."""
        rows = self.encode(X)
        y = self.predict(rows) if y is None else checked_target(rows.table, y)
        return rows.inputs | {"labels": self._labels(y, self._fitted.target), "row": -1 - torch.arange(len(y))}

    def explain(self, X: Any, y: Any = None) -> Explanation:
        """Splits the log odds of a class, or a predicted value, into one contribution for each training row.

        Args:
            X: The Q rows to explain.
            y: For a classifier, the class to explain for each. By default the predicted one.

        Returns:
            An explanation whose ``contributions`` have the shape (Q, training rows).
        """
        return self.run_.explain(self.queries(X, y), output=self.output)

    def audit(self) -> Audit:
        """Gives each training row the probability that its label is wrong.

        Each label is predicted from the other rows, by models that suit the columns. The network has no part in it.

        Returns:
            A row for each training row, by position. Its ``summary`` says how many labels are expected to be wrong.
        """
        subject = self.run_.subject
        ids, batches = zip(*subject.examples.batches(), strict=True)
        data = concatenate(batches, len(ids[0]))
        data = select(data, data["row"].argsort())
        layout, labels = Layout(data, self._fitted.features), data["labels"].numpy()
        given = self._targets(labels)
        seed = seed_from(self.random_state if isinstance(self.random_state, Integral) else 0)
        found = judge_rows(layout, given.astype(float if labels.dtype.kind == "f" else object), seed)
        return found.as_audit(subject, BY_LEFT_OUT, given.tolist())

    def render(self, training: Any, queries: Any = None) -> Render:
        """What a result's ``report(path, render=...)`` needs to show the rows themselves instead of their encoding."""
        tables = [self._table(X) for X in (training, training if queries is None else queries)]
        if len(tables[0]) != self._fitted.rows:
            raise PathKernelError(f"Training had {self._fitted.rows:,} rows, not {len(tables[0]):,}. Give that data.")
        columns = [{name: table[name].to_numpy(object) for name in self.columns_} for table in tables]

        def show(example: Inputs) -> tuple[Any, ...]:
            row = int(example["row"])  # queries count down from -1
            cells = {name: column[max(row, -1 - row)] for name, column in columns[row < 0].items()}
            return (*shown(cells, self.columns_), {"label": self._targets(example["labels"].numpy())[0]})

        return show

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the estimator and its run into a new folder, without pickle. The run contains the training data."""
        check_is_fitted(self)
        seed = int(self.random_state) if isinstance(self.random_state, Integral) else None
        options = self.get_params() | {"keep": list(self.keep), "random_state": seed}
        if isinstance(weights := options.get("class_weight"), Mapping):  # JSON's keys can only be strings
            options["class_weight"] = [[np.asarray(name).item(), float(weights[name])] for name in weights]
        storage.write(Path(folder), {"class": type(self).__name__, "options": options}, self._fitted, self._recording)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """The estimator that `save` or ``pathkernel fit`` wrote. It reads its run from ``folder`` when asked."""
        stored, fitted, recording = storage.read(Path(folder))
        with storage.reading(Path(folder)):
            if stored["class"] != cls.__name__:
                raise PathKernelError(f"{folder} holds a {stored['class']}. Load it with that class.")
            options = stored["options"]
            if isinstance(options.get("class_weight"), list):
                options["class_weight"] = dict(options["class_weight"])
            return cls(**options)._adopt(fitted, recording)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class NotRecordedError(PathKernelError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` and notebooks can look at such an estimator."""


def checked_target(rows: pd.DataFrame, y: Any) -> np.ndarray:
    if y is None:
        raise PathKernelError("This estimator requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    check_consistent_length(rows, y)
    if (missing := pd.isna(y)).any():
        raise PathKernelError(f"y contains NaN or None, first in row {missing.argmax()}. Leave unlabelled rows out.")
    return y


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = as_column(sample_weight, "sample_weight", rows).to_numpy(float)
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise PathKernelError("Each weight must be a number that is not negative. Correct the others.")
    return weights


def importance(*factors: np.ndarray | None) -> Inputs:
    """The product of the weights that are given, with a mean of 1."""
    given = [factor for factor in factors if factor is not None]
    if not given:
        return {}
    weights = np.prod(given, axis=0)
    if not weights.any():
        raise PathKernelError("All weights are zero. Give some rows a weight above zero.")
    return {"importance": torch.from_numpy(weights / weights.mean()).float()}


def seed_from(random_state: int | np.random.RandomState | None) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
