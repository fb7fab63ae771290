"""Data augmentation that runs on the device, inside the jitted training step.

Images are transposed to channels-first here, so that every operation runs along contiguous rows.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Real

from fsljax.config import AugmentConfig

Planes = Float[Array, "3 height width"]
Scalar = Float[Array, ""]


def augment(
    pixels: Real[Array, "*batch height width 3"],
    zoom: Float[Array, "*batch"],
    key: PRNGKeyArray,
    config: AugmentConfig,
) -> Float[Array, "*batch height width 3"]:
    """Applies a random shift, flip, colour jitter, greyscale conversion and blur to each image.

    Pixels come in the range 0..255 and are returned in the range 0..1. `zoom` is the factor by which each
    crop was resized, which `blur` needs.
    """
    images = pixels.reshape(-1, *pixels.shape[-3:])
    # All random numbers come from one call, because each further call would lengthen compilation.
    draws = jax.random.uniform(key, (len(images), 15))
    images = jax.vmap(functools.partial(_augment_one, config=config))(images, zoom.ravel(), draws)
    return images.reshape(pixels.shape)


def _augment_one(pixels: Array, zoom: Scalar, draws: Float[Array, "15"], config: AugmentConfig) -> Array:
    shift, factors, order, (jittered, grey, flipped, blurred, sigma) = jnp.split(draws, [2, 6, 10])
    x = pixels.transpose(2, 0, 1)
    if config.crop == "pad":
        top, left = (shift * (2 * config.padding + 1)).astype(int)
        padded = jnp.pad(x, ((0, 0), (config.padding,) * 2, (config.padding,) * 2))
        x = jax.lax.dynamic_slice(padded, (0, top, left), x.shape)
    if config.flip:
        x = jnp.where(flipped < 0.5, x[..., ::-1], x)
    x = x / 255
    if config.jitter:
        spread = (2 * factors - 1) * (jittered < config.jitter)
        # The ranks of four uniform numbers are a random permutation.
        turns = (order[:, None] > order).sum(1) if config.shuffle_jitter else jnp.arange(4)
        x = jitter(x, 1 + config.strength * spread[:3], config.hue * spread[3] if config.hue else None, turns)
    if config.grey:
        x = jnp.where(grey < config.grey, _luma(x), x)
    if config.blur:
        x = jnp.where(blurred < config.blur, blur(x, 1 + sigma, zoom), x)
    return x.transpose(1, 2, 0)


def jitter(x: Planes, factors: Float[Array, "3"], hue: Scalar | None, turns: Array) -> Planes:
    """Adjusts brightness, contrast, saturation and hue, as torchvision defines them.

    `factors` holds the first three adjustments. `turns[i]` is the step, from 0 to 3, at which adjustment i is
    applied.
    """

    def blend(x: Planes, turn: int) -> Planes:
        # Brightness blends the image with black, contrast with its mean grey, and saturation with its
        # greyscale version.
        active = turns[:3] == turn
        factor = jnp.where(active, factors, 1).prod()
        grey = _luma(x)
        other = active[1] * grey.mean() + active[2] * grey
        return jnp.clip(factor * x + (1 - factor) * other, 0, 1)

    def take_turn(turn: int, x: Planes) -> Planes:
        x = blend(x, turn)
        return x if hue is None else jnp.where(turns[3] == turn, _shift_hue(x, hue), x)

    return jax.lax.fori_loop(0, 4, take_turn, x)


def _shift_hue(x: Planes, shift: Scalar) -> Planes:
    red, green, blue = x
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    rise = jnp.where(value == red, green - blue, jnp.where(value == green, blue - red, red - green))
    sector = jnp.where(value == red, 0, jnp.where(value == green, 2, 4))
    angle = sector + rise / jnp.maximum(chroma, 1e-12) + 6 * shift + jnp.array([5, 3, 1])[:, None, None]
    angle -= 6 * jnp.floor(angle / 6)
    return value - chroma * jnp.clip(jnp.minimum(angle, 4 - angle), 0, 1)


def blur(x: Planes, sigma: Scalar, zoom: Scalar) -> Planes:
    """Applies a 3×3 Gaussian blur to an image that has already been resized by `zoom`.

    COSOC's authors blur the original image, before resizing. This kernel has the variance that theirs would
    have after the resize, as far as three taps allow.
    """
    tap = jnp.exp(-0.5 / sigma**2)
    side = jnp.minimum(tap / (1 + 2 * tap) * zoom**2, 1 / 3)
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1)), "reflect")
    x = (1 - 2 * side) * x[:, 1:-1] + side * (x[:, :-2] + x[:, 2:])
    return (1 - 2 * side) * x[..., 1:-1] + side * (x[..., :-2] + x[..., 2:])


def quarter_turns(x: Float[Array, "*batch size size 3"]) -> Float[Array, "*batch 4 size size 3"]:
    """Stacks each image's rotations by 0, 90, 180 and 270 degrees anticlockwise."""
    return jnp.stack([jnp.rot90(x, turns, (-3, -2)) for turns in range(4)], -4)


def _luma(x: Planes) -> Float[Array, "height width"]:
    return 0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2]
