"""Computes a backbone's features for a user's images."""

import dataclasses
from typing import Any

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax.classifier.inputs import Images
from fsljax.classifier.queries import read_in_chunks
from fsljax.core.errors import UserError
from fsljax.features.embed import Embedder
from fsljax.features.method import parse_method
from fsljax.models import Backbone, BackboneConfig
from fsljax.runs import load_backbone

DEFAULT_BACKBONE = "facebook/dinov2-small"


def open_backbone(
    backbone: Backbone | epath.PathLike, image_size: int | None, *, reopening: bool = False
) -> Backbone:
    """Loads a backbone at this input size. A backbone in memory is copied, so the caller's is unchanged."""
    if isinstance(backbone, Backbone):
        return nnx.clone(backbone).adjust(image_size)
    return load_backbone(backbone, image_size, reopening=reopening)


def describe_crop(config: BackboneConfig) -> dict[str, Any]:
    """Returns the preprocessing that a fingerprint leaves out, as a classifier's file stores it."""
    return {name: getattr(config, name) for name in ("crop_fraction", "squash", "interpolation")}


def restore_crop(backbone: Backbone, stored: dict[str, Any] | None) -> None:
    """Gives a backbone the crop of a saved classifier. If none is stored, it is that of release 0.2."""
    crop = stored or describe_crop(backbone.earlier_config or backbone.config)
    backbone.config = dataclasses.replace(backbone.config, **crop)


def embed(
    images: Images,
    backbone: Backbone | epath.PathLike = DEFAULT_BACKBONE,
    *,
    image_size: int | None = None,
    views: str = "whole",
) -> Float[np.ndarray, "image dim"]:
    """Returns each image's unnormalised feature, in float32.

    By default an ordinary photo gets the centre crop of the backbone's own preprocessing, so that its feature
    is the one that other libraries give, and an elongated one is averaged over square tiles. With
    `views="focus"` the backbone sees all of each image, as it does in `predict`.
    """
    chosen = parse_method(views).views
    if chosen.true_boxes:
        raise UserError(f"The views `{chosen.name}` need a data set's true boxes. Use `fsljax features`.")
    embedder = Embedder(open_backbone(backbone, image_size))
    embedder.backbone.check_size(chosen.size or embedder.backbone.config.image_size)
    chosen, _ = chosen.at("float32", embedder.backbone)
    features = [np.zeros((0, embedder.backbone.dim), np.float32)]
    # One chunk holds all images, so that those of a high bit depth are scaled alike.
    for chunk in read_in_chunks(images, size=None, scale=None):
        features.append(np.asarray(chosen(embedder, chunk.all_images(), None).features))
    return np.concatenate(features)
