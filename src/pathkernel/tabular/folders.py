"""Folders that hold a file for each example, an image or a text, in a subfolder for each class."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.bitmaps import IMAGE_SUFFIXES
from pathkernel.tabular.formats.parquet import PARQUET_SUFFIXES
from pathkernel.tabular.spelling import spelling, words_of

MOST_FILES = 100_000
TEXT_SUFFIXES = {".txt", ".text", ".md", ".eml", ""}
TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".jsonl", *PARQUET_SUFFIXES}
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Sorted, and cut short past the limit. Hidden files and folders, which systems leave behind, are passed over."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        found += [file for file in files if file.suffix.lower() in suffixes]
        if len(found) > MOST_FILES:
            break
    return sorted(found)


def holds_parquet_parts(folder: Path) -> bool:
    """Whether the folder is one table: Parquet files and partitions, with nothing else but its writer's own markers."""
    entries = list(folder.glob("[!._]*"))
    is_divided = len({SPLITS.get(words_of(entry.name)[0]) for entry in entries}) > 1
    are_parts = all(entry.suffix.lower() in PARQUET_SUFFIXES or "=" in entry.name for entry in entries)
    return are_parts and not is_divided and bool(files_in(folder, PARQUET_SUFFIXES))


def file_name(path: Path | str) -> str:
    """Names that are not valid Unicode still have to fit into CSV and Parquet."""
    return os.fsencode(path).decode(errors="backslashreplace")


@dataclass(frozen=True)
class ExampleFolder:
    """The examples' ``files`` under ``path``, sorted. The subfolders that name classes are ``depth`` levels down."""

    path: Path
    kind: Literal["image", "text"]
    files: list[Path]
    depth: int

    @classmethod
    def at(cls, path: Path) -> "ExampleFolder | None":
        """None where ``path`` is a table, be it a file or a folder of Parquet parts. One image is a folder too."""
        if not path.is_dir():
            return cls(path, "image", [path], 0) if path.suffix.lower() in IMAGE_SUFFIXES else None
        if holds_parquet_parts(path):
            return None
        images = files_in(path, IMAGE_SUFFIXES)
        texts = files_in(path, TEXT_SUFFIXES)
        if not images and not texts:
            raise PathKernelError(f"{path} has no images or texts. Give a table's file. {table_hint(path)}".rstrip())
        # Images often have a text each beside them, such as a caption.
        are_images = 2 * len(images) >= len(texts)
        files = images if are_images else texts
        if len(files) > MOST_FILES:
            raise PathKernelError(f"{path} has more than {MOST_FILES:,} files, which is the limit. Use a sample.")
        return cls(path, "image" if are_images else "text", files, class_depth(path, files))

    def label(self, file: Path) -> str | None:
        folders = file.relative_to(self.path).parts[:-1]
        return file_name(folders[self.depth]) if len(folders) > self.depth else None

    def split(self, file: Path) -> str | None:
        """The part of the data that a file is in: "train", "validation" or "test", or None."""
        folders = file.relative_to(self.path).parts[:-1]
        if not 0 < self.depth <= len(folders):
            return None
        return SPLITS.get(spelling(folders[self.depth - 1]))


def class_depth(path: Path, files: list[Path]) -> int:
    """How many levels of folders lie above the classes: one that wraps all the rest, as archives have, or splits."""
    chains = {file.relative_to(path).parts[:-1] for file in files}
    depth = 0
    while True:
        names = {chain[depth] for chain in chains if len(chain) > depth}
        with_subfolders = {chain[depth] for chain in chains if len(chain) > depth + 1}
        splits = {name for name in names if spelling(name) in SPLITS}
        if splits and (splits == names or (len(splits) > 1 and splits & with_subfolders)):
            return depth + 1
        if len(names) != 1 or not with_subfolders:
            return depth
        depth += 1


def table_hint(path: Path) -> str:
    """Points to a table in the folder, which may be what the user meant."""
    tables = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in TABLE_SUFFIXES)
    return f"If the labels are in {tables[0]}, give that file." if tables else ""
