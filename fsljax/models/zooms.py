"""A network's outputs for a picture and two zooms into its middle."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

T = TypeVar("T")
Images = Float[Array, "batch _ _ 3"]

_ZOOMS = ((1.0, 0), (0.8, 1), (0.62, -1))  # The share of the side, and quarter turns to the left.


def resized(images: Images, size: int) -> Images:
    return jax.image.resize(images, (len(images), size, size, 3), "bilinear")


def over_zooms(read: Callable[[Images], T], images: Images, size: int, turned: bool = False) -> T:
    """`read` of each zoom at `size` pixels a side, stacked. It is a loop, so that `read` is compiled once."""

    def zoom(share: float, turns: int) -> Images:
        side = images.shape[1]
        margin = round(side * (1 - share) / 2)
        middle = resized(images[:, margin : side - margin, margin : side - margin], size)
        return jnp.rot90(middle, turns, (1, 2))

    return jax.lax.map(read, jnp.stack([zoom(share, turns * turned) for share, turns in _ZOOMS]))
