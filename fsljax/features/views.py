"""Chooses which parts of an image the backbone sees.

A view is one box of an image, resized to the backbone's input, and it gives one feature. Each subclass of
`Views` is one way to choose the boxes, and can be named in a method, as `crops` is in `crops:9+proto`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from fsljax.config import Precision
from fsljax.core import resources, sharding
from fsljax.core.parts import Part
from fsljax.core.registry import Registry, register
from fsljax.core.settings import Between, Fraction, Share
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.features.cutters import Cut
from fsljax.features.embed import Embedder, Readout
from fsljax.features.folding import FOLD_ABOVE, cut_folded
from fsljax.features.readouts import ReadoutSpec, focused_readouts, focused_zooms
from fsljax.features.saliency import DETECTORS, saliency_boxes
from fsljax.learners import Needs, Rows
from fsljax.models import Backbone, BackboneConfig
from fsljax.models.layers import Linear
from fsljax.models.precision import computing_in, extraction_dtype

# Each image has one row of integers, which alone determines its random crops. None asks for fixed crops.
Seeds = Int[np.ndarray, "image number"] | None
ViewBoxes = Float[np.ndarray, "image view 4"]
Size = Annotated[int, Between(0, 2048)]  # The side of a resized view, in pixels. 0 means the backbone's own.

FEATURES_ONLY = Needs()
_MOST_TILES = 15


class Framing(NamedTuple):
    """How an image is cut and resized, for views that do this by its shape alone."""

    crop_fraction: float = 1.0  # The share of a side that is kept.
    squash: bool = True  # Whether that share of each side is kept, rather than a central square.
    tile_above: float | None = None  # A picture whose aspect ratio exceeds this is covered by tiles.
    fold_above: float | None = None  # A picture whose aspect ratio exceeds this is folded.


class Views(Part):
    """The base class of the ways to choose views. A subclass usually implements only `boxes`."""

    kinds = Registry("views")
    true_boxes: ClassVar[bool] = False  # Whether these views need the data's boxes.csv.
    zoomed: ClassVar[bool] = False  # Whether a box's features are averaged over rotated zooms into it.
    # Whether `framing` and `readout` describe these views in full, so that they can be exported to ONNX. The
    # export ignores an inherited value, since a subclass may choose other boxes.
    exportable: ClassVar[bool] = False
    # The input size, and the number of views of an image. Annotating one in a subclass makes it a setting.
    size = 0
    count = 1

    def smallest_area(self) -> float | None:
        """Returns the smallest share of an image that a box covers, or None to cut the boxes on the host.

        Views that take many crops of each image return a number, and a data set's crops are then cut on the
        device.
        """
        return None

    def at(self, precision: Precision, backbone: Backbone) -> tuple[Self, str]:
        """Returns these views adapted to the requested precision, and the type that they will compute in."""
        return self, extraction_dtype(precision)

    def embedder(self, embed: Embedder, images: ImageSet, dtype: str) -> Embedder:
        """Returns `embed`, set up to compute in `dtype` and to cut these views of a whole data set."""
        embed = dataclasses.replace(embed, backbone=computing_in(dtype, embed.backbone))
        area = self.smallest_area()
        return embed.for_crops(images, area, self.size) if area else embed

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        """Returns each image's boxes as (x0, y0, x1, y1), from 0 to 1. A box with x0 > x1 is mirrored."""
        raise NotImplementedError

    def framing(self, config: BackboneConfig) -> Framing:
        """Returns how an image is cut for this backbone. Only `exportable` views implement it."""
        raise NotImplementedError

    def readout(self, needs: Needs) -> Readout:
        """Returns the function that gives a tuple of arrays for a box's pixels, with the feature last."""
        return ReadoutSpec(needs.readouts, self.zoomed)

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        """Embeds these views of each image, with any readouts and pixels that `needs` asks for."""
        return rows_at(embed, images, self.boxes(embed, images, seeds), self.size, needs, self.readout(needs))


