"""Whatever the estimators are given, as a DataFrame with named columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.utils import check_array

from pathkernel.core.errors import PathKernelError
from pathkernel.report.images import LARGEST_SIDE
from pathkernel.tabular.bitmaps import open_image

MOST_ROWS = 500_000
MOST_COLUMNS = 4_000


def has_names(X: Any) -> bool:
    return hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)


def as_table(X: Any) -> pd.DataFrame:
    """Takes a DataFrame, a 2-D array, or a list of texts or of images. Unnamed columns are ``x0``, ``x1``, ...

    >>> as_table(["Fine.", "Awful."]).shape, list(as_table([[1, "a"]]).columns)
    ((2, 1), ['x0', 'x1'])
    """
    if isinstance(X, pd.DataFrame):
        table = X
    elif has_names(X):  # another library's DataFrame
        table = pd.DataFrame({name: np.asarray(X[name]) for name in X.columns})
    elif is_one_column(X):
        table = pd.DataFrame({0: pd.Series(list(X), dtype=object)})
    else:
        mixed = isinstance(X, list | tuple) and any(isinstance(cell, str) for row in X[:1] for cell in np.ravel(row))
        table = pd.DataFrame(check_array(X, dtype=object if mixed else None, ensure_all_finite=False))
    if table.empty:
        raise PathKernelError(f"The data has shape {table.shape}. Give at least one row and one column.")
    if table.columns.has_duplicates:
        raise PathKernelError(f"Two columns are named {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    names = list(X.columns) if has_names(X) else [f"x{index}" for index in range(table.shape[1])]
    return table.set_axis(names, axis=1).reset_index(drop=True).infer_objects()


def is_one_column(X: Any) -> bool:
    flat = isinstance(X, list | tuple | pd.Series) or (isinstance(X, np.ndarray) and X.ndim == 1)
    return flat and any(isinstance(item, str | Path | Image.Image) for item in X)


def shown(cells: dict[str, Any], kinds: Mapping[str, str]) -> list[Any]:
    """One row as a report takes it: images, texts, and a mapping of the rest."""
    images = [open_image(cell, LARGEST_SIDE) for name, cell in cells.items() if kinds[name] == "image"]
    texts = [cell for name, cell in cells.items() if kinds[name] == "text" and isinstance(cell, str)]
    values = {name: cell for name, cell in cells.items() if kinds[name] not in ("image", "text")}
    return [*images, *texts, {"label (column)" if name == "label" else name: cell for name, cell in values.items()}]


def check_size(rows: int, columns: int) -> None:
    if rows > MOST_ROWS:
        raise PathKernelError(f"The data has more than {MOST_ROWS:,} rows, which is the limit. Use a sample of it.")
    if columns > MOST_COLUMNS:
        raise PathKernelError(f"The data has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Leave some out.")
