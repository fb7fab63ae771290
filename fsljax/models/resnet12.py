"""ResNet-12, the backbone of COSOC and of most few-shot work."""

import functools
from collections.abc import Sequence

import jax
from flax import nnx

from fsljax.core.registry import register
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage
from fsljax.models.layers import BatchNorm, Conv, Map, TrainContext, drop_block, dropout
from fsljax.models.pooling import max_pool


class ResNet12Block(nnx.Module):
    """A residual block of three 3×3 convolutions with leaky ReLUs, followed by 2×2 max-pooling."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.conv1, self.bn1 = Conv(inputs, outputs, 3, rngs=rngs), BatchNorm(outputs)
        self.conv2, self.bn2 = Conv(outputs, outputs, 3, rngs=rngs), BatchNorm(outputs)
        self.conv3, self.bn3 = Conv(outputs, outputs, 3, rngs=rngs), BatchNorm(outputs)
        self.shortcut, self.shortcut_bn = Conv(inputs, outputs, 1, rngs=rngs), BatchNorm(outputs)

    def __call__(self, x: Map, train: TrainContext | None) -> Map:
        y = jax.nn.leaky_relu(self.bn1(self.conv1(x), train), 0.1)
        y = jax.nn.leaky_relu(self.bn2(self.conv2(y), train), 0.1)
        y = self.bn3(self.conv3(y), train) + self.shortcut_bn(self.shortcut(x), train)
        # The activation is monotonic, so pooling first gives the same result for a quarter of the work.
        return jax.nn.leaky_relu(max_pool(y), 0.1)


@register("resnet12")
class ResNet12(Backbone):
    """A stack of residual blocks, four by default. Dropout follows the first two, and DropBlock the rest."""

    quick_in_bfloat16 = True

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or (64, 160, 320, 640)
        self.blocks = nnx.List(
            ResNet12Block(a, b, rngs=rngs) for a, b in zip((3, *widths), widths, strict=False)
        )
        self.channels, self.min_size = widths[-1], 2 ** len(widths)

    def stages(self) -> Sequence[BackboneStage]:
        return [functools.partial(self._stage, index) for index in range(len(self.blocks))]

    def _stage(self, index: int, x: Map, train: TrainContext | None) -> Map:
        x = self.blocks[index](x, train)
        if index < 2:
            return dropout(x, self.config.dropout, train)
        return drop_block(x, self.config.dropout, self.config.drop_block, train)
