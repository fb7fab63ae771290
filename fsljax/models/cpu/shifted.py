"""A 3×3 convolution as matrix products of shifted maps, which a CPU can compute in bfloat16."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.models.cpu.chunks import map_chunks, sum_chunks
from fsljax.models.cpu.products import from_bits, product, to_bits
from fsljax.models.maps import Kernel, Map


def convolve(x: Map, kernel: Kernel) -> Map:
    """Multiplies each pixel by all nine taps, and adds the results shifted into place (kn2row)."""
    _, height, width, inputs = x.shape
    taps = from_bits(to_bits(kernel).transpose(2, 0, 1, 3).reshape(inputs, -1))

    def one(chunk: Map) -> Map:
        padded = from_bits(jnp.pad(to_bits(chunk), ((0, 0), (1, 1), (1, 1), (0, 0))))
        y = product(padded.reshape(-1, inputs), taps).reshape(*padded.shape[:3], 3, 3, -1)
        first, *others = (y[:, i : i + height, j : j + width, i, j] for i, j in np.ndindex(3, 3))
        return sum(others, first).astype(x.dtype)

    return map_chunks(one, x)


def kernel_gradient(x: Map, grad: Map) -> Kernel:
    """Multiplies three vertical shifts of the input by three horizontal shifts of the gradient.

    That gives all nine taps. XLA's own gradient would transpose both maps whole, outside the cache.
    """
    _, height, width, inputs = x.shape

    def one(x: Map, grad: Map) -> Float[Array, "3*inputs 3*outputs"]:
        planes = to_bits(x).reshape(-1, inputs).T.reshape(inputs, -1, height * width)
        tall = jnp.pad(planes, ((0, 0), (0, 0), (width, width)))
        rows = from_bits(jnp.concatenate([tall[..., i * width : (i + height) * width] for i in range(3)]))
        wide = jnp.pad(to_bits(grad), ((0, 0), (0, 0), (1, 1), (0, 0)))
        columns = from_bits(jnp.concatenate([wide[:, :, j : j + width] for j in (2, 1, 0)], -1))
        return product(rows.reshape(3 * inputs, -1), columns.reshape(-1, columns.shape[-1]))

    return sum_chunks(one, x, grad).reshape(3, inputs, 3, -1).swapaxes(1, 2).astype(x.dtype)
