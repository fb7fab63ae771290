"""Reduces an image to a signature, which is all that the search for near copies looks at."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

SIDE = 32
Signatures = UInt8[np.ndarray, "image 32 32 3"]

_FREQUENCIES = 6  # A descriptor holds this many of the lowest spatial frequencies along each axis.
_BLOCK = 1024  # Signatures are converted to floats this many at a time.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def signature(image: Image.Image) -> UInt8[np.ndarray, "32 32 3"]:
    """Returns an RGB image shrunk to a small square, whatever its shape."""
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=4))


def signatures(images: Iterable[Image.Image]) -> Signatures:
    """Returns the signature of each RGB image. A thumbnail of 64 pixels or more can stand in for an image."""
    return np.fromiter(map(signature, images), np.dtype((np.uint8, (SIDE, SIDE, 3))))


def descriptors(signatures: Signatures) -> Float[np.ndarray, "image dim"]:
    """Returns a unit vector for each signature, which changes little when the picture shifts a little.

    It holds the lowest coefficients of the brightness's cosine transform. Each is multiplied by its
    frequency, since otherwise the few lowest would dominate, and all landscapes would look alike. A blank
    image gets a vector of zeros.
    """
    frequency = np.arange(_FREQUENCIES)
    basis = np.cos(np.pi * np.outer(frequency, np.arange(SIDE) + 0.5) / SIDE).astype(np.float32) / SIDE
    spectra = np.empty((len(signatures), _FREQUENCIES, _FREQUENCIES), np.float32)
    for start in range(0, len(signatures), _BLOCK):
        spectra[start : start + _BLOCK] = basis @ (signatures[start : start + _BLOCK] @ LUMA) @ basis.T
    spectra *= np.hypot.outer(frequency, frequency)
    vectors = spectra.reshape(len(signatures), _FREQUENCIES**2)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=lengths > 0.01)
