"""Runs a backbone over boxes of images, on every device."""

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
from fsljax.data.canvases import shape_for_crops
from fsljax.data.dataset import ImageSet
from fsljax.features.cutters import DeviceCutter, HostCutter, Job
from fsljax.models import Backbone
from fsljax.models.layers import with_bfloat16_products
from fsljax.models.precision import computing_in

Readout = Callable[[Backbone, Array], Any]  # An array for each image, or a tuple of them.

_STREAMS = 4  # Batches in a CPU's memory at once.
_FEW = 7  # So few views go singly, which is quicker than padding them to a batch.


def unwatched(images: int) -> None:
    """No progress is shown. Unlike a lambda, this can be pickled."""


def feature(backbone: Backbone, pixels: Array) -> Array:
    return backbone(pixels)


@dataclasses.dataclass
class Embedder:
    """A call's batches have one shape, so it compiles once. Only rounding depends on the batch.

    An image with a view or two is cut on the host, exactly as its backbone's own preprocessing does it. The
    many crops of a data set's images are cut on the device instead: see `for_crops`.
    """

    backbone: Backbone
    advance: Callable[[int], None] = unwatched
    canvas: tuple[int, int] | None = dataclasses.field(default=None, kw_only=True)  # Its width and height.

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def for_crops(self, images: ImageSet, min_area: float, size: int = 0) -> "Embedder":
        """Returns an embedder that crops these images on the device, down to `min_area` of an image."""
        sizes, size = np.asarray(images.sizes), size or self.backbone.config.image_size
        return dataclasses.replace(self, canvas=shape_for_crops(sizes, size, min_area))

    @functools.cached_property
    def _forward(self) -> Callable[[Array, Readout], Any]:
        graph, state = nnx.split(self.backbone)
        # A call would otherwise spend milliseconds on flattening the state and hashing the graph.
        weights, structure = jax.tree.flatten(sharding.replicate(state))
        return functools.partial(compiled_forward(graph, structure, sharding.replicated()), weights)

    @functools.cached_property
    def in_bfloat16(self) -> "Embedder":
        """A CPU gains only in the linear layers, so it rounds nothing else."""
        if sharding.on_accelerator():
            return dataclasses.replace(self, backbone=computing_in("bfloat16", self.backbone))
        return dataclasses.replace(self, backbone=with_bfloat16_products(self.backbone))

    def __call__(
        self,
        images: ImageSet,
        boxes: Float[np.ndarray, "image view 4"],
        size: int = 0,
        readout: Readout = feature,
    ) -> Any:
        """Returns what `readout` gives, as [image, view, ...]. A box of NaN is skipped, and gets zeros."""
        features = None
        for slots, result in self.batches(images, boxes, size, readout):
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
    ) -> Iterator[tuple[Int[np.ndarray, " slot"], Any]]:
        """Yields each batch's slots, and its results on the device, which may end with rows of padding.

        View v of image i has the slot `i * views + v`.
        """
        size, views = size or self.backbone.config.image_size, boxes.shape[1]
        slots = np.flatnonzero(np.isfinite(boxes[..., 0]))
        batch = batch_size(size, len(slots))
        groups = np.split(slots, range(batch, len(slots), batch))
        job = Job(images, boxes, size, self.backbone.config.interpolation, batch)
        cutter = HostCutter(job) if self.canvas is None else DeviceCutter(job, self.canvas)
        forward, lone_cpu = self._forward, sharding.on_lone_cpu()
        # XLA's threads wait for each other after every layer, and whole batches side by side do not.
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
        finished = [0, *(int(group[0]) // views for group in groups[1:]), len(boxes)]
        for group, result, count in zip(groups, results, np.diff(finished).tolist(), strict=True):
            yield group, result
            self.advance(count)


def _ahead(function: Callable[[Any], Any], items: Iterable[Any], count: int) -> Iterator[Any]:
    """Maps in `count` threads. Unlike an executor's `map`, it holds only a few unclaimed results."""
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
    def forward(weights: list[Array], pixels: UInt8[Array, "batch size size 3"], readout: Readout) -> Any:
        # An accelerator would otherwise round the factors of float32 products, though not asked to.
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            return readout(nnx.merge(graph, structure.unflatten(weights)), pixels / 255)

    return jax.jit(forward, static_argnames="readout", out_shardings=replicated)


def batch_size(size: int, views: int) -> int:
    """An accelerator wants to be full. A CPU wants a batch in its cache, but reads all weights for each."""
    if sharding.on_accelerator():
        each = max(2**21 // size**2, 8)
    else:
        each = max(2**16 // size**2, 16) if size <= 160 and views > _FEW else 1
    return each * len(sharding.devices())
