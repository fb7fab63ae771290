"""Makes the pictures that the labelling page and the report show of a photo."""

import io

from PIL import Image

from fsljax.data.pixels.images import Record, load, read, shown
from fsljax.data.pixels.scale import Scale

GALLERY_SIDE = 384  # The longer side of a picture in a gallery, in pixels.
_MOST_REDUCTION = 8  # A JPEG can be decoded up to this many times smaller.


def preview(record: Record, name: str, side: int, scale: Scale) -> Image.Image:
    """Decodes a photo as the classifier sees it, and shrinks it until neither side exceeds `side`."""
    content = read(record, name)
    decoded = load(content, name, _MOST_REDUCTION)
    picture = shown(decoded.pixels, scale)
    if max(picture.size) < min(side, max(decoded.size)):
        picture = shown(load(content, name, max(max(decoded.size) // side, 1)).pixels, scale)
    picture.thumbnail((side, side))
    return picture


def jpeg(picture: Image.Image) -> bytes:
    """Returns a picture as a JPEG file, without any of the original's metadata."""
    buffer = io.BytesIO()
    picture.convert("RGB").save(buffer, "JPEG", quality=80, comment=b"")
    return buffer.getvalue()
