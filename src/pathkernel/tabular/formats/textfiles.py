"""Files of text, plain or compressed, and copies of them with some passages replaced."""

import bz2
import codecs
import gzip
import lzma
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.formats.grid import MOST_BYTES, check_bytes

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc-jp", "cp949", "gb18030", "big5"),
]
BEYOND_ASCII = re.compile(r"[A-Za-z]{0,12}[^\x00-\x7f][^\s,;|\"]{0,12}")

Passage = tuple[int, int, str]
"""Where a passage starts and ends, in characters, and the text to put in its place."""


def format_suffix(path: Path) -> str:
    """
    >>> format_suffix(Path("reviews.CSV.gz")), format_suffix(Path("reviews.json"))
    ('.csv', '.json')
    """
    inner = path.with_suffix("") if path.suffix.lower() in OPENERS else path
    return inner.suffix.lower()


def open_bytes(path: Path, mode: str) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, mode)


@dataclass(frozen=True)
class TextFile:
    """A file's bytes, and its ``text`` without a byte-order mark."""

    path: Path
    raw: bytes
    text: str
    encoding: str

    @classmethod
    def read(cls, path: Path, encoding: str | None) -> "TextFile":
        with open_bytes(path, "rb") as file:
            raw = file.read(MOST_BYTES + 1)
        check_bytes(len(raw), path)
        if encoding is None:
            found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)
            encoding = (found["encoding"] or "utf-8").replace("ascii", "utf-8")  # so that any label can be written
        try:
            return cls(path, raw, raw.decode(encoding).removeprefix("\ufeff"), codecs.lookup(encoding).name)
        except LookupError:
            raise PathKernelError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or shift-jis.") from None
        except UnicodeError as error:
            raise PathKernelError(f"{path} is not {encoding} text ({error}). Name its --encoding.") from None

    def notes(self, given: str | None) -> list[str]:
        """Says which encoding was taken, with a word to check it by, unless it is UTF-8 or was ``given``."""
        if given or self.encoding.startswith("utf-8"):
            return []
        word = BEYOND_ASCII.search(self.text)
        example = f", which gives {word[0]!r}" if word else ""
        return [f"{self.path.name} was read as {self.encoding}{example}. If that is wrong, pass --encoding."]

    def write(self, passages: Iterable[Passage], out: Path) -> None:
        """Writes the file's own bytes to ``out``, but for the ``passages``, which are in order."""
        codec = self._codec_without_mark()
        offset = len(self.raw) - len(self.text.encode(codec))  # the byte-order mark
        pieces, done = [self.raw[:offset]], 0
        for start, end, replacement in passages:
            kept = len(self.text[done:start].encode(codec))
            pieces += [self.raw[offset : offset + kept], self._encoded(replacement, codec)]
            offset += kept + len(self.text[start:end].encode(codec))
            done = end
        with open_bytes(out, "wb") as file:
            file.writelines([*pieces, self.raw[offset:]])

    def _codec_without_mark(self) -> str:
        if self.encoding in ("utf-16", "utf-32"):
            is_big_endian = self.raw.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            return f"{self.encoding}-{'be' if is_big_endian else 'le'}"
        return self.encoding.removesuffix("-sig")

    def _encoded(self, text: str, codec: str) -> bytes:
        try:
            return text.encode(codec)
        except UnicodeError:
            raise PathKernelError(
                f"{self.path} was read as {codec}, which cannot hold {text!r}. "
                "If it has another encoding, pass --encoding. Otherwise save it as UTF-8."
            ) from None
