"""Feature maps, and XLA's convolution of them."""

import jax
from jaxtyping import Array, Float

Map = Float[Array, "batch height width channel"]
Kernel = Float[Array, "size size inputs outputs"]

# Under `with PLAIN(True)` layers are traced for another runtime, which XLA's detours would only slow.
PLAIN = jax.make_user_context(False)


def xla_convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """Padded by half the kernel on every side, which at stride 2 is not XLA's "SAME"."""
    padding = ((len(kernel) // 2,) * 2,) * 2
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)
