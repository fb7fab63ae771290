"""Decodes stored images to upright RGB pixels."""

import contextlib
import functools
import io
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Num
from PIL import Image, UnidentifiedImageError

from fsljax.core import storage
from fsljax.core.errors import StorageError
from fsljax.data.pixels import animations, failures, high_bit_depth
from fsljax.data.pixels.alpha import to_rgb
from fsljax.data.pixels.failures import UnreadableImage
from fsljax.data.pixels.orientation import orientation_of, swaps_axes, upright
from fsljax.data.pixels.scale import RawImage, Scale, to_bytes

# A record is an image as its source stores it: the path of a file, a file's bytes, or an array of pixels.
Record = str | bytes | Num[np.ndarray, "height width *channel"]

MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 million.
# The suffix decides which files are images, and the content which decoder reads them.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"zTXt", b"iTXt")  # The chunks that hold a colour profile or compressed text.
_BLANK_RANGE = 2  # In a blank image, the values of each channel differ by at most this much.


def read(record: Record, name: str) -> bytes | np.ndarray:
    """Returns a record's content: the file's bytes if the record is a path, and otherwise the record.

    A fault of this one file raises `UnreadableImage`, and a failing disk or connection `StorageError`.
    """
    if not isinstance(record, str):
        return record
    try:
        if storage.in_bucket(record):
            return storage.read_bytes(record)
        # For a small local file, `read_bytes` would cost more than the read.
        with open(record, "rb") as file:
            return file.read()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise failures.unreadable(name, "there is no such file") from error
        raise
    except (OSError, MemoryError) as error:
        raise failures.of_reading(error, name) from error


class DecodedImage(NamedTuple):
    """A decoded, upright image that has not yet been scaled to 8 bits."""

    pixels: Image.Image | RawImage  # An RGB image, or an array of raw values if the file is not 8-bit.
    size: tuple[int, int]  # The full width and height, even if the pixels were decoded at a reduced size.
    partial: bool = False  # The file has further pages, frames or bands.


def decode(record: Record, name: str, reduce: int = 1, scale: Scale | None = None) -> Image.Image:
    """Reads and decodes a record to an upright 8-bit RGB image. `name` is used in error messages.

    A JPEG may come back up to `reduce` times smaller, which is much quicker to decode.
    """
    return shown(load(read(record, name), name, reduce).pixels, scale)


def load(content: bytes | np.ndarray, name: str, reduce: int = 1, min_side: int = 1) -> DecodedImage:
    """Decodes a file's bytes or an array, without scaling to 8 bits.

    A JPEG may come back up to `reduce` times smaller, but is not reduced to a side below `min_side`.
    Bad content raises `UnreadableImage`, and a lack of memory raises `OutOfMemory`.
    """
    if isinstance(content, bytes) and not content:
        raise failures.unreadable(name, "the file is empty")
    # A failure is tried once more, because another thread may have held the memory for just that moment.
    with contextlib.suppress(UnreadableImage):
        return _load(content, name, reduce, min_side)
    return _load(content, name, reduce, min_side)


def from_pil(image: Image.Image, name: str) -> np.ndarray:
    """Returns the upright pixels of a caller's PIL image. An animation gives its current frame."""
    if not image.width * image.height:
        raise failures.unreadable(name, "it has no pixels")
    try:
        image.load()  # Pillow reads a file only now.
        is_raw = image.mode.startswith(("I", "F"))  # Integer and float modes are scaled later, on decoding.
        return np.asarray(upright(image if is_raw else to_rgb(image), orientation_of(image)))
    except Exception as error:  # Pillow's decoders raise many types.
        if isinstance(error, OSError) and error.errno:
            raise failures.of_reading(error, name) from error
        raise failures.of_decoding(error, name, image.width * image.height) from error


def shown(pixels: Image.Image | RawImage, scale: Scale | None) -> Image.Image:
    """Returns `DecodedImage.pixels` as an 8-bit RGB image, applying `scale` to raw values."""
    return pixels if isinstance(pixels, Image.Image) else _picture(to_bytes(pixels, scale))


def is_blank(image: Image.Image) -> bool:
    """Returns whether an image has nearly the same colour everywhere.

    This is fast for a photo, because Pillow stops counting colours within the first few pixels.
    """
    found: Any = image.getcolors((_BLANK_RANGE + 1) ** 3)
    channels = zip(*(colour for _, colour in found or ()), strict=True)
    return found is not None and all(max(levels) - min(levels) <= _BLANK_RANGE for levels in channels)