def rows_at(
    embed: Embedder,
    images: ImageSet,
    boxes: ViewBoxes,
    size: int,
    needs: Needs,
    readout: Readout | None = None,
    cut: Cut = crops.cut,
) -> Rows:
    """Embeds the given boxes. Readouts are averaged over each image's boxes, leaving out those of NaN."""
    *early, last = embed(images, boxes, size, readout or ReadoutSpec(needs.readouts, zoomed=False), cut)
    counts = np.isfinite(boxes[..., :1]).sum(1, dtype=np.float32)
    readouts = [layer.sum(1) / counts for layer in (*early, last)] if needs.readouts else ()
    return Rows.of(last, boxes, readouts, _pixels(embed, images, boxes, size, cut) if needs.pixels else None)


def _pixels(
    embed: Embedder, images: ImageSet, boxes: ViewBoxes, size: int, cut: Cut = crops.cut
) -> np.ndarray:
    """Returns the resized pixels of each image's first box."""
    config = embed.backbone.config
    size = size or config.image_size
    return np.concatenate(
        [
            cut(images.open(i), image_boxes[:1], size, config.interpolation)
            for i, image_boxes in enumerate(boxes)
        ]
    )


def random_boxes(
    images: ImageSet, seeds: Seeds, count: int, flip: bool = False, min_area: float = crops.MIN_AREA
) -> ViewBoxes:
    """Returns `count` random resized crops of each image. With `flip`, about half of them are mirrored.

    If `seeds` is None, every image gets the same well-spread boxes.
    """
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
    """Embeds the centre view that the backbone's own preprocessing takes."""

    size: Size = 0
    exportable = True

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        config = embed.backbone.config
        framing, size = self.framing(config), self.size or config.image_size
        sizes, rounding = np.asarray(images.sizes), config.crop_rounding
        return crops.center_boxes(sizes, framing.crop_fraction, framing.squash, size, rounding)[:, None]

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        boxes = self.boxes(embed, images, seeds)
        return rows_at(embed, images, boxes, self.size, needs, self.readout(needs), _centre_cut(embed))

    def framing(self, config: BackboneConfig) -> Framing:
        return Framing(crop_fraction=config.crop_fraction, squash=config.squash)


class ViewsWithPrecision(Views):
    """The base class of views that have their precision as a setting, so that a saved classifier keeps it."""

    size: Size = 0
    precision: Precision = "auto"  # On a CPU, this applies only to a transformer's linear layers.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds the views and resolves "auto", so that results and classifiers record the precision."""
        views = super().of(values)
        if views.precision != "auto":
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

    def at_own_precision(self, embed: Embedder) -> Embedder:
        return embed.in_bfloat16 if self.precision == "bfloat16" else embed


@register("focus")
class Focus(ViewsWithPrecision):
    """Embeds all of the photo in one pass, and takes the readouts and the colours where the object is."""

    exportable = True

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        return np.tile(crops.WHOLE_IMAGE, (len(images), 1, 1))

    def framing(self, config: BackboneConfig) -> Framing:
        return Framing(fold_above=FOLD_ABOVE)

    def readout(self, needs: Needs) -> Readout:
        return focused_readouts if needs.readouts else super().readout(needs)

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        embed, boxes = self.at_own_precision(embed), self.boxes(embed, images, seeds)
        return rows_at(embed, images, boxes, self.size, needs, self.readout(needs), cut_folded)


@register("focus-zooms")
class FocusZooms(Focus):
    """Averages focus over the whole photo and two rotated zooms towards its object."""

    exportable = True

    def readout(self, needs: Needs) -> Readout:
        return focused_zooms  # The zooms need the maps, so the readouts cost little more.


