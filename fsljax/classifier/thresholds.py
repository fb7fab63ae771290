"""Reads the threshold at which a classifier answers `unknown`, and sets an automatic one."""

import math
import re

import numpy as np
from jaxtyping import Float

from fsljax.core import settings
from fsljax.core.errors import UserError

Threshold = float | str | None  # A probability, "auto", a rate such as "auto:10%", or None for off.

DEFAULT_RATE = 0.05  # The false reject rate that a plain `auto` aims at.


def parse_threshold(value: Threshold) -> Threshold:
    """Checks a threshold as the user typed it, and returns it in its standard form."""
    text = str(value).strip().lower()
    if text in ("none", "off"):
        return None
    if text == "auto":
        return "auto"
    if rate := re.fullmatch(r"auto *: *(\d*\.?\d+) *(%?)", text):
        percent = float(rate[1]) * (1 if rate[2] else 100)
        if 0 < percent < 100:
            return f"auto:{percent:.6g}%"
    try:
        return float(settings.convert("threshold", text, settings.Share))
    except UserError:
        raise UserError(
            f"The threshold must be a number from 0 to 1, off, auto or a rate like auto:10%, not {value!r}."
        ) from None


def false_reject_rate(threshold: str) -> float:
    """Returns the share of genuine photos that the threshold `auto` or `auto:10%` may reject."""
    if threshold == "auto":
        return DEFAULT_RATE
    return float(threshold.removeprefix("auto:").removesuffix("%")) / 100


def photos_needed(rate: float) -> int:
    """Returns the number of held-out photos that a threshold with this false reject rate needs."""
    return math.ceil(round(1 / rate, 6)) - 1


def check_enough_photos(count: int, rate: float, way: int) -> None:
    """Raises UserError unless `count` held-out photos can set a threshold with this false reject rate."""
    if count < photos_needed(rate):
        other = "add another class" if way == 1 else "give a number between 0 and 1"
        enough = math.ceil(100 / (count + 1))
        higher = f", allow more wrong refusals, as with auto:{enough}%," if count else ""
        raise UserError(
            f"An automatic threshold at {100 * rate:g}% needs {photos_needed(rate)} different photos in "
            f"classes of two or more, and there are {count}. Copies of a photo and frames of a clip count as "
            f"one. Add photos{higher} or {other}."
        )


def conformal_quantile(held_out: Float[np.ndarray, " photo"], rate: float) -> float:
    """Returns a value below which at most `rate` of new values fall on average, if they are drawn alike."""
    rank = np.clip(int(round(rate * (len(held_out) + 1), 6)), 1, len(held_out))
    return float(np.sort(held_out)[rank - 1])
