"""Backbones and heads in Flax NNX. Importing a backbone's file registers its name."""

import jax
from flax import nnx

from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.models import clip, conv4, convnext, dinov2, resnet, resnet12, siglip, vit, wrn  # noqa: F401
from fsljax.models.backbone import Backbone, BackboneConfig
from fsljax.models.flax_layers import in_eval_mode
from fsljax.models.layers import ShapesOnly

__all__ = ["BACKBONES", "Backbone", "BackboneConfig", "build_backbone"]

BACKBONES = Backbone.kinds

MAX_DEPTH, MAX_BLOCKS, MAX_WEIGHTS = 64, 400, 2_000_000_000


def build_backbone(config: BackboneConfig, seed: int = 0, *, abstract: bool = False) -> Backbone:
    """Returns the backbone that `config` describes, with random weights and in inference mode.

    With `abstract`, its weights are only shapes, which a loader then fills.
    """
    config = settings.checked(config, "backbone.")
    if len(config.widths) > MAX_DEPTH:
        raise UserError(f"backbone.widths may have {MAX_DEPTH} entries at most, not {len(config.widths)}.")
    if sum(config.depths) > MAX_BLOCKS:
        raise UserError(f"backbone.depths may add up to {MAX_BLOCKS} at most, not {sum(config.depths)}.")
    if len(config.mean) != 3 or len(config.std) != 3:
        raise UserError("backbone.mean and backbone.std need three values each: red, green and blue.")
    kind = BACKBONES.find(config.name)

    def build() -> Backbone:
        return in_eval_mode(kind(config, rngs=(ShapesOnly if abstract else nnx.Rngs)(seed)))

    # Only wide or deep networks are counted, because counting takes a moment and others cannot reach the
    # limit.
    if not abstract and (max(*config.widths, config.hidden, 0) > 1024 or sum(config.depths) > MAX_DEPTH):
        count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(nnx.eval_shape(build))))
        if count > MAX_WEIGHTS:
            raise UserError(f"backbone.widths give {count:,} weights, and the limit is {MAX_WEIGHTS:,}.")
    backbone = nnx.eval_shape(build) if abstract else build()
    backbone.check_size(config.image_size)
    return backbone
