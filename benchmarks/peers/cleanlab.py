"""cleanlab. `python -m benchmarks.peers.cleanlab CSV TARGET` audits a table."""

import sys
import time

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from cleanlab.regression.rank import get_label_quality_scores as get_value_quality_scores
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from pathkernel.tabular.features import Features

FLAG_BELOW = 0.05  # of the median quality: the default of Datalab's regression check


def findings(labels, predictions):
    """Its rankings and its flags, from out-of-sample probabilities or values."""
    if predictions.ndim == 1:
        qualities = [get_value_quality_scores(labels, predictions, method=method) for method in ("outre", "residual")]
        return [-quality for quality in qualities], qualities[0] < FLAG_BELOW * np.median(qualities[0])
    methods = "self_confidence", "normalized_margin"
    rankings = [-get_label_quality_scores(labels, predictions, method=method) for method in methods]
    return rankings, find_label_issues(labels, predictions, n_jobs=1)


def matrix_of(X):
    """What scikit-learn's models get. Images have the same features as in pathkernel."""
    if "image" in X:
        return Features.fit(X, keep=(), encoder=None, seed=0)(X)["vectors"].float().numpy()
    if "text" in X:
        words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        letters = TfidfVectorizer(ngram_range=(3, 3), analyzer="char_wb", min_df=2, sublinear_tf=True)
        return make_union(words, letters).fit_transform(X["text"])
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")
    return make_column_transformer(numbers, remainder=OneHotEncoder(sparse_output=False)).fit_transform(X)


def models_for(X, y):
    """pathkernel's network, and the scikit-learn models that suit the data."""
    if y.dtype.kind == "f":
        network = PathKernelRegressor(calibrate=False, record=False)
        return {"network": network, "linear": RidgeCV(), "boosting": HistGradientBoostingRegressor()}
    models = {"network": PathKernelClassifier(calibrate=False, record=False)}
    if "image" in X or "text" in X:
        return models | {"linear": LogisticRegression(C=0.003 if "image" in X else 3, max_iter=200)}
    boosting = HistGradientBoostingClassifier(early_stopping=True, random_state=0)
    return models | {"linear": LogisticRegression(max_iter=200), "boosting": boosting}


def out_of_sample(name, model, X, y):
    """Predictions from five folds."""
    inputs = X if name == "network" else matrix_of(X)
    if y.dtype.kind == "f":
        return cross_val_predict(model, inputs, y, cv=KFold(5, shuffle=True, random_state=0))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(model, inputs, y, cv=folds, method="predict_proba")


def attempts(X, y):
    """For each model: the rankings, the flags, and the seconds of CPU that they took."""
    found = {}
    for name, model in models_for(X, y).items():
        start = time.process_time()
        found[name] = *findings(y, out_of_sample(name, model, X, y)), time.process_time() - start
    return found


def table_findings(X, y):
    """From five folds of pathkernel's network."""
    return findings(y, out_of_sample("network", models_for(X, y)["network"], X, y))


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    table_findings(table.drop(columns=sys.argv[2]), pd.factorize(table[sys.argv[2]])[0])