def _load(content: bytes | np.ndarray, name: str, reduce: int, min_side: int) -> DecodedImage:
    try:
        return (
            _from_array(content) if isinstance(content, np.ndarray) else _from_file(content, reduce, min_side)
        )
    except Image.DecompressionBombError as error:
        reason = f"it has more than {MAX_PIXELS // 10**6} million pixels; save a smaller copy"
        raise failures.unreadable(name, reason) from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise failures.of_decoding(error, name, _pixel_count(content)) from error


def _pixel_count(content: bytes | np.ndarray) -> int:
    """Returns the number of pixels that a file's header declares, or 0 if that cannot be read."""
    if isinstance(content, np.ndarray):
        return 0
    try:
        return math.prod(_open(content).size)
    except Exception:
        count = failures.webp_pixel_count(content)
        return count if count <= MAX_PIXELS else 0


def _from_array(pixels: np.ndarray, orientation: int = 1, partial: bool = False) -> DecodedImage:
    pixels = upright(pixels, orientation)
    size = pixels.shape[1], pixels.shape[0]
    return DecodedImage(
        _picture(pixels) if pixels.dtype == np.uint8 else np.atleast_3d(pixels), size, partial
    )


def _from_file(content: bytes, reduce: int, min_side: int) -> DecodedImage:
    try:
        image = _open(content)
        if high_bit_depth.is_deep(image):
            return _from_raw(image, content)
        return _from_picture(image, content, min(reduce, min(image.size) // min_side))
    except UnidentifiedImageError:
        if content[:4] not in high_bit_depth.TIFF_MARKS:
            raise
        return _from_array(*high_bit_depth.read_tiff(content, MAX_PIXELS))
    except ValueError:  # Pillow refuses a PNG whose colour profile or text unpacks to over 1 MB.
        if not content.startswith(_PNG_SIGNATURE):
            raise
        stripped = _without_metadata(content)
        if stripped == content:
            raise
        return _from_file(stripped, reduce, min_side)


def _from_raw(image: Image.Image, content: bytes) -> DecodedImage:
    """Loads an image that is not 8-bit."""
    if image.format == "TIFF":
        # If tifffile fails, Pillow is tried next, because it has more codecs.
        with contextlib.suppress(ValueError, ImportError, NotImplementedError):
            return _from_array(*high_bit_depth.read_tiff(content, MAX_PIXELS))
    raw = high_bit_depth.read_with_pillow(image, content)
    return _from_array(raw, orientation_of(image), _has_more_frames(image))


def _from_picture(image: Image.Image, content: bytes, reduce: int) -> DecodedImage:
    """Loads an ordinary 8-bit image, or the typical frame of an animation."""
    width, height = image.size
    partial = _has_more_frames(image)
    if partial:
        # The file is opened anew each time, because a damaged later frame leaves Pillow unable to seek back.
        image = _open(content)
        if image.format in animations.FORMATS:
            image.seek(animations.typical_frame(_open(content)))
    if reduce > 1:
        image.draft("RGB", (max(width // reduce, 1), max(height // reduce, 1)))
    image.load()
    orientation = orientation_of(image)
    size = (height, width) if swaps_axes(orientation) else (width, height)
    return DecodedImage(upright(to_rgb(image), orientation), size, partial)


def _has_more_frames(image: Image.Image) -> bool:
    """Returns whether a file has frames after its first.

    JPEGs do not count, because a camera's extra frames are only previews or depth maps.
    """
    try:
        return image.format not in ("JPEG", "MPO") and getattr(image, "is_animated", False)
    except Exception:  # The first frame is intact, and a later one is damaged.
        return True


def _without_metadata(png: bytes) -> bytes:
    """Returns a PNG without its colour profile and compressed text."""
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(png):
        # A chunk has 4 bytes of length, 4 of type, its data, and 4 bytes of checksum.
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_METADATA:
            kept.append(png[start:end])
        start = end
    return b"".join(kept)


def _open(content: bytes) -> Image.Image:
    """Opens an image and checks its size, reading only the header."""
    _raise_pillow_limit()
    formats = _heic_formats() if content[4:12] in _HEIC_SIGNATURES else _FORMATS
    image = Image.open(io.BytesIO(content), formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@functools.cache
def _raise_pillow_limit() -> None:
    """Lifts Pillow's pixel limit, which exists only as a global and would refuse a 200-megapixel photo."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", f".*exceeds limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)


@functools.cache
def _heic_formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError as error:
        raise ImportError("HEIC needs the heic extra: pip install 'fsljax[heic]'") from error
    pillow_heif.register_heif_opener()
    return ("HEIF", "AVIF")  # The two formats use the same container.


def _picture(pixels: np.ndarray) -> Image.Image:
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
