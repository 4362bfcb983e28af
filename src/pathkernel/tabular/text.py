"""Text as its weightiest words, word pairs and letter triples, under TF-IDF."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from pathkernel.tabular.columns import Arrays, Encoder

VOCABULARY = 8000  # for each analyser. Explaining costs in proportion to the parameters, so more is not free
MOST_TERMS = 256  # for each text
UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # in Chinese and Japanese, each character counts as a word
ANALYSERS: list[dict[str, Any]] = [
    {"ngram_range": (1, 2), "token_pattern": rf"[{UNSPACED}]|[^\W{UNSPACED}]+"},
    {"ngram_range": (3, 3), "analyzer": "char_wb"},
]


def as_texts(values: pd.Series) -> list[str]:
    return [unicodedata.normalize("NFKC", str(value)) for value in values.astype(object).where(values.notna(), "")]


@dataclass(frozen=True)
class Terms(Encoder):
    """One vocabulary for each analyser, from term to inverse document frequency. Rows are padded to ``width``."""

    column: str
    vocabularies: list[dict[str, float]]
    width: int

    @classmethod
    def fit(cls, values: pd.Series) -> Self:
        texts = as_texts(values)
        vocabularies, lengths = [], np.zeros(len(texts))
        for options in ANALYSERS:
            # The two blanks put one term in every vocabulary, so that texts with nothing in common are no error.
            vectorizer = TfidfVectorizer(min_df=2, max_features=VOCABULARY, **options)
            lengths += vectorizer.fit_transform([*texts, "_", "_"]).getnnz(axis=1)[:-2]
            vocabularies.append(dict(zip(vectorizer.get_feature_names_out(), vectorizer.idf_.tolist(), strict=True)))
        return cls(str(values.name), vocabularies, int(np.clip(np.quantile(lengths, 0.95), 16, MOST_TERMS)))

    @property
    def entries(self) -> int:
        return sum(map(len, self.vocabularies))

    def __call__(self, values: pd.Series) -> Arrays:
        texts, blocks = as_texts(values), []
        for vocabulary, options in zip(self.vocabularies, ANALYSERS, strict=True):
            vectorizer = TfidfVectorizer(vocabulary=list(vocabulary), sublinear_tf=True, **options)
            vectorizer.idf_ = np.array(list(vocabulary.values()))
            blocks.append(vectorizer.transform(texts))
        return heaviest(sparse.hstack(blocks).tocoo(), self.width)


def heaviest(matrix: sparse.coo_matrix, width: int) -> Arrays:
    """The columns and values of each row's ``width`` largest entries, padded with zeros."""
    order = np.lexsort((matrix.col, -matrix.data, matrix.row))
    rows = matrix.row[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = places < width
    terms, weights = (np.zeros((matrix.shape[0], width), dtype) for dtype in (np.int32, np.float32))
    terms[rows[kept], places[kept]] = matrix.col[order][kept]
    weights[rows[kept], places[kept]] = matrix.data[order][kept]
    return {"terms": terms, "weights": weights}
