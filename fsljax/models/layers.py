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
from fsljax.models.cpu.convolution import convolve_3x3, convolve_as_product
from fsljax.models.cpu.looped import IN_LOOP, convolve_in_loop
from fsljax.models.maps import PLAIN, Kernel, Map, xla_convolve

Model = TypeVar("Model", bound=nnx.Module)


@dataclasses.dataclass
class Train:
    """What one forward pass needs in order to train. Passing `None` instead means inference."""

    key: PRNGKeyArray
    step: Int[Array, ""] | int = 0
    groups: int = 1  # BatchNorm takes its statistics within this many runs of consecutive rows.
    places: Int[Array, " batch"] | None = None  # Groups the rows as if each had been moved to this place.
    mix: Callable[[Map, int], Map] | None = None  # Manifold mixup: sees the map at each numbered site.

    def next_key(self) -> PRNGKeyArray:
        self.key, key = jax.random.split(self.key)
        return key


def convolve(x: Map, kernel: Kernel, stride: int = 1) -> Map:
    if PLAIN.value:
        return xla_convolve(x, kernel, stride)
    if x.shape[-1] == 3:  # A fourth, empty channel fills the vector lanes: twice as fast on a CPU.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, 1)))
        kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, 1), (0, 0)))
    if jax.default_backend() == "cpu":
        if len(kernel) == 1 or (len(kernel) == 3 and max(x.shape[1:3]) < 3):
            return convolve_as_product(x, kernel, stride)
        if IN_LOOP.value:
            return convolve_in_loop(x, kernel, stride)
        # The other tricks loop over the batch, which would undo its sharding.
        if len(kernel) == 3 and jax.device_count() == 1 and stride == 1:
            return convolve_3x3(x, kernel)
    return xla_convolve(x, kernel, stride)


class Conv(nnx.Module):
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


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.kernel = nnx.Param(uniform(rngs, (inputs, outputs), inputs))
        self.bias = nnx.Param(uniform(rngs, (outputs,), inputs))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel, bias = self.kernel[...], self.bias[...].astype(x.dtype)
        if kernel.dtype == jnp.bfloat16:
            return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=x.dtype) + bias
        return x @ kernel.astype(x.dtype) + bias


def with_bfloat16_products(model: Model) -> Model:
    """A copy for inference, whose linear layers round their factors and still sum in float32."""
    for _, layer in nnx.iter_graph(model := nnx.clone(model)):
        if isinstance(layer, Linear):
            layer.kernel = nnx.Param(layer.kernel[...].astype(jnp.bfloat16))
    return model


