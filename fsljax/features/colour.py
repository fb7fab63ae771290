"""A histogram of an image's colours. Networks that were trained with colour jitter hardly tell them apart."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.features.window import Window, window_on
from fsljax.methods.sphere import HIGHEST

_LEVELS = 6  # The histogram has this many bins along each of red, green and blue.
_SIDE = 64  # A larger image is first shrunk to this many pixels a side.
# The mean of this power of the brightness measures the brightest parts, but is hardly moved by one glint.
_POWER = 16
_DARKEST = 0.02  # A darker image is not brightened further, since that would only amplify its noise.


def colour_histogram(pixels: Float[Array, "batch size size 3"], window: Window) -> Float[Array, "batch bin"]:
    """Returns the square root of the RGB histogram under the window, which is a vector of unit length.

    The image is first divided by the brightness of its brightest parts, so that its exposure does not matter.
    Each pixel is shared between the two nearest levels of each channel, so that a slight change of colour
    changes the histogram only slightly. Distances between square roots are Hellinger distances, which a
    large area of one colour does not dominate.
    """
    batch, side = len(pixels), min(pixels.shape[1], _SIDE)
    pixels = jax.image.resize(pixels, (batch, side, side, 3), "bilinear").reshape(batch, -1, 3)
    white = (jnp.maximum(pixels.max(2), _DARKEST) ** _POWER).mean(1) ** (1 / _POWER)
    levels = jnp.minimum(pixels / white[:, None, None], 1) * (_LEVELS - 1)
    shares = jnp.maximum(1 - abs(levels[..., None] - jnp.arange(_LEVELS, dtype=jnp.float32)), 0)
    red, green, blue = (shares[:, :, channel] for channel in range(3))  # Each is [batch, pixel, level].
    red *= window_on(window, (side, side)).reshape(batch, -1, 1)
    pairs = (red[..., None] * green[:, :, None]).reshape(batch, -1, _LEVELS**2)
    return jnp.sqrt(jnp.matmul(pairs.mT, blue, precision=HIGHEST)).reshape(batch, -1)
