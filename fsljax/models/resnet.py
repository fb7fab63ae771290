"""ResNets of any depth in the ImageNet layout (He et al. 2016), for any input size."""

import functools
from collections.abc import Sequence

import jax
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage
from fsljax.models.layers import BatchNorm, Conv, Map, TrainContext
from fsljax.models.pooling import overlapping_max_pool


class Residual(nnx.Module):
    """A residual block, which adds a subclass's `branch` to a shortcut.

    The shortcut is the identity, or a 1×1 convolution with BatchNorm if the block changes the shape.
    """

    expansion = 1  # The ratio of the block's output channels to its usual inner channels.

    def __init__(self, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs):
        projects = stride != 1 or inputs != outputs
        self.shortcut = Conv(inputs, outputs, 1, stride=stride, rngs=rngs) if projects else None
        self.shortcut_bn = BatchNorm(outputs) if projects else None

    def branch(self, x: Map, train: TrainContext | None) -> Map:
        raise NotImplementedError

    def __call__(self, x: Map, train: TrainContext | None) -> Map:
        y = self.branch(x, train)
        if self.shortcut is not None and self.shortcut_bn is not None:
            x = self.shortcut_bn(self.shortcut(x), train)
        return jax.nn.relu(x + y)


class Basic(Residual):
    """The block of ResNet-18, with two 3×3 convolutions."""

    def __init__(self, inputs: int, inner: int, outputs: int, stride: int, *, rngs: nnx.Rngs):
        super().__init__(inputs, outputs, stride, rngs=rngs)
        self.conv1, self.bn1 = Conv(inputs, inner, 3, stride=stride, rngs=rngs), BatchNorm(inner)
        self.conv2, self.bn2 = Conv(inner, outputs, 3, rngs=rngs), BatchNorm(outputs)

    def branch(self, x: Map, train: TrainContext | None) -> Map:
        x = jax.nn.relu(self.bn1(self.conv1(x), train))
        return self.bn2(self.conv2(x), train)


class Bottleneck(Residual):
    """The block of ResNet-50. Its stride is on the 3×3 convolution, as in torchvision and timm."""

    expansion = 4

    def __init__(self, inputs: int, inner: int, outputs: int, stride: int, *, rngs: nnx.Rngs):
        super().__init__(inputs, outputs, stride, rngs=rngs)
        self.conv1, self.bn1 = Conv(inputs, inner, 1, rngs=rngs), BatchNorm(inner)
        self.conv2, self.bn2 = Conv(inner, inner, 3, stride=stride, rngs=rngs), BatchNorm(inner)
        self.conv3, self.bn3 = Conv(inner, outputs, 1, rngs=rngs), BatchNorm(outputs)

    def branch(self, x: Map, train: TrainContext | None) -> Map:
        x = jax.nn.relu(self.bn1(self.conv1(x), train))
        x = jax.nn.relu(self.bn2(self.conv2(x), train))
        return self.bn3(self.conv3(x), train)


class ResNet(Backbone):
    """A 7×7 stem and stages of residual blocks. The stem counts as part of the first stage."""

    block: type[Basic | Bottleneck]
    depths: tuple[int, ...]  # The number of blocks in each stage, unless `config.depths` gives others.
    quick_in_bfloat16 = True

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        expansion, depths = self.block.expansion, config.depths or self.depths
        widths = config.widths or tuple(width * expansion for width in (64, 128, 256, 512))
        if len(widths) != len(depths) or min(widths) < expansion:
            raise UserError(
                f"{config.name} needs {len(depths)} widths of at least {expansion}, not {widths}."
            )
        inputs = config.stem or widths[0] // expansion
        self.conv, self.bn = Conv(3, inputs, 7, stride=2, rngs=rngs), BatchNorm(inputs)
        self.groups: nnx.List = nnx.List()
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            inner = max(width * config.hidden // widths[0], 1) if config.hidden else width // expansion
            first = self.block(inputs, inner, width, 2 if index else 1, rngs=rngs)
            rest = [self.block(width, inner, width, 1, rngs=rngs) for _ in range(depth - 1)]
            self.groups.append(nnx.List([first, *rest]))
            inputs = width
        self.channels = widths[-1]

    def stages(self) -> Sequence[BackboneStage]:
        return [functools.partial(self._stage, index) for index in range(len(self.groups))]

    def _stage(self, index: int, x: Map, train: TrainContext | None) -> Map:
        if index == 0:
            # ReLU is monotonic, so applying it after the pooling gives the same result for a quarter of the
            # work.
            x = jax.nn.relu(overlapping_max_pool(self.bn(self.conv(x), train)))
        for block in self.groups[index]:
            x = block(x, train)
        return x


@register("resnet18")
class ResNet18(ResNet):
    block, depths = Basic, (2, 2, 2, 2)


@register("resnet34")
class ResNet34(ResNet):
    block, depths = Basic, (3, 4, 6, 3)


@register("resnet50")
class ResNet50(ResNet):
    block, depths = Bottleneck, (3, 4, 6, 3)


@register("resnet101")
class ResNet101(ResNet):
    block, depths = Bottleneck, (3, 4, 23, 3)


@register("resnet152")
class ResNet152(ResNet):
    block, depths = Bottleneck, (3, 8, 36, 3)


@register("resnet_basic")
class BasicResNet(ResNet):
    """A ResNet of basic blocks, whose `config.depths` are not those of a standard model."""

    block, depths = Basic, (2, 2, 2, 2)


@register("resnet_bottleneck")
class BottleneckResNet(ResNet):
    """A ResNet of bottleneck blocks, whose `config.depths` are not those of a standard model."""

    block, depths = Bottleneck, (2, 2, 2, 2)


def resnet_name(block: type[Residual], depths: tuple[int, ...]) -> str:
    """Returns the name of the standard ResNet with these blocks and depths, or else the general name."""
    layers = sum(depths) * (2 if block is Basic else 3) + 2  # The convolutions in a row, and the head.
    for kind in ResNet18, ResNet34, ResNet50, ResNet101, ResNet152:
        if (kind.block, kind.depths) == (block, depths):
            return f"resnet{layers}"
    return "resnet_basic" if block is Basic else "resnet_bottleneck"
