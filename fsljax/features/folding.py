"""Fits a picture of any shape into a square without cropping it."""

import math

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from fsljax.data import crops

FOLD_ABOVE = 3.0  # A picture is folded if the ratio of its longer side to its shorter exceeds this.


def cut_folded(
    image: Image.Image, boxes: Float[np.ndarray, "box 4"], size: int, interpolation: str
) -> UInt8[np.ndarray, "box size size 3"]:
    """Resizes each box to a square as `crops.cut` does, but folds a very long picture.

    Squashing would leave such a picture's objects only a few pixels wide. It is cut into pieces instead,
    which are stacked like the lines of a text. Their number is odd, so that no cut goes through the middle,
    where most subjects are.
    """
    aspect = max(image.size) / min(image.size)
    if aspect <= FOLD_ABOVE:
        return crops.cut(image, boxes, size, interpolation)
    count = max(int(math.sqrt(aspect)) // 2 * 2 + 1, 3)
    wide = image.width > image.height
    # Each piece is first resized to a whole square, since `count` need not divide `size`.
    strip = (count * size, size) if wide else (size, count * size)
    squares = []
    for box in boxes:
        pieces = np.split(np.asarray(crops.resized(image, box, strip, interpolation)), count, int(wide))
        stacked = Image.fromarray(np.concatenate(pieces, int(not wide)))
        squares.append(np.asarray(crops.resized(stacked, crops.WHOLE_IMAGE, (size, size), interpolation)))
    return np.stack(squares)
