"""Ways to look at an image. Each gives features [image, view, dim].

`seeds` holds one row of whole numbers for each image, which alone decides that image's random crops.
"""

import numpy as np
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.core.parts import Part
from fsljax.core.settings import Count, Fraction, Natural, Share
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.guided import guided
from fsljax.features.saliency import DETECTORS, saliency_boxes

Seeds = Int[np.ndarray, "image number"]
Viewed = Float[np.ndarray, "image view dim"]


def center_boxes(embed: Embedder, images: ImageSet) -> Float[np.ndarray, "image 1 4"]:
    config = embed.backbone.config
    return crops.center_boxes(np.asarray(images.sizes), config.crop_fraction, config.squash)[:, None]


def random_boxes(
    images: ImageSet, seeds: Seeds | None, count: int, flip: bool = False, min_area: float = 0.08
) -> Float[np.ndarray, "image count 4"]:
    """Without seeds, every image gets the same relative boxes."""
    if seeds is None:
        boxes = np.tile(crops.spread_boxes(count, min_area), (len(images), 1, 1))
        mirrored = np.arange(count)[:, None] % 2 == 1
    else:
        draws = np.stack([np.random.default_rng(s).random((count, crops.DRAWS + 1)) for s in seeds.tolist()])
        boxes = crops.random_boxes(draws, np.asarray(images.sizes)[:, None], min_area)
        mirrored = draws[..., -1:] < 0.5
    return np.where(flip & mirrored, boxes[..., [2, 1, 0, 3]], boxes)


def center(embed: Embedder, images: ImageSet, seeds: Seeds | None, *, size: Natural = 0) -> Viewed:
    """The backbone's own centre view."""
    return embed(images, center_boxes(embed, images), size)


def random_crops(
    embed: Embedder,
    images: ImageSet,
    seeds: Seeds | None,
    *,
    count: Count = 7,
    size: Natural = 0,
    flip: bool = False,
    min_area: Fraction = 0.08,
) -> Viewed:
    """Random resized crops."""
    return embed(images, random_boxes(images, seeds, count, flip, min_area), size)


def true_box(embed: Embedder, images: ImageSet, seeds: Seeds | None, *, size: Natural = 0) -> Viewed:
    """The true box, from the data's boxes.csv. An image that has none is taken whole."""
    if images.boxes is None:
        raise UserError("The view `box` needs true boxes: put a boxes.csv in the data's folder.")
    return embed(images, np.where(np.isnan(images.boxes), crops.WHOLE_IMAGE, images.boxes)[:, None], size)


def _salient(detector: str) -> Part:
    default = DETECTORS[detector].threshold

    def view(
        embed: Embedder,
        images: ImageSet,
        seeds: Seeds | None,
        *,
        threshold: Share = default,
        size: Natural = 0,
    ) -> Viewed:
        return embed(images, saliency_boxes(images, detector, threshold)[:, None], size)

    view.__doc__ = f"The box that the {detector.upper()} saliency detector finds."
    return Part(view)


VIEWS = {
    "center": Part(center),
    "crops": Part(random_crops, reference={"flip": True}),
    "guided": Part(guided),
    "box": Part(true_box),
    **{detector: _salient(detector) for detector in DETECTORS},
}
