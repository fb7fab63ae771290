"""Computes a backbone's features for a user's images."""

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax.classifier.inputs import Images
from fsljax.classifier.queries import read_in_chunks
from fsljax.features.embed import Embedder
from fsljax.features.views import Whole
from fsljax.models import Backbone
from fsljax.runs import load_backbone

DEFAULT_BACKBONE = "facebook/dinov2-small"


def open_backbone(backbone: Backbone | epath.PathLike, image_size: int | None) -> Backbone:
    """Loads a backbone at this input size. A backbone in memory is copied, so the caller's is unchanged."""
    if isinstance(backbone, Backbone):
        return nnx.clone(backbone).adjust(image_size)
    return load_backbone(backbone, image_size)


def embed(
    images: Images, backbone: Backbone | epath.PathLike = DEFAULT_BACKBONE, *, image_size: int | None = None
) -> Float[np.ndarray, "image dim"]:
    """Returns each image's unnormalised feature, in float32.

    An ordinary photo is cropped at its centre and an elongated one is averaged over square tiles, as
    `predict` does by default.
    """
    embedder, views = Embedder(open_backbone(backbone, image_size)), Whole(precision="float32")
    features = [np.zeros((0, embedder.backbone.dim), np.float32)]
    # One chunk holds all images, so that those of a high bit depth are scaled alike.
    for chunk in read_in_chunks(images, size=None, scale=None):
        features.append(np.asarray(views(embedder, chunk.all_images(), None).features))
    return np.concatenate(features)
