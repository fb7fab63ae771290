"""Runs a backbone on boxes of images, in batches that are spread over all devices."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from fsljax.core import resources, sharding, threads
from fsljax.core.progress import unwatched
from fsljax.data import crops
from fsljax.data.canvases import shape_for_crops
from fsljax.data.dataset import ImageSet
from fsljax.features.cutters import Cut, DeviceCutter, HostCutter, Job
from fsljax.models import Backbone
from fsljax.models.layers import with_bfloat16_products
from fsljax.models.precision import computing_in

# Takes a backbone and a batch of pixels. Returns an array, or a tuple of arrays, with a row for each image.
Readout = Callable[[Backbone, Array], Any]

_STREAMS = 4  # The most batches that a CPU runs, and so holds in memory, at once.
_FEW = 7  # A CPU embeds up to this many views one by one, which is quicker than padding them to a batch.


def feature(backbone: Backbone, pixels: Array) -> Array:
    """Returns the backbone's output feature. This is the default `Readout`."""
    return backbone(pixels)


@dataclasses.dataclass
class Embedder:
    """Cuts boxes out of images, resizes them, and runs a backbone on them.

    All batches of a call have one shape, so the backbone is compiled once. The batching affects only
    rounding.

    By default the boxes are cut on the host, exactly as the backbone's own preprocessing does it, which suits
    one or two views of an image. `for_crops` returns an embedder that cuts on the device, which suits many
    crops of each image of a data set.
    """

    backbone: Backbone
    advance: Callable[[int], None] = unwatched  # Gets the number of images that each batch has completed.
    # If this is set, images go to the device on canvases of this width and height, and are cut there.
    canvas: tuple[int, int] | None = dataclasses.field(default=None, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        # The cached properties are not pickled, since they hold compiled functions and copies of the weights.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def for_crops(self, images: ImageSet, min_area: float, size: int = 0) -> "Embedder":
        """Returns an embedder that cuts on the device, for crops of at least `min_area` of an image."""
        sizes, size = np.asarray(images.sizes), size or self.backbone.config.image_size
        return dataclasses.replace(self, canvas=shape_for_crops(sizes, size, min_area))

    @functools.cached_property
    def _forward(self) -> Callable[[Array, Readout], Any]:
        graph, state = nnx.split(self.backbone)
        # Each batch would otherwise spend milliseconds on flattening the state and hashing the graph.
        weights, structure = jax.tree.flatten(sharding.replicate(state))
        return functools.partial(compiled_forward(graph, structure, sharding.replicated()), weights)

    @functools.cached_property
    def in_bfloat16(self) -> "Embedder":
        """This embedder in bfloat16. A CPU uses that only in linear layers, where a transformer gains."""
        if sharding.on_accelerator():
            return dataclasses.replace(self, backbone=computing_in("bfloat16", self.backbone))
        return dataclasses.replace(self, backbone=with_bfloat16_products(self.backbone))

    def __call__(
        self,
        images: ImageSet,
        boxes: Float[np.ndarray, "image view 4"],
        size: int = 0,
        readout: Readout = feature,
        cut: Cut = crops.cut,
    ) -> Any:
        """Returns the result of `readout` for each box, as float32 arrays of shape [image, view, ...].

        `cut` resizes each box to `size` pixels a side, where 0 means the backbone's own size. A box of NaN is
        skipped, and its result is zeros.
        """
        features = None
        for slots, result in self.batches(images, boxes, size, readout, cut):
            if features is None:
                features = jax.tree.map(lambda x: np.zeros(boxes.shape[:2] + x.shape[1:], "float32"), result)
            for whole, part in zip(jax.tree.leaves(features), jax.tree.leaves(result), strict=True):
                whole[np.divmod(slots, boxes.shape[1])] = np.asarray(part)[: len(slots)]
        return features

    def batches(
        self,
        images: ImageSet,
        boxes: Float[np.ndarray, "image view 4"],
        size: int = 0,
        readout: Readout = feature,
        cut: Cut = crops.cut,
    ) -> Iterator[tuple[Int[np.ndarray, " slot"], Any]]:
        """Yields the slots of each batch, and its results, which are still on the devices.

        A slot numbers one box: view v of image i has the slot `i * views + v`. The results have one row for
        each slot, which rows of padding may follow.
        """
        size, views = size or self.backbone.config.image_size, boxes.shape[1]
        slots = np.flatnonzero(np.isfinite(boxes[..., 0]))
        batch = batch_size(size, len(slots))
        groups = np.split(slots, range(batch, len(slots), batch))
        interpolation = self.backbone.config.interpolation
        job = Job(images=images, boxes=boxes, size=size, interpolation=interpolation, batch=batch, cut=cut)
        cutter = HostCutter(job) if self.canvas is None else DeviceCutter(job, self.canvas)
        forward, lone_cpu = self._forward, sharding.on_lone_cpu()
        # A CPU runs several batches side by side. XLA's threads wait for each other after every layer, but
        # separate batches do not.
        streams = min(resources.cores(), _STREAMS)

        def run(loaded: Any) -> Any:
            result = forward(cutter.pixels(loaded), readout)
            return jax.block_until_ready(result) if lone_cpu else result

        if len(groups) == 1:
            results: Iterable[Any] = [run(cutter.load(slots))]
        elif lone_cpu:
            results = _ahead(run, _ahead(cutter.load, groups, streams), streams)
        else:
            # Several devices must be given their programs in one order, so one thread sends them all. Each
            # result is yielded once the next is under way, which keeps the devices busy while it is read.
            sent = map(run, _ahead(cutter.load, groups, threads.THREADS))
            results = (result for result, _ in itertools.pairwise(itertools.chain(sent, [None])))
        # The number of images that are complete before each batch, and after the last.
        finished = [0, *(int(group[0]) // views for group in groups[1:]), len(boxes)]
        for group, result, count in zip(groups, results, np.diff(finished).tolist(), strict=True):
            yield group, result
            self.advance(count)


def _ahead(function: Callable[[Any], Any], items: Iterable[Any], count: int) -> Iterator[Any]:
    """Yields `function(item)` for each item in order, computing ahead in `count` threads.

    Unlike an executor's `map`, it gets only a few results ahead of the consumer, which bounds the memory.
    """
    pool, waiting = ThreadPoolExecutor(count), collections.deque[Future]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.lru_cache(maxsize=16)
def compiled_forward(graph: nnx.GraphDef, structure: Any, replicated: Any) -> Callable[..., Any]:
    """Returns a jitted `forward(weights, pixels, readout)`, which backbones of one architecture share.

    `structure` rebuilds the backbone's state from the flat list `weights`. `replicated` is the result's
    sharding.
    """

    def forward(weights: list[Array], pixels: UInt8[Array, "batch size size 3"], readout: Readout) -> Any:
        # By default, an accelerator rounds the factors of a float32 matrix product to fewer bits.
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            return readout(nnx.merge(graph, structure.unflatten(weights)), pixels / 255)

    return jax.jit(forward, static_argnames="readout", out_shardings=replicated)


def batch_size(size: int, views: int) -> int:
    """Returns the batch size, over all devices, for embedding `views` boxes at `size` pixels a side.

    An accelerator needs a large batch to be fully used. A CPU is fastest when a batch fits in its cache, but
    it reads all weights for each batch, so small images are still batched.
    """
    if sharding.on_accelerator():
        each = max(2**21 // size**2, 8)
    else:
        each = max(2**16 // size**2, 16) if size <= 160 and views > _FEW else 1
    return each * len(sharding.devices())
