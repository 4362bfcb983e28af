"""The readers, under the names that the commands still use."""

from pathlib import Path

from pathkernel.cli.options import Training
from pathkernel.tabular import reading
from pathkernel.tabular.dataset import Dataset, SourceRows, in_words
from pathkernel.tabular.reading import read_new
from pathkernel.tabular.spelling import column_named
from pathkernel.tabular.style import Style

__all__ = ["AUDIT_COLUMNS", "Data", "Rows", "column_named", "in_words", "read_labelled", "read_new"]

AUDIT_COLUMNS = ("row", "label", "suggested", "score", "flagged")
Data, Rows = Dataset, SourceRows


def read_labelled(path: Path, training: Training, style: Style) -> Dataset:
    return reading.read_labelled(path, target=training.target, task=training.task, ignore=training.ignore, style=style)
