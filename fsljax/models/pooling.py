"""Max-pooling whose gradient is quick to compute.

On a CPU the gradient of `reduce_window` takes twenty times as long as these, and on a GPU it moves more
bytes. Ties go to the first entry of a window, as in PyTorch. They are common in bfloat16, and in flat parts
of an image.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int8

from fsljax.models.maps import PLAIN, Map, Moments


def max_pool(x: Map) -> Map:
    """Takes the maximum of each 2×2 window, at stride 2. An odd last row or column is dropped."""
    if PLAIN.value:
        return nnx.max_pool(x, (2, 2), (2, 2))
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _window_max(x.reshape(batch, height // 2, 2, width // 2, 2, channels))


def pooled_with_moments(x: Map) -> tuple[Map, Moments]:
    return max_pool(x), Moments.of(x)


def maximum_and_winner(candidates: Sequence[Array]) -> tuple[Array, Int8[Array, "..."]]:
    """Returns the elementwise maximum, and the index of the first candidate that reaches it."""
    maximum = functools.reduce(jnp.maximum, candidates)
    winner = jnp.full(maximum.shape, len(candidates) - 1, jnp.int8)
    for index in reversed(range(len(candidates) - 1)):
        winner = jnp.where(candidates[index] == maximum, index, winner)
    return maximum, winner


@jax.custom_vjp
def _window_max(x: Float[Array, "batch height 2 width 2 channel"]) -> Map:
    return _window_max_forward(x)[0]


def _window_max_forward(x: Array) -> tuple[Array, Array]:
    return maximum_and_winner([x[:, :, row, :, column] for row in (0, 1) for column in (0, 1)])


def _window_max_backward(winner: Array, grad: Array) -> tuple[Array]:
    places = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return (jnp.where(winner[:, :, None, :, None] == places, grad[:, :, None, :, None], 0),)


_window_max.defvjp(_window_max_forward, _window_max_backward)
