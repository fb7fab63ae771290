"""Decodes images onto canvases: arrays of one shape, which the device can crop in batches."""

import dataclasses
import math
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image

from fsljax.core import preemption, threads
from fsljax.core.progress import progress
from fsljax.data import crops
from fsljax.data.dataset import ImageSet

# Each canvas is stored flat, as one row of bytes, because a TPU would pad its last two axes to whole tiles.
CanvasRows = UInt8[np.ndarray, "image byte"]
Bytes = TypeVar("Bytes", np.ndarray, Array)

_SWAP_AXES = Image.Transpose.TRANSPOSE
_CHUNK = 4096  # The number of images that are decoded between two checks for a request to stop.


def shape_for_crops(sizes: Int[np.ndarray, "image 2"], size: int, min_area: float) -> tuple[int, int]:
    """Returns the width and height of a canvas for crops that cover at least `min_area` of an image.

    On a square image, the narrowest such crop is then `size` pixels wide, so it need not be upsampled. On an
    oblong image, which is squashed to fit, the crop has as many pixels in total. The canvas is never larger
    than the images. A few outsized ones are shrunk, and enlarge each side by at most a quarter.
    """
    side = math.ceil(size / math.sqrt(min_area / crops.MAX_ASPECT))
    usual = np.ceil(1.25 * np.quantile(sizes, 0.95, axis=0, method="higher")).astype(int)
    width, height = np.minimum(np.minimum(sizes.max(0), usual), side).tolist()
    return width, height


@dataclasses.dataclass(frozen=True, eq=False)
class Canvases:
    """A set of images as canvases of one shape. Indexing it decodes the images.

    Each image lies at the top left of its canvas, and a side that is too long is shrunk to fit. Boxes are
    relative to the image's size, so squashing an image in this way distorts no crop.
    """

    images: ImageSet  # Its `sizes` must have been filled in by `survey.survey`.
    shape: tuple[int, int]  # The width and height of every canvas.
    interpolation: str
    regions: Float[np.ndarray, "image 4"] | None = None  # If given, this box of each image fills its canvas.
    draft: bool = False  # Lets a large JPEG be decoded at a smaller scale, which is much quicker.

    @property
    def row_bytes(self) -> int:
        return 3 * math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return len(self.images) * self.row_bytes

    def extents(self, indices: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch 2"]:
        """Returns the width and height that these images have on their canvases."""
        if self.regions is not None:
            return np.full((*indices.shape, 2), self.shape, np.int32)
        return np.minimum(np.asarray(self.images.sizes)[indices], self.shape).astype(np.int32)

    def __getitem__(self, indices: Int[np.ndarray, " image"]) -> CanvasRows:
        """Decodes these images."""
        rows = np.zeros((len(indices), self.row_bytes), np.uint8)
        for row, index in zip(rows, indices.tolist(), strict=True):
            self._paint(row, index)
        return rows

    def decode_all(self, title: str) -> CanvasRows:
        """Decodes the whole set in threads, and shows its progress."""
        rows = np.zeros((len(self.images), self.row_bytes), np.uint8)
        with progress(title, len(rows), "images") as advance:
            for start in range(0, len(rows), _CHUNK):
                preemption.stop_if_requested()
                chunk = range(len(rows))[start : start + _CHUNK]
                threads.visit_all(lambda index: self._paint(rows[index], index), chunk)
                advance(len(chunk))
        return rows

    def _paint(self, row: UInt8[np.ndarray, " byte"], index: int) -> None:
        """Decodes the image `index` into `row`, which is its flat canvas."""
        extent = self.extents(np.asarray(index))
        region = crops.WHOLE_IMAGE if self.regions is None else self.regions[index]
        # How many times larger the region is in the original than on the canvas, along each axis.
        shrinkage = (region[2:] - region[:2]) * np.asarray(self.images.sizes)[index] // extent
        image = self.images.open(index, reduce=max(int(shrinkage.min()), 1) if self.draft else 1)
        width, height = extent.tolist()
        # Pillow rearranges the pixels several times as fast as a strided copy in NumPy.
        columns = crops.resized(image, region, (width, height), self.interpolation).transpose(_SWAP_AXES)
        for channel, plane in enumerate(columns.split()):
            unfolded(row, self.shape)[:width, channel, :height] = plane


def unfolded(rows: Bytes, shape: tuple[int, int]) -> Bytes:
    """Unfolds stored rows to [..., width, 3, height]. The width comes first, since it is resized first."""
    return rows.reshape(*rows.shape[:-1], shape[0], 3, shape[1])
