"""Convolution padded by half the kernel on every side, which at stride 2 is not XLA's "SAME"."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Map = Float[Array, "batch height width channel"]
Kernel = Float[Array, "size size inputs outputs"]

_CHUNK_PIXELS = 2048


def convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    if x.shape[-1] == 3:  # A fourth, empty channel fills the vector lanes: twice as fast on a CPU.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, 1)))
        kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, 1), (0, 0)))
    # A loop over the batch would undo its sharding, so this is for a lone CPU.
    lone_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    large = x.shape[-1] >= 16 and x.size // x.shape[-1] >= 8 * _CHUNK_PIXELS
    if lone_cpu and large and len(kernel) == 3 and stride == 1:
        return _convolve_3x3(x, kernel)
    return _convolve(x, kernel, stride)


def _convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    padding = ((len(kernel) // 2,) * 2,) * 2
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)


@jax.custom_vjp
def _convolve_3x3(x: Map, kernel: Kernel) -> Map:
    return _convolve(x, kernel)


def _backward(inputs: tuple[Map, Kernel], grad: Map) -> tuple[Map, Kernel]:
    """XLA's kernel gradient transposes both maps whole. This takes a few images at a time, in the cache."""
    x, kernel = inputs
    batch, height, width, channels = x.shape
    chunk = max(n for n in range(1, max(_CHUNK_PIXELS // (height * width), 1) + 1) if batch % n == 0)

    def add(total: Array, images: tuple[Map, Map]) -> tuple[Array, None]:
        # Three sideways shifts of the input against three upright shifts of the gradient give all nine taps.
        wide = jnp.pad(images[0], ((0, 0), (0, 0), (1, 1), (0, 0)))
        tall = jnp.pad(images[1], ((0, 0), (1, 1), (0, 0), (0, 0)))
        columns = jnp.concatenate([wide[:, :, j : j + width] for j in range(3)], -1).reshape(-1, 3 * channels)
        rows = jnp.concatenate([tall[:, i : i + height] for i in (2, 1, 0)], -1).reshape(len(columns), -1)
        return total + jnp.matmul(columns.T, rows, preferred_element_type=jnp.float32), None

    chunks = x.reshape(-1, chunk, *x.shape[1:]), grad.reshape(-1, chunk, *grad.shape[1:])
    total, _ = jax.lax.scan(add, jnp.zeros((3 * channels, 3 * grad.shape[-1])), chunks)
    (x_grad,) = jax.linear_transpose(lambda x: _convolve(x, kernel), x)(grad)
    return x_grad, total.reshape(3, channels, 3, -1).transpose(2, 0, 1, 3).astype(kernel.dtype)


_convolve_3x3.defvjp(lambda x, kernel: (_convolve(x, kernel), (x, kernel)), _backward)
