"""Draws and measures boxes, and cuts them out of images on the host.

A box is (x0, y0, x1, y1), from 0 to 1 relative to the image's width and height.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

Boxes = Float[np.ndarray, "*batch 4"]
Sizes = Int[np.ndarray, "*batch 2"]  # Width and height, in pixels.

WHOLE_IMAGE = np.array([0, 0, 1, 1], np.float32)
MAX_ASPECT = 4 / 3  # The largest ratio of a random crop's longer side to its shorter.
MIN_AREA = 0.08  # The smallest share of an image that a random crop covers, by default.
_TRIES = 10  # A random crop takes the first of this many shapes that fits, as in torchvision.
DRAWS = 2 * _TRIES + 2  # The random numbers for one crop: an area and an aspect for each try, then x and y.
_LEAST_CROP = 0.2  # For a smaller share of an image, resizing the whole would waste too much time.
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def random_boxes(
    draws: Float[np.ndarray, "*batch draws"],
    sizes: Sizes,
    min_area: float = MIN_AREA,
    within: Boxes = WHOLE_IMAGE,
) -> Boxes:
    """Returns random resized crops, given `DRAWS` uniform random numbers for each.

    They are distributed as torchvision's are, but their sides need not be whole pixels. A crop lies in the
    region `within`, and covers at least `min_area` of the whole image (COSOC's least-area rule). If the
    region is smaller than that, the crop covers as much of it as the limit on the aspect ratio allows.
    """
    extent = within[..., 2:] - within[..., :2]
    region = (extent * sizes)[..., None, :]  # Its width and height in pixels, with an axis for the tries.
    least = np.minimum(min_area / extent.prod(-1), 1)[..., None]  # `min_area` as a share of the region.
    area = (least + (1 - least) * draws[..., :_TRIES]) * region.prod(-1)
    aspect = MAX_ASPECT ** (2 * draws[..., _TRIES : 2 * _TRIES] - 1)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], -1)) / region  # Relative to the region.
    fits = (sides <= 1).all(-1)
    first = np.take_along_axis(sides, fits.argmax(-1)[..., None, None], -2)[..., 0, :]
    # If no try fits, take the largest central crop whose aspect ratio is allowed.
    largest = np.minimum(region[..., ::-1] * MAX_ASPECT / region, 1)[..., 0, :]
    found = fits.any(-1, keepdims=True)
    side = np.where(found, first, largest)
    corner = (1 - side) * np.where(found, draws[..., 2 * _TRIES : DRAWS], 0.5)
    corners = [within[..., :2] + extent * point for point in (corner, corner + side)]
    return np.concatenate(corners, -1).clip(0, 1).astype(np.float32)


def spread_boxes(count: int, min_area: float = MIN_AREA) -> Float[np.ndarray, "count 4"]:
    """Returns a fixed, well-spread set of boxes, for use instead of a single random draw that may be poor.

    The areas are evenly spaced over the usual range of a random crop. The smallest box is central, and the
    others spiral round it by the golden angle.
    """
    turn = np.arange(count)[:, None]
    side = np.sqrt(min_area + (1 - min_area) * 0.8 * (turn + 0.5) / count)
    corner = (1 - side) * (0.5 + 0.5 * np.sqrt(turn / count) * np.cos(2.4 * turn - [0, np.pi / 2]))
    return np.concatenate([corner, corner + side], -1).astype(np.float32)


def center_boxes(sizes: Sizes, fraction: float, squash: bool, size: int = 0, rounding: str = "none") -> Boxes:
    """Returns each image's centre view.

    With `squash`, it is the middle `fraction` of each side. Without, it is a square whose side is that
    fraction of the image's shorter side. With a `rounding` of `BackboneConfig.crop_rounding`, the box is the
    one that a library keeps when it resizes the image to whole pixels and then crops `size` of them.
    """
    if rounding != "none":
        shorter = int(size / fraction + 1e-6)  # The constant undoes the rounding error of a stored ratio.
        scaled = (
            np.full(sizes.shape, shorter)
            if squash
            else shorter * sizes.astype(int) // sizes.min(-1, keepdims=True)
        )
        margin = (np.floor if rounding == "down" else np.round)((scaled - size) / 2)
        return np.concatenate([margin / scaled, (margin + size) / scaled], -1).astype(np.float32)
    side = fraction * (np.ones(sizes.shape) if squash else sizes.min(-1, keepdims=True) / sizes)
    return np.concatenate([(1 - side) / 2, (1 + side) / 2], -1).astype(np.float32)


def grid_boxes(
    sides: Sequence[int], factors: Float[np.ndarray, "*batch grid"]
) -> Float[np.ndarray, "*batch cell 4"]:
    """Returns the cells of several square grids, one grid after another and row by row.

    Grid i has `sides[i]` cells along a side. Its cells are enlarged about their centres by `factors[..., i]`,
    and then clipped to the image.
    """
    cells = np.array(
        [(x, y, side, grid) for grid, side in enumerate(sides) for y, x in np.ndindex(side, side)]
    )
    corners = [cells[:, :2] + 0.5 + sign * factors[..., cells[:, 3], None] / 2 for sign in (-1, 1)]
    return (np.concatenate(corners, -1) / cells[:, 2:3]).clip(0, 1).astype(np.float32)


def inside(boxes: Boxes, regions: Boxes) -> Boxes:
    """Converts boxes that are relative to `regions` into boxes that are relative to the image."""
    return np.tile(regions[..., :2], 2) + boxes * np.tile(regions[..., 2:] - regions[..., :2], 2)


def enlarge(boxes: Boxes, factor: float) -> Boxes:
    """Scales both sides of each box by `factor`, about its centre.

    As in COSOC's code, a box that crosses the top or left edge is shifted, and one that crosses the bottom or
    right edge is clipped.
    """
    side = boxes[..., 2:] - boxes[..., :2]
    corner = np.maximum(boxes[..., :2] - side * (factor - 1) / 2, 0)
    return np.concatenate([corner, np.minimum(corner + side * factor, 1)], -1)


def area(boxes: Boxes) -> Float[np.ndarray, "*batch"]:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


def iou(a: Boxes, b: Boxes) -> Float[np.ndarray, "*batch"]:
    """Returns the intersection over union of each pair of boxes."""
    shared = area(np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1))
    return shared / (area(a) + area(b) - shared)


def cut(
    image: Image.Image, boxes: Iterable[Float[np.ndarray, "4"]], size: int, interpolation: str = "bilinear"
) -> UInt8[np.ndarray, "box size size 3"]:
    """Resizes each box to a square on the host. `fsljax.data.resize` does the same on the device."""
    return np.stack(
        [np.asarray(resized(image, box, (size, size), interpolation)) for box in np.asarray(boxes)]
    )


def resize_then_cut(
    image: Image.Image, boxes: Iterable[Float[np.ndarray, "4"]], size: int, interpolation: str
) -> UInt8[np.ndarray, "box size size 3"]:
    """Like `cut`, but gives the very pixels of PyTorch's libraries for the rounded boxes of `center_boxes`.

    Those libraries resize the whole image and then crop it. Resizing only the box rounds some pixels the
    other way, which moves a ResNet's feature by up to 0.2%.
    """

    def square(box: Float[np.ndarray, "4"]) -> Image.Image:
        sides = box[2:].astype(float) - box[:2]
        if sides.min() > 0 and sides.prod() > _LEAST_CROP:
            edges = np.concatenate([box[:2], (1, 1)]) * np.tile(size / sides, 2)  # In the resized whole.
            if np.abs(edges - edges.round()).max() < 1e-3:
                left, top, width, height = edges.round().astype(int).tolist()
                whole = image.resize((width, height), _FILTERS[interpolation])
                return whole.crop((left, top, left + size, top + size))
        return resized(image, box, (size, size), interpolation)

    return np.stack([np.asarray(square(box)) for box in np.asarray(boxes)])


def resized(
    image: Image.Image, box: Float[np.ndarray, "4"], shape: tuple[int, int], interpolation: str
) -> Image.Image:
    """Resizes a box to this width and height, with antialiasing. A box with x0 > x1 comes out mirrored."""
    x0, y0, x1, y1 = box.tolist()
    edges = min(x0, x1) * image.width, y0 * image.height, max(x0, x1) * image.width, y1 * image.height
    crop = image.resize(shape, _FILTERS[interpolation], edges)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if x0 > x1 else crop