@register("whole")
class Whole(ViewsWithPrecision, Center):
    """Embeds the centre view of an ordinary photo, and averages square tiles of a longer one."""

    # A photo is tiled if the ratio of its longer side to its shorter exceeds this. Cameras give up to 3:2.
    ordinary: Annotated[float, Between(1)] = 1.6
    exportable = True

    def framing(self, config: BackboneConfig) -> Framing:
        return super().framing(config)._replace(tile_above=self.ordinary)

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        embed = self.at_own_precision(embed)
        centres, sizes = self.boxes(embed, images, seeds), np.asarray(images.sizes)
        long = (sizes.max(1) > self.ordinary * sizes.min(1))[:, None, None]
        tiles = _tiles(sizes)
        # An ordinary photo gets its centre view in place of the first tile, and NaN, which is skipped, for
        # the rest.
        tiles = np.where(long, tiles, np.where(np.arange(tiles.shape[1])[:, None] == 0, centres, np.nan))
        without_pixels = needs._replace(pixels=False)
        tiles, cut = tiles.astype(np.float32), _centre_cut(embed)
        rows = rows_at(embed, images, tiles, self.size, without_pixels, self.readout(needs), cut)
        mean = rows.views.sum(1) / np.isfinite(tiles[..., :1]).sum(1, dtype=np.float32)
        # The mean counts as one view. For a long photo, that view's box and pixels are the whole image.
        boxes = np.where(long, crops.WHOLE_IMAGE, centres)
        pixels = _pixels(embed, images, boxes, self.size, cut) if needs.pixels else None
        return Rows.of(mean[:, None], boxes, rows.readouts, pixels)


@register("zooms")
class Zooms(Whole):
    """Averages the whole photo with two rotated zooms into its middle.

    The zooms are turned by 90° in opposite directions. A long photo is tiled first, and each tile is zoomed.
    """

    zoomed = True
    exportable = True

    def framing(self, config: BackboneConfig) -> Framing:
        return Framing(tile_above=self.ordinary)


def _centre_cut(embed: Embedder) -> Cut:
    """Returns the function that cuts a centre view as the backbone's own library does, if it has one."""
    return crops.cut if embed.backbone.config.crop_rounding == "none" else crops.resize_then_cut


def _tiles(sizes: Int[np.ndarray, "image 2"]) -> ViewBoxes:
    """Returns tiles that cover each image from end to end, padded with boxes of NaN to one count.

    An image's number of tiles is odd, so that one lies in the middle, where most subjects are. The tiles are
    square, unless the image is too long for `_MOST_TILES` squares to cover it.
    """
    aspect = sizes.max(1, keepdims=True) / sizes.min(1, keepdims=True)
    count = np.clip(np.ceil(aspect) // 2 * 2 + 1, 3, _MOST_TILES)
    index = np.arange(count.max())
    side = np.maximum(1 / aspect, 1 / count)  # A tile's length, as a share of the image's longer side.
    start = np.where(index < count, index / (count - 1) * (1 - side), np.nan)
    # These are the tiles of a wide image, and a tall one swaps x and y. `0 * start` keeps the padding NaN.
    across = np.stack([start, 0 * start, np.minimum(start + side, 1), 0 * start + 1], -1)
    return np.where((sizes[:, 0] >= sizes[:, 1])[:, None, None], across, across[..., [1, 0, 3, 2]])


@register("crops")
class Crops(Views):
    """Embeds random resized crops."""

    count: Annotated[int, Between(1, 1000)] = 7
    size: Size = 0
    flip: bool = False  # Mirrors about half of the crops.
    min_area: Fraction = crops.MIN_AREA  # The smallest share of the image that a crop covers.
    authors: ClassVar = {"flip": True}

    def smallest_area(self) -> float:
        return self.min_area

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        return random_boxes(images, seeds, self.count, self.flip, self.min_area)


@register("box")
class TrueBox(Views):
    """Embeds the true box from the data's boxes.csv, or the whole image if it has none."""

    size: Size = 0
    true_boxes = True

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        boxes = np.asarray(images.boxes)
        return np.where(np.isnan(boxes), crops.WHOLE_IMAGE, boxes)[:, None]


def _register_detector(detector: str) -> None:
    @register(detector)
    class Salient(Views):
        __doc__ = f"Embeds the box that the {detector.upper()} saliency detector finds."
        threshold: Share = DETECTORS[detector].threshold
        size: Size = 0

        def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
            return saliency_boxes(images, detector, self.threshold)[:, None]


for _detector in DETECTORS:
    _register_detector(_detector)
