"""Image files as the pixels that a viewer shows."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pathkernel.core.errors import PathKernelError

ImageSource = Path | bytes | Image.Image

WITHOUT_DECODER = {".heic", ".heif"}  # unless the program has registered a plugin, such as pillow-heif
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm", *WITHOUT_DECODER),
}
THUMBNAIL_SIDE = 128
SMALL_FILE = 4096  # bytes; such a file is its own thumbnail


def is_image(cell: Any) -> bool:
    if not isinstance(cell, bytes):
        return isinstance(cell, Path | Image.Image)
    try:
        with opened(cell):
            return True
    except PathKernelError:
        return False


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """The image, not yet decoded. Whatever fails while it is open is reported under its name."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                yield image
    except (OSError, ValueError, SyntaxError, AttributeError, Image.DecompressionBombError) as error:
        if isinstance(source, Path) and source.suffix.lower() in WITHOUT_DECODER:
            raise PathKernelError(f"{source} is HEIC, which cannot be read. Convert it to JPEG.") from None
        name = "A cell" if isinstance(source, bytes) else source
        raise PathKernelError(f"{name} is not a readable image ({error}). Remove or replace it.") from None


def open_image(source: ImageSource, side: int, levels: Sequence[float] | None = None) -> Image.Image:
    """An upright RGB image on white.

    Args:
        source: A file, its bytes, or a PIL image.
        side: Large JPEG files are decoded no larger than this needs.
        levels: The values of black and white in an image of more than 8 bits. See `levels_of`.
    """
    with opened(source) as file:
        if file is not source:
            file.draft("RGB", (side, side))
        image = ImageOps.exif_transpose(file)
    if is_deep(image):
        image = in_eight_bits(image, levels or usual_levels(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def is_deep(image: Image.Image) -> bool:
    """Pillow's own conversion would clip such an image to black or white."""
    return image.mode.startswith(("I", "F"))


def finite_pixels(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=float), posinf=0, neginf=0)


def usual_levels(image: Image.Image) -> tuple[float, float]:
    """The conventional range that holds the pixels."""
    if image.mode.startswith("I;16"):
        return 0, 2**16
    pixels = finite_pixels(image)
    for white in (1, 2**8, 2**16):
        if pixels.min() >= 0 and pixels.max() <= white:
            return 0, white
    return pixels.min(), pixels.max()


def levels_of(sources: Iterable[ImageSource]) -> list[float] | None:
    """The range that the deep images among ``sources`` really use, such as 12 of their 16 bits; None without any.

    One range for a whole data set keeps a dark image darker than a bright one.
    """
    extremes = []
    for source in sources:
        with opened(source) as image:
            if is_deep(image):
                pixels = finite_pixels(image)
                extremes += [float(pixels.min()), float(pixels.max())]
    return [min(0.0, *extremes), max(extremes)] if extremes else None


def in_eight_bits(image: Image.Image, levels: Sequence[float]) -> Image.Image:
    black, white = levels
    scaled = 256 * (finite_pixels(image) - black) / (white - black or 1)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def thumbnail(source: Path | bytes) -> bytes:
    """A small image file. Raises `PathKernelError` if ``source`` cannot be decoded."""
    levels = levels_of([source])
    image = open_image(source, THUMBNAIL_SIDE, levels)
    if levels is None and isinstance(source, Path) and source.stat().st_size <= SMALL_FILE:
        return source.read_bytes()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def picture(stored: bytes) -> Image.Image:
    """The image of a `thumbnail`."""
    return open_image(stored, THUMBNAIL_SIDE)
