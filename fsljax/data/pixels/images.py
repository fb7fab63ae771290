"""Decodes stored images to upright RGB pixels."""

import contextlib
import functools
import io
import warnings
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Num
from PIL import ExifTags, Image, UnidentifiedImageError

from fsljax.core.errors import UserError
from fsljax.data.pixels import frames
from fsljax.data.pixels.alpha import on_ground
from fsljax.data.pixels.scale import Frame, Scale, to_bytes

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
_UPRIGHT = {  # The transposition that undoes each EXIF orientation. Orientations 5 to 8 swap the axes.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    pass


def read(record: Record, name: str) -> bytes | np.ndarray:
    """Returns a record's content: the file's bytes if the record is a path, and otherwise the record."""
    if not isinstance(record, str):
        return record
    try:
        # For a small local file, building an epath.Path costs more than the read.
        with epath.Path(record).open("rb") if "://" in record else open(record, "rb") as file:
            return file.read()
    except OSError as error:
        raise _unreadable(name, error.strerror or error) from error


class DecodedImage(NamedTuple):
    """A decoded, upright image that has not yet been scaled to 8 bits."""

    pixels: Image.Image | Frame  # An RGB image, or an array of raw values if the file is not 8-bit.
    size: tuple[int, int]  # The full width and height, even if the pixels were decoded at a reduced size.
    partial: bool = False  # The file has further pages, frames or bands.


def decode(record: Record, name: str, reduce: int = 1, scale: Scale | None = None) -> Image.Image:
    """Reads and decodes a record to an upright 8-bit RGB image. `name` is used in error messages.

    A JPEG may come back up to `reduce` times smaller, which is much quicker to decode.
    """
    return shown(load(read(record, name), name, reduce).pixels, scale)


def load(content: bytes | np.ndarray, name: str, reduce: int = 1) -> DecodedImage:
    """Decodes a file's bytes or an array, without scaling to 8 bits. Any failure is an `UnreadableImage`."""
    try:
        return _from_array(content) if isinstance(content, np.ndarray) else _from_file(content, reduce)
    except Image.DecompressionBombError as error:
        reason = f"it has more than {MAX_PIXELS // 10**6} million pixels; save a smaller copy"
        raise _unreadable(name, reason) from error
    except UnidentifiedImageError as error:
        reason = "it is damaged, or not in a supported format" if len(content) else "the file is empty"
        raise _unreadable(name, reason) from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise _unreadable(name, error) from error


def shown(pixels: Image.Image | Frame, scale: Scale | None) -> Image.Image:
    """Returns `DecodedImage.pixels` as an 8-bit RGB image, applying `scale` to raw values."""
    return pixels if isinstance(pixels, Image.Image) else _picture(to_bytes(pixels, scale))


def is_blank(image: Image.Image) -> bool:
    """Returns whether an image has nearly the same colour everywhere.

    This is fast for a photo, because Pillow stops counting colours within the first few pixels.
    """
    found: Any = image.getcolors((_BLANK_RANGE + 1) ** 3)
    channels = zip(*(colour for _, colour in found or ()), strict=True)
    return found is not None and all(max(levels) - min(levels) <= _BLANK_RANGE for levels in channels)


def _from_array(pixels: np.ndarray, orientation: int = 1, partial: bool = False) -> DecodedImage:
    if orientation in _UPRIGHT:
        pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
        row_step = -1 if orientation in (3, 4, 7, 8) else 1
        column_step = -1 if orientation in (2, 3, 6, 7) else 1
        pixels = pixels[::row_step, ::column_step]
    size = pixels.shape[1], pixels.shape[0]
    return DecodedImage(
        _picture(pixels) if pixels.dtype == np.uint8 else np.atleast_3d(pixels), size, partial
    )


def _from_file(content: bytes, reduce: int) -> DecodedImage:
    try:
        image = _open(content)
        return _from_frame(image, content) if frames.is_deep(image) else _from_picture(image, reduce)
    except UnidentifiedImageError:
        if content[:4] not in frames.TIFF_MARKS:
            raise
        return _from_array(*frames.read_tiff(content, MAX_PIXELS))
    except ValueError:  # Pillow refuses a PNG whose colour profile or text unpacks to over 1 MB.
        if not content.startswith(_PNG_SIGNATURE):
            raise
        stripped = _without_metadata(content)
        if stripped == content:
            raise
        return _from_file(stripped, reduce)


def _from_frame(image: Image.Image, content: bytes) -> DecodedImage:
    """Loads an image that is not 8-bit."""
    if image.format == "TIFF":
        # If tifffile fails, Pillow is tried next, because it has more codecs.
        with contextlib.suppress(ValueError, ImportError, NotImplementedError):
            return _from_array(*frames.read_tiff(content, MAX_PIXELS))
    frame = frames.read_with_pillow(image, content)
    return _from_array(frame, _orientation(image), _has_more_frames(image))


def _from_picture(image: Image.Image, reduce: int) -> DecodedImage:
    """Loads an ordinary 8-bit image."""
    width, height = image.size
    if reduce > 1:
        image.draft("RGB", (max(width // reduce, 1), max(height // reduce, 1)))
    image.load()  # Loading turns a TIFF upright, so the orientation must be read afterwards.
    orientation, rgb = _orientation(image), _to_rgb(image)
    if orientation in _UPRIGHT:
        rgb = rgb.transpose(_UPRIGHT[orientation])
    return DecodedImage(
        rgb, (height, width) if 4 < orientation <= 8 else (width, height), _has_more_frames(image)
    )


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


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata leaves the pixels usable, and viewers show them unrotated.
        return 1


def _picture(pixels: np.ndarray) -> Image.Image:
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return on_ground(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _unreadable(name: str, reason: object) -> UnreadableImage:
    return UnreadableImage(f"Cannot read the image {name}: {str(reason).strip().rstrip('.')}.")
