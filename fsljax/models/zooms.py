"""A network's mean output over a picture and two zooms into its middle."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

T = TypeVar("T")
Images = Float[Array, "batch _ _ 3"]

_ZOOMS = (1.0, 0.8, 0.62)  # Shares of the side.


def resized(images: Images, size: int) -> Images:
    return jax.image.resize(images, (len(images), size, size, 3), "bilinear")


def mean_over_zooms(read: Callable[[Images], T], images: Images, size: int) -> T:
    """`read` is given each zoom at `size` pixels a side, in a loop, so that it is compiled once."""
    side = images.shape[1]
    margins = [round(side * (1 - zoom) / 2) for zoom in _ZOOMS]
    zooms = jnp.stack([resized(images[:, m : side - m, m : side - m], size) for m in margins])
    return jax.tree.map(lambda x: x.mean(0), jax.lax.map(read, zooms))
