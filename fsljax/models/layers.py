"""Layers with PyTorch's conventions, so that published recipes and weights carry over.

Each layer computes in the dtype of its input and keeps float32 weights.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.methods.sphere import HIGHEST
from fsljax.models.convolution import convolve
from fsljax.models.maps import Kernel, Map, Moments

M = TypeVar("M", bound=nnx.Module)


@dataclasses.dataclass
class TrainContext:
    """The context of a forward pass in training. A layer that gets `None` instead runs in inference mode."""

    key: PRNGKeyArray
    step: Int[Array, ""] | int = 0
    groups: int = 1  # BatchNorm normalises this many groups of consecutive rows separately.
    # For shuffled BatchNorm: row i joins the group that it would be in at the position `places[i]`.
    places: Int[Array, " batch"] | None = None
    # For manifold mixup: `mix(x, site)` replaces the map before the first stage (site 0) and after each
    # stage.
    mix: Callable[[Map, int], Map] | None = None

    def next_key(self) -> PRNGKeyArray:
        """Returns a new random key, and advances `key` in place."""
        self.key, key = jax.random.split(self.key)
        return key


def rematerialized(
    function: Callable[[M, Map, TrainContext | None], Map], module: M, x: Map, train: TrainContext | None
) -> Map:
    """Returns `function(module, x, train)`, without keeping its activations for the backward pass.

    The backward pass calls the function again instead, with the same random draws.
    """
    if train is None:
        return function(module, x, None)

    def run(module: M, x: Map, key: PRNGKeyArray) -> tuple[Map, PRNGKeyArray]:
        inner = dataclasses.replace(train, key=key)
        return function(module, x, inner), inner.key

    x, train.key = nnx.remat(run)(module, x, train.key)
    return x


class Conv(nnx.Module):
    """A `size` × `size` convolution, padded by half the kernel, with He initialisation by fan-out."""

    def __init__(
        self, inputs: int, outputs: int, size: int, *, stride: int = 1, bias: bool = False, rngs: nnx.Rngs
    ):
        std = math.sqrt(2 / (size * size * outputs))
        self.kernel = nnx.Param(normal(rngs, (size, size, inputs, outputs), std))
        self.bias = nnx.Param(uniform(rngs, (outputs,), size * size * inputs)) if bias else None
        self.stride = stride

    def __call__(self, x: Map) -> Map:
        y = convolve(x, self.kernel[...].astype(x.dtype), self.stride)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def project_patches(x: Map, kernel: Kernel) -> Float[Array, "batch patch outputs"]:
    """Cuts a map into patches of the kernel's size, row by row, and multiplies each by the kernel.

    Pixels past the last whole patch are dropped, as PyTorch's strided convolution drops them.
    """
    side = len(kernel)
    batch, rows, columns = len(x), x.shape[1] // side, x.shape[2] // side
    x = x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, -1)
    x = x.swapaxes(2, 3).reshape(batch, rows * columns, -1)
    return x @ kernel.reshape(x.shape[-1], -1).astype(x.dtype)


class Linear(nnx.Module):
    """A dense layer with a bias, initialised as in PyTorch."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.kernel = nnx.Param(uniform(rngs, (inputs, outputs), inputs))
        self.bias = nnx.Param(uniform(rngs, (outputs,), inputs))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel, bias = self.kernel[...], self.bias[...].astype(x.dtype)
        if kernel.dtype == jnp.bfloat16:  # See `with_bfloat16_products`.
            return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=x.dtype) + bias
        return x @ kernel.astype(x.dtype) + bias


def with_bfloat16_products(model: M) -> M:
    """Returns a copy for inference, whose linear layers multiply in bfloat16 but still sum in float32."""
    model = nnx.clone(model)
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, Linear):
            layer.kernel = nnx.Param(layer.kernel[...].astype(jnp.bfloat16))
    return model


