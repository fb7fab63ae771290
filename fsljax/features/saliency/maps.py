"""The types and helpers that the saliency detectors share.

scikit-image is slow to import, so the detectors import it only when they make a map.
"""

import numpy as np
from jaxtyping import Float, UInt8

Rgb = UInt8[np.ndarray, "height width 3"]
Lab = Float[np.ndarray, "height width 3"]
SaliencyMap = Float[np.ndarray, "height width"]


def to_lab(rgb: Rgb) -> Lab:
    from skimage.color import rgb2lab

    return rgb2lab(rgb)


def rescale(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Rescales the values to [0, 1].

    Values that differ only by rounding all become zero, so that nothing stands out in a flat image.
    """
    span = np.ptp(values)
    return (values - values.min()) / span if span > 1e-6 else np.zeros_like(values)
