"""Frequency-tuned saliency (Achanta et al. 2009)."""

import numpy as np
import scipy

from fsljax.features.saliency.maps import Rgb, SaliencyMap, rescale, to_lab

_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16


def frequency_tuned(rgb: Rgb) -> SaliencyMap:
    """Scores each pixel by the distance in Lab from its blurred colour to the image's mean colour."""
    blurred = lab = to_lab(rgb)
    for axis in 0, 1:
        blurred = scipy.ndimage.convolve1d(blurred, _BINOMIAL, axis, mode="nearest")
    return rescale(np.linalg.norm(blurred - lab.mean((0, 1)), axis=-1))
