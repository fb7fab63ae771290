"""Faster ways to the same convolution, for a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.models.cpu import winograd
from fsljax.models.maps import Kernel, Map, xla_convolve

_CHUNK_PIXELS = 2048
_WINOGRAD_WORK = (
    2.5e8  # Pixels × inputs × outputs. A lighter layer does not repay half a second of compiling.
)


def convolve_3x3(x: Map, kernel: Kernel) -> Map:
    heavy = min(kernel.shape[2:]) >= 64 and x.size * kernel.shape[-1] >= _WINOGRAD_WORK
    if heavy and x.dtype == jnp.float32 and len(x) > 1:  # FLOPs are counted on the trace of a lone image.
        return _winograd(x, kernel)
    if x.shape[-1] >= 16 and x.size // x.shape[-1] >= 8 * _CHUNK_PIXELS:
        return _chunked(x, kernel)
    return xla_convolve(x, kernel)


def convolve_as_product(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """XLA's own is fifty times as slow on a 2×2 map, and transposes both maps for a 1×1 kernel's gradient."""
    (_, height, width, _), margin = x.shape, (len(kernel) // 2,) * 2
    padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
    taps = [
        padded[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(kernel.shape[:2])
    ]
    y = jnp.concatenate(taps, -1)
    return (y.reshape(-1, y.shape[-1]) @ kernel.reshape(y.shape[-1], -1)).reshape(*y.shape[:3], -1)


def _chunks(x: Map) -> Float[Array, "chunk batch height width channel"]:
    """A few images at a time, which fit the cache."""
    most = max(_CHUNK_PIXELS // (x.shape[1] * x.shape[2]), 1)
    return x.reshape(-1, max(n for n in range(1, most + 1) if len(x) % n == 0), *x.shape[1:])


@jax.custom_vjp
def _winograd(x: Map, kernel: Kernel) -> Map:
    return winograd.convolve(_chunks(x), kernel).reshape(*x.shape[:3], -1)


def _winograd_backward(inputs: tuple[Map, Kernel], grad: Map) -> tuple[Map, Kernel]:
    x, kernel = inputs
    return _winograd(grad, kernel[::-1, ::-1].swapaxes(2, 3)), winograd.kernel_gradient(
        _chunks(x), _chunks(grad)
    )


_winograd.defvjp(lambda x, kernel: (_winograd(x, kernel), (x, kernel)), _winograd_backward)


@jax.custom_vjp
def _chunked(x: Map, kernel: Kernel) -> Map:
    return xla_convolve(x, kernel)


def _backward(inputs: tuple[Map, Kernel], grad: Map) -> tuple[Map, Kernel]:
    """XLA's kernel gradient transposes both maps whole. This works in the cache."""
    x, kernel = inputs
    _, height, width, channels = x.shape

    def add(total: Array, images: tuple[Map, Map]) -> tuple[Array, None]:
        # Three sideways shifts of the input against three upright shifts of the gradient give all nine taps.
        wide = jnp.pad(images[0], ((0, 0), (0, 0), (1, 1), (0, 0)))
        tall = jnp.pad(images[1], ((0, 0), (1, 1), (0, 0), (0, 0)))
        columns = jnp.concatenate([wide[:, :, j : j + width] for j in range(3)], -1).reshape(-1, 3 * channels)
        rows = jnp.concatenate([tall[:, i : i + height] for i in (2, 1, 0)], -1).reshape(len(columns), -1)
        return total + jnp.matmul(columns.T, rows, preferred_element_type=jnp.float32), None

    total, _ = jax.lax.scan(add, jnp.zeros((3 * channels, 3 * grad.shape[-1])), (_chunks(x), _chunks(grad)))
    (x_grad,) = jax.linear_transpose(lambda x: xla_convolve(x, kernel), x)(grad)
    return x_grad, total.reshape(3, channels, 3, -1).transpose(2, 0, 1, 3).astype(kernel.dtype)


_chunked.defvjp(lambda x, kernel: (xla_convolve(x, kernel), (x, kernel)), _backward)
