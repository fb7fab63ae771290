"""Turns images and boxes into batches of pixels on the devices, by cutting on the host or on the device.

Both cutters have the same two methods. `load` does the host's work for the slots of one batch, and may run in
any thread. `pixels` sends its result to the devices, and does any work that is left.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image

from fsljax.core import sharding
from fsljax.data import crops
from fsljax.data.canvases import Canvases, unfolded
from fsljax.data.dataset import ImageSet
from fsljax.data.resize import crop_views

Slots = Int[np.ndarray, " slot"]  # A slot numbers one box: view v of image i has the slot i * views + v.
CropBatch = UInt8[Array, "batch size size 3"]
# Resizes boxes of an image to squares, given their side and the interpolation, as `crops.cut` does.
Cut = Callable[[Image.Image, Float[np.ndarray, "box 4"], int, str], UInt8[np.ndarray, "box size size 3"]]


class Job(NamedTuple):
    """The boxes that one call of an embedder has to cut, and how they are resized and batched."""

    images: ImageSet
    boxes: Float[np.ndarray, "image view 4"]
    size: int  # The side of each resized crop, in pixels.
    interpolation: str
    batch: int  # The number of slots in a batch, over all devices.
    cut: Cut = crops.cut  # Only the host's cutter uses this.


@dataclasses.dataclass(frozen=True)
class HostCutter:
    """Cuts each view with Pillow, from the image at its full size."""

    job: Job

    def load(self, slots: Slots) -> UInt8[np.ndarray, "row size size 3"]:
        job, rows = self.job, sharding.host_rows(self.job.batch)
        pixels = np.zeros((rows.stop - rows.start, job.size, job.size, 3), np.uint8)
        image_of, view_of = np.divmod(slots[rows], job.boxes.shape[1])
        for index in np.unique(image_of).tolist():
            image_rows = np.flatnonzero(image_of == index)
            boxes = job.boxes[index, view_of[image_rows]]
            pixels[image_rows] = job.cut(job.images.open(index), boxes, job.size, job.interpolation)
        return pixels

    def pixels(self, loaded: np.ndarray) -> CropBatch:
        return sharding.shard(loaded)


class CanvasBatch(NamedTuple):
    """The input of `DeviceCutter.pixels`: each device's canvases, and the box and canvas of each slot."""

    canvases: UInt8[np.ndarray, "canvas byte"]
    owners: Int[np.ndarray, " slot"]  # The index of each slot's canvas, among those of the slot's device.
    extents: Int[np.ndarray, "slot 2"]  # The width and height that the slot's image has on its canvas.
    boxes: Float[np.ndarray, "slot 4"]


class DeviceCutter:
    """Sends each image to a device once for a batch, and cuts all its views there. No box may be NaN."""

    def __init__(self, job: Job, shape: tuple[int, int]):
        self.job = job
        self.canvases = Canvases(job.images, shape, job.interpolation)
        self.slots_each = job.batch // len(sharding.devices())  # The slots of a batch on each device.
        # Each device gets as many canvases as its consecutive slots can span.
        self.canvases_each = -(-(self.slots_each - 1) // job.boxes.shape[1]) + 1
        # An image's views can straddle batches, and this cache saves decoding it again for each.
        self._decode = functools.lru_cache(maxsize=8)(lambda index: self.canvases[np.array([index])][0])

    def load(self, slots: Slots) -> CanvasBatch:
        job = self.job
        # A short batch is padded by repeating its last slot.
        slots = np.pad(slots, (0, job.batch - len(slots)), "edge")[sharding.host_rows(job.batch)]
        image_of, view_of = np.divmod(slots, job.boxes.shape[1])
        by_device = image_of.reshape(-1, self.slots_each)
        canvases = np.zeros((len(by_device), self.canvases_each, self.canvases.row_bytes), np.uint8)
        for device_canvases, images in zip(canvases, by_device.tolist(), strict=True):
            for position, index in enumerate(range(images[0], images[-1] + 1)):
                device_canvases[position] = self._decode(index)
        return CanvasBatch(
            canvases=canvases.reshape(-1, self.canvases.row_bytes),
            owners=(by_device - by_device[:, :1]).ravel().astype(np.int32),
            extents=self.canvases.extents(image_of),
            boxes=job.boxes[image_of, view_of].astype(np.float32),
        )

    def pixels(self, loaded: CanvasBatch) -> CropBatch:
        cut = compiled_cut(self.canvases.shape, self.job.size, self.job.interpolation, sharding.by_rows())
        return cut(sharding.shard(loaded))


@functools.lru_cache(maxsize=16)
def compiled_cut(
    shape: tuple[int, int], size: int, interpolation: str, by_rows: Any
) -> Callable[..., CropBatch]:
    """Returns a jitted function from a `CanvasBatch` to its crops. Each device cuts its own slots."""

    def cut(loaded: Any) -> CropBatch:
        canvases = unfolded(loaded.canvases.at[loaded.owners].get(mode="promise_in_bounds"), shape)
        return crop_views(canvases, loaded.extents, loaded.boxes[:, None], size, interpolation)[:, 0]

    return jax.jit(sharding.on_each_device(cut, shared=0, split=1), out_shardings=by_rows)
