"""Heads that sit on a backbone during training."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.methods.sphere import normalize
from fsljax.models.layers import BatchNorm, Linear, TrainContext, uniform


class CosineHead(nnx.Module):
    """A cosine classifier, whose logits are scale · gain · cosine.

    With `gains`, each class learns its own gain, as under PyTorch's weight normalisation. Otherwise every
    gain is 1.
    """

    def __init__(
        self, dim: int, classes: int, scale: float, *, learn_scale: bool, gains: bool = True, rngs: nnx.Rngs
    ):
        self.directions = nnx.Param(uniform(rngs, (classes, dim), dim))
        lengths = jnp.linalg.norm(self.directions[...], axis=1)
        self.gain = nnx.Param(lengths) if gains else nnx.Variable(jnp.ones(classes))
        self.scale = (nnx.Param if learn_scale else nnx.Variable)(jnp.float32(scale))

    def __call__(self, features: Float[Array, "batch dim"]) -> Float[Array, "batch classes"]:
        return self.scale[...] * self.gain[...] * (normalize(features) @ normalize(self.directions[...]).T)


class Mlp(nnx.Module):
    """Linear layers through the given widths, with ReLU and optionally BatchNorm between them."""

    def __init__(self, *widths: int, batch_norm: bool = False, rngs: nnx.Rngs):
        self.layers = nnx.List(Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths))
        self.norms = nnx.List(BatchNorm(width) for width in widths[1:-1] if batch_norm)

    def __call__(
        self, x: Float[Array, "batch inputs"], train: TrainContext | None
    ) -> Float[Array, "batch outputs"]:
        for index, layer in enumerate(self.layers[:-1]):
            x = jax.nn.relu(self.norms[index](layer(x), train) if self.norms else layer(x))
        return self.layers[-1](x)