class BatchNorm(nnx.Module):
    """Batch normalisation that, unlike Flax's, tracks the unbiased variance and supports groups of rows.

    Under `jit`, a batch's statistics span all devices. MoCo's keys must not share statistics with their
    queries, so `TrainContext.groups` divides the batch explicitly, in the same way for any number of devices.
    """

    momentum = 0.9
    epsilon = 1e-5

    def __init__(self, channels: int):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.var = nnx.BatchStat(jnp.ones(channels))

    def __call__(
        self,
        x: Float[Array, "batch *space channel"],
        train: TrainContext | None,
        moments: Moments | None = None,
    ) -> Float[Array, "batch *space channel"]:
        """Normalises `x`. If it was pooled from a larger map, training uses the `moments` of that map."""
        if train is None:
            gain = self.scale[...] * jax.lax.rsqrt(self.var[...] + self.epsilon)
            return (x * gain + (self.bias[...] - self.mean[...] * gain)).astype(x.dtype)
        rows = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)
        # Moments are taken for each image and then averaged by group, so shuffling the groups moves no image.
        places = jnp.arange(len(x)) if train.places is None else train.places
        member = jax.nn.one_hot(places * train.groups // len(x), train.groups)  # [batch, group]
        moments = moments or Moments.of(x)
        shares = member.T / member.sum(0)[:, None]  # [group, batch]. Each row averages one group's images.
        mean, square = jnp.matmul(shares, jnp.stack([moments.mean, moments.square]), precision=HIGHEST)
        var = jnp.maximum(square - jnp.square(mean), 0)
        count = len(x) * moments.pixels / train.groups  # The values behind each mean and variance.
        for running, value in (self.mean, mean), (self.var, var * count / max(count - 1, 1)):
            running[...] = self.momentum * running[...] + (1 - self.momentum) * value.mean(0)
        gain = self.scale[...] * jax.lax.rsqrt(var + self.epsilon)
        # Each image takes the gain and the bias of its group.
        gain, bias = jnp.matmul(member, jnp.stack([gain, self.bias[...] - mean * gain]), precision=HIGHEST)
        return (rows * gain[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype)


def dropout(x: Map, rate: float, train: TrainContext | None) -> Map:
    if train is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(train.next_key(), 1 - rate, x.shape), x / (1 - rate), 0)


def drop_block(x: Map, rate: float, size: int, train: TrainContext | None) -> Map:
    """Applies DropBlock (Ghiasi et al. 2018), which zeroes random squares of `size` pixels a side.

    The share that is dropped rises linearly to about `rate` over the first 40,000 steps.
    """
    if train is None or rate == 0:
        return x
    batch, height, width, channels = x.shape
    size = min(size, height, width)
    rows, columns = height - size + 1, width - size + 1
    # `gamma` is the probability that a square starts at a given position.
    gamma = rate * jnp.minimum(train.step / 40_000, 1) * height * width / (size**2 * rows * columns)
    seeds = jax.random.bernoulli(train.next_key(), gamma, (batch, rows, columns, channels))
    pad = (size - 1, size - 1)
    keep = ~jax.lax.reduce_window(
        seeds, False, jax.lax.bitwise_or, (1, size, size, 1), (1, 1, 1, 1), ((0, 0), pad, pad, (0, 0))
    )
    return jnp.where(keep, x / jnp.maximum(keep.mean(), 1e-6).astype(x.dtype), 0)


class ShapesOnly(nnx.Rngs):
    """Random streams for which `uniform` and `normal` return zeros, for a model whose weights will be loaded.

    Even tracing the random draws, without running them, would take a second.
    """


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan_in: int) -> Array:
    """Draws weights uniformly from ±1/√fan_in, which is PyTorch's initialisation for linear layers."""
    return _draw(rngs, shape, lambda rng: rng.uniform(-1, 1, shape) / math.sqrt(fan_in))


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = 1) -> Array:
    return _draw(rngs, shape, lambda rng: rng.normal(0, std, shape))


def _draw(rngs: nnx.Rngs, shape: tuple[int, ...], sample: Callable[[np.random.Generator], Any]) -> Array:
    # NumPy draws the weights, because compiling JAX's samplers for each shape of a ResNet-12 takes ten
    # seconds.
    def draw(seed: Array) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed))).astype(np.float32)

    if isinstance(rngs, ShapesOnly):
        return jnp.zeros(shape)
    seed = jax.random.key_data(rngs.params())
    if isinstance(seed, jax.core.Tracer):
        return jax.pure_callback(draw, jax.ShapeDtypeStruct(shape, jnp.float32), seed)
    return jnp.asarray(draw(seed))
