"""Defines the types of feature maps and their moments, and XLA's plain convolution."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Map = Float[Array, "batch height width channel"]
Kernel = Float[Array, "size size inputs outputs"]

# Under `with PLAIN(True)`, layers use only their textbook operations. The ONNX export sets this, because the
# rewrites that are faster under XLA would only slow another runtime down.
PLAIN = jax.make_user_context(False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """Each image's mean and mean square in each channel, which is all that BatchNorm needs of a map."""

    mean: Float[Array, "batch channel"]
    square: Float[Array, "batch channel"]
    pixels: int = dataclasses.field(metadata={"static": True})  # How many values each mean is taken over.

    @classmethod
    def of(cls, x: Float[Array, "batch *space channel"]) -> "Moments":
        rows = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)
        return cls(mean=rows.mean(1), square=jnp.square(rows).mean(1), pixels=rows.shape[1])


def xla_convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    """Convolves a map that is padded by half the kernel on every side, as in PyTorch.

    At stride 2, this differs from XLA's "SAME" padding.
    """
    padding = ((len(kernel) // 2,) * 2,) * 2
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)
