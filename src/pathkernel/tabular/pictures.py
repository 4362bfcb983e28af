"""Folders of images."""

import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.tabular.images import open_image

SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm", ".pgm"),
}
MOST_IMAGES = 100_000
THUMBNAIL_SIDE = 128
SMALL_FILE = 4096  # bytes; such a file is its own thumbnail


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def image_files(folder: Path) -> list[Path]:
    """All images below ``folder``, sorted. Hidden files and folders, which systems leave behind, are passed over."""

    def walk() -> Iterator[Path]:
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            yield from (
                Path(parent, name) for name in files if name[0] != "." and Path(name).suffix.lower() in SUFFIXES
            )

    files = sorted(islice(walk(), MOST_IMAGES + 1))
    if len(files) > MOST_IMAGES:
        raise PathKernelError(f"{folder} has more than {MOST_IMAGES:,} images, which is the limit. Use a sample.")
    return files


def thumbnail(file: Path) -> bytes:
    image = open_image(file, THUMBNAIL_SIDE)
    if file.stat().st_size <= SMALL_FILE:
        return file.read_bytes()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def picture(stored: bytes) -> Image.Image:
    return open_image(io.BytesIO(stored), THUMBNAIL_SIDE)


def read_pictures(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """The ``image``, ``thumbnail`` and first ``subfolder`` of each readable file, by its path; and notes."""
    files = image_files(path) if path.is_dir() else [path]
    found, unreadable = {}, []
    with progress("Reading images", len(files)) as advance:
        for file in files:
            try:
                parts = file.relative_to(path).parts
                found[file_name(file)] = (file, thumbnail(file), file_name(parts[0]) if len(parts) > 1 else None)
            except PathKernelError as error:
                unreadable.append(error)
            advance()
    if not found:
        raise unreadable[0] if unreadable else PathKernelError(f"{path} has no images. Give a table's file, or images.")
    notes = [f"Unreadable images ({len(unreadable):,} in all) were left out. {unreadable[0]}"] if unreadable else []
    return pd.DataFrame.from_dict(found, orient="index", columns=["image", "thumbnail", "subfolder"]), notes


def file_name(path: Path | str) -> str:
    """Names that are not valid Unicode still have to fit into CSV and Parquet."""
    return os.fsencode(path).decode(errors="backslashreplace")
