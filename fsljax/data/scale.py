"""From frames of more than 8 bits, or of signed or fractional values, to 8-bit pixels.

A file rarely says which of its values is white: a 12-bit camera writes 16-bit PNGs. So that is found from
the values, once for a whole set, which keeps a dim frame dimmer than a bright one.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Num, UInt8

Frame = Num[np.ndarray, "height width channel"]  # Grey or RGB, then perhaps alpha.
# For each kind of frame, the values shown as black and as white. It can be stored as JSON.
Scale = Mapping[str, Sequence[float]]
Extent = tuple[str, float, float]  # A frame's kind, and its least and greatest value.

_TYPES = {"u": "unsigned", "i": "signed", "f": "float"}
# What format-1 files, which store no scale, were made with.
FULL_RANGE: Scale = {
    f"{number} {colours}": [0, 1 if number == "float" else 65535]
    for number in _TYPES.values()
    for colours in ("grey", "colour")
}


def kind(frame: Frame) -> str:
    """Frames of different kinds come from different instruments, so each kind has its own scale."""
    return f"{_TYPES[frame.dtype.kind]} {'grey' if frame.shape[2] < 3 else 'colour'}"


def extent(frame: Frame) -> Extent:
    """Leaves out NaN, infinities, and lone hot or dead pixels far beyond all the rest."""
    values = _colours(frame)
    if frame.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    least, most = float(values.min()), float(values.max())
    if min(values.shape[:2]) > 1:
        neighbours = (values[1:], values[:-1]), (values[:, 1:], values[:, :-1])
        low, high = sorted(
            [
                min(float(np.maximum(*pair).min()) for pair in neighbours),
                max(float(np.minimum(*pair).max()) for pair in neighbours),
            ]
        )
        far = 3 * (high - low)
        least, most = low if least < low - far else least, high if most > high + far else most
    return kind(frame), least, most


def scale_of(extents: Iterable[Extent]) -> Scale:
    joined: dict[str, tuple[float, float]] = {}
    for name, low, high in extents:
        least, most = joined.get(name, (low, high))
        joined[name] = min(least, low), max(most, high)
    return {name: _window(name, *joined[name]) for name in sorted(joined)}


def to_bytes(frame: Frame, scale: Scale | None) -> UInt8[np.ndarray, "height width channel"]:
    """A frame of a kind that `scale` lacks is scaled as a set of its own. NaN is black."""
    name = kind(frame)
    pixels = _levels(_colours(frame), *(scale[name] if scale and name in scale else _window(*extent(frame))))
    if frame.shape[2] % 2:
        return pixels
    alpha = frame[..., -1:]
    return np.concatenate([pixels, _levels(alpha, *_window(name, 0, float(alpha.max())))], -1)


def suits(scale: Scale, name: str, low: float, high: float) -> bool:
    """Whether a frame of this extent is neither much clipped nor nearly black."""
    if name not in scale:
        return True
    black, white = scale[name]
    start, end = ((value - black) / (white - black) for value in (low, high))
    return start > -0.25 and 1 / 15 < end < 1.25


def _window(name: str, low: float, high: float) -> list[float]:
    """A customary range where the values fit one, since other frames from the same source will fit it too."""
    whole = not name.startswith("float")
    if low < 0:
        return [low, high if high > low else 0]
    if not whole and (high == 0 or 1 / 16 < high <= 1):
        return [0, 1]
    if high <= 255 and (whole or high > 63):
        return [0, 255]
    if 2 / 3 * high < low < high:  # As temperatures in kelvin: from zero up, they would all be one grey.
        return [low, high]
    return [0, 4 ** ((int(high).bit_length() + 1) // 2) - 1 if whole else high]  # 10, 12, 14, 16 bits.


def _levels(values: Frame, black: float, white: float) -> UInt8[np.ndarray, "height width channel"]:
    with np.errstate(over="ignore"):
        above = values.astype(np.promote_types(values.dtype, np.float32)) - black
        if values.dtype.kind == "f":
            levels = np.rint(np.nan_to_num(above / (white - black)) * 255)
        else:  # For a range of whole bits, this keeps the top eight.
            levels = above * (256 / (white - black + 1))
    return levels.clip(0, 255).astype(np.uint8)


def _colours(frame: Frame) -> Frame:
    return frame[..., : 1 if frame.shape[2] < 3 else 3]
