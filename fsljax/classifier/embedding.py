"""Computes a backbone's features for a user's images."""

from typing import Any

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax.classifier import inputs
from fsljax.core.errors import UserError
from fsljax.data import survey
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
    images: Any, backbone: Backbone | epath.PathLike = DEFAULT_BACKBONE, *, image_size: int | None = None
) -> Float[np.ndarray, "image dim"]:
    """Returns each image's unnormalised feature, in float32.

    An ordinary photo is cropped at its centre and an elongated one is averaged over square tiles, as
    `predict` does by default.
    """
    sources = inputs.Sources(list(inputs.each_image(images)))
    embedder = Embedder(open_backbone(backbone, image_size))
    if not len(sources):
        return np.zeros((0, embedder.backbone.dim), np.float32)
    readable, faults = survey.read_all(inputs.unlabelled(sources), memory=survey.MEMORY)
    if faults:
        raise UserError(faults[0])
    return np.asarray(Whole(precision="float32")(embedder, readable, None).features)
