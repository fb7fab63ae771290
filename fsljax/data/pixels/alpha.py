"""Composites images with transparency onto a white or black background."""

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image

_PALE = 216  # A pixel whose channels are all at least this bright hardly shows on white.
_PALE_SHARE = 0.75  # The background is black if more than this share of the visible pixels is pale.


def to_rgb(image: Image.Image) -> Image.Image:
    """Converts an 8-bit image of any mode to RGB, with a background behind any transparency."""
    if image.has_transparency_data:
        return _on_background(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_background(image: Image.Image) -> Image.Image:
    """Composites an RGBA image onto white, or onto black if it was drawn for a dark background.

    Simply dropping the alpha channel would expose the arbitrary colours stored under transparent pixels.
    """
    background = Image.new("RGB", image.size, "black" if _lost_on_white(image) else "white")
    background.paste(image, mask=image)
    return background


def _lost_on_white(image: Image.Image) -> bool:
    """Returns whether most visible pixels are pale, both overall and where they border transparent ones.

    The border is tested because a white shape with a dark outline does show on white.
    """
    thumbnail = np.asarray(image.resize((24, 24), Image.Resampling.NEAREST)).reshape(-1, 4)
    if np.count_nonzero(thumbnail[:, 3] * ~_pale(thumbnail)) > max(np.count_nonzero(thumbnail[:, 3]) / 2, 8):
        return False  # The thumbnail settles most images without a pass over every pixel.
    if not any(image.getchannel("A").histogram()[:128]):
        return False
    pixels = np.asarray(image)
    alpha, pale = pixels[..., 3], _pale(pixels)
    clear = np.pad(alpha < 128, 1)
    edge = clear[1:-1, 1:-1] | clear[2:, 1:-1] | clear[:-2, 1:-1] | clear[1:-1, 2:] | clear[1:-1, :-2]
    return all((weights * pale).sum() > _PALE_SHARE * weights.sum() for weights in (alpha, alpha * edge))


def _pale(pixels: UInt8[np.ndarray, "*batch 4"]) -> Bool[np.ndarray, "*batch"]:
    return (pixels[..., 0] >= _PALE) & (pixels[..., 1] >= _PALE) & (pixels[..., 2] >= _PALE)
