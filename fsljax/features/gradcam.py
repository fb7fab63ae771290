"""Grad-CAM (Selvaraju et al. 2017): where in an image a score comes from, as in TCPR's Figure 6."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.methods.sphere import normalize
from fsljax.models.backbone import Backbone, Pixels
from fsljax.models.dinov2 import DinoV2, Tokens
from fsljax.models.layers import Map

Head = Callable[[Map], Float[Array, "batch dim"]]


def grad_cam(
    backbone: Backbone, pixels: Pixels, score: Callable[..., Float[Array, ""]], *per_image: Array
) -> Float[Array, "batch row column"]:
    """A map for each image, on the backbone's last grid, scaled to a peak of 1 (or all zero).

    `score(feature, *rows)` takes one image's pooled feature and its row of each `per_image` array, such as
    the prototype of its class. A feature transform such as TCPR goes inside `score`. Works under `nnx.jit`.
    """
    activations, head = _split(backbone, pixels)
    gradients = jax.grad(lambda x: jax.vmap(score)(head(x), *per_image).sum())(activations)
    cam = jax.nn.relu((gradients.mean((1, 2), keepdims=True) * activations).sum(-1))
    peak = cam.max((1, 2), keepdims=True)
    return cam / jnp.where(peak > 0, peak, 1)


def _split(backbone: Backbone, pixels: Pixels) -> tuple[Map, Head]:
    """The last map that the feature depends on, and the way from there to the feature."""
    if isinstance(backbone, DinoV2) and backbone.config.pooling == "token":
        return _split_at_last_attention(backbone, pixels)
    if backbone.config.pooling == "unit":  # Their lengths play no part in the feature, so none in the map.
        return normalize(backbone.feature_map(pixels)), lambda x: x.mean((1, 2))
    return backbone.feature_map(pixels), backbone.pool


def _split_at_last_attention(backbone: DinoV2, pixels: Pixels) -> tuple[Map, Head]:
    """The class token does not depend on the final patch tokens, but on those that it last attends to."""
    x = backbone.standardize(pixels)
    for stage in backbone.stages()[:-1]:
        x = stage(x, None)
    attended = backbone.blocks[-1].norm1(x)
    rows, columns = (side // backbone.config.patch for side in pixels.shape[1:3])

    def head(patches: Map) -> Float[Array, "batch dim"]:
        block: Any = nnx.clone(backbone.blocks[-1])
        block.norm1 = _Given(attended.at[:, 0, 1:].set(patches.reshape(len(x), rows * columns, -1)))
        return backbone.norm(block(x, None, keep=1).astype(jnp.float32))[:, 0, 0]

    return attended[:, 0, 1:].reshape(len(x), rows, columns, -1), head


class _Given(nnx.Module):
    """Stands in for a layer, so that a gradient can be taken with respect to that layer's output."""

    def __init__(self, output: Tokens):
        self.output = output

    def __call__(self, _: Tokens) -> Tokens:
        return self.output
