"""Convolutions whose algorithm is chosen by the platform that a program is compiled for."""

import functools

import jax
import jax.numpy as jnp

from fsljax.core import sharding
from fsljax.models.cpu import convolution as cpu
from fsljax.models.cpu import first_layer
from fsljax.models.maps import PLAIN, Kernel, Map, Moments, xla_convolve
from fsljax.models.pooling import pooled_with_moments


def convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """Convolves a map that is padded by half the kernel on every side."""
    if PLAIN.value:
        return xla_convolve(x, kernel, stride)
    if x.shape[-1] == 3:  # A fourth, empty channel fills the vector lanes: twice as fast on a CPU.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, 1)))
        kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, 1), (0, 0)))
    if len(sharding.devices()) == 1:
        return _convolve_on_one_device(x, kernel, stride)
    # With several devices the mesh says what the platform is. `platform_dependent` would put the gradient's
    # all-reduce inside a conditional, and CPU devices that run two of those in different orders deadlock.
    if sharding.on_accelerator():
        return xla_convolve(x, kernel, stride)
    return cpu.convolve(x, kernel, stride, one_device=False)


def convolve_and_pool(x: Map, kernel: Kernel) -> tuple[Map, Moments]:
    """Returns the 2×2 max-pooling of a 3×3 convolution, and the moments of the map before it was pooled."""
    _, height, width, channels = x.shape
    if channels == 3 and height % 2 == width % 2 == 0 and len(sharding.devices()) == 1:
        return _convolve_and_pool_pixels(x, kernel)
    return _convolve_then_pool(x, kernel)


# These two are jitted so that a call outside `jit` compiles once, and layers of one shape are traced once.
@functools.partial(jax.jit, static_argnames="stride")
def _convolve_on_one_device(x: Map, kernel: Kernel, stride: int) -> Map:
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(cpu.convolve, stride=stride, one_device=True),
        default=functools.partial(xla_convolve, stride=stride),
    )


@jax.jit
def _convolve_and_pool_pixels(x: Map, kernel: Kernel) -> tuple[Map, Moments]:
    return jax.lax.platform_dependent(
        x, kernel, cpu=first_layer.convolve_and_pool, default=_convolve_then_pool
    )


def _convolve_then_pool(x: Map, kernel: Kernel) -> tuple[Map, Moments]:
    return pooled_with_moments(convolve(x, kernel))
