"""Ways to look at an image: each chooses boxes, and the backbone gives a feature for each box."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.config import Precision
from fsljax.core import resources, sharding
from fsljax.core.parts import Part
from fsljax.core.registry import Registry, register
from fsljax.core.settings import Between, Fraction, Share
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.saliency import DETECTORS, saliency_boxes
from fsljax.learners import Needs, Rows
from fsljax.models import Backbone, BackboneConfig
from fsljax.models.layers import Linear
from fsljax.models.precision import computing_in, extraction_dtype
from fsljax.models.readouts import pooled_over_turns
from fsljax.models.zooms import Images, over_zooms

# One row of whole numbers for each image, which alone decides that image's random crops.
Seeds = Int[np.ndarray, "image number"] | None
ViewBoxes = Float[np.ndarray, "image view 4"]
Size = Annotated[int, Between(0, 2048)]  # With 0, the backbone's own.

FEATURES_ONLY = Needs()
_MOST_TILES = 15


class Views(Part):
    kinds = Registry("views")
    true_boxes: ClassVar[bool] = False  # It needs the data's boxes.csv.
    zoomed: ClassVar[bool] = False  # A box's features are pooled over turned zooms into it.
    size = 0  # A subclass that declares these two makes them settings.
    count = 1

    def smallest_area(self) -> float | None:
        """Views that are many crops of each image say how small these get, and are cut on the device."""
        return None

    def at(self, precision: Precision, backbone: Backbone) -> tuple[Self, str]:
        """Returns these views as they run when this precision is asked for, and the type that results."""
        return self, extraction_dtype(precision)

    def embedder(self, embed: Embedder, images: ImageSet, dtype: str) -> Embedder:
        """Sets `embed` up for these views of a whole data set."""
        embed = dataclasses.replace(embed, backbone=computing_in(dtype, embed.backbone))
        return embed.for_crops(images, area, self.size) if (area := self.smallest_area()) else embed

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        raise NotImplementedError

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        return rows_at(embed, images, self.boxes(embed, images, seeds), self.size, needs, self.zoomed)


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is taken from each view, with the feature last. Equal ones share a compiled program."""

    readouts: bool
    zoomed: bool

    def __call__(self, backbone: Backbone, pixels: Images) -> tuple[Array, ...]:
        read = backbone.readouts if self.readouts else lambda batch: (backbone(batch),)
        if not self.zoomed:
            return read(pixels)
        return pooled_over_turns(over_zooms(read, pixels, pixels.shape[1], turned=True))


def rows_at(
    embed: Embedder, images: ImageSet, boxes: ViewBoxes, size: int, needs: Needs, zoomed: bool = False
) -> Rows:
    *early, last = embed(images, boxes, size, Reading(needs.readouts, zoomed))
    counts = np.isfinite(boxes[..., :1]).sum(1, dtype=np.float32)
    readouts = [layer.sum(1) / counts for layer in (*early, last)] if needs.readouts else ()
    return Rows.of(last, boxes, readouts, _pixels(embed, images, boxes, size) if needs.pixels else None)


def _pixels(embed: Embedder, images: ImageSet, boxes: ViewBoxes, size: int) -> np.ndarray:
    config = embed.backbone.config
    how = size or config.image_size, config.interpolation
    return np.concatenate([crops.cut(images.open(i), own[:1], *how) for i, own in enumerate(boxes)])


def random_boxes(
    images: ImageSet, seeds: Seeds, count: int, flip: bool = False, min_area: float = crops.MIN_AREA
) -> ViewBoxes:
    """Without seeds, every image gets the same relative boxes."""
    if seeds is None:
        boxes = np.tile(crops.spread_boxes(count, min_area), (len(images), 1, 1))
        mirrored = np.arange(count)[:, None] % 2 == 1
    else:
        draws = np.stack([np.random.default_rng(s).random((count, crops.DRAWS + 1)) for s in seeds.tolist()])
        boxes = crops.random_boxes(draws, np.asarray(images.sizes)[:, None], min_area)
        mirrored = draws[..., -1:] < 0.5
    return np.where(flip & mirrored, boxes[..., [2, 1, 0, 3]], boxes)


@register("center")
class Center(Views):
    """The backbone's own centre view."""

    size: Size = 0

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        return crops.center_boxes(np.asarray(images.sizes), *self.frame(embed.backbone.config))[:, None]

    def frame(self, config: BackboneConfig) -> tuple[float, bool]:
        """The share of a side that is kept, and whether the picture is squashed to a square."""
        return config.crop_fraction, config.squash


