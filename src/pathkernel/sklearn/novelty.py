"""Which inputs are unlike the training data: further from all of it than training rows are from each other."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.neighbors import NearestNeighbors

from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.geometry import row_count, term_matrix
from pathkernel.sklearn.training import select
from pathkernel.tabular.features import Features, Inputs

SAMPLE = 3000  # training rows to compare with
PROBES = 1000  # of which these set the usual distance
USUAL = 0.99
REASONS = {"numbers": "unusual numbers", "terms": "unusual text", "vectors": "unusual content"}
LEAST_DISTANCE = {"numbers": 1.0, "terms": 0.3, "vectors": 0.0}  # for data so repetitive that neighbours coincide


def reference_sample(inputs: Inputs, features: Features, seed: int) -> Inputs:
    """Without copies, which would make the usual distance between rows zero."""
    rows = torch.randperm(row_count(inputs), generator=torch.Generator().manual_seed(seed))[:SAMPLE]
    originals = np.unique(Layout(select(inputs, rows), features).copies, return_index=True)[1]
    return select({name: inputs[name] for name in (*REASONS, "weights") if name in inputs}, rows[np.sort(originals)])


def points(inputs: Inputs, part: str, features: Features) -> Any:
    if part != "terms":
        return inputs[part].float().numpy()
    return term_matrix(inputs, features)


def is_distant(inputs: Inputs, reference: Inputs, part: str, features: Features) -> np.ndarray:
    known = points(reference, part, features)
    search = NearestNeighbors(algorithm="brute", metric="cosine" if part == "terms" else "euclidean").fit(known)
    usual = np.quantile(search.kneighbors(known[:PROBES], min(2, known.shape[0]))[0][:, -1], USUAL)
    return search.kneighbors(points(inputs, part, features), 1)[0][:, 0] > max(usual, LEAST_DISTANCE[part])


def unfamiliar(table: pd.DataFrame, inputs: Inputs, reference: Inputs, features: Features) -> np.ndarray:
    """For each row, why it is unlike the training data, or an empty string. Named columns come before distances."""
    reasons = np.full(len(table), "", object)
    for encoder in features.encoders:
        values = table[encoder.column]
        for row in np.flatnonzero(encoder.surprises(values)):
            new = "new" if features.kinds[encoder.column] == "category" else "out of range"
            reason = f"{encoder.column} is {'missing' if pd.isna(values.iloc[row]) else new}"
            reasons[row] = f"{reasons[row]}; {reason}".removeprefix("; ")
    for part, reason in REASONS.items():
        if part in reference:
            reasons[is_distant(inputs, reference, part, features) & (reasons == "")] = reason
    return reasons
