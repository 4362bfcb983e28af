"""cleanlab. `python -m benchmarks.peers.cleanlab CSV TARGET` audits a table."""

import sys

import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.model_selection import cross_val_predict

from pathkernel.sklearn import PathKernelClassifier


def findings(labels, probabilities):
    """Both of its rankings, and its flags."""
    methods = "self_confidence", "normalized_margin"
    rankings = [-get_label_quality_scores(labels, probabilities, method=method) for method in methods]
    return rankings, find_label_issues(labels, probabilities, n_jobs=1)


def table_findings(X, y):
    """From five folds of the network and training that pathkernel's audit uses, without recording."""
    model = PathKernelClassifier(calibrate=False, record=False)
    return findings(y, cross_val_predict(model, X, y, cv=5, method="predict_proba"))


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    table_findings(table.drop(columns=sys.argv[2]), pd.factorize(table[sys.argv[2]])[0])
