"""From a stored image to upright RGB pixels."""

import io

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import Image, ImageOps

from fsljax.errors import UserError

# An image as a source holds it: the path of a file, a file's bytes, or pixels.
Record = str | bytes | UInt8[np.ndarray, "height width *channel"]


class UnreadableImage(UserError):
    pass


def read(record: Record, name: str) -> bytes | np.ndarray:
    """The stored content, with no file left to open."""
    try:
        return epath.Path(record).read_bytes() if isinstance(record, str) else record
    except OSError as error:
        raise UnreadableImage(f"Cannot read the image {name}: {error}.") from error


def decode(record: Record, name: str, reduce: int = 1) -> Image.Image:
    """A JPEG may come back up to `reduce` times smaller, which is much quicker to decode."""
    content = read(record, name)
    if isinstance(content, np.ndarray):
        return Image.fromarray(content).convert("RGB")
    try:
        image = Image.open(io.BytesIO(content))
        if reduce > 1:
            image.draft("RGB", (max(image.width // reduce, 1), max(image.height // reduce, 1)))
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many types.
        raise UnreadableImage(f"Cannot read the image {name}: {error}.") from error


def measure(content: bytes | np.ndarray, name: str) -> tuple[int, int]:
    """The upright width and height. Raises for whatever `decode` would raise."""
    return decode(content, name).size
