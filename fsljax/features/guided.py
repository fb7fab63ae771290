"""Guided crops: look at the whole image, see where its feature comes from, and look again there."""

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

_FIRST_SHARE = 0.25  # The most of the budget that the first look may take.
# Half a box's side, in standard deviations of the heat. Even heat on a rectangle reaches √3 of them.
_LOOSE, _EXACT, _TIGHT, _PART = 2.0, math.sqrt(3), 1.3, 1.0
_SHIFT = 0.5  # How far a part is off centre, in the same unit.
_MOST_ENLARGED = 4  # Zooming in further shows blur, not detail.


class Plan(NamedTuple):
    first: int  # The first look's size in pixels.
    looks: int  # How many follow it.
    size: int  # That of each of those.

    @property
    def keeps_first(self) -> bool:
        """A first look that is much coarser than the others only blurs their mean."""
        return 3 * self.first**2 > self.size**2


@register("guided")
class Guided(Views):
    """A first look, then closer ones at the object, for the FLOPs of `budget` passes at `size`."""

    budget: Annotated[float, Between(0, 100, above=True)] = 7.0
    size: Size = 0

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        plan, dim = plan_looks(embed.backbone, self.budget, self.size), embed.backbone.dim
        glance, whole = copy.copy(embed), np.tile(WHOLE_IMAGE, (len(images), 1, 1))
        glance.advance = unwatched  # An image is done only after its last look.
        first = glance(images, whole, plan.first, _feature_then_heat)
        side = math.isqrt(first.shape[-1] - dim)
        least = np.minimum(plan.size / _MOST_ENLARGED / np.asarray(images.sizes), 1)
        heat = first[:, 0, dim:].reshape(-1, side, side)
        boxes = _at_least(boxes_around(heat, plan.looks), least[:, None])
        # Methods that are compared share these rows, so what one of them needs must not change the views.
        pixels = rows_at(glance, images, boxes[:, :1], plan.size, needs).pixels if needs.pixels else None
        found = embed(images, boxes, plan.size, _feature_and_readouts if needs.readouts else look_feature)
        views, *layers = jax.tree.leaves(found)
        if plan.keeps_first:
            views, boxes = np.concatenate([views, first[..., :dim]], 1), np.concatenate([boxes, whole], 1)
        return Rows.of(views, boxes, [layer.mean(1) for layer in layers], pixels)


def plan_looks(backbone: Backbone, budget: float, size: int = 0) -> Plan:
    """Spends on resolution up to about the size that the backbone was trained at, then on more looks."""
    size = size or backbone.config.image_size
    one_pass = pass_flops(backbone, size)
    flops = budget * one_pass
    if backbone.config.pooling == "flatten":  # The feature's length depends on the size.
        first = later = backbone.config.image_size
        count = int(flops / pass_flops(backbone, first)) - 1
    else:
        share = _FIRST_SHARE * flops
        first = size if share >= one_pass else largest_size(backbone, share, _feature_then_heat)
        flops -= first and pass_flops(backbone, first, _feature_then_heat)
        at_size = int(flops / one_pass)  # More looks than this would be smaller than `size`.
        count = max(min(round(flops / pass_flops(backbone, backbone.trained_size)), at_size), 1)
        later = max(largest_size(backbone, flops / count), size if at_size else 0)
    if min(first, count, later) < 1:
        raise UserError(
            f"guided's budget of {budget:g} is too small for two looks with this backbone. Raise it."
        )
    return Plan(first, count, later)


def look(backbone: Backbone, pixels: Pixels) -> tuple[Float[Array, "batch dim"], Heat]:
    """The feature, and how much each place of the backbone's last grid gives to it.

    A class token says so by its attention. In a feature map it is a place's product with the map's mean.
    Mean pooling is then weighted by that heat, as attention has already weighted a class token.
    """
    if isinstance(backbone, VisionTransformer) and backbone.config.pooling == "token":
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
    """From the heat's mean and spread: one box that fits, or a loose one, a tight one and a ring of parts."""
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
    """Grows each side that is too short about its middle, but stays inside the image."""
    side = np.maximum(boxes[..., 2:] - boxes[..., :2], least)
    corner = ((boxes[..., :2] + boxes[..., 2:] - side) / 2).clip(0, 1 - side)
    return np.concatenate([corner, corner + side], -1).clip(0, 1).astype(np.float32)


def _moments(mass: Float[np.ndarray, "image cell"]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of a position from 0 to 1, with each cell's mass spread over it."""
    cells = mass.shape[1]
    mass, places = mass / mass.sum(1, keepdims=True), (np.arange(cells) + 0.5) / cells
    mean = (mass * places).sum(1)
    return mean, np.sqrt((mass * (places - mean[:, None]) ** 2).sum(1) + 1 / (12 * cells**2))


def look_feature(backbone: Backbone, pixels: Pixels) -> Array:
    """That of `look`, without the cost of the heat where the feature does not need it."""
    return look(backbone, pixels)[0] if backbone.config.pooling == "mean" else backbone(pixels)


def _feature_and_readouts(backbone: Backbone, pixels: Pixels) -> tuple[Array, ...]:
    return look_feature(backbone, pixels), *backbone.readouts(pixels)  # The compiler merges the two passes.


def _feature_then_heat(backbone: Backbone, pixels: Pixels) -> Array:
    return jnp.concatenate(look(backbone, pixels), -1)
