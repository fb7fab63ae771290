"""Turns foreground boxes into the crops and probabilities of fusion sampling, and measures their quality."""

import numpy as np
from jaxtyping import Float

from fsljax.data import crops
from fsljax.data.batches import Fusion
from fsljax.data.dataset import ImageSet
from fsljax.features.views import random_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.methods.cos import fusion_probabilities


def fusion_from_cos(found: ForegroundBoxes, enlarge: float) -> Fusion:
    """Returns COS's boxes, with their sides scaled by `enlarge`, and probabilities from their scores."""
    return Fusion(crops.enlarge(found.boxes, enlarge), np.asarray(fusion_probabilities(found.scores)))


def fusion_from_single(boxes: Float[np.ndarray, "image 4"], share: float) -> Fusion:
    """Offers one box for each image, with probability `share`. An image whose box is NaN is taken whole."""
    return Fusion(
        np.where(np.isnan(boxes), crops.WHOLE_IMAGE, boxes)[:, None], np.full((len(boxes), 1), share)
    )


def box_overlap(images: ImageSet, found: ForegroundBoxes) -> dict[str, float]:
    """Returns the mean IoU with the true box, for each image's top box and for random crops."""
    truth = np.asarray(images.boxes)
    random = random_boxes(images, np.arange(len(images))[:, None], count=8)
    return {
        "top": float(np.nanmean(crops.iou(found.boxes[:, 0], truth))),
        "random": float(np.nanmean(crops.iou(random, truth[:, None]))),
    }
