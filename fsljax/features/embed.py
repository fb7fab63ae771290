"""Runs a backbone over boxes of images, on every device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import grain
import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from fsljax.core import sharding
from fsljax.data import crops
from fsljax.data.batches import prefetched
from fsljax.data.dataset import ImageSet
from fsljax.models import Backbone

Readout = Callable[[Backbone, Array], Any]  # An array for each image, or a tuple of them.


def unwatched(images: int) -> None:
    """No progress is shown. Unlike a lambda, this can be pickled."""


def _feature(backbone: Backbone, pixels: Array) -> Array:
    return backbone(pixels)


@dataclasses.dataclass
class Embedder:
    """Every batch has one shape, so there is one compilation, and a feature does not depend on its batch."""

    backbone: Backbone
    advance: Callable[[int], None] = unwatched

    def __post_init__(self) -> None:
        self._graph, state = nnx.split(self.backbone)
        self._state = sharding.replicate(state)

    def __call__(
        self,
        images: ImageSet,
        boxes: Float[np.ndarray, "image view 4"],
        size: int = 0,
        readout: Readout = _feature,
    ) -> Any:
        """What `readout` gives, as [image, view, ...]. A box of NaN is skipped, and gets zeros."""
        size = size or self.backbone.config.image_size
        slots, batch = np.flatnonzero(np.isfinite(boxes[..., 0])), _batch_size(size)
        load = functools.partial(_load, images, boxes, slots, size, self.backbone.config.interpolation, batch)
        starts, views = range(0, len(slots), batch), boxes.shape[1]
        forward = _compiled(self._graph, readout, sharding.replicated())
        threads, done = 16 if sharding.on_accelerator() else 1, 0
        with prefetched(grain.MapDataset.source(starts).map(load), threads) as batches:
            results = (forward(self._state, sharding.shard(pixels)) for pixels in batches)
            ahead = next(results)
            features = jax.tree.map(lambda x: np.zeros((*boxes.shape[:2], *x.shape[1:]), np.float32), ahead)
            for start in starts:
                # The next batch is on its way before this one is waited for.
                result, ahead, own = ahead, next(results, ahead), slots[start : start + batch]
                for whole, part in zip(jax.tree.leaves(features), jax.tree.leaves(result), strict=True):
                    whole[np.divmod(own, views)] = np.asarray(part)[: len(own)]
                finished = int(slots[start + batch]) // views if start + batch < len(slots) else len(boxes)
                self.advance(finished - done)
                done = finished
        return features


@functools.lru_cache(maxsize=16)
def _compiled(graph: nnx.GraphDef, readout: Readout, replicated: Any) -> Callable[..., Array]:
    def forward(state: nnx.State, pixels: UInt8[Array, "batch size size 3"]) -> Array:
        # Reported features are float32 throughout, on accelerators too.
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            return readout(nnx.merge(graph, state), pixels / 255)

    return jax.jit(forward, out_shardings=replicated)


def _batch_size(size: int) -> int:
    # An accelerator wants to be full. A CPU wants a batch in its cache, but reads all weights for each.
    pixels = 2**21 if sharding.on_accelerator() else 2**16
    return max(pixels // size**2, 16 if size <= 160 else 8) * len(sharding.devices())


def _load(
    images: ImageSet,
    boxes: np.ndarray,
    slots: np.ndarray,
    size: int,
    interpolation: str,
    batch: int,
    start: int,
) -> UInt8[np.ndarray, "row size size 3"]:
    rows = np.arange(start, start + batch)[sharding.host_rows(batch)]
    pixels = np.zeros((len(rows), size, size, 3), np.uint8)
    image_of, view_of = np.divmod(slots[rows[rows < len(slots)]], boxes.shape[1])
    for index in np.unique(image_of).tolist():
        own = np.flatnonzero(image_of == index)
        pixels[own] = crops.cut(images.open(index), boxes[index, view_of[own]], size, interpolation)
    return pixels
