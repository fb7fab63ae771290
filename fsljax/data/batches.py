"""Chooses the images and crop boxes of each training step, with Grain.

Batch n depends only on the seed and n, so a run resumes exactly on any number of workers and hosts. `feed.py`
turns these choices into pixels.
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

# Canvases are not enlarged for a foreground box that covers less of its image than this. Its crop is
# upsampled.
_LEAST_BOX_AREA = 0.02


class BatchPlan(NamedTuple):
    """The images and crop boxes that the host has chosen for one or more consecutive steps."""

    indices: Int[np.ndarray, "step batch"]  # Each image's index in the training set.
    labels: Int[np.ndarray, "step batch"]
    boxes: Float[np.ndarray, "step batch view 4"]  # These are relative to the image, not to its canvas.
    zoom: Float[np.ndarray, "step batch view"]  # See `Batch.zoom`.


class Batch(NamedTuple):
    """The cropped images of one step, as an objective gets them."""

    pixels: UInt8[Array, "batch view size size 3"]
    zoom: Float[Array, "batch view"]  # The factor by which each crop was enlarged from the original image.
    labels: Int[Array, " batch"]
    indices: Int[Array, " batch"]  # Each image's index in the training set.


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The boxes and probabilities of fusion sampling (COSOC, section 4.1).

    Each time that training takes a view of an image, it picks one of the image's k boxes with these
    probabilities, or the whole image with the probability that is left. The usual crop is then taken within
    that region.
    """

    boxes: Float[np.ndarray, "image k 4"]
    probabilities: Float[np.ndarray, "image k"]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.boxes.tobytes() + self.probabilities.tobytes()).hexdigest()[:16]

    def regions(
        self, indices: Int[np.ndarray, " batch"], draws: Float[np.ndarray, "batch view"]
    ) -> Float[np.ndarray, "batch view 4"]:
        """Returns the region that each view is cropped from, given a uniform random number for each view."""
        # A draw beyond the sum of the probabilities gives the index k, where the whole image is appended.
        choice = (draws[..., None] >= self.probabilities[indices].cumsum(-1)[:, None]).sum(-1)
        whole = np.broadcast_to(crops.WHOLE_IMAGE, (len(indices), 1, 4))
        return np.take_along_axis(np.concatenate([self.boxes[indices], whole], 1), choice[..., None], 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Chooses the images and boxes of each step of a training stage, without reading any image."""

    images: ImageSet
    stage: TrainConfig
    backbone: BackboneConfig
    seed: int
    fusion: Fusion | None = None

    def plans(self, steps: int, rows: slice = slice(None)) -> "grain.MapDataset":
        """Returns endless batch plans. Each covers `steps` steps, and only `rows` of each batch."""
        import grain

        images, batch_size = self.images, self.stage.batch_size
        draw = functools.partial(self._draw, rows)
        numbers = grain.MapDataset.range(1).seed(self.seed).repeat()
        if episode := self.stage.objective.episode():
            sampler = Sampler(images.labels, images.classes, *episode, what="the train split")
            episodes = functools.partial(_draw_episodes, sampler, batch_size // math.prod(episode))
            drawn = numbers.random_map(episodes).random_map(draw)
        else:
            # These are the batches of Grain's `seed().shuffle().repeat().batch().random_map()`, whose Python
            # for each image would take longer than a small network's step.
            shuffled = functools.partial(_shuffled_batch, len(images), batch_size, self._seed_at(depth=1))
            drawn = numbers.map_with_index(shuffled).random_map(draw, seed=self._seed_at(depth=4))
        # Nothing remains of an endless sequence, but Grain's length overflows if it rounds up.
        return drawn.batch(steps, drop_remainder=True).map(self._plan)

    def _seed_at(self, depth: int) -> int:
        """Returns the seed that Grain gives to the transform that comes `depth` places after `seed()`."""
        return int(np.random.SeedSequence([self.seed, depth]).generate_state(1)[0])

    def canvases(self) -> Canvases:
        """Returns canvases that are just large enough for this stage's smallest crops."""
        config, sizes = self.backbone, np.asarray(self.images.sizes)
        shape = config.image_size, config.image_size
        regions = None
        if not self._has_one_fixed_view:
            shape = shape_for_crops(sizes, config.image_size, self._smallest_area())
        elif self.stage.augment.crop == "center":  # The host then cuts exactly what evaluation will see.
            regions = crops.center_boxes(sizes, config.crop_fraction, config.squash)
        else:  # The whole image is used, so a canvas need not exceed the input size or the largest image.
            shape = tuple(np.minimum(sizes.max(0), config.image_size).tolist())
        return Canvases(self.images, shape, config.interpolation, regions=regions, draft=True)

    @property
    def _has_one_fixed_view(self) -> bool:
        """Whether every step takes the same box of an image, so that its canvas need hold only that box."""
        return not (self.fusion or self.stage.objective.grid_sides() or self.stage.augment.crop == "resized")

    def _smallest_area(self) -> float:
        """Returns the smallest share of an image's area that the canvases must resolve at the input size."""
        areas = [self.stage.augment.min_area if self.stage.augment.crop == "resized" else 1]
        areas += [1 / side**2 for side in self.stage.objective.grid_sides()]
        if self.fusion:  # A few tiny boxes must not enlarge every canvas.
            areas.append(max(float(np.quantile(crops.area(self.fusion.boxes), 0.05)), _LEAST_BOX_AREA))
        return min(areas)

    def _draw(self, rows: slice, indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Returns this host's rows of one batch's indices, and of the random numbers for their views."""
        # Every host draws for the whole batch, so that the numbers do not depend on the number of hosts. A
        # view's last number is for fusion sampling, and the others are for its crop.
        draws = rng.random((len(indices), self.stage.objective.views(), crops.DRAWS + 1))
        return indices[rows], draws[rows]

    def _plan(self, drawn: tuple[np.ndarray, ...]) -> BatchPlan:
        indices, draws = drawn
        boxes = self._boxes(indices.ravel(), draws.reshape(-1, *draws.shape[2:])).reshape(*draws.shape[:3], 4)
        # The width and height of each box, in pixels of the original image.
        sides = (boxes[..., 2:] - boxes[..., :2]) * np.asarray(self.images.sizes)[indices, None]
        if self._has_one_fixed_view:  # The canvas holds only that view, so all of it is taken.
            boxes = np.broadcast_to(crops.WHOLE_IMAGE, boxes.shape)
        return BatchPlan(
            indices=indices.astype(np.int32),
            labels=self.images.labels[indices].astype(np.int32),
            boxes=boxes.astype(np.float32),
            zoom=(self.backbone.image_size / np.sqrt(sides[..., 0] * sides[..., 1])).astype(np.float32),
        )

    def _boxes(
        self, indices: Int[np.ndarray, " batch"], draws: Float[np.ndarray, "batch view draws"]
    ) -> Float[np.ndarray, "batch view 4"]:
        """Returns each view's box: the stage's kind of crop, within the whole image or a foreground box."""
        sizes, augment = np.asarray(self.images.sizes)[indices, None], self.stage.augment
        regions = np.broadcast_to(crops.WHOLE_IMAGE, (*draws.shape[:2], 4))
        if self.fusion:
            regions = self.fusion.regions(indices, draws[..., -1])
        if sides := self.stage.objective.grid_sides():  # DeepEMD enlarges each grid's cells 1 to 3 times.
            return crops.inside(crops.grid_boxes(sides, 1 + 2 * draws[:, : len(sides), -2]), regions)
        if augment.crop == "center":
            region_sizes = (regions[..., 2:] - regions[..., :2]) * sizes
            centres = crops.center_boxes(region_sizes, self.backbone.crop_fraction, self.backbone.squash)
            return crops.inside(centres, regions)
        if augment.crop == "resized":
            return crops.random_boxes(draws, sizes, augment.min_area, regions)
        return regions


def _draw_episodes(sampler: Sampler, count: int, _: int, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    return sampler.draw(rng, count).ravel()


def _shuffled_batch(images: int, batch_size: int, seed: int, n: int, _: int) -> Int[np.ndarray, " batch"]:
    """Returns the indices of batch `n`. Each epoch has its own order, and a batch may straddle two epochs."""
    from grain.experimental import index_shuffle

    positions = (divmod(position, images) for position in range(n * batch_size, (n + 1) * batch_size))
    return np.array(
        [index_shuffle(index, images - 1, (seed + epoch) % 2**32, 4) for epoch, index in positions]
    )
