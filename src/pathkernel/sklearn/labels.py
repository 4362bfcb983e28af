"""The audit of encoded rows, for the estimators and the command."""

import numpy as np

from pathkernel.audit.classes import judge_classes
from pathkernel.audit.values import judge_values
from pathkernel.audit.verdict import Verdict
from pathkernel.results.findings import MANY_WRONG
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.predictors import LeftOutPredictor

BY_LEFT_OUT = (
    "Each label was predicted from the other examples, by a blend of models that suit the columns. How often the "
    "surest of those predictions disagree with their labels shows how many labels are wrong."
)
COARSE = 0.25
"""The share of different rows in a table whose columns cannot tell most examples apart."""
BY_CHANCE = "many rows are alike in every column, and a label that varies among them may do so by chance"


def judge_rows(layout: Layout, labels: np.ndarray, seed: int) -> Verdict:
    """``labels`` are floats for regression, and anything else for classes."""
    predict = LeftOutPredictor(layout.inputs, layout.features, layout.copies, seed)
    if labels.dtype.kind == "f":
        return judge_values(predict, labels).with_evidence(layout.points, labels)
    names, classes = np.unique(labels, return_inverse=True)
    scores = predict(np.eye(len(names), dtype=np.float32)[classes])
    found = judge_classes(scores, classes).with_evidence(layout.points, classes).named(names.tolist())
    is_coarse = len(np.unique(layout.encodings)) < COARSE * len(np.unique(layout.copies))
    if is_coarse and (found.summary.expected or 0) > MANY_WRONG * len(labels):
        return found.withdrawn(labels, BY_CHANCE)
    return found
