"""Foreground boxes from saliency detectors that need no training: the baselines of COSOC's Table 2."""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Float
from PIL import Image

from fsljax.core.errors import check_choice
from fsljax.core.settings import Share, convert
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.features.saliency.ft import frequency_tuned
from fsljax.features.saliency.maps import Rgb, SaliencyMap
from fsljax.features.saliency.mbd import minimum_barrier
from fsljax.features.saliency.rbd import robust_background

__all__ = ["DETECTORS", "saliency_boxes"]

_LONGEST_SIDE = 128  # Larger images are shrunk to this, which is fine enough for a box.
_LEAST_SIDE = 0.1  # The shortest side of a box, as a share of the image's side.


@dataclasses.dataclass(frozen=True)
class Detector:
    """A function from an image to its saliency map, and the default threshold for that map."""

    map: Callable[[Rgb], SaliencyMap]
    threshold: float  # Chosen for mean IoU on the validation scenes and ten species of CUB.


DETECTORS = {
    "ft": Detector(frequency_tuned, 0.3),
    "rbd": Detector(robust_background, 0.5),
    "mbd": Detector(minimum_barrier, 0.3),
}


def saliency_boxes(images: ImageSet, detector: str, threshold: float = 0.0) -> Float[np.ndarray, "image 4"]:
    """Returns one relative box (x0, y0, x1, y1) for each image. A threshold of 0 means the default."""
    check_choice("saliency detector", detector, DETECTORS)
    chosen = DETECTORS[detector]
    threshold = convert(f"{detector}'s threshold", float(threshold), Share) or chosen.threshold
    boxes = [salient_box(chosen.map(_shrunk(images.open(i))), threshold) for i in range(len(images))]
    return np.array(boxes, np.float32).reshape(-1, 4)


def salient_box(saliency: SaliencyMap, threshold: float) -> Float[np.ndarray, "4"]:
    """Returns the box around the connected region with the most saliency, or the whole image if none."""
    regions, count = scipy.ndimage.label(saliency >= threshold, np.ones((3, 3)))
    if not count:
        return crops.WHOLE_IMAGE
    richest = np.bincount(regions.ravel(), saliency.ravel())[1:].argmax()
    rows, columns = scipy.ndimage.find_objects(regions)[richest]
    low, high = np.array([[columns.start, rows.start], [columns.stop, rows.stop]]) / saliency.shape[::-1]
    side = np.maximum(high - low, _LEAST_SIDE)
    corner = np.clip((low + high - side) / 2, 0, 1 - side)
    return np.concatenate([corner, corner + side])


def _shrunk(image: Image.Image) -> Rgb:
    scale = min(_LONGEST_SIDE / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
