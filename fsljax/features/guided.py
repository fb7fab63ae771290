"""Guided crops: embeds the whole image, finds where its feature comes from, and embeds crops of that region.

A look is one forward pass over one box of an image. The first look takes the whole image. It also gives a
heat map, which says how much each position contributes to the feature. The boxes of the later looks come from
the mean and the standard deviation of that heat.
"""

import copy
import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Between
from fsljax.data.crops import WHOLE_IMAGE, Boxes
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder, unwatched
from fsljax.features.flops import largest_size, pass_flops
from fsljax.features.views import FEATURES_ONLY, Seeds, Size, Views, rows_at
from fsljax.learners import Needs, Rows
from fsljax.models.backbone import Backbone, Pixels
from fsljax.models.vit import VisionTransformer

Heat = Float[Array, "batch place"]

_FIRST_SHARE = 0.25  # The largest share of the budget that the first pass may take.
# Half of a box's side, in standard deviations of the heat. √3 exactly fits a rectangle of uniform heat.
_LOOSE, _EXACT, _TIGHT, _PART = 2.0, math.sqrt(3), 1.3, 1.0
_SHIFT = 0.5  # How far the box of a part lies from the heat's mean, in standard deviations.
_MOST_ENLARGED = 4  # Zooming in further shows blur, not detail.


class GuidedPlan(NamedTuple):
    """How a budget of FLOPs is spent on one image."""

    first: int  # The input size of the first pass, over the whole image, in pixels.
    looks: int  # The number of crops that follow it.
    size: int  # The input size of each crop.

    @property
    def keeps_first(self) -> bool:
        """Whether the first pass joins the views. One much coarser than the crops would blur their mean."""
        return 3 * self.first**2 > self.size**2


@register("guided")
class Guided(Views):
    """Embeds the whole image and then crops of its object, for the FLOPs of `budget` passes at `size`."""

    budget: Annotated[float, Between(0, 100, above=True)] = 7.0
    size: Size = 0

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        plan = plan_looks(embed.backbone, self.budget, self.size)
        dim = embed.backbone.dim
        embed_quietly = copy.copy(embed)
        embed_quietly.advance = unwatched  # The progress bar counts an image only after its last pass.
        whole = np.tile(WHOLE_IMAGE, (len(images), 1, 1))
        first = embed_quietly(images, whole, plan.first, _feature_then_heat)
        side = math.isqrt(first.shape[-1] - dim)  # The flattened heat map follows the `dim` features.
        least = np.minimum(plan.size / _MOST_ENLARGED / np.asarray(images.sizes), 1)
        heat = first[:, 0, dim:].reshape(-1, side, side)
        boxes = _at_least(boxes_around(heat, plan.looks), least[:, None])
        # Methods that are compared share these rows, so what one of them needs must not change the views.
        pixels = None
        if needs.pixels:
            pixels = rows_at(embed_quietly, images, boxes[:, :1], plan.size, needs).pixels
        found = embed(images, boxes, plan.size, _feature_and_readouts if needs.readouts else look_feature)
        views, *layers = jax.tree.leaves(found)
        if plan.keeps_first:
            views, boxes = np.concatenate([views, first[..., :dim]], 1), np.concatenate([boxes, whole], 1)
        return Rows.of(views, boxes, [layer.mean(1) for layer in layers], pixels)


def plan_looks(backbone: Backbone, budget: float, size: int = 0) -> GuidedPlan:
    """Divides the FLOPs of `budget` passes at `size` between the first pass and the crops.

    The budget buys resolution up to about the size that the backbone was trained at, and then more crops.
    """
    size = size or backbone.config.image_size
    one_pass = pass_flops(backbone, size)
    flops = budget * one_pass
    if backbone.config.pooling == "flatten":  # The feature's length depends on the size.
        first = later = backbone.config.image_size
        count = int(flops / pass_flops(backbone, first)) - 1
    else:
        share = _FIRST_SHARE * flops
        first = size if share >= one_pass else largest_size(backbone, share, _feature_then_heat)
        if first:
            flops -= pass_flops(backbone, first, _feature_then_heat)
        at_size = int(flops / one_pass)  # With more crops than this, each would be smaller than `size`.
        count = max(min(round(flops / pass_flops(backbone, backbone.trained_size)), at_size), 1)
        later = max(largest_size(backbone, flops / count), size if at_size else 0)
    if min(first, count, later) < 1:
        raise UserError(
            f"guided's budget of {budget:g} is too small for two looks with this backbone. Raise it."
        )
    return GuidedPlan(first, count, later)


