"""ConvNeXt (Liu et al. 2022)."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.models.attention import LayerNorm, gelu
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage, FeatureBatch
from fsljax.models.depthwise import convolve_depthwise
from fsljax.models.layers import Linear, Map, TrainContext, normal, project_patches

_EPSILON = 1e-6  # The epsilon of the LayerNorms. `config.epsilon` changes only the last one's.
_FIRST_GAIN = 1e-6  # A new block is nearly the identity.
_STD = 0.02  # The standard deviation of a new convolution's weights.


class Downsample(nnx.Module):
    """A convolution whose stride equals its size, so that it projects patches that do not overlap."""

    def __init__(self, inputs: int, outputs: int, size: int, *, rngs: nnx.Rngs):
        self.kernel = nnx.Param(normal(rngs, (size, size, inputs, outputs), _STD))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: Map) -> Map:
        rows, columns = (side // len(self.kernel[...]) for side in x.shape[1:3])
        y = project_patches(x, self.kernel[...]) + self.bias[...].astype(x.dtype)
        return y.reshape(len(x), rows, columns, -1)


class ConvNextBlock(nnx.Module):
    """A residual block of a 7×7 depthwise convolution and an MLP, scaled by a gain for each channel."""

    def __init__(self, width: int, *, rngs: nnx.Rngs):
        self.kernel = nnx.Param(normal(rngs, (7, 7, 1, width), _STD))
        self.bias = nnx.Param(jnp.zeros(width))
        self.norm = LayerNorm(width, _EPSILON)
        self.fc1, self.fc2 = Linear(width, 4 * width, rngs=rngs), Linear(4 * width, width, rngs=rngs)
        self.gain = nnx.Param(jnp.full(width, _FIRST_GAIN))

    @jax.jit  # The blocks of a stage then share one trace.
    def __call__(self, x: Map) -> Map:
        y = convolve_depthwise(x, self.kernel[...].astype(x.dtype)) + self.bias[...].astype(x.dtype)
        return x + self.gain[...].astype(x.dtype) * self.fc2(gelu(self.fc1(self.norm(y))))


@register("convnext")
class ConvNext(Backbone):
    """ConvNeXt, with the sizes of ConvNeXt-T unless `config.widths` and `config.depths` give others."""

    poolings = (*Backbone.poolings, "mean_then_norm")

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths, depths = config.widths or (96, 192, 384, 768), config.depths or (3, 3, 9, 3)
        if len(widths) != len(depths):
            raise UserError(f"{config.name} needs {len(depths)} widths, one for each depth, not {widths}.")
        self.downsamples: nnx.List = nnx.List([Downsample(3, widths[0], 4, rngs=rngs)])
        self.downsample_norms: nnx.List = nnx.List([LayerNorm(widths[0], _EPSILON)])
        for inputs, outputs in itertools.pairwise(widths):
            self.downsamples.append(Downsample(inputs, outputs, 2, rngs=rngs))
            self.downsample_norms.append(LayerNorm(inputs, _EPSILON))
        self.groups = nnx.List(
            nnx.List(ConvNextBlock(width, rngs=rngs) for _ in range(depth))
            for width, depth in zip(widths, depths, strict=True)
        )
        self.norm = LayerNorm(widths[-1], config.epsilon or _EPSILON)
        self.channels, self.min_size = widths[-1], 2 ** (len(widths) + 1)

    def stages(self) -> Sequence[BackboneStage]:
        return [functools.partial(self._stage, index) for index in range(len(self.groups))]

    def _stage(self, index: int, x: Map, train: TrainContext | None) -> Map:
        downsample, norm = self.downsamples[index], self.downsample_norms[index]
        x = norm(downsample(x)) if index == 0 else downsample(norm(x))
        for block in self.groups[index]:
            x = block(x)
        return x

    def finish(self, x: Map, train: TrainContext | None) -> Map:
        return x if self.config.pooling == "mean_then_norm" else self.norm(x.astype(jnp.float32))

    def pool(self, x: Map) -> FeatureBatch:
        return self.norm(x.mean((1, 2))) if self.config.pooling == "mean_then_norm" else super().pool(x)
