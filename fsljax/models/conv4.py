"""Conv-4, the small backbone of Matching and Prototypical Networks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.core.registry import register
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage
from fsljax.models.convolution import convolve_and_pool
from fsljax.models.layers import BatchNorm, Conv, TrainContext
from fsljax.models.maps import PLAIN, Map, Moments
from fsljax.models.pooling import max_pool


class ConvBlock(nnx.Module):
    """Applies a 3×3 convolution, BatchNorm, a ReLU and 2×2 max-pooling."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.conv, self.bn = Conv(inputs, outputs, 3, bias=True, rngs=rngs), BatchNorm(outputs)

    def __call__(self, x: Map, train: TrainContext | None) -> Map:
        if PLAIN.value:
            return jax.nn.relu(max_pool(self.bn(self.conv(x), train)))
        # This computes the same, but pools first, so that only a quarter of the map has to be normalised.
        # BatchNorm keeps the order of a channel's values, or reverses it if its scale is negative. Negating
        # the kernel of such a channel therefore makes the maximum of each window the right value to keep.
        assert self.conv.bias is not None
        signs, bias = jnp.where(self.bn.scale[...] < 0, -1.0, 1.0), self.conv.bias[...]
        pooled, raw = convolve_and_pool(x, (signs * self.conv.kernel[...]).astype(x.dtype))
        # BatchNorm needs the moments of the real convolution before pooling, so undo the signs and add the
        # bias.
        mean = signs * raw.mean
        moments = Moments(mean=mean + bias, square=raw.square + (2 * mean + bias) * bias, pixels=raw.pixels)
        return jax.nn.relu(self.bn(signs * pooled + bias, train, moments)).astype(x.dtype)


@register("conv4")
class Conv4(Backbone):
    """A stack of blocks that each halve the resolution. By default there are four, of 64 channels."""

    quick_in_bfloat16 = True

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or (64, 64, 64, 64)
        self.blocks = nnx.List(ConvBlock(a, b, rngs=rngs) for a, b in zip((3, *widths), widths, strict=False))
        self.channels, self.min_size = widths[-1], 2 ** len(widths)

    def stages(self) -> Sequence[BackboneStage]:
        return list(self.blocks)
