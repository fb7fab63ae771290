"""Faster ways to the same 3×3 convolution, for a lone CPU."""

import jax
import jax.numpy as jnp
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


def convolve_tiny(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """One product over patches. On a 2×2 map, a ResNet's last at 64 px, XLA's own is fifty times as slow."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = [padded[:, i : i + height : stride, j : j + width : stride] for i in range(3) for j in range(3)]
    return jnp.concatenate(taps, -1) @ kernel.reshape(-1, kernel.shape[-1])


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
