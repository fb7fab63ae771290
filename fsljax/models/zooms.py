"""Runs a network on an image and on two zooms, into its middle or towards a given point."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.methods.sphere import HIGHEST

T = TypeVar("T")
ImageBatch = Float[Array, "batch _ _ 3"]

# For each zoom, the share of the side that it keeps, and its number of anticlockwise quarter turns.
_ZOOMS = ((1.0, 0), (0.8, 1), (0.62, -1))


def resized(images: ImageBatch, size: int) -> ImageBatch:
    return jax.image.resize(images, (len(images), size, size, 3), "bilinear")


def over_zooms(read: Callable[[ImageBatch], T], images: ImageBatch, size: int, turned: bool = False) -> T:
    """Applies `read` to each zoom of the square `images`, and stacks the results on a new first axis.

    Each zoom is resized to `size` pixels a side. With `turned`, the two closer zooms are also rotated by a
    quarter turn, in opposite directions. The zooms go through a loop, so that `read` is compiled once.
    """

    def zoom(share: float, turns: int) -> ImageBatch:
        side = images.shape[1]
        margin = round(side * (1 - share) / 2)
        middle = resized(images[:, margin : side - margin, margin : side - margin], size)
        return jnp.rot90(middle, turns, (1, 2))

    return jax.lax.map(read, jnp.stack([zoom(share, turns if turned else 0) for share, turns in _ZOOMS]))


def zooms_towards(images: ImageBatch, points: Float[Array, "batch 2"]) -> Float[Array, "zoom batch _ _ 3"]:
    """Returns the two closer zooms of each square image, rotated, and at the image's own size.

    Each zoom is centred as near to the image's point as it can be without leaving the image. A point is a
    position down and across the image, from 0 to 1.
    """
    side = images.shape[1]
    pixels = jnp.arange(side, dtype=jnp.float32)

    def zoom(share: float, turns: int) -> ImageBatch:
        corners = side * jnp.clip(points - share / 2, 0, 1 - share)
        sources = jnp.clip(corners[..., None] + share * (pixels + 0.5) - 0.5, 0, side - 1)
        # Bilinear interpolation is written as two matrix products, since an export cannot index by data.
        weights = jnp.maximum(1 - abs(sources[..., None] - pixels), 0)  # [batch, axis, new pixel, old pixel]
        rows = jnp.einsum("bri,bijk->brjk", weights[:, 0], images, precision=HIGHEST)
        return jnp.rot90(jnp.einsum("bcj,brjk->brck", weights[:, 1], rows, precision=HIGHEST), turns, (1, 2))

    return jnp.stack([zoom(share, turns) for share, turns in _ZOOMS[1:]])
