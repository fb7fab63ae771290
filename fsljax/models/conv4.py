"""Conv-4, the small backbone of Matching and Prototypical Networks."""

from collections.abc import Sequence

import jax
from flax import nnx

from fsljax.core.registry import register
from fsljax.models.backbone import Backbone, BackboneConfig, Stage
from fsljax.models.layers import BatchNorm, Conv, Map, Train, max_pool


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.conv, self.bn = Conv(inputs, outputs, 3, bias=True, rngs=rngs), BatchNorm(outputs)

    def __call__(self, x: Map, train: Train | None) -> Map:
        return jax.nn.relu(max_pool(self.bn(self.conv(x), train)))


@register("conv4")
class Conv4(Backbone):
    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or (64, 64, 64, 64)
        self.blocks = nnx.List(Block(a, b, rngs=rngs) for a, b in zip((3, *widths), widths, strict=False))
        self.channels, self.min_size = widths[-1], 2 ** len(widths)

    def stages(self) -> Sequence[Stage]:
        return list(self.blocks)
