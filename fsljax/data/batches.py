"""Training batches through Grain. Batch n is a function of the seed and n alone, so a run resumes exactly
on any number of workers and hosts."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from fsljax.config import AugmentConfig, TrainConfig
from fsljax.core import resources, sharding
from fsljax.data import crops, survey
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Sampler
from fsljax.models.backbone import BackboneConfig

logger = logging.getLogger(__name__)

_WORKER_BYTES = 2**29  # Importing Grain imports JAX.
_QUEUED = 2  # Batches in each of a worker's two queues. One more waits to enter each.
# These reach every process of a job at once, but the loop needs a few more batches before it can save.
_LEFT_TO_PARENT = signal.SIGTERM, signal.SIGHUP, signal.SIGINT


class Batch(NamedTuple):
    """As the step sees it. The loader fills it with NumPy arrays."""

    pixels: UInt8[Array, "batch view size size 3"]
    zoom: Float[Array, "batch view"]  # Pixels of the crop for each pixel of the original.
    labels: Int[Array, " batch"]
    indices: Int[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Fusion sampling (COSOC, section 4.1): train on one of an image's boxes, or else on all of it."""

    boxes: Float[np.ndarray, "image k 4"]
    probabilities: Float[np.ndarray, "image k"]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.boxes.tobytes() + self.probabilities.tobytes()).hexdigest()[:16]

    def regions(
        self, indices: Int[np.ndarray, " batch"], draws: Float[np.ndarray, "batch view"]
    ) -> Float[np.ndarray, "batch view 4"]:
        choice = (draws[..., None] >= self.probabilities[indices].cumsum(-1)[:, None]).sum(-1)
        whole = np.broadcast_to(crops.WHOLE_IMAGE, (len(indices), 1, 4))
        return np.take_along_axis(np.concatenate([self.boxes[indices], whole], 1), choice[..., None], 1)


