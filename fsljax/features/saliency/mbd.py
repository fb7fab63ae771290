"""Minimum barrier saliency, in the form called MB+ (Zhang et al. 2015)."""

import numpy as np
import scipy
from jaxtyping import Float

from fsljax.features.saliency.maps import Lab, Rgb, SaliencyMap, rescale, to_lab

Channels = Float[np.ndarray, "height width channel"]

_STRIP = 0.1  # The share of each side that is taken for background.
_RIDGE = 50  # Added to the diagonal of each border strip's colour covariance.
_SMOOTHING = 50 / 300  # The authors' 50 px, on images whose longer side is 300.
_SLOPE = 10  # The steepness of the sigmoid that raises the final map's contrast.


def minimum_barrier(rgb: Rgb) -> SaliencyMap:
    """Scores each pixel by its barrier distance from the border, and its colour's contrast with the border.

    The authors resize to 300 px. Here the image keeps its size, and the smoothing scales with it.
    """
    lab = to_lab(rgb) * (2.55, 1, 1)  # The ridge is meant for channels that span 255.
    saliency = rescale(barrier_distance(lab).sum(-1)) + border_contrast(lab)
    saliency = rescale(_smooth(rescale(saliency * _centre_prior(*saliency.shape))))
    if not saliency.any():
        return saliency
    middle = (saliency[saliency > 0.5].mean() + saliency[saliency <= 0.5].mean()) / 2
    return rescale(scipy.special.expit(_SLOPE * (saliency - middle)))


def barrier_distance(image: Channels, scans: int = 3) -> Channels:
    """Returns an upper bound on each pixel's minimum barrier distance to the border, by channel (FastMBD).

    A path's barrier is its maximum value minus its minimum. A raster scan updates a pixel from its upper and
    left neighbours, which both lie on the anti-diagonal before its own. Updating a whole anti-diagonal at a
    time therefore gives exactly the scan's result.
    """
    height, width, _ = image.shape
    distance = np.zeros(image.shape)
    if min(height, width) < 3:
        return distance
    distance[1:-1, 1:-1] = np.inf
    value, best = image.reshape(height * width, -1), distance.reshape(height * width, -1)
    high, low = value.copy(), value.copy()  # The extremes along each pixel's best path so far.
    # In the flattened image, the inner pixels with y + x = d are evenly spaced.
    step = width - 1
    diagonals = [
        (d + step * max(1, d - width + 2), d + step * min(height - 2, d - 1) + 1)
        for d in range(2, height + width - 3)
    ]
    for scan in range(scans):
        direction = -1 if scan % 2 else 1
        for start, stop in diagonals[::direction]:
            here = slice(start, stop, step)
            for offset in direction * width, direction:
                neighbour = slice(start - offset, stop - offset, step)
                top = np.maximum(high[neighbour], value[here])
                bottom = np.minimum(low[neighbour], value[here])
                barrier = top - bottom
                better = barrier < best[here]
                for known, new in (best, barrier), (high, top), (low, bottom):
                    np.copyto(known[here], new, where=better)
    return distance


def border_contrast(lab: Lab) -> SaliencyMap:
    """Sums each pixel's Mahalanobis distances to the colours of the four border strips.

    The largest of the four is left out, because the object may touch one border.
    """
    rows, columns = (max(round(_STRIP * side), 1) for side in lab.shape[:2])
    distances = []
    for strip in lab[:rows], lab[-rows:], lab[:, :columns], lab[:, -columns:]:
        colours = strip.reshape(-1, 3)
        precision = np.linalg.inv(np.cov(colours.T, bias=True) + _RIDGE * np.eye(3))
        whitened = (lab - colours.mean(0)) @ np.linalg.cholesky(precision)
        distances.append(rescale(np.linalg.norm(whitened, axis=-1)))
    return rescale(np.sum(distances, 0) - np.max(distances, 0))


def _centre_prior(height: int, width: int) -> SaliencyMap:
    y, x = np.ogrid[:height, :width]
    return 1 - np.hypot(2 * y + 1 - height, 2 * x + 1 - width) / np.hypot(height, width)


def _smooth(saliency: SaliencyMap) -> SaliencyMap:
    """Removes specks and holes by opening and closing by reconstruction, which keeps other outlines."""
    from skimage.morphology import reconstruction

    side = max(3, int(_SMOOTHING * max(saliency.shape) * np.sqrt(saliency.mean())))
    opened = reconstruction(scipy.ndimage.minimum_filter(saliency, side), saliency, "dilation")
    return reconstruction(scipy.ndimage.maximum_filter(opened, side), opened, "erosion")