class BatchNorm(nnx.Module):
    """Unlike Flax's, this one tracks the unbiased variance and can normalise sub-batches apart.

    Under `jit` the statistics span all devices, so groups are what keeps MoCo's keys from sharing
    statistics with their queries, whatever the number of devices.
    """

    momentum = 0.9
    epsilon = 1e-5

    def __init__(self, channels: int):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.var = nnx.BatchStat(jnp.ones(channels))

    def __call__(
        self, x: Float[Array, "batch *space channel"], train: Train | None
    ) -> Float[Array, "batch *space channel"]:
        if train is None:
            gain = self.scale[...] * jax.lax.rsqrt(self.var[...] + self.epsilon)
            return (x * gain + (self.bias[...] - self.mean[...] * gain)).astype(x.dtype)
        rows = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)
        # Moments are taken for each image and then pooled, so shuffling the groups moves no image.
        places = jnp.arange(len(x)) if train.places is None else train.places
        member = jax.nn.one_hot(places * train.groups // len(x), train.groups)
        moments = jnp.stack([rows.mean(1), jnp.square(rows).mean(1)])
        mean, square = jnp.matmul(member.T / member.sum(0)[:, None], moments, precision=HIGHEST)
        var = jnp.maximum(square - jnp.square(mean), 0)
        count = len(x) * rows.shape[1] / train.groups
        for running, value in (self.mean, mean), (self.var, var * count / max(count - 1, 1)):
            running[...] = self.momentum * running[...] + (1 - self.momentum) * value.mean(0)
        gain = self.scale[...] * jax.lax.rsqrt(var + self.epsilon)
        gain, bias = jnp.matmul(member, jnp.stack([gain, self.bias[...] - mean * gain]), precision=HIGHEST)
        return (rows * gain[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype)


def max_pool(x: Map) -> Map:
    """2×2, stride 2, rounding down."""
    if PLAIN.value:
        return nnx.max_pool(x, (2, 2), (2, 2))
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _window_max(x.reshape(batch, height // 2, 2, width // 2, 2, channels))


# The gradient of `reduce_window` is twenty times as slow on a CPU as one comparison with the maximum.
@jax.custom_vjp
def _window_max(x: Float[Array, "batch height 2 width 2 channel"]) -> Map:
    return jnp.maximum(
        jnp.maximum(x[:, :, 0, :, 0], x[:, :, 0, :, 1]), jnp.maximum(x[:, :, 1, :, 0], x[:, :, 1, :, 1])
    )


def _window_max_forward(x: Array) -> tuple[Array, Array]:
    y = _window_max(x)
    # Ties go to the first entry, as in PyTorch. They are common in bfloat16 and in flat parts of an image.
    winner = jnp.full(y.shape, 3, jnp.int8)
    for place in 2, 1, 0:
        winner = jnp.where(x[:, :, place // 2, :, place % 2] == y, place, winner)
    return y, winner


def _window_max_backward(winner: Array, grad: Array) -> tuple[Array]:
    places = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return (jnp.where(winner[:, :, None, :, None] == places, grad[:, :, None, :, None], 0),)


_window_max.defvjp(_window_max_forward, _window_max_backward)


def dropout(x: Map, rate: float, train: Train | None) -> Map:
    if train is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(train.next_key(), 1 - rate, x.shape), x / (1 - rate), 0)


def drop_block(x: Map, rate: float, size: int, train: Train | None) -> Map:
    """DropBlock (Ghiasi et al. 2018): zeroes squares, at a rate that ramps up over 40,000 steps."""
    if train is None or rate == 0:
        return x
    batch, height, width, channels = x.shape
    size = min(size, height, width)
    rows, columns = height - size + 1, width - size + 1
    gamma = rate * jnp.minimum(train.step / 40_000, 1) * height * width / (size**2 * rows * columns)
    seeds = jax.random.bernoulli(train.next_key(), gamma, (batch, rows, columns, channels))
    pad = (size - 1, size - 1)
    keep = ~jax.lax.reduce_window(
        seeds, False, jax.lax.bitwise_or, (1, size, size, 1), (1, 1, 1, 1), ((0, 0), pad, pad, (0, 0))
    )
    return jnp.where(keep, x / jnp.maximum(keep.mean(), 1e-6).astype(x.dtype), 0)


class ShapesOnly(nnx.Rngs):
    """For a model whose weights will be loaded. Merely tracing their draws takes a second."""


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan_in: int) -> Array:
    """PyTorch's start for linear layers."""
    return _draw(rngs, shape, lambda rng: rng.uniform(-1, 1, shape) / math.sqrt(fan_in))


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = 1) -> Array:
    return _draw(rngs, shape, lambda rng: rng.normal(0, std, shape))


def _draw(rngs: nnx.Rngs, shape: tuple[int, ...], sample: Callable[[np.random.Generator], Any]) -> Array:
    # NumPy draws the weights: compiling JAX's samplers for each shape takes ten seconds for a ResNet-12.
    def draw(seed: Array) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed))).astype(np.float32)

    if isinstance(rngs, ShapesOnly):
        return jnp.zeros(shape)
    seed = jax.random.key_data(rngs.params())
    if isinstance(seed, jax.core.Tracer):
        return jax.pure_callback(draw, jax.ShapeDtypeStruct(shape, jnp.float32), seed)
    return jnp.asarray(draw(seed))
