"""From a stored image to upright RGB pixels."""

import functools
import io
import warnings

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import ExifTags, Image, UnidentifiedImageError

from fsljax.core.errors import UserError

# An image as a source holds it: the path of a file, a file's bytes, or pixels.
Record = str | bytes | UInt8[np.ndarray, "height width *channel"]

MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 million.
# The suffix decides which files are images, and the content which decoder reads them.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIC_MARKS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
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


def decode(record: Record, name: str, reduce: int = 1) -> Image.Image:
    """A JPEG may come back up to `reduce` times smaller, which is much quicker to decode."""
    return _decode(read(record, name), name, reduce)[0]


def measure(content: bytes | np.ndarray, name: str) -> tuple[int, int]:
    """The upright width and height. Raises for whatever `decode` would raise."""
    return _decode(content, name, reduce=8)[1]


def _decode(content: bytes | np.ndarray, name: str, reduce: int) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and the size that it would have if not reduced."""
    try:
        if isinstance(content, np.ndarray):
            image = Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
            return _to_rgb(image), image.size
        image = _open(content)
        width, height = image.size
        if reduce > 1:
            image.draft("RGB", (max(width // reduce, 1), max(height // reduce, 1)))
        image.load()  # Turns a TIFF upright, so its orientation must be asked for afterwards.
        orientation = _orientation(image)
        image = _to_rgb(image)
    except Image.DecompressionBombError as error:
        reason = f"it has more than {MAX_PIXELS // 10**6} million pixels; save a smaller copy"
        raise _unreadable(name, reason) from error
    except UnidentifiedImageError as error:
        reason = "it is damaged, or not in a supported format" if len(content) else "the file is empty"
        raise _unreadable(name, reason) from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise _unreadable(name, error) from error
    if orientation in _UPRIGHT:
        return image.transpose(_UPRIGHT[orientation]), (height, width) if orientation > 4 else (width, height)
    return image, (width, height)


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


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data and not image.mode.startswith("I"):
        # The colour stored under a transparent pixel is arbitrary, and nobody has seen it.
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if image.mode == "RGB":
        return image
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not between 0 and {top}; save it with 8 or 16 bits")
        image = Image.fromarray((np.rint(values * 255) if top == 1 else values >> 8).astype(np.uint8))
    return image.convert("RGB")


def _unreadable(name: str, reason: object) -> UnreadableImage:
    return UnreadableImage(f"Cannot read the image {name}: {str(reason).strip().rstrip('.')}.")
