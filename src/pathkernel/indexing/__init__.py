"""The index: one short vector for each training example, so that a question needs no replay and no recording."""

from pathkernel.indexing.index import Index
from pathkernel.indexing.opening import build_index, load_index
from pathkernel.indexing.results import Candidates

__all__ = ["Candidates", "Index", "build_index", "load_index"]
