"""Counts the FLOPs that a kind of views spends on an image."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fsljax.data.dataset import ImageSet
from fsljax.features.cutters import Cut
from fsljax.features.embed import Embedder, Readout
from fsljax.features.flops import pass_flops, read_out
from fsljax.features.views import Views
from fsljax.models import Backbone


def view_flops(backbone: Backbone, views: Views, images: ImageSet) -> int:
    """Returns the FLOPs of all the passes that `views` makes over the first of `images`."""
    meter = _Meter(backbone)
    views(meter, images.take(np.arange(1)), None)
    return sum(meter.costs)


@dataclasses.dataclass
class _Meter(Embedder):
    """An embedder that records the cost of each call, and returns ones in place of features."""

    costs: list[int] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def in_bfloat16(self) -> Embedder:
        return self  # Rounding changes no count.

    def __call__(
        self,
        images: ImageSet,
        boxes: np.ndarray,
        size: int = 0,
        readout: Readout | None = None,
        cut: Cut | None = None,
    ) -> Any:
        size = size or self.backbone.config.image_size
        self.costs.append(int(np.isfinite(boxes[..., 0]).sum()) * pass_flops(self.backbone, size, readout))
        answer = nnx.eval_shape(
            lambda model: read_out(model, jnp.zeros((1, size, size, 3)), readout), self.backbone
        )
        return jax.tree.map(lambda x: np.ones((*boxes.shape[:2], *x.shape[1:]), np.float32), answer)
