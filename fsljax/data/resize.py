"""Crops and resizes images on the device, with the same antialiasing filters as Pillow.

Resizing along one axis is a product with a matrix of filter weights. The matrices have the same shape for
every box, so one compiled program serves all crops.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from fsljax.methods.sphere import HIGHEST


def _triangle(distance: Array) -> Array:
    return jnp.maximum(1 - distance, 0)


def _cubic(distance: Array) -> Array:
    """Evaluates Keys's cubic kernel with a = -0.5, which is Pillow's bicubic filter."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))


class _Filter(NamedTuple):
    weight: Callable[[Array], Array]
    reach: int  # The weight is zero at this distance and beyond.


_FILTERS = {"bilinear": _Filter(_triangle, reach=1), "bicubic": _Filter(_cubic, reach=2)}


def crop_and_resize(
    canvas: UInt8[Array, "width 3 height"],
    extent: Int[Array, "2"],
    box: Float[Array, "4"],
    size: int,
    interpolation: str,
) -> UInt8[Array, "size size 3"]:
    """Resizes one box of an image to a square. A box with x0 > x1 comes out mirrored.

    The image fills the top left of `canvas`, and `extent` is its width and height there. `box` is relative to
    the image. The width is resized before the height, and each pass rounds to whole pixel values, as in
    Pillow. Pillow resizes the height first for some tall images, which can change a pixel's rounding.
    """
    width, _, height = canvas.shape
    across = _weights(box[0], box[2], extent[0], width, size, interpolation)
    down = _weights(box[1], box[3], extent[1], height, size, interpolation)
    # The most columns of the canvas that can contribute to one column of the output.
    taps = min(math.ceil(2 * _FILTERS[interpolation].reach * max(width / size, 1)) + 1, width)
    x = jax.lax.platform_dependent(
        across,
        canvas.reshape(width, -1),
        cpu=functools.partial(_banded_product, taps=taps),
        default=lambda weights, columns: jnp.matmul(weights, columns.astype(jnp.float32), precision=HIGHEST),
    )
    x = jnp.matmul(_rounded(x).reshape(size * 3, height), down.T, precision=HIGHEST)
    return _rounded(x).astype(jnp.uint8).T.reshape(size, size, 3)


def crop_views(
    canvases: UInt8[Array, "batch width 3 height"],
    extents: Int[Array, "batch 2"],
    boxes: Float[Array, "batch view 4"],
    size: int,
    interpolation: str,
) -> UInt8[Array, "batch view size size 3"]:
    """Applies `crop_and_resize` to each view of each image."""
    one = functools.partial(crop_and_resize, size=size, interpolation=interpolation)
    return jax.vmap(jax.vmap(one, in_axes=(None, None, 0)))(canvases, extents, boxes)


def _weights(
    start: Array, stop: Array, extent: Array, length: int, size: int, interpolation: str
) -> Float[Array, "size length"]:
    """Returns the weight of each canvas pixel in each output pixel, along one axis.

    `start` and `stop` are the box's edges, relative to the image, which fills `extent` of the canvas's
    `length` pixels.
    """
    step = (stop - start) * extent / size  # The distance between output pixels, in canvas pixels.
    centres = start * extent + (jnp.arange(size)[:, None] + 0.5) * step
    pixels = jnp.arange(length) + 0.5
    # Shrinking widens the filter, which is what prevents aliasing.
    distances = jnp.abs(pixels - centres) / jnp.maximum(jnp.abs(step), 1)
    weights = jnp.where(pixels < extent, _FILTERS[interpolation].weight(distances), 0)
    return weights / weights.sum(1, keepdims=True)


def _banded_product(
    weights: Float[Array, "size length"], columns: UInt8[Array, "length rest"], taps: int
) -> Float[Array, "size rest"]:
    """Returns `weights @ columns`, where each row's non-zero weights lie within `taps` adjacent entries.

    This is for a CPU, where the dense product takes three times as long. An accelerator has arithmetic to
    spare.
    """
    first = jnp.minimum((weights != 0).argmax(1), len(columns) - taps)
    band = jnp.take_along_axis(weights, first[:, None] + jnp.arange(taps), 1, mode="promise_in_bounds")
    return sum(
        band[:, tap, None] * columns.at[first + tap].get(mode="promise_in_bounds") for tap in range(taps)
    )  # type: ignore[return-value]


def _rounded(x: Array) -> Array:
    return jnp.clip(jnp.floor(x + 0.5), 0, 255)
