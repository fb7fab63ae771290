"""Reads and applies the EXIF orientation of an image.

Pillow's `exif_transpose` is not used, because it raises on damaged metadata and cannot turn an array.
"""

from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image

Pixels = TypeVar("Pixels", Image.Image, np.ndarray)

# For each orientation that is not upright, the same correction for a PIL image and for an array.
_CORRECTIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, lambda x: x[:, ::-1]),
    3: (Image.Transpose.ROTATE_180, lambda x: x[::-1, ::-1]),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, lambda x: x[::-1]),
    5: (Image.Transpose.TRANSPOSE, lambda x: x.swapaxes(0, 1)),
    6: (Image.Transpose.ROTATE_270, lambda x: np.rot90(x, -1)),
    7: (Image.Transpose.TRANSVERSE, lambda x: x[::-1, ::-1].swapaxes(0, 1)),
    8: (Image.Transpose.ROTATE_90, lambda x: np.rot90(x, 1)),
}


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation of a loaded image. Loading matters, because it turns a TIFF upright."""
    if image.format == "JPEG" and "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # Damaged metadata leaves the pixels usable, and viewers show them unrotated.
        return 1


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Undoes an EXIF orientation, on a PIL image or on an array [height, width, ...]."""
    if orientation not in _CORRECTIONS:
        return pixels
    transposition, on_array = _CORRECTIONS[orientation]
    return pixels.transpose(transposition) if isinstance(pixels, Image.Image) else on_array(pixels)


def swaps_axes(orientation: int) -> bool:
    return 5 <= orientation <= 8
