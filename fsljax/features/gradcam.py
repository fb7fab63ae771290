"""Grad-CAM (Selvaraju et al. 2017), which shows where in an image a score comes from (TCPR's Figure 6)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.methods.sphere import normalize
from fsljax.models.backbone import Backbone, Pixels
from fsljax.models.layers import Map
from fsljax.models.vit import VisionTransformer

Head = Callable[[Map], Float[Array, "batch dim"]]


def grad_cam(
    backbone: Backbone, pixels: Pixels, score: Callable[..., Float[Array, ""]], *per_image: Array
) -> Float[Array, "batch row column"]:
    """Returns a heat map for each image on the backbone's last grid, scaled to a peak of 1 (or all zero).

    `score(feature, *rows)` takes one image's pooled feature and its row of each `per_image` array, such as
    the prototype of its class. A feature transform such as TCPR goes inside `score`. This function works
    under `nnx.jit`.
    """
    activations, head = _split(backbone, pixels)
    gradients = jax.grad(lambda x: jax.vmap(score)(head(x), *per_image).sum())(activations)
    cam = jax.nn.relu((gradients.mean((1, 2), keepdims=True) * activations).sum(-1))
    peak = cam.max((1, 2), keepdims=True)
    return cam / jnp.where(peak > 0, peak, 1)


def _split(backbone: Backbone, pixels: Pixels) -> tuple[Map, Head]:
    """Returns the last map that the feature depends on, and the function from that map to the feature."""
    if isinstance(backbone, VisionTransformer) and backbone.pools_by_attention:
        return backbone.last_attended(pixels)
    if backbone.config.pooling == "unit":
        # This pooling ignores the lengths of the map's vectors, so the heat map must ignore them too.
        return normalize(backbone.feature_map(pixels)), lambda x: x.mean((1, 2))
    return backbone.feature_map(pixels), backbone.pool
