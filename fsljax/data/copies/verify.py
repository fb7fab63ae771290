"""Decides whether two signatures show the same picture, by aligning them and examining what still differs.

Lengths are in pixels of a signature, and differences are in levels from 0 to 255.
"""

import numpy as np
from jaxtyping import Bool, Float

from fsljax.data.copies.signature import LUMA, SIDE, Signatures

Planes = Float[np.ndarray, "pair channel side side"]
Shifts = Float[np.ndarray, "pair 2"]  # Down and to the right.

_BLUR = 0.7  # The width of the Gaussian that interpolates between pixels.
_COLOUR_BLUR = 1.3  # Colour is blurred further, because JPEG stores it at half the resolution.
# The alignment goes from coarse to fine. Each step has a side, and the largest relative error that goes on.
_STEPS = ((16, 0.6), (16, 0.4), (32, 0.5))
_MAX_MOTION = 2.5  # The shift, plus how far the zoom and the rotation move the picture's edge.
_MAX_EXPOSURE = 20.0  # The change in the brightness of black or of white.
_MAX_TINT = 4.0  # The change in the picture's mean colour.
_MAX_ERROR = 0.2  # The size of the remaining difference, relative to that of the picture's gradient.
# A picture whose detail covers less than this share of it is a small object on a plain ground. Moving or
# brightening one such object can turn it into another, so these pictures must match as they are.
_MIN_COVER = 0.08
_STILL_MOTION, _STILL_EXPOSURE, _STILL_ERROR = 0.1, 3.0, 0.08
# A pixel may differ by a floor, plus a multiple of the upper quartile of differences, plus a share of the
# gradient around it. Pairs of values are for brightness and colour.
_FLOOR, _NOISE_FACTOR, _MAX_NOISE = np.array([1.0, 2.0]), 4, np.array([4.5, 3.0])
_STILL_SHARE, _MOVED_SHARE = 0.04, 0.24
_PIXELS = np.arange(SIDE, dtype=np.float32)
_TO_YCBCR = np.array([LUMA, ([0, 0, 1] - LUMA) / 1.772, ([1, 0, 0] - LUMA) / 1.402], np.float32)


def same_picture(first: Signatures, second: Signatures) -> Bool[np.ndarray, " image"]:
    """Returns whether each signature of `first` shows the same picture as its counterpart in `second`.

    The two are aligned by the method of Lucas and Kanade (1981). What remains must be small both overall and
    at every pixel, so that a shared background does not hide two different objects.
    Blank pictures never match.
    """
    pairs, shifts = np.arange(len(first)), np.zeros((len(first), 2), np.float32)
    a, b = ((signatures @ LUMA)[:, None] for signatures in (first, second))
    for side, bound in _STEPS:
        overlay = _Overlay(a, b, shifts, side)
        fit, left = overlay.explain([overlay.down, overlay.right, overlay.ones])
        shifts = shifts + fit[:, :2] * (SIDE / side)
        hopeful = (overlay.error(left) < bound) & (np.abs(shifts).max(axis=1) < _MAX_MOTION)
        pairs, a, b, shifts = pairs[hopeful], a[hopeful], b[hopeful], shifts[hopeful]
    same = np.zeros(len(first), bool)
    same[pairs] = _match_closely(first[pairs], second[pairs], shifts)
    return same


