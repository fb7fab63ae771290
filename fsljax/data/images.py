"""From a stored image to upright RGB pixels."""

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
from fsljax.data import frames
from fsljax.data.ground import on_ground
from fsljax.data.scale import Frame, Scale, to_bytes

# An image as a source holds it: the path of a file, a file's bytes, or pixels.
Record = str | bytes | Num[np.ndarray, "height width *channel"]

MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 million.
# The suffix decides which files are images, and the content which decoder reads them.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIC_MARKS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_PNG_MARK = b"\x89PNG\r\n\x1a\n"
_PNG_NOTES = (b"iCCP", b"zTXt", b"iTXt")
_BLANK = 2  # The most that a blank picture's levels differ by.
_UPRIGHT = {  # What undoes each EXIF orientation. From 5 up, width and height change places.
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
    """The stored content, with no file left to open."""
    if not isinstance(record, str):
        return record
    try:
        # For a small local file, building an epath.Path costs more than the read.
        with epath.Path(record).open("rb") if "://" in record else open(record, "rb") as file:
            return file.read()
    except OSError as error:
        raise _unreadable(name, error.strerror or error) from error


class Loaded(NamedTuple):
    """An upright image, before any scale is applied."""

    pixels: Image.Image | Frame  # In RGB, unless it needs a scale.
    size: tuple[int, int]  # The width and height that it would have if not reduced.
    partial: bool = False  # The file has further pages, frames or bands.


def decode(record: Record, name: str, reduce: int = 1, scale: Scale | None = None) -> Image.Image:
    """A JPEG may come back up to `reduce` times smaller, which is much quicker to decode."""
    return shown(load(read(record, name), name, reduce).pixels, scale)


def load(content: bytes | np.ndarray, name: str, reduce: int = 1) -> Loaded:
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
    return pixels if isinstance(pixels, Image.Image) else _picture(to_bytes(pixels, scale))


def is_blank(image: Image.Image) -> bool:
    """Whether it is one colour all over. For a photo, counting stops within the first few pixels."""
    found: Any = image.getcolors((_BLANK + 1) ** 3)
    channels = zip(*(colour for _, colour in found or ()), strict=True)
    return found is not None and all(max(levels) - min(levels) <= _BLANK for levels in channels)


def _from_array(pixels: np.ndarray, orientation: int = 1, partial: bool = False) -> Loaded:
    if orientation in _UPRIGHT:
        pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
        pixels = pixels[
            :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
        ]
    size = pixels.shape[1], pixels.shape[0]
    return Loaded(_picture(pixels) if pixels.dtype == np.uint8 else np.atleast_3d(pixels), size, partial)


def _from_file(content: bytes, reduce: int) -> Loaded:
    try:
        image = _open(content)
        return _from_frame(image, content) if frames.is_deep(image) else _from_picture(image, reduce)
    except UnidentifiedImageError:
        if content[:4] not in frames.TIFF_MARKS:
            raise
        return _from_array(*frames.read_tiff(content, MAX_PIXELS))
    except ValueError:  # Pillow refuses a PNG whose colour profile or text unpacks to over 1 MB.
        if not content.startswith(_PNG_MARK) or (bare := _without_notes(content)) == content:
            raise
        return _from_file(bare, reduce)


def _from_frame(image: Image.Image, content: bytes) -> Loaded:
    if image.format == "TIFF":
        with contextlib.suppress(ValueError, ImportError, NotImplementedError):  # Pillow has more codecs.
            return _from_array(*frames.read_tiff(content, MAX_PIXELS))
    frame = frames.read_with_pillow(image, content)
    return _from_array(frame, _orientation(image), _has_more_frames(image))


def _from_picture(image: Image.Image, reduce: int) -> Loaded:
    width, height = image.size
    if reduce > 1:
        image.draft("RGB", (max(width // reduce, 1), max(height // reduce, 1)))
    image.load()  # Turns a TIFF upright, so its orientation must be asked for afterwards.
    orientation, rgb = _orientation(image), _to_rgb(image)
    if orientation in _UPRIGHT:
        rgb = rgb.transpose(_UPRIGHT[orientation])
    return Loaded(rgb, (height, width) if 4 < orientation <= 8 else (width, height), _has_more_frames(image))


def _has_more_frames(image: Image.Image) -> bool:
    """A camera's JPEG may carry a preview or a depth map, which nobody would miss."""
    try:
        return image.format not in ("JPEG", "MPO") and getattr(image, "is_animated", False)
    except Exception:  # The first frame is sound, and what follows it is not.
        return True


def _without_notes(png: bytes) -> bytes:
    """A chunk is its length, its type, its data and a checksum."""
    kept, start = [_PNG_MARK], len(_PNG_MARK)
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_NOTES:
            kept.append(png[start:end])
        start = end
    return b"".join(kept)


def _open(content: bytes) -> Image.Image:
    """Reads the header only."""
    _raise_pillow_limit()
    formats = _heic_formats() if content[4:12] in _HEIC_MARKS else _FORMATS
    image = Image.open(io.BytesIO(content), formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@functools.cache
def _raise_pillow_limit() -> None:
    """Pillow's own limit, which exists only as a global, would refuse a 200-megapixel photo."""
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
    return ("HEIF", "AVIF")  # The two share a container.


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and "exif" not in image.info:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata leaves the pixels usable, and viewers show them unturned.
        return 1


def _picture(pixels: np.ndarray) -> Image.Image:
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return on_ground(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _unreadable(name: str, reason: object) -> UnreadableImage:
    return UnreadableImage(f"Cannot read the image {name}: {str(reason).strip().rstrip('.')}.")
