"""Winograd's F(2×2, 3×3) convolution (Lavin and Gray 2016): 16 products for a 2×2 tile in place of 36.

A tile is Aᵀ [(G k Gᵀ) ⊙ (Bᵀ d B)] A, for the kernel k and the 4×4 patch d under it. Summed over the input
channels, each of the 16 products is one matrix product for all tiles.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.models.cpu.chunks import CHUNK_PIXELS, map_chunks, sum_chunks
from fsljax.models.cpu.products import product
from fsljax.models.maps import Map

Kernel3x3 = Float[Array, "3 3 inputs outputs"]
_Grid = Sequence[Sequence[Array]]  # Separate arrays, so that XLA fuses their sums and stacks nothing.

_B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]).T
_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
_A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]]).T


def convolve(x: Map, kernel: Kernel3x3) -> Map:
    """Convolves at stride 1, padded by 1."""
    weights = _transformed(_G, [list(row) for row in kernel])

    def one(x: Map) -> Map:
        batch, height, width, _ = x.shape
        products = jax.tree.map(product, _transformed(_B.T, _windows(x, size=4)), weights)
        tiles = jax.tree.map(lambda y: y.reshape(batch, -(-height // 2), -(-width // 2), -1), products)
        y = jnp.stack([jnp.stack(list(row), 3) for row in _sandwich(_A.T, tiles)], 2)
        return y.reshape(batch, 2 * y.shape[1], 2 * y.shape[3], -1)[:, :height, :width].astype(x.dtype)

    # Float32 products are slow enough that larger ones, which threads share better, repay the cache misses.
    return map_chunks(one, x, pixels=CHUNK_PIXELS * (2 if x.dtype == jnp.float32 else 1))


def kernel_gradient(x: Map, grad: Map) -> Kernel3x3:
    """Returns the gradient of `convolve`'s kernel, for float32 maps."""

    def one(x: Map, grad: Map) -> _Grid:
        patches, tiles = _sandwich(_B.T, _windows(x, size=4)), _sandwich(_A, _windows(grad, size=2))
        return jax.tree.map(lambda patch, tile: patch.T @ tile, patches, tiles)

    return jnp.array(_sandwich(_G.T, sum_chunks(one, x, grad)))


def _windows(x: Map, size: int) -> _Grid:
    """Entry [i][j] is that pixel of the window centred on each 2×2 tile, as a matrix of tiles by channels."""
    batch, height, width, channels = x.shape
    margin, rows, columns = size // 2 - 1, -(-height // 2), -(-width // 2)
    x = jnp.pad(x, ((0, 0), (margin, margin + height % 2), (margin, margin + width % 2), (0, 0)))
    # Without the barrier XLA pads again for each entry.
    x = jax.lax.optimization_barrier(x.reshape(batch, rows + margin, 2, columns + margin, 2, channels))
    return [
        [
            x[:, i // 2 : i // 2 + rows, i % 2, j // 2 : j // 2 + columns, j % 2].reshape(-1, channels)
            for j in range(size)
        ]
        for i in range(size)
    ]


def _transformed(matrix: np.ndarray, grid: _Grid) -> _Grid:
    """Returns `_sandwich` in the grid's own type. Its sums are in float32, so bfloat16 is rounded once."""
    exact = _sandwich(matrix, jax.tree.map(lambda x: x.astype(jnp.float32), grid))
    return jax.tree.map(lambda x: x.astype(grid[0][0].dtype), exact)


def _sandwich(matrix: np.ndarray, grid: _Grid) -> _Grid:
    """matrix · grid · matrixᵀ, without the terms that are zero."""

    def combine(weights: np.ndarray, terms: Sequence[Array]) -> Array:
        return functools.reduce(
            operator.add, (float(w) * x for w, x in zip(weights, terms, strict=True) if w)
        )

    columns = [[combine(weights, row) for row in grid] for weights in matrix]
    return [[combine(weights, column) for column in columns] for weights in matrix]