def _match_closely(first: Signatures, second: Signatures, shifts: Shifts) -> Bool[np.ndarray, " pair"]:
    """Compares roughly aligned pairs in colour, allowing for slight zoom, rotation and exposure."""
    a, b = (np.moveaxis(signatures @ _TO_YCBCR.T, -1, 1).copy() for signatures in (first, second))
    for planes in (a, b):
        planes[:, 1:] = _sampled(planes[:, 1:], np.broadcast_to(_PIXELS, (1, 2, SIDE)), _COLOUR_BLUR)
    overlay = _Overlay(a, b, shifts, SIDE)
    down, right, x = overlay.down, overlay.right, np.linspace(-1, 1, SIDE, dtype=np.float32)
    y, luma = x[:, None], overlay.ones * np.array([1, 0, 0], np.float32)[:, None, None]
    zoom, rotation, contrast = y * down + x * right, x * down - y * right, luma * (overlay.mean / 128 - 1)
    fit, left = overlay.explain([down, right, zoom, rotation, luma, contrast])
    motion = np.abs(shifts + fit[:, :2]).max(axis=1) + np.abs(fit[:, 2:4]).sum(axis=1)
    exposure = np.abs(fit[:, 4:]).sum(axis=1)

    energy = (down**2 + right**2).sum(axis=1)
    cover = energy.mean(axis=(1, 2)) ** 2 / ((energy**2).mean(axis=(1, 2)) + 1e-6)
    error = overlay.error(left)
    close = np.where(
        cover > _MIN_COVER,
        (motion < _MAX_MOTION) & (exposure < _MAX_EXPOSURE) & (error < _MAX_ERROR),
        (motion < _STILL_MOTION) & (exposure < _STILL_EXPOSURE) & (error < _STILL_ERROR),
    )

    differences = np.stack([np.abs(left[:, 0]), np.hypot(left[:, 1], left[:, 2])], axis=1)
    noise = np.minimum(np.quantile(differences.reshape(-1, 2, SIDE**2), 0.75, axis=2), _MAX_NOISE)
    share = np.interp(motion, [0, 0.25], [_STILL_SHARE, _MOVED_SHARE])
    near_edges = share[:, None, None] * np.sqrt(_largest_nearby(energy))
    allowed = (_FLOOR + _NOISE_FACTOR * noise)[..., None, None] + near_edges[:, None]
    tint = np.linalg.norm(left[:, 1:].mean(axis=(2, 3)), axis=1)
    return close & (tint < _MAX_TINT) & (differences < allowed).all(axis=(1, 2, 3))


class _Overlay:
    """Pairs of pictures laid over each other, at `side` pixels. Every plane is zero outside their overlap.

    Each picture moves by half of the shift, so that interpolation blurs both alike.
    """

    def __init__(self, first: Planes, second: Planes, shifts: Shifts, side: int):
        step = SIDE / side
        centres = (np.arange(side, dtype=np.float32) + 0.5) * step - 0.5
        half = shifts[..., None] / 2
        a, b = _sampled(first, centres - half, _BLUR * step), _sampled(second, centres + half, _BLUR * step)
        # In a shifted pair, the blur spreads what only one picture shows about two pixels into the overlap.
        margin = np.abs(half) + np.interp(np.abs(half), [0, 0.15], [0.9, 1.7])
        inside = np.minimum(centres, SIDE - 1 - centres) >= margin
        self.ones = (inside[:, :1, :, None] & inside[:, 1:, None, :]).astype(np.float32)
        self.mean, self.difference = (a + b) / 2, (a - b) * self.ones
        self.down, self.right = (gradient * self.ones for gradient in np.gradient(self.mean, axis=(2, 3)))

    def explain(self, causes: list[Planes]) -> tuple[Float[np.ndarray, "pair cause"], Planes]:
        """Fits the difference as a sum of `causes`. Returns their coefficients, and the difference left."""
        pairs, size = len(self.difference), np.prod(self.difference.shape[1:])
        basis = np.stack(causes, axis=1).reshape(pairs, len(causes), size)
        gram = basis @ basis.mT + np.eye(len(causes))  # The ridge keeps plain pictures solvable.
        fit = np.linalg.solve(gram, basis @ self.difference.reshape(pairs, size, 1)).astype(np.float32)
        return fit[..., 0], self.difference - (fit.mT @ basis).reshape(self.difference.shape)

    def error(self, left: Planes) -> Float[np.ndarray, " pair"]:
        """Returns the size of a difference in brightness relative to the gradient's, or 1 if both are 0."""
        detail = (self.down**2 + self.right**2).sum(axis=(1, 2, 3))
        return np.sqrt(((left[:, 0] ** 2).sum(axis=(1, 2)) + 1) / (detail + 1))


def _sampled(planes: Planes, at: Float[np.ndarray, "#pair 2 side"], blur: float) -> Planes:
    """Returns the blurred planes' values on a grid, which `at` gives by its rows and its columns."""
    distances = np.square((at[..., None] - _PIXELS) / blur)
    weights = np.exp(-np.minimum(distances, 60) / 2)  # Smaller weights would be slow, subnormal numbers.
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights[:, :1] @ planes @ weights[:, 1:].mT


def _largest_nearby(values: Float[np.ndarray, "pair 32 32"]) -> Float[np.ndarray, "pair 32 32"]:
    """Returns the maximum over each pixel's 3 x 3 neighbourhood."""
    padded = np.pad(values, ((0, 0), (1, 1), (1, 1)))
    rows = np.maximum(np.maximum(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
    return np.maximum(np.maximum(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])
