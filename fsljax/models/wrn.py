"""WRN-28-10 (Zagoruyko and Komodakis 2016), the backbone of S2M2."""

import functools
from collections.abc import Sequence

import jax
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage
from fsljax.models.layers import BatchNorm, Conv, Map, TrainContext, dropout, rematerialized

STEM = 16  # The number of channels that the first convolution gives.


class WideBlock(nnx.Module):
    """A pre-activation residual block: BatchNorm and a ReLU come before each of its two 3×3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs):
        self.bn1, self.conv1 = BatchNorm(inputs), Conv(inputs, outputs, 3, stride=stride, rngs=rngs)
        self.bn2, self.conv2 = BatchNorm(outputs), Conv(outputs, outputs, 3, rngs=rngs)
        projects = stride != 1 or inputs != outputs
        self.shortcut = Conv(inputs, outputs, 1, stride=stride, rngs=rngs) if projects else None

    def __call__(self, x: Map, rate: float, train: TrainContext | None) -> Map:
        active = jax.nn.relu(self.bn1(x, train))
        y = jax.nn.relu(self.bn2(self.conv1(active), train))
        y = self.conv2(dropout(y, rate, train))
        return y + (x if self.shortcut is None else self.shortcut(active))


@register("wrn28_10")
class WideResNet(Backbone):
    """A 3×3 stem, three stages of four blocks each, and a final BatchNorm and ReLU."""

    quick_in_bfloat16 = True

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or (160, 320, 640)
        if len(widths) != 3:
            raise UserError(f"{config.name} needs three widths, not {widths}.")
        self.conv = Conv(3, STEM, 3, rngs=rngs)
        self.groups: nnx.List = nnx.List()
        for inputs, width, stride in zip((STEM, *widths), widths, (1, 2, 2), strict=False):
            first = WideBlock(inputs, width, stride, rngs=rngs)
            self.groups.append(nnx.List([first, *(WideBlock(width, width, 1, rngs=rngs) for _ in range(3))]))
        self.bn = BatchNorm(widths[-1])
        self.channels = widths[-1]

    def stages(self) -> Sequence[BackboneStage]:
        return [functools.partial(self._stage, index) for index in range(len(self.groups))]

    def _stage(self, index: int, x: Map, train: TrainContext | None) -> Map:
        if index == 0:
            x = self.conv(x)

        def run(block: WideBlock, x: Map, train: TrainContext | None) -> Map:
            return block(x, self.config.dropout, train)

        for block in self.groups[index]:
            # The first stage's maps are so large that recomputing the whole stage at once would still keep
            # too many, so it is also rematerialised block by block.
            if self.rematerialize and index == 0:
                x = rematerialized(run, block, x, train)
            else:
                x = run(block, x, train)
        return x

    def finish(self, x: Map, train: TrainContext | None) -> Map:
        return jax.nn.relu(self.bn(x, train))
