"""Boxes, and the pixels in them. A box is (x0, y0, x1, y1), relative to the image's width and height."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

Boxes = Float[np.ndarray, "*batch 4"]
Sizes = Int[np.ndarray, "*batch 2"]

WHOLE_IMAGE = np.array([0, 0, 1, 1], np.float32)
MAX_ASPECT = 4 / 3  # Of a random crop: its longer side over its shorter.
MIN_AREA = 0.08  # The usual least share of an image that a random crop covers.
_TRIES = 10
DRAWS = 2 * _TRIES + 2  # The random numbers that one crop uses.
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def random_boxes(
    draws: Float[np.ndarray, "*batch draws"],
    sizes: Sizes,
    min_area: float = MIN_AREA,
    within: Boxes = WHOLE_IMAGE,
) -> Boxes:
    """Random resized crops, distributed as torchvision's, but with sides that need not be whole pixels.

    A crop lies `within` a region and covers at least `min_area` of the whole image (COSOC's least-area
    rule), or as much of a smaller region as its aspect ratio allows.
    """
    extent = within[..., 2:] - within[..., :2]
    region = (extent * sizes)[..., None, :]
    least = np.minimum(min_area / extent.prod(-1), 1)[..., None]
    area = (least + (1 - least) * draws[..., :_TRIES]) * region.prod(-1)
    aspect = MAX_ASPECT ** (2 * draws[..., _TRIES : 2 * _TRIES] - 1)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], -1)) / region
    fits = (sides <= 1).all(-1)
    first = np.take_along_axis(sides, fits.argmax(-1)[..., None, None], -2)[..., 0, :]
    # If no try fits: the largest central crop whose aspect ratio is allowed.
    largest = np.minimum(region[..., ::-1] * MAX_ASPECT / region, 1)[..., 0, :]
    found = fits.any(-1, keepdims=True)
    side = np.where(found, first, largest)
    corner = (1 - side) * np.where(found, draws[..., 2 * _TRIES : DRAWS], 0.5)
    corners = [within[..., :2] + extent * point for point in (corner, corner + side)]
    return np.concatenate(corners, -1).clip(0, 1).astype(np.float32)


def spread_boxes(count: int, min_area: float = MIN_AREA) -> Float[np.ndarray, "count 4"]:
    """One set for every image, since a single random draw may be a poor one.

    Areas are evenly spaced over a random crop's usual range. The smallest box is central, and the others
    go round it by the golden angle.
    """
    turn = np.arange(count)[:, None]
    side = np.sqrt(min_area + (1 - min_area) * 0.8 * (turn + 0.5) / count)
    corner = (1 - side) * (0.5 + 0.5 * np.sqrt(turn / count) * np.cos(2.4 * turn - [0, np.pi / 2]))
    return np.concatenate([corner, corner + side], -1).astype(np.float32)


def center_boxes(sizes: Sizes, fraction: float, squash: bool) -> Boxes:
    """The middle `fraction` of each side or, without `squash`, a square from the shorter side."""
    side = fraction * (np.ones(sizes.shape) if squash else sizes.min(-1, keepdims=True) / sizes)
    return np.concatenate([(1 - side) / 2, (1 + side) / 2], -1).astype(np.float32)


def grid_boxes(
    sides: Sequence[int], factors: Float[np.ndarray, "*batch grid"]
) -> Float[np.ndarray, "*batch cell 4"]:
    """The cells of each grid, row by row, enlarged about their centres by its factor and then clipped."""
    cells = np.array(
        [(x, y, side, grid) for grid, side in enumerate(sides) for y, x in np.ndindex(side, side)]
    )
    corners = [cells[:, :2] + 0.5 + sign * factors[..., cells[:, 3], None] / 2 for sign in (-1, 1)]
    return (np.concatenate(corners, -1) / cells[:, 2:3]).clip(0, 1).astype(np.float32)


def inside(boxes: Boxes, regions: Boxes) -> Boxes:
    """From boxes relative to their regions, to boxes relative to the image."""
    return np.tile(regions[..., :2], 2) + boxes * np.tile(regions[..., 2:] - regions[..., :2], 2)


def enlarge(boxes: Boxes, factor: float) -> Boxes:
    """As in COSOC's code, a box shifts where it meets the top or left, and is cut at the bottom or right."""
    side = boxes[..., 2:] - boxes[..., :2]
    corner = np.maximum(boxes[..., :2] - side * (factor - 1) / 2, 0)
    return np.concatenate([corner, np.minimum(corner + side * factor, 1)], -1)


def area(boxes: Boxes) -> Float[np.ndarray, "*batch"]:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


def iou(a: Boxes, b: Boxes) -> Float[np.ndarray, "*batch"]:
    shared = area(np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1))
    return shared / (area(a) + area(b) - shared)


def cut(
    image: Image.Image, boxes: Iterable[Float[np.ndarray, "4"]], size: int, interpolation: str = "bilinear"
) -> UInt8[np.ndarray, "box size size 3"]:
    """Resizes each box to a square on the host. `fsljax.data.resize` does the same on the device."""
    return np.stack(
        [np.asarray(resized(image, box, (size, size), interpolation)) for box in np.asarray(boxes)]
    )


def resized(
    image: Image.Image, box: Float[np.ndarray, "4"], shape: tuple[int, int], interpolation: str
) -> Image.Image:
    """Resizes a box to this width and height, with antialiasing. A box with x0 > x1 comes out mirrored."""
    x0, y0, x1, y1 = box.tolist()
    edges = min(x0, x1) * image.width, y0 * image.height, max(x0, x1) * image.width, y1 * image.height
    crop = image.resize(shape, _FILTERS[interpolation], edges)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if x0 > x1 else crop
