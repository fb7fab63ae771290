"""Runs a backbone over boxes of images, on every device."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from fsljax.core import resources, sharding
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.models import Backbone
from fsljax.models.layers import with_bfloat16_products

Readout = Callable[[Backbone, Array], Any]  # An array for each image, or a tuple of them.

_STREAMS = 4  # Batches in a CPU's memory at once.
_FEW = 7  # So few views go singly, which is quicker than padding them to a batch.


def unwatched(images: int) -> None:
    """No progress is shown. Unlike a lambda, this can be pickled."""


def _feature(backbone: Backbone, pixels: Array) -> Array:
    return backbone(pixels)


@dataclasses.dataclass
class Embedder:
    """A call's batches have one shape, so it compiles once. Only rounding depends on the batch."""

    backbone: Backbone
    advance: Callable[[int], None] = unwatched

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_forward", "in_bfloat16")}

    @functools.cached_property
    def _forward(self) -> Callable[[Array, Readout], Any]:
        graph, state = nnx.split(self.backbone)
        # A call would otherwise spend milliseconds on flattening the state and hashing the graph.
        weights, structure = jax.tree.flatten(sharding.replicate(state))
        return functools.partial(_compiled(graph, structure, sharding.replicated()), weights)

    @functools.cached_property
    def in_bfloat16(self) -> "Embedder":
        return Embedder(with_bfloat16_products(self.backbone), self.advance)

    def __call__(
        self,
        images: ImageSet,
        boxes: Float[np.ndarray, "image view 4"],
        size: int = 0,
        readout: Readout = _feature,
    ) -> Any:
        """What `readout` gives, as [image, view, ...]. A box of NaN is skipped, and gets zeros."""
        size = size or self.backbone.config.image_size
        slots = np.flatnonzero(np.isfinite(boxes[..., 0]))
        batch, views = _batch_size(size, len(slots)), boxes.shape[1]
        load = functools.partial(_load, images, boxes, slots, size, self.backbone.config.interpolation, batch)
        starts = range(0, len(slots), batch)
        forward, lone_cpu = self._forward, sharding.on_lone_cpu()
        # XLA's threads wait for each other after every layer, and whole batches side by side do not.
        streams = min(resources.cores(), _STREAMS) if lone_cpu else 1

        def run(pixels: np.ndarray) -> Any:
            result = forward(sharding.shard(pixels), readout)
            return jax.block_until_ready(result) if lone_cpu else result

        loaders = 16 if sharding.on_accelerator() else streams
        results = _ahead(run, _ahead(load, starts, loaders), streams) if len(starts) > 1 else [run(load(0))]
        features, done = None, 0
        for start, result in zip(starts, results, strict=True):
            if features is None:
                features = jax.tree.map(lambda x: np.zeros(boxes.shape[:2] + x.shape[1:], "float32"), result)
            own = slots[start : start + batch]
            for whole, part in zip(jax.tree.leaves(features), jax.tree.leaves(result), strict=True):
                whole[np.divmod(own, views)] = np.asarray(part)[: len(own)]
            finished = int(slots[start + batch]) // views if start + batch < len(slots) else len(boxes)
            self.advance(finished - done)
            done = finished
        return features


def _ahead(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """`map` in threads. Unlike an executor's, it holds only a few results that nobody has asked for yet."""
    pool, waiting = ThreadPoolExecutor(threads), collections.deque[Future]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.lru_cache(maxsize=16)
def _compiled(graph: nnx.GraphDef, structure: Any, replicated: Any) -> Callable[..., Any]:
    def forward(weights: list[Array], pixels: UInt8[Array, "batch size size 3"], readout: Readout) -> Any:
        # An accelerator would otherwise round the factors of float32 products.
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            return readout(nnx.merge(graph, structure.unflatten(weights)), pixels / 255)

    return jax.jit(forward, static_argnames="readout", out_shardings=replicated)


def _batch_size(size: int, views: int) -> int:
    """An accelerator wants to be full. A CPU wants a batch in its cache, but reads all weights for each."""
    if sharding.on_accelerator():
        each = max(2**21 // size**2, 8)
    else:
        each = max(2**16 // size**2, 16) if size <= 160 and views > _FEW else 1
    return each * len(sharding.devices())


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
