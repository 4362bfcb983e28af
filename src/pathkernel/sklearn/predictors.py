"""Predicts each row's label from the other rows, with whatever suits its columns.

The recorded network is made to be explained. An audit needs predictions that never saw their own label, and these
models give them from one fit, where the network would take one for each fold.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from torch import Tensor

from pathkernel.audit.ridge import (
    LeftOutKernelRidge,
    LeftOutRidge,
    explained_share,
    radial_kernel,
    radial_ridge,
    stacked,
)
from pathkernel.audit.values import Predictor
from pathkernel.sklearn.geometry import codes_of, numbers_of, one_hot, term_matrices
from pathkernel.sklearn.network import ramps
from pathkernel.sklearn.training import select
from pathkernel.tabular.features import Features, Inputs

MOST_EXACT = 3500
"""Rows whose whole Gram matrix is factorised. The cost grows with the cube."""
TREES = 50
MOST_IN_TREE = 4000
MOST_BOOSTED_COLUMNS, MOST_BOOSTED_OUTPUTS = 40, 12
MANY_ROWS = 8000
"""From here on boosting beats the other models for classes. For numbers it helps at any size."""
MOST_COMPARED_CODES = 150
MOST_LINEAR = 1200
FEWEST_IN_CODE = 3
RAMPS = 6


class LeftOutPredictor:
    """From targets (N, C), a prediction for each row from the rows outside its group of ``copies``.

    Each column of text, the images, and the other columns together get their own models. The blend of those is fitted
    on their left-out predictions, so a column that says nothing gets no weight.
    """

    def __init__(self, inputs: Inputs, features: Features, copies: np.ndarray, seed: int) -> None:
        _, firsts, self._groups = np.unique(copies, return_index=True, return_inverse=True)
        inputs = select(inputs, firsts)
        self._members = sparse.csr_matrix(one_hot(self._groups[:, None], len(firsts)).T)
        self._table = None
        self._models: list[Predictor] = []
        if len(firsts) < 3:
            return
        if "numbers" in inputs or "codes" in inputs:
            self._table = TableModels(inputs, features, seed)
        for terms in term_matrices(inputs, features):
            self._models += text_models(terms)
        if "vectors" in inputs:
            self._models += vector_models(inputs["vectors"])

    def __call__(self, targets: np.ndarray) -> np.ndarray:
        means = self._members @ targets / np.bincount(self._groups)[:, None]
        means = means.astype(np.float32)
        predictions = [model(means) for model in self._models]
        if self._table is not None:
            predictions += self._table(means)
        return stacked(predictions or [np.zeros_like(means) + means.mean(0)], means)[self._groups]


class TableModels:
    """A forest, an additive model, and kernel machines and boosted trees on the columns that the forest uses."""

    def __init__(self, inputs: Inputs, features: Features, seed: int) -> None:
        codes = one_hot(codes_of(inputs, features, {"category", "date", "time"}), features.codes)
        counts = codes.getnnz(axis=0)
        commonest = np.argsort(-counts, kind="stable")[: np.sum(counts >= FEWEST_IN_CODE)]
        numbers = numbers_of(inputs)
        compared = codes[:, commonest[:MOST_COMPARED_CODES]].toarray()
        self._columns = np.hstack([numbers, compared, np.zeros((len(numbers), 1), np.float32)])
        self._seed = seed
        self._models: list[Predictor] = []
        if numbers.shape[1] <= MOST_LINEAR:
            self._models.append(additive_model(inputs, codes[:, commonest[: MOST_LINEAR - numbers.shape[1]]]))
        self._is_informed = False

    def __call__(self, targets: np.ndarray) -> list[np.ndarray]:
        predicted, importances = out_of_bag(self._columns, targets, self._seed)
        if not self._is_informed:
            self._is_informed = True
            self._models += self._informed(importances, targets.shape[1], explained_share(predicted, targets))
        return [predicted, *(model(targets) for model in self._models)]

    def _informed(self, importances: np.ndarray, outputs: int, explained: float) -> Iterator[Predictor]:
        """The models that lean on the forest's ``importances``."""
        rows, width = self._columns.shape
        columns = torch.from_numpy(self._columns / np.maximum(self._columns.std(0), 0.3))
        # The forest saw every label. Among many columns, those that it chose would predict even random labels.
        if width > rows / 4 or (explained < -0.02 and width > rows / 30):
            yield radial_ridge(columns, width=1)
            return
        useless = 0.8 * np.quantile(importances[importances > 0], 0.25) if importances.any() else 0
        yield radial_ridge(columns * torch.from_numpy(importances - useless).float().clamp_min(0).sqrt(), width=0.4)
        if rows < MANY_ROWS:
            yield radial_ridge(columns * torch.from_numpy(importances).float().sqrt(), width=1)
        if (outputs == 1 and rows >= 200) or (rows >= MANY_ROWS and outputs <= MOST_BOOSTED_OUTPUTS):
            yield partial(boosted, self._columns[:, np.argsort(-importances)[:MOST_BOOSTED_COLUMNS]])


