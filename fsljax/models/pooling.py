"""Max-pooling whose gradient is quick to compute.

On a CPU the gradient of `reduce_window` takes twenty times as long as these, and on a GPU it moves more
bytes. Ties go to the first entry of a window, as in PyTorch. They are common in bfloat16, and in flat parts
of an image.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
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


def overlapping_max_pool(x: Map) -> Map:
    """Takes the maximum of each 3×3 window, at stride 2 and padded by 1, as a ResNet's stem does."""
    if PLAIN.value:
        return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    return _overlapping_max(x, x.shape[1], x.shape[2])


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _overlapping_max(x: Map, height: int, width: int) -> Map:
    return _overlapping_max_forward(x, height, width)[0]


def _overlapping_max_forward(x: Map, height: int, width: int) -> tuple[Map, Array]:
    rows, columns = -(-height // 2), -(-width // 2)
    padding = (0, 0), (1, 1 + height % 2), (1, 1 + width % 2), (0, 0)
    # In cells of 2×2 pixels, each entry of the window is a slice without strides.
    cells = jnp.pad(x, padding, constant_values=-jnp.inf).reshape(len(x), rows + 1, 2, columns + 1, 2, -1)
    return maximum_and_winner(
        [cells[:, i // 2 :, i % 2, j // 2 :, j % 2][:, :rows, :columns] for i, j in np.ndindex(3, 3)]
    )


def _overlapping_max_backward(height: int, width: int, winner: Array, grad: Map) -> tuple[Map]:
    """Even pixels lie in one window along each axis, and odd pixels also in the next."""
    batch, rows, columns, _ = grad.shape
    winner, grad = (jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))) for x in (winner, grad))
    row, column = (
        jnp.arange(2, dtype=jnp.int8).reshape(2, 1, 1, 1),
        jnp.arange(2, dtype=jnp.int8).reshape(2, 1),
    )
    total = jnp.zeros((), grad.dtype)
    for down, right in np.ndindex(2, 2):
        i, j = row + 1 - 2 * down, column + 1 - 2 * right  # The pixel's place in that window.
        window = np.s_[:, down : down + rows, None, right : right + columns, None]
        total += jnp.where((i >= 0) & (j >= 0) & (winner[window] == 3 * i + j), grad[window], 0)
    return (total.reshape(batch, 2 * rows, 2 * columns, -1)[:, :height, :width],)


_overlapping_max.defvjp(_overlapping_max_forward, _overlapping_max_backward)
