"""Computes a backbone's features for a user's images."""

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax.classifier.inputs import Images
from fsljax.classifier.queries import read_in_chunks
from fsljax.core.errors import UserError
from fsljax.features.embed import Embedder
from fsljax.features.method import parse_method
from fsljax.models import Backbone
from fsljax.runs import load_backbone

DEFAULT_BACKBONE = "facebook/dinov2-small"


def open_backbone(backbone: Backbone | epath.PathLike, image_size: int | None) -> Backbone:
    """Loads a backbone at this input size. A backbone in memory is copied, so the caller's is unchanged."""
    if isinstance(backbone, Backbone):
        return nnx.clone(backbone).adjust(image_size)
    return load_backbone(backbone, image_size)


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
