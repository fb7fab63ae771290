"""A 3×3 convolution of pixels and its 2×2 max-pooling, without ever storing the map between them.

That map is three quarters of all that Conv-4 would write, and BatchNorm would read it several times over.
A pooling window sees a patch of 4×4 pixels, so its four outputs are one product of that patch with the
kernel in four positions. The outputs are linear in the patches. Their moments therefore follow from the
mean and the Gram matrix of the patches, which are tiny.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

from fsljax.models.cpu.chunks import map_chunks, sum_chunks
from fsljax.models.cpu.products import from_bits, product, to_bits, transposed
from fsljax.models.maps import Kernel, Map, Moments
from fsljax.models.pooling import maximum_and_winner

# A tap is one channel of one of a patch's 16 pixels.
Patches = Float[Array, "batch row column tap"]
FoldedKernel = Float[Array, "tap 4*outputs"]

_TILE_WINDOWS = 512  # The outputs of this many windows fit a core's own cache.
_FLOAT32_TILE_WINDOWS = 2048  # Float32 products are slower, and gain more from a size that threads can share.


def convolve_and_pool(x: Map, kernel: Kernel) -> tuple[Map, Moments]:
    """Returns the pooled map, and the moments of the map before pooling. Both sides of `x` must be even."""
    patches, weights = _patches(x.astype(jnp.float32)), _in_four_positions(kernel)
    by_row = patches.reshape(-1, 1, *patches.shape[2:]).astype(x.dtype)  # A chunk can be less than an image.
    pooled = _pool(by_row, weights).reshape(*patches.shape[:3], -1)
    return pooled, _moments(patches, weights.astype(jnp.float32))


def _patches(x: Map) -> Patches:
    batch, height, width, _ = x.shape
    rows, columns = height // 2, width // 2
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))).reshape(batch, rows + 1, 2, columns + 1, -1)
    halves = jnp.concatenate([padded[:, i // 2 : i // 2 + rows, i % 2] for i in range(4)], -1)
    return jnp.concatenate([halves[:, :, :-1], halves[:, :, 1:]], -1)


def _in_four_positions(kernel: Kernel) -> FoldedKernel:
    """Pads the kernel to 4×4 once for each output of a window. Like a patch, it has its left half first."""
    placed = [jnp.pad(kernel, ((i, 1 - i), (j, 1 - j), (0, 0), (0, 0))) for i, j in np.ndindex(2, 2)]
    halves = jnp.stack(placed, 3).reshape(4, 2, -1, 4 * kernel.shape[3]).swapaxes(0, 1)
    return halves.reshape(16 * kernel.shape[2], -1)


def _moments(patches: Patches, weights: FoldedKernel) -> Moments:
    rows = patches.reshape(len(patches), -1, len(weights))
    grams = jax.lax.map(lambda image: image.T @ image, rows) / rows.shape[1]
    mean, square = rows.mean(1) @ weights, (grams @ weights * weights).sum(1)
    mean, square = (moment.reshape(len(rows), 4, -1).mean(1) for moment in (mean, square))
    return Moments(mean, square, pixels=4 * rows.shape[1])


@jax.custom_vjp
def _pool(patches: Patches, weights: FoldedKernel) -> Map:
    return _pool_forward(patches, weights)[0]


def _pool_forward(patches: Patches, weights: FoldedKernel) -> tuple[Map, tuple[Patches, FoldedKernel, Array]]:
    def one(tile: Patches) -> tuple[Map, Int8[Array, "batch row column outputs"]]:
        y = product(tile.reshape(-1, len(weights)), weights).reshape(*tile.shape[:3], 4, -1)
        pooled, winners = maximum_and_winner([y[..., position, :] for position in range(4)])
        return pooled.astype(weights.dtype), winners

    windows = _FLOAT32_TILE_WINDOWS if patches.dtype == jnp.float32 else _TILE_WINDOWS
    pooled, winners = map_chunks(one, patches, pixels=windows)
    return pooled, (patches, weights, winners)


def _pool_backward(saved: tuple[Patches, FoldedKernel, Array], grad: Map) -> tuple[Patches, FoldedKernel]:
    patches, weights, winners = saved

    def to_winners(grad: Map, winners: Array) -> Float[Array, "window 4*outputs"]:
        grad, winners = (each.reshape(-1, each.shape[-1]) for each in (to_bits(grad), winners))
        return from_bits(jnp.concatenate([jnp.where(winners == at, grad, 0) for at in range(4)], 1))

    def one(tile: Patches, grad: Map, winners: Array) -> FoldedKernel:
        return product(transposed(tile.reshape(-1, len(weights))), to_winners(grad, winners))

    weights_grad = sum_chunks(one, patches, grad, winners)
    # Training never asks for the gradient of the pixels, and the compiler then drops this line.
    patches_grad = to_winners(grad, winners) @ weights.T
    return patches_grad.reshape(patches.shape), weights_grad.astype(weights.dtype)


_pool.defvjp(_pool_forward, _pool_backward)
