"""Depthwise convolution, in which each channel has a filter of its own.

On a CPU, XLA's grouped convolution takes over ten times as long as a sum of shifted maps.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.core import sharding
from fsljax.models.maps import PLAIN, Map

Filters = Float[Array, "size size 1 channel"]


def convolve_depthwise(x: Map, kernel: Filters) -> Map:
    """Convolves each channel of a map that is padded by half the kernel on every side."""
    if PLAIN.value:
        return _grouped(x, kernel)
    if len(sharding.devices()) == 1:
        return jax.lax.platform_dependent(x, kernel, cpu=_shifted, default=_grouped)
    # `convolution.convolve` says why several devices do without `platform_dependent`.
    return _grouped(x, kernel) if sharding.on_accelerator() else _shifted(x, kernel)


def _grouped(x: Map, kernel: Filters) -> Map:
    padding, layouts = ((len(kernel) // 2,) * 2,) * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), padding, dimension_numbers=layouts, feature_group_count=x.shape[-1]
    )


def _padded(x: Map, size: int) -> Map:
    return jnp.pad(x.astype(jnp.float32), ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))


@jax.custom_vjp
def _shifted(x: Map, kernel: Filters) -> Map:
    (_, height, width, _), size = x.shape, len(kernel)
    # The barriers keep XLA from repeating the work before this sum in each term, or the sum in later work.
    padded = jax.lax.optimization_barrier(_padded(x, size))
    terms = [padded[:, i : i + height, j : j + width] * kernel[i, j, 0] for i, j in np.ndindex(size, size)]
    return jax.lax.optimization_barrier(sum(terms[1:], terms[0]).astype(x.dtype))


def _shifted_backward(inputs: tuple[Map, Filters], grad: Map) -> tuple[Map, Filters]:
    x, kernel = inputs
    size = len(kernel)
    padded = _padded(x, size)

    def tap_gradient(tap: Array) -> Float[Array, " channel"]:
        return (jax.lax.dynamic_slice(padded, (0, tap // size, tap % size, 0), x.shape) * grad).sum((0, 1, 2))

    kernel_grad = jax.lax.map(tap_gradient, jnp.arange(size * size))
    return _shifted(grad, kernel[::-1, ::-1]), kernel_grad.reshape(kernel.shape).astype(kernel.dtype)


_shifted.defvjp(lambda x, kernel: (_shifted(x, kernel), (x, kernel)), _shifted_backward)
