"""Chooses the quickest way to a convolution on a CPU, from its shapes and its type."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fsljax.models.cpu import shifted, winograd
from fsljax.models.cpu.chunks import CHUNK_PIXELS
from fsljax.models.cpu.looped import IN_LOOP, convolve_in_loop
from fsljax.models.cpu.products import dense
from fsljax.models.maps import Kernel, Map, xla_convolve

# Pixels × inputs × outputs. A lighter layer does not repay Winograd's half a second of compiling.
_WINOGRAD_WORK = 1e8


def convolve(x: Map, kernel: Kernel, stride: int, one_device: bool) -> Map:
    size, _, inputs, outputs = kernel.shape
    pixels, halved = x.size // inputs, x.dtype == jnp.bfloat16
    if size == 1 or (size == 3 and max(x.shape[1:3]) < 3):
        return convolve_as_product(x, kernel, stride)
    if IN_LOOP.value:
        return convolve_in_loop(x, kernel, stride)
    if not one_device:  # The other ways loop over the batch, which would undo its sharding.
        return xla_convolve(x, kernel, stride)
    if size == 3 and stride == 1 and inputs >= 16:
        # Winograd's sums cost as much in bfloat16 as in float32, so there they pay only for wider layers.
        # The same holds for the kernel's gradient in float32, which has two maps to transform.
        width = min(inputs, outputs)
        if width >= (128 if halved else 64) and pixels * inputs * outputs >= _WINOGRAD_WORK and len(x) > 1:
            gradient = shifted.kernel_gradient if halved or width < 128 else winograd.kernel_gradient
            return convolve_3x3(x, kernel, winograd.convolve, gradient)
        if halved:
            return convolve_3x3(x, kernel, shifted.convolve, shifted.kernel_gradient)
        if pixels >= 4 * CHUNK_PIXELS:
            return convolve_3x3(x, kernel, xla_convolve, shifted.kernel_gradient)
    return convolve_with_product_gradient(x, kernel, stride)


def convolve_as_product(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """Multiplies each pixel's patch by the kernel (im2col).

    XLA's own is fifty times as slow on a 2×2 map, and transposes both maps for a kernel's gradient.
    """
    (_, height, width, _), size = x.shape, len(kernel)
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    rows = jnp.concatenate([padded[:, :, j : j + width : stride] for j in range(size)], -1)
    patches = jnp.concatenate([rows[:, i : i + height : stride] for i in range(size)], -1)
    multiply, taps = dense if x.dtype == jnp.bfloat16 else jnp.matmul, patches.shape[-1]
    return multiply(patches.reshape(-1, taps), kernel.reshape(taps, -1)).reshape(*patches.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_with_product_gradient(x: Map, kernel: Kernel, stride: int) -> Map:
    """Runs XLA's own convolution, which is quick, with the gradients of `convolve_as_product`."""
    return xla_convolve(x, kernel, stride)


def _product_gradient(stride: int, inputs: tuple[Map, Kernel], grad: Map) -> tuple[Map, Kernel]:
    return jax.vjp(functools.partial(convolve_as_product, stride=stride), *inputs)[1](grad)


convolve_with_product_gradient.defvjp(
    lambda x, kernel, stride: (xla_convolve(x, kernel, stride), (x, kernel)), _product_gradient
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_3x3(
    x: Map,
    kernel: Kernel,
    forward: Callable[[Map, Kernel], Map],
    kernel_gradient: Callable[[Map, Map], Kernel],
) -> Map:
    """Convolves at stride 1 with `forward`, which also gives the input's gradient from the flipped kernel."""
    return forward(x, kernel)


def _forward(x: Map, kernel: Kernel, forward: Callable, _: Callable) -> tuple[Map, tuple[Map, Kernel]]:
    return forward(x, kernel), (x, kernel)


def _backward(
    forward: Callable, kernel_gradient: Callable, inputs: tuple[Map, Kernel], grad: Map
) -> tuple[Map, Kernel]:
    x, kernel = inputs
    return forward(grad, kernel[::-1, ::-1].swapaxes(2, 3)), kernel_gradient(x, grad)


convolve_3x3.defvjp(_forward, _backward)
