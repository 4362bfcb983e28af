"""Tensors as pictures, and pictures as data that a page can hold."""

import base64
import io
import math
from typing import Any

import numpy as np
import torch
from PIL import Image

LARGEST_SIDE = 192
SMALLEST_SIDE = 8  # anything narrower is more likely a few rows of numbers
SHEET_COLUMNS = 16
SHEET_TILES = SHEET_COLUMNS**2


def as_picture(value: Any) -> Image.Image | None:
    """``value`` as a thumbnail, or None where it is not shaped like an image.

    Takes PIL images, and tensors or arrays shaped HW, CHW or HWC. A flat vector of square length is folded.

    >>> as_picture(torch.randn(3, 32, 20)).size, as_picture(torch.randn(784)).size, as_picture(torch.randn(10))
    ((20, 32), (28, 28), None)
    """
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    pixels = channels_last(value) if isinstance(value, np.ndarray) else None
    if pixels is not None:
        value = Image.fromarray(as_bytes(pixels))
    if not isinstance(value, Image.Image):
        return None
    picture = value.convert("L" if value.mode in ("1", "L") else "RGB")
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return picture


def channels_last(array: np.ndarray) -> np.ndarray | None:
    if array.dtype.kind not in "fiub":
        return None
    array = array.squeeze()
    side = math.isqrt(array.size)
    if array.ndim == 1 and array.dtype.kind in "fu" and side**2 == array.size:
        array = array.reshape(side, side)
    if array.ndim == 3 and array.shape[-1] not in (3, 4):
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3:  # without red, green and blue, show the channels' mean
        array = array[..., :3] if array.shape[-1] in (3, 4) else array.mean(-1)
    return array if array.ndim in (2, 3) and min(array.shape[:2]) >= SMALLEST_SIDE else None


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Bytes and values in [0, 1] keep their brightness. Others, such as standardised ones, are stretched to fit."""
    if pixels.dtype == np.uint8:
        return pixels
    pixels = pixels.astype(np.float32)
    if not np.isfinite(pixels).all():
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 1:
        pixels = (pixels - low) / (high - low or 1)
    return (pixels * 255 + 0.5).astype(np.uint8)


def data_url(picture: Image.Image, *, quality: int | None = None) -> str:
    """Without ``quality``, small pictures are exact, since they are shown enlarged."""
    buffer = io.BytesIO()
    exact = quality is None and max(picture.size) <= 64
    picture.save(buffer, "WEBP", lossless=exact, quality=quality or 85, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


class SheetWriter:
    """Packs pictures into shared images, which compress better and decode faster than as many files would.

    Sheets are appended to ``sheets`` and encoded as they fill, so that few pictures are in memory at once.
    """

    def __init__(self, sheets: list[Any], *, side: int, quality: int) -> None:
        self._sheets, self._side, self._quality = sheets, side, quality
        self._waiting: list[Image.Image] = []
        self._index = 0

    def add(self, picture: Image.Image) -> int:
        """The picture's tile, counted over all sheets."""
        if not self._waiting:
            self._index = len(self._sheets)
            self._sheets.append(None)
        if max(picture.size) > self._side:
            picture = picture.copy()
            picture.thumbnail((self._side, self._side))
        tile = self._index * SHEET_TILES + len(self._waiting)
        self._waiting.append(picture)
        if len(self._waiting) == SHEET_TILES:
            self.flush()
        return tile

    def flush(self) -> None:
        pictures, self._waiting = self._waiting, []
        if not pictures:
            return
        sizes = [picture.size for picture in pictures]
        pitch = 8 * math.ceil(max(map(max, sizes)) / 8)  # the codec's blocks then never straddle two pictures
        canvas = Image.new("RGB", (SHEET_COLUMNS * pitch, math.ceil(len(pictures) / SHEET_COLUMNS) * pitch))
        for place, picture in enumerate(pictures):
            row, column = divmod(place, SHEET_COLUMNS)
            canvas.paste(picture, (column * pitch, row * pitch))
        self._sheets[self._index] = {"url": data_url(canvas, quality=self._quality), "pitch": pitch, "sizes": sizes}
