"""Which images and boxes each training step gets, drawn through Grain.

Batch n is a function of the seed and n alone, so a run resumes exactly on any number of workers and hosts.
"""

import dataclasses
import functools
import hashlib
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from fsljax.config import TrainConfig
from fsljax.data import crops
from fsljax.data.canvases import Canvases, shape_for_crops
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Sampler
from fsljax.models.backbone import BackboneConfig

if TYPE_CHECKING:
    import grain

_LEAST_BOX_AREA = 0.02  # A smaller foreground box is enlarged from a canvas that suits this one.


class Plan(NamedTuple):
    """All that the host decides about several consecutive steps."""

    indices: Int[np.ndarray, "step batch"]
    labels: Int[np.ndarray, "step batch"]
    boxes: Float[np.ndarray, "step batch view 4"]  # Relative to the image on its canvas.
    zoom: Float[np.ndarray, "step batch view"]  # As in `Batch`.


class Batch(NamedTuple):
    """The cropped images of one step, as an objective gets them."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Decides what each step of a training stage sees. It reads no image."""

    images: ImageSet
    stage: TrainConfig
    backbone: BackboneConfig
    seed: int
    fusion: Fusion | None = None

    def plans(self, steps: int, rows: slice = slice(None)) -> "grain.MapDataset":
        """Returns an endless sequence of `Plan`, each for this many steps and cut to this host's `rows`."""
        import grain

        images, batch_size = self.images, self.stage.batch_size
        if episode := self.stage.objective.episode():
            sampler = Sampler(images.labels, images.classes, *episode, what="the train split")
            draw = functools.partial(_draw_episodes, sampler, batch_size // math.prod(episode))
            indices = grain.MapDataset.range(1).seed(self.seed).repeat().random_map(draw)
        else:
            indices = grain.MapDataset.range(len(images)).seed(self.seed).shuffle().repeat().batch(batch_size)
        return indices.random_map(functools.partial(self._draw, rows)).batch(steps).map(self._plan)

    def canvases(self) -> Canvases:
        """Returns canvases that are just large enough for this stage's smallest crops."""
        config, sizes = self.backbone, np.asarray(self.images.sizes)
        shape, regions = (config.image_size, config.image_size), None
        if not self._has_one_fixed_view:
            shape = shape_for_crops(sizes, config.image_size, self._smallest_area())
        elif self.stage.augment.crop == "center":  # The host then cuts exactly what evaluation will see.
            regions = crops.center_boxes(sizes, config.crop_fraction, config.squash)
        else:
            shape = tuple(np.minimum(sizes.max(0), config.image_size).tolist())
        return Canvases(self.images, shape, config.interpolation, regions=regions, draft=True)

    @property
    def _has_one_fixed_view(self) -> bool:
        return not (self.fusion or self.stage.objective.grid_sides() or self.stage.augment.crop == "resized")

    def _smallest_area(self) -> float:
        areas = [self.stage.augment.min_area if self.stage.augment.crop == "resized" else 1]
        areas += [1 / side**2 for side in self.stage.objective.grid_sides()]
        if self.fusion:  # A few tiny boxes must not enlarge every canvas.
            areas.append(max(float(np.quantile(crops.area(self.fusion.boxes), 0.05)), _LEAST_BOX_AREA))
        return min(areas)

    def _draw(self, rows: slice, indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        # Every host draws for the whole batch and keeps its rows, so all agree with a single host.
        draws = rng.random((len(indices), self.stage.objective.views(), crops.DRAWS + 1))
        return indices[rows], draws[rows]

    def _plan(self, drawn: tuple[np.ndarray, ...]) -> Plan:
        indices, draws = drawn
        boxes = self._boxes(indices.ravel(), draws.reshape(-1, *draws.shape[2:])).reshape(*draws.shape[:3], 4)
        sides = (boxes[..., 2:] - boxes[..., :2]) * np.asarray(self.images.sizes)[indices, None]
        if self._has_one_fixed_view:  # The canvas is that view already.
            boxes = np.broadcast_to(crops.WHOLE_IMAGE, boxes.shape)
        return Plan(
            indices=indices.astype(np.int32),
            labels=self.images.labels[indices].astype(np.int32),
            boxes=boxes.astype(np.float32),
            zoom=(self.backbone.image_size / np.sqrt(sides[..., 0] * sides[..., 1])).astype(np.float32),
        )

    def _boxes(
        self, indices: Int[np.ndarray, " batch"], draws: Float[np.ndarray, "batch view draws"]
    ) -> Float[np.ndarray, "batch view 4"]:
        sizes, augment = np.asarray(self.images.sizes)[indices, None], self.stage.augment
        regions = np.broadcast_to(crops.WHOLE_IMAGE, (*draws.shape[:2], 4))
        if self.fusion:
            regions = self.fusion.regions(indices, draws[..., -1])
        if sides := self.stage.objective.grid_sides():  # DeepEMD enlarges each grid's cells 1 to 3 times.
            return crops.inside(crops.grid_boxes(sides, 1 + 2 * draws[:, : len(sides), -2]), regions)
        if augment.crop == "center":
            pixels, config = (regions[..., 2:] - regions[..., :2]) * sizes, self.backbone
            return crops.inside(crops.center_boxes(pixels, config.crop_fraction, config.squash), regions)
        if augment.crop == "resized":
            return crops.random_boxes(draws, sizes, augment.min_area, regions)
        return regions


def _draw_episodes(sampler: Sampler, count: int, _: int, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    return sampler.draw(rng, count).ravel()
