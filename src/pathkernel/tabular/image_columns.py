"""Columns of a table that name images, or hold them."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.tabular.bitmaps import IMAGE_SUFFIXES, is_image, thumbnail
from pathkernel.tabular.cells import as_text, place_of
from pathkernel.tabular.values import READABLE, SAMPLE

MOST_NAMED = 10


def sample_of(cells: pd.Series) -> list[Any]:
    spaced = cells.iloc[:: len(cells) // SAMPLE + 1]
    return [cell for cell in spaced if isinstance(cell, bytes) or as_text(cell).strip()]


def names_images(cells: pd.Series) -> bool:
    """Whether the cells are embedded images, or the names of image files. Web addresses are not fetched."""
    sample = sample_of(cells)
    if not sample or isinstance(sample[0], bytes):
        return bool(sample) and is_image(sample[0])
    texts = [as_text(cell).strip().lower() for cell in sample]
    files = sum(text.endswith(tuple(IMAGE_SUFFIXES)) and "://" not in text for text in texts)
    return files >= READABLE * len(sample)


def relative_path(cell: Any) -> Path:
    """A table that was made on Windows works anywhere."""
    return Path(PureWindowsPath(as_text(cell).strip()).as_posix())


def find_root(cells: pd.Series, table: Path) -> Path | None:
    """The folder that the paths start from: the table's own, the working one, or one beside the table."""
    paths = [relative_path(cell) for cell in sample_of(cells)]

    def hits(root: Path) -> int:
        return sum((root / path).is_file() for path in paths)

    for root in (table.parent, Path()):
        if hits(root):
            return root
    found = {root: hits(root) for root in sorted(table.parent.glob("[!.]*/"))}
    most = max(found.values(), default=0)
    best = [root for root, count in found.items() if count == most > 0]
    best = [root for root in best if root.name.startswith(table.stem)] or best
    if len(best) > 1:
        raise PathKernelError(
            f"The images of column {cells.name!r} could be those in {best[0]} or in {best[1]}. "
            "Put the folder's name in the cells."
        )
    return best[0] if best else None


def find_images(cells: pd.Series, table: Path) -> pd.Series | None:
    """Each row's image, as its path or its bytes. None if the files are not there."""
    if any(isinstance(cell, bytes) for cell in sample_of(cells)):
        return cells.map(lambda cell: cell if isinstance(cell, bytes) else b"")
    root = find_root(cells, table)
    return None if root is None else cells.map(lambda cell: root / relative_path(cell))


def read_thumbnails(images: Mapping[Any, Path | bytes]) -> tuple[dict[Any, bytes], list[str]]:
    """The thumbnail of each image that can be read, under the same key, and a note on the others."""
    found, errors = {}, []
    with progress("Reading images", len(images)) as advance:
        for key, image in images.items():
            try:
                found[key] = thumbnail(image)
            except PathKernelError as error:
                errors.append(error)
            advance()
    if not found:
        raise errors[0]
    if not errors:
        return found, []
    note = f"Unreadable images ({len(errors):,} in all) were left out. {errors[0]}"
    others = [place_of(key if isinstance(key, int) else str(key)) for key in images if key not in found][1:]
    return found, [f"{note} Others: {', '.join(others[:MOST_NAMED])}." if others else note]