@dataclasses.dataclass(frozen=True)
class _Loader:
    images: ImageSet
    backbone: BackboneConfig
    augment: AugmentConfig
    views: int
    fusion: Fusion | None
    rows: slice
    grid_sides: tuple[int, ...]

    def __call__(self, indices: Int[np.ndarray, " batch"], rng: np.random.Generator) -> Batch:
        # Every host draws for the whole batch and keeps its rows, so all agree with a single host.
        draws = rng.random((len(indices), self.views, crops.DRAWS + 1))[self.rows]
        indices = indices[self.rows]
        sizes, size = np.asarray(self.images.sizes)[indices, None], self.backbone.image_size
        boxes = np.broadcast_to(crops.WHOLE_IMAGE, (*draws.shape[:2], 4))
        if self.fusion:
            boxes = self.fusion.regions(indices, draws[..., -1])
        if self.grid_sides:  # DeepEMD enlarges each grid's cells by a factor from 1 to 3.
            factors = 1 + 2 * draws[:, : len(self.grid_sides), -2]
            boxes = crops.inside(crops.grid_boxes(self.grid_sides, factors), boxes)
        elif self.augment.crop == "center":
            region, config = (boxes[..., 2:] - boxes[..., :2]) * sizes, self.backbone
            boxes = crops.inside(crops.center_boxes(region, config.crop_fraction, config.squash), boxes)
        elif self.augment.crop == "resized":
            boxes = crops.random_boxes(draws, sizes, self.augment.min_area, boxes)
        sides = (boxes[..., 2:] - boxes[..., :2]) * sizes
        # A JPEG is decoded at the smallest scale that leaves every view its full resolution.
        spare = np.maximum(sides.min((1, 2)) // size, 1).astype(int).tolist()
        pixels = [
            crops.cut(self.images.open(index, reduce), views, size, self.backbone.interpolation)
            for index, reduce, views in zip(indices.tolist(), spare, boxes, strict=True)
        ]
        zoom = (size / np.sqrt(sides.prod(-1))).astype(np.float32)
        return Batch._make([np.stack(pixels), zoom, self.images.labels[indices], indices.astype(np.int32)])


def training_batches(
    images: ImageSet,
    stage: TrainConfig,
    backbone: BackboneConfig,
    seed: int,
    fusion: Fusion | None = None,
    rows: slice = slice(None),
) -> grain.MapDataset:
    """An endless sequence of `Batch`, cut to this host's `rows`."""
    if episode := stage.objective.episode():
        sampler = Sampler(images.labels, images.classes, *episode, what="the train split")
        draw = functools.partial(_draw_episodes, sampler, stage.batch_size // (episode[0] * episode[1]))
        indices = grain.MapDataset.range(1).seed(seed).repeat().random_map(draw)
    else:
        indices = grain.MapDataset.range(len(images)).seed(seed).shuffle().repeat().batch(stage.batch_size)
    views, sides = stage.objective.views(), stage.objective.grid_sides()
    return indices.random_map(_Loader(images, backbone, stage.augment, views, fusion, rows, sides))


def _draw_episodes(sampler: Sampler, count: int, _: int, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    return sampler.draw(rng, count).ravel()


def affordable_workers(images: ImageSet, wanted: int = -1) -> int:
    """As many of those `wanted` as fit. For -1, one for each spare core, in a quarter of the memory."""
    if wanted == 0 or (wanted < 0 and not sharding.on_accelerator()):  # A CPU's cores go to the step.
        return 0
    decoded = 3 * int(np.asarray(images.sizes, np.int64).prod(1).sum())
    each = _WORKER_BYTES + (
        decoded if isinstance(images.records[0], np.ndarray) else min(decoded, survey.MEMORY)
    )
    cores, memory = resources.cores(), resources.memory()
    if wanted < 0:
        return max(min(cores - 2, 32, memory // 4 // each), 0)
    workers = min(wanted, cores, memory * 2 // 3 // each)
    if workers < wanted:
        logger.warning(
            "Using %d input workers, not %d: each needs a core and %.1f GB, of %d cores and %.1f GB here.",
            *(workers, wanted, each / 1e9, cores, memory / 1e9),
        )
    return workers


@contextlib.contextmanager
def prefetched(dataset: grain.MapDataset, threads: int = 1, workers: int = 0) -> Iterator[Iterator]:
    """Iterates in order, while threads or worker processes prepare what comes next."""
    stream = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    if workers and len(dataset):
        iterator = _in_workers(stream, workers, sum(x.nbytes for x in jax.tree.leaves(dataset[0])))
    else:
        iterator = iter(stream)
    try:
        yield iterator
    finally:
        iterator.close()


def _in_workers(stream: grain.IterDataset, workers: int, batch_bytes: int) -> grain.DatasetIterator:
    # Grain never checks for room, and a worker that overfills /dev/shm dies of SIGBUS. The loop holds some.
    needed, free = (workers + 1) * 2 * (_QUEUED + 1) * batch_bytes, resources.free_shared_memory()
    if needed > free:
        logger.info(
            "Batches go through pipes, which is slower: /dev/shm has %.0f MB free, and they need %.0f MB. "
            "Docker's --shm-size raises it.",
            *(free / 1e6, needed / 1e6),
        )
        pipes = grain.experimental.DatasetOptions(min_shm_size=sys.maxsize)
        stream = grain.experimental.WithOptionsIterDataset(stream, pipes)
    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=_QUEUED)
    _start_tracker()
    with _signals_held():
        iterator = iter(stream.mp_prefetch(options, worker_init_fn=_follow_parent))
        iterator.start_prefetch()
    return iterator


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A thread or process that starts within never gets them, not even during the seconds of its imports."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_tracker() -> None:
    """Python's process that frees shared memory after a kill or Ctrl-C. It would call that a leak."""
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        with _signals_held():
            resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _follow_parent(*_: int) -> None:
    """A worker ends when its parent does, by whatever cause. Grain's would wait for ever."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
