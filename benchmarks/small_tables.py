"""The estimators beside gradient boosting, on few rows: python -m benchmarks.small_tables DATA

The first rows of each set train, and all others test.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from benchmarks.label_sets import DEVELOPMENT, HELD_BACK, LabelSet, numbered
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor


def thresholds():
    """A rule of sharp thresholds on 5 of 20 columns, as a tree would draw it, with 3% of the labels flipped."""
    random = np.random.default_rng(0)
    x = random.lognormal(size=(3000, 20))
    true = ((x[:, 0] > 1.5) & (x[:, 1] < 1.2)) | ((x[:, 2] > 2.5) & (x[:, 3] > 0.7)) | (x[:, 4] < 0.2)
    return LabelSet(numbered(x), (true ^ (random.random(3000) < 0.03)).astype(int))


def generated(inputs, target):
    return LabelSet(numbered(inputs), target)


def sets(data):
    """Each set, with its number of training rows."""
    public = {"adult": 700, "bank": 1000, "cancer": 200, "digits": 400, "concrete": 500}
    found = {name: ((DEVELOPMENT | HELD_BACK)[name](data), rows) for name, rows in public.items()}
    clusters = datasets.make_classification(3000, 30, n_informative=5, n_classes=3, random_state=1)
    friedman = datasets.make_friedman1(2000, 20, noise=1, random_state=0)
    found |= {"5 of 30 columns": (generated(*clusters), 500), "friedman": (generated(*friedman), 400)}
    return found | {"thresholds": (thresholds(), 500)}


def score(model, X, y, rows):
    return 100 * model.fit(X[:rows], y[:rows]).score(X[rows:], y[rows:])


def main():
    torch.set_num_threads(1)
    print("set: accuracy or R² in %, of pathkernel and of gradient boosting")
    for name, (labelled, rows) in sets(Path(sys.argv[1])).items():
        own = PathKernelRegressor if labelled.regression else PathKernelClassifier
        peer = HistGradientBoostingRegressor if labelled.regression else HistGradientBoostingClassifier
        ours = score(own(record=False), labelled.X, labelled.true, rows)
        theirs = score(peer(), pd.get_dummies(labelled.X), labelled.true, rows)
        print(f"{name}, {rows} rows: {ours:.1f}, {theirs:.1f}")


if __name__ == "__main__":
    main()