def boosted(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Gradient-boosted trees, by folds."""
    leaves = int(np.clip(np.sqrt(len(columns)) / 10, 8, 63))
    options = {"learning_rate": 0.2, "max_iter": 50, "max_leaf_nodes": leaves, "min_samples_leaf": 10}
    options |= {"early_stopping": False, "random_state": 0}
    folds = KFold(5, shuffle=True, random_state=0)
    if targets.shape[1] == 1:
        return cross_val_predict(HistGradientBoostingRegressor(**options), columns, targets[:, 0], cv=folds)[:, None]
    model, classes = HistGradientBoostingClassifier(l2_regularization=1, **options), targets.argmax(1)
    predicted = np.zeros_like(targets)
    for trained, held in folds.split(columns):
        model.fit(columns[trained], classes[trained])
        predicted[np.ix_(held, model.classes_)] = model.predict_proba(columns[held])[:, : len(model.classes_)]
    return predicted


def forest_for(
    columns: np.ndarray, targets: np.ndarray, seed: int, *, weights: np.ndarray | None = None, oob: bool = False
) -> RandomForestRegressor:
    """A fitted forest. Of two classes' ``targets`` it predicts only the second, which says it all."""
    rows, outputs = targets.shape
    forest = RandomForestRegressor(
        TREES,
        min_samples_leaf=3,
        max_features=min(0.5, 1.5 / np.sqrt(columns.shape[1])),
        max_samples=max(2, min(int(0.6 * rows), MOST_IN_TREE, 300_000 // outputs)),
        oob_score=oob,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a row in every tree, in a tiny table
        return forest.fit(columns, targets[:, -1] if outputs <= 2 else targets, weights)


def out_of_bag(columns: np.ndarray, targets: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's prediction by the trees that were grown without it, and the importance of each column."""
    forest = forest_for(columns, targets, seed, oob=True)
    predicted = forest.oob_prediction_.reshape(len(targets), -1)
    if targets.shape[1] == 2:
        predicted = np.hstack([1 - predicted, predicted])
    return predicted, forest.feature_importances_


def additive_model(inputs: Inputs, codes: sparse.csr_matrix) -> Predictor:
    numbers = torch.from_numpy(numbers_of(inputs))
    ranks = inputs.get("ranks", numbers[:, :0])
    if RAMPS * ranks.shape[1] > MOST_LINEAR / 4:
        ranks = ranks[:, :0]

    def lift(rows: Tensor) -> Tensor:
        marks = torch.from_numpy(codes[rows.numpy()].toarray())
        return torch.cat([numbers[rows], 2 * ramps(ranks[rows], RAMPS), marks, numbers.new_ones(len(rows), 1)], 1)

    return LeftOutRidge(torch.arange(len(numbers)), lift)


def text_models(terms: sparse.csr_matrix) -> list[Predictor]:
    """Noisier labels need a higher penalty, so the blend gets to choose."""
    if terms.shape[0] > MOST_EXACT:
        return [partial(by_folds, terms)]
    return kernel_models(torch.from_numpy((terms @ terms.T).toarray()), penalties=(1.2, 6))


def vector_models(vectors: Tensor) -> list[Predictor]:
    if len(vectors) > MOST_EXACT:
        return [radial_ridge(vectors, width=1, landmarks=2000)]
    return kernel_models(radial_kernel(vectors.float(), vectors.float(), width=1), penalties=(0.12, 0.6))


def kernel_models(gram: Tensor, penalties: tuple[float, ...]) -> list[Predictor]:
    return [LeftOutKernelRidge(gram.clone(), penalty) for penalty in penalties]


def by_folds(terms: sparse.csr_matrix, targets: np.ndarray) -> np.ndarray:
    model = Ridge(alpha=2.5, solver="lsqr", tol=1e-2)
    folds = KFold(10 if targets.shape[1] <= 5 else 5, shuffle=True, random_state=0)
    return cross_val_predict(model, terms, targets, cv=folds).reshape(targets.shape)