@register("whole")
class Whole(Center):
    """The centre view of an ordinary photo, and the mean over square tiles of a longer one."""

    ordinary: Annotated[float, Between(1)] = 1.6  # The longer side over the shorter. Cameras give up to 3:2.
    precision: Precision = "auto"  # On a CPU, it applies to a transformer's linear layers alone.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """`auto` is decided here, so that results and saved classifiers say what was used."""
        if (views := super().of(values)).precision != "auto":
            return views
        quicker = sharding.on_accelerator() or resources.multiplies_bfloat16()
        return views.replace(precision="bfloat16" if quicker else "float32")

    def at(self, precision: Precision, backbone: Backbone) -> tuple[Self, str]:
        views = self if precision == "auto" else self.replace(precision=precision)
        linear = any(isinstance(layer, Linear) for _, layer in nnx.iter_graph(backbone))
        applies = views.precision == "bfloat16" and (linear or sharding.on_accelerator())
        return views, "bfloat16" if applies else "float32"

    def embedder(self, embed: Embedder, images: ImageSet, dtype: str) -> Embedder:
        return embed  # These views apply their own precision, as they do in `predict`.

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        embed = embed.in_bfloat16 if self.precision == "bfloat16" else embed
        centres, sizes = self.boxes(embed, images, seeds), np.asarray(images.sizes)
        long = (sizes.max(1) > self.ordinary * sizes.min(1))[:, None, None]
        tiles = _tiles(sizes)
        tiles = np.where(long, tiles, np.where(np.arange(tiles.shape[1])[:, None] == 0, centres, np.nan))
        unseen = needs._replace(pixels=False)
        rows = rows_at(embed, images, tiles.astype(np.float32), self.size, unseen, self.zoomed)
        mean = rows.views.sum(1) / np.isfinite(tiles[..., :1]).sum(1, dtype=np.float32)
        boxes = np.where(long, crops.WHOLE_IMAGE, centres)
        pixels = _pixels(embed, images, boxes, self.size) if needs.pixels else None
        return Rows.of(mean[:, None], boxes, rows.readouts, pixels)


@register("zooms")
class Zooms(Whole):
    """Pools all of a photo with two zooms into its middle, turned either way. A long one is tiled first."""

    zoomed = True

    def frame(self, config: BackboneConfig) -> tuple[float, bool]:
        return 1.0, True


def _tiles(sizes: Int[np.ndarray, "image 2"]) -> ViewBoxes:
    """Squares from end to end, then NaN. Their number is odd, so that one lies where most subjects do."""
    aspect = sizes.max(1, keepdims=True) / sizes.min(1, keepdims=True)
    count = np.clip(np.ceil(aspect) // 2 * 2 + 1, 3, _MOST_TILES)
    place, side = np.arange(count.max()), np.maximum(1 / aspect, 1 / count)
    start = np.where(place < count, place / (count - 1) * (1 - side), np.nan)
    across = np.stack([start, 0 * start, np.minimum(start + side, 1), 0 * start + 1], -1)
    return np.where((sizes[:, 0] >= sizes[:, 1])[:, None, None], across, across[..., [1, 0, 3, 2]])


@register("crops")
class Crops(Views):
    """Random resized crops."""

    count: Annotated[int, Between(1, 1000)] = 7
    size: Size = 0
    flip: bool = False
    min_area: Fraction = crops.MIN_AREA
    authors: ClassVar = {"flip": True}

    def smallest_area(self) -> float:
        return self.min_area

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        return random_boxes(images, seeds, self.count, self.flip, self.min_area)


@register("box")
class TrueBox(Views):
    """The true box, from the data's boxes.csv. An image that has none is taken whole."""

    size: Size = 0
    true_boxes = True

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        boxes = np.asarray(images.boxes)
        return np.where(np.isnan(boxes), crops.WHOLE_IMAGE, boxes)[:, None]


def _register_detector(detector: str) -> None:
    @register(detector)
    class Salient(Views):
        __doc__ = f"The box that the {detector.upper()} saliency detector finds."
        threshold: Share = DETECTORS[detector].threshold
        size: Size = 0

        def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
            return saliency_boxes(images, detector, self.threshold)[:, None]


for _detector in DETECTORS:
    _register_detector(_detector)