def look(backbone: Backbone, pixels: Pixels) -> tuple[Float[Array, "batch dim"], Heat]:
    """Returns the feature, and a heat map of how much each position of the last grid contributes to it.

    For a class token, the heat is the token's attention. For a feature map, it is each position's dot product
    with the map's mean. Mean pooling is then weighted by the heat, as attention has already weighted a class
    token.
    """
    if isinstance(backbone, VisionTransformer) and backbone.pools_by_attention:
        return backbone.token_and_attention(pixels)
    grid = backbone.feature_map(pixels)
    places = grid.reshape(len(grid), -1, grid.shape[-1])
    heat = jax.nn.relu((places * places.mean(1, keepdims=True)).sum(-1)) + jnp.finfo(jnp.float32).tiny
    heat /= heat.sum(1, keepdims=True)
    if backbone.config.pooling == "mean":
        return (places * heat[..., None]).sum(1), heat
    return backbone.pool(grid), heat


def boxes_around(
    heat: Float[np.ndarray, "image row column"], count: int
) -> Float[np.ndarray, "image count 4"]:
    """Returns `count` boxes for each image, placed by the mean and the standard deviation of its heat.

    A single box fits the heat. Otherwise there is a loose box, a tight box, and a ring of boxes for parts.
    """
    heat = np.nan_to_num(heat.astype(np.float64))  # A broken backbone is reported from its features.
    # Faint heat far from the object would widen the box more than the object does.
    heat = np.maximum(heat - heat.mean((1, 2), keepdims=True) / 2, 1e-30)
    (x, x_spread), (y, y_spread) = _moments(heat.sum(1)), _moments(heat.sum(2))
    centre, spread = np.stack([x, y], -1)[:, None], np.stack([x_spread, y_spread], -1)[:, None]
    # Half-sides and shifts of the centre, in units of the spread.
    reach = np.array([_EXACT] if count == 1 else [_LOOSE, _TIGHT, *[_PART] * (count - 2)])[:, None]
    angles = np.pi / 4 + np.linspace(0, 2 * np.pi, max(count - 2, 0), endpoint=False)
    shifts = np.concatenate([np.zeros((min(count, 2), 2)), np.stack([np.cos(angles), np.sin(angles)], -1)])
    centre = centre + _SHIFT * shifts * spread
    return np.concatenate([centre - reach * spread, centre + reach * spread], -1).clip(0, 1)


def _at_least(boxes: Boxes, least: Float[np.ndarray, "*batch 2"]) -> Boxes:
    """Grows each side that is shorter than `least` about its middle, and keeps the box inside the image."""
    side = np.maximum(boxes[..., 2:] - boxes[..., :2], least)
    corner = ((boxes[..., :2] + boxes[..., 2:] - side) / 2).clip(0, 1 - side)
    return np.concatenate([corner, corner + side], -1).clip(0, 1).astype(np.float32)


def _moments(mass: Float[np.ndarray, "image cell"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and standard deviation of a position from 0 to 1, with uniform mass in each cell."""
    cells = mass.shape[1]
    mass, places = mass / mass.sum(1, keepdims=True), (np.arange(cells) + 0.5) / cells
    mean = (mass * places).sum(1)
    return mean, np.sqrt((mass * (places - mean[:, None]) ** 2).sum(1) + 1 / (12 * cells**2))


def look_feature(backbone: Backbone, pixels: Pixels) -> Array:
    """Returns the feature of `look`, without computing the heat where the feature does not need it."""
    return look(backbone, pixels)[0] if backbone.config.pooling == "mean" else backbone(pixels)


def _feature_and_readouts(backbone: Backbone, pixels: Pixels) -> tuple[Array, ...]:
    return look_feature(backbone, pixels), *backbone.readouts(pixels)  # The compiler merges the two passes.


def _feature_then_heat(backbone: Backbone, pixels: Pixels) -> Array:
    return jnp.concatenate(look(backbone, pixels), -1)
