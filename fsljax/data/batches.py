"""Training batches through Grain. Batch n is a function of the seed and n alone, so a run resumes exactly
on any number of workers and hosts."""

import dataclasses
import functools
import hashlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from fsljax.config import AugmentConfig, TrainConfig
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Sampler
from fsljax.models.backbone import BackboneConfig

if TYPE_CHECKING:
    import grain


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
) -> "grain.MapDataset":
    """An endless sequence of `Batch`, cut to this host's `rows`."""
    import grain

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
