"""Scales raw images, whose values are signed, floating-point or wider than 8 bits, to 8 bits.

A file rarely says which value is white: a 12-bit camera writes 16-bit PNGs. The range is therefore inferred
from the values. That is done once for a whole data set, so that a dim image stays dimmer than a bright one.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Num, UInt8

RawImage = Num[np.ndarray, "height width channel"]  # Grey or RGB channels, optionally followed by alpha.
# A scale maps each kind of raw image to the values that become black and white. It can be stored as JSON.
Scale = Mapping[str, Sequence[float]]
Extent = tuple[str, float, float]  # A raw image's kind, and its least and greatest value.

_TYPES = {"u": "unsigned", "i": "signed", "f": "float"}
# Files of stored format 1 record no scale. They were all made with this one.
FULL_RANGE: Scale = {
    f"{number} {colours}": [0, 1 if number == "float" else 65535]
    for number in _TYPES.values()
    for colours in ("grey", "colour")
}


def kind(raw: RawImage) -> str:
    """Returns an image's kind, such as "unsigned grey".

    Each kind has its own scale, because images of different kinds come from different instruments.
    """
    return f"{_TYPES[raw.dtype.kind]} {'grey' if raw.shape[2] < 3 else 'colour'}"


def extent(raw: RawImage) -> Extent:
    """Returns an image's kind, minimum and maximum.

    NaN, infinities, and isolated hot or dead pixels far outside the range of the rest are ignored.
    """
    values = _colours(raw)
    if raw.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    least, most = float(values.min()), float(values.max())
    if min(values.shape[:2]) > 1:
        # `low` and `high` are the extremes that two adjacent pixels both reach, which no single pixel sets.
        neighbours = (values[1:], values[:-1]), (values[:, 1:], values[:, :-1])
        low, high = sorted(
            [
                min(float(np.maximum(*pair).min()) for pair in neighbours),
                max(float(np.minimum(*pair).max()) for pair in neighbours),
            ]
        )
        far = 3 * (high - low)
        if least < low - far:
            least = low
        if most > high + far:
            most = high
    return kind(raw), least, most


def scale_of(extents: Iterable[Extent]) -> Scale:
    """Chooses the scale of a set of images from their extents."""
    joined: dict[str, tuple[float, float]] = {}
    for name, low, high in extents:
        least, most = joined.get(name, (low, high))
        joined[name] = min(least, low), max(most, high)
    return {name: _window(name, *joined[name]) for name in sorted(joined)}


def to_bytes(raw: RawImage, scale: Scale | None) -> UInt8[np.ndarray, "height width channel"]:
    """Maps an image linearly to 8 bits, with NaN as black.

    If `scale` has no entry for the image's kind, the range is chosen from this image alone.
    """
    name = kind(raw)
    black, white = scale[name] if scale and name in scale else _window(*extent(raw))
    pixels = _quantise(_colours(raw), black, white)
    if raw.shape[2] % 2:  # One or three channels have no alpha.
        return pixels
    alpha = raw[..., -1:]
    return np.concatenate([pixels, _quantise(alpha, *_window(name, 0, float(alpha.max())))], -1)


def suits(scale: Scale, name: str, low: float, high: float) -> bool:
    """Returns whether `scale` leaves an image of this extent neither heavily clipped nor nearly black."""
    if name not in scale:
        return True
    black, white = scale[name]
    start, end = ((value - black) / (white - black) for value in (low, high))
    return start > -0.25 and 1 / 15 < end < 1.25


def _window(name: str, low: float, high: float) -> list[float]:
    """Returns the black and white values for images of kind `name` whose values span `low` to `high`.

    A customary range is preferred if the values fit one, because other images from the same source will fit
    it too.
    """
    integer = not name.startswith("float")
    if low < 0:
        return [low, high if high > low else 0]
    if not integer and (high == 0 or 1 / 16 < high <= 1):
        return [0, 1]
    if high <= 255 and (integer or high > 63):
        return [0, 255]
    if 2 / 3 * high < low < high:  # Scaled from zero, values such as kelvins would all be the same grey.
        return [low, high]
    # Integers get the smallest even bit depth that holds them: 10, 12, 14, 16 and so on.
    return [0, 4 ** ((int(high).bit_length() + 1) // 2) - 1 if integer else high]


def _quantise(values: RawImage, black: float, white: float) -> UInt8[np.ndarray, "height width channel"]:
    with np.errstate(over="ignore"):
        above = values.astype(np.promote_types(values.dtype, np.float32)) - black
        if values.dtype.kind == "f":
            levels = np.rint(np.nan_to_num(above / (white - black)) * 255)
        else:  # If the range is a full bit depth, this keeps the top eight bits.
            levels = above * (256 / (white - black + 1))
    return levels.clip(0, 255).astype(np.uint8)


def _colours(raw: RawImage) -> RawImage:
    return raw[..., : 1 if raw.shape[2] < 3 else 3]
