"""Finds where the object of an image is, from the feature maps of a single pass.

The result is a window: a weight for each position, under which the readouts and the colours are summarised.
An object differs from its background, so its positions lie far from the mean of their map. Where nothing
stands out, as in a texture, the window falls back on the middle of the image.

This needs no attention, so it works for any backbone that has maps. The constants were chosen on the data
sets that docs/results.md names.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.methods.sphere import HIGHEST

Window = Float[Array, "batch row column"]  # The weights of each image sum to 1.

_SIDE = 16  # The window has this many cells a side, whatever the sizes of the maps are.
_SPREAD = 0.175  # The standard deviation of the prior's Gaussian, as a share of the image's side.
_FLOOR = 0.01  # This is added to the Gaussian, whose peak is 1, so that a corner can still win.
# A cell's log weight grows by this power of its distinctness. Ordinary cells, whose distinctness is near 1,
# then differ little, while a cell at the cap outweighs the prior's peak wherever it lies.
_POWER = 3
_MOST_DISTINCT = 2.0  # The cap spreads the weight over all of an object, and not only its oddest part.
_EPSILON = 1e-6


def is_grid(x: Array) -> bool:
    """Returns whether a map has rows and columns. A user's backbone may also give vectors or sequences."""
    return x.ndim == 4 and min(x.shape[1:3]) > 1


def object_window(maps: Sequence[Float[Array, "batch _ _ _"]], batch: int) -> Window:
    """Returns the product of a prior on the middle and a weight that grows with each cell's distinctness.

    The distinctness is averaged over the maps, and blurred so that a lone outlying position counts for
    little. With no maps, the result is the prior.
    """
    offsets = (np.arange(_SIDE) + 0.5) / _SIDE - 0.5
    prior = np.exp(-(offsets[:, None] ** 2 + offsets**2) / 2 / _SPREAD**2) + _FLOOR
    weights = jnp.broadcast_to(prior.astype(np.float32), (batch, _SIDE, _SIDE))
    if maps:
        distinct = jnp.stack([_resized(distinctness(x), (_SIDE, _SIDE)) for x in maps]).mean(0)
        weights *= jnp.exp(jnp.minimum(_blurred(distinct), _MOST_DISTINCT) ** _POWER)
    return weights / weights.sum((1, 2), keepdims=True)


def distinctness(x: Float[Array, "batch row column channel"]) -> Float[Array, "batch row column"]:
    """Returns each position's squared distance from the map's mean, relative to the average such distance.

    The positions are scaled to unit length first, because their lengths vary widely in a convolutional map.
    """
    x = x.astype(jnp.float32)
    x *= jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _EPSILON**2)
    distances = jnp.square(x - x.mean((1, 2), keepdims=True)).sum(-1) + _EPSILON
    return distances / distances.mean((1, 2), keepdims=True)


def window_on(window: Window, shape: Sequence[int]) -> Float[Array, "batch _ _"]:
    """Returns the window for a grid of `shape` rows and columns."""
    weights = _resized(window, shape)
    return weights / weights.sum((1, 2), keepdims=True)


def centroid(window: Window) -> Float[Array, "batch 2"]:
    """Returns the window's mean position down and across the image, from 0 to 1."""
    places = (np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE
    return (jnp.stack([window.sum(2), window.sum(1)], 1) * places).sum(2)


def _resized(x: Float[Array, "batch row column"], shape: Sequence[int]) -> Float[Array, "batch _ _"]:
    return jax.image.resize(x, (len(x), *shape), "bilinear")


def _blurred(x: Float[Array, "batch side side"]) -> Float[Array, "batch side side"]:
    """Applies a Gaussian blur whose standard deviation is one cell. It does not darken the border."""
    cells = np.arange(x.shape[1], dtype=np.float32)
    kernel = np.exp(-np.square(cells[:, None] - cells) / 2)
    # Far weights are rounded to zero, because a CPU multiplies subnormal numbers slowly.
    kernel = (kernel / kernel.sum(1, keepdims=True)).round(7)
    return jnp.einsum("ri,bij,cj->brc", kernel, x, kernel, precision=HIGHEST)
