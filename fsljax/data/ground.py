"""What shows through a picture's transparent parts."""

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image

_PALE = 216  # Ink with every channel at least this hardly shows on white.
_MOST = 0.75


def on_ground(image: Image.Image) -> Image.Image:
    """RGBA laid on white or, if it was drawn for a dark page, on black.

    The colour stored under a transparent pixel is arbitrary, and nobody has seen it.
    """
    ground = Image.new("RGB", image.size, "black" if _lost_on_white(image) else "white")
    ground.paste(image, mask=image)
    return ground


def _lost_on_white(image: Image.Image) -> bool:
    """Whether most ink is pale, also where it meets the ground. A white shape in a dark outline shows."""
    glance = np.asarray(image.resize((24, 24), Image.Resampling.NEAREST)).reshape(-1, 4)
    if np.count_nonzero(glance[:, 3] * ~_pale(glance)) > max(np.count_nonzero(glance[:, 3]) / 2, 8):
        return False  # Which spares most pictures a look at every pixel.
    if not any(image.getchannel("A").histogram()[:128]):
        return False
    pixels = np.asarray(image)
    alpha, pale = pixels[..., 3], _pale(pixels)
    clear = np.pad(alpha < 128, 1)
    edge = clear[1:-1, 1:-1] | clear[2:, 1:-1] | clear[:-2, 1:-1] | clear[1:-1, 2:] | clear[1:-1, :-2]
    return all((ink * pale).sum() > _MOST * ink.sum() for ink in (alpha, alpha * edge))


def _pale(pixels: UInt8[np.ndarray, "*batch 4"]) -> Bool[np.ndarray, "*batch"]:
    return (pixels[..., 0] >= _PALE) & (pixels[..., 1] >= _PALE) & (pixels[..., 2] >= _PALE)
