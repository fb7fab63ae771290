"""Reads the raw values of 16-bit, 32-bit, signed and floating-point image files.

Pillow alone would truncate, misread or refuse such files. `scale.py` converts the raw values to 8 bits.
"""

import io
import re
import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fsljax.data.pixels.scale import RawImage

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The magic numbers of TIFF and BigTIFF.
_Tag = ExifTags.Base
_NO_DATA = 42113  # The tag in which GDAL stores the value that marks missing pixels.
_WHITE_IS_ZERO = 0  # A value of the PhotometricInterpretation tag.
_ALPHA = (1, 2)  # The values of the ExtraSamples tag that denote an alpha channel.


class Page(NamedTuple):
    """The first page of a TIFF file, with its EXIF orientation not yet applied."""

    raw: RawImage
    orientation: int
    partial: bool  # The file has further pages or bands.


def is_deep(image: Any) -> bool:
    """Returns whether an image has samples that are signed, floating-point or wider than 8 bits.

    CMYK TIFFs never count. The answer comes from the header, so the image must be open but not yet loaded.
    """
    if image.format == "TIFF":
        tags = image.tag_v2
        plain = max(tags.get(_Tag.BitsPerSample, (1,))) <= 8 and tags.get(_Tag.SampleFormat, (1,))[0] == 1
        return not plain and image.mode != "CMYK"
    if image.format == "PNG":
        return ";16" in image.tile[0].args
    return image.format == "PPM" and (image.mode in ("I", "F") or image.tile[0].args == ("RGB", 65535))


def read_with_pillow(image: Any, content: bytes) -> RawImage:
    """Returns the raw values of an image for which `is_deep` is true. `content` is the file's bytes."""
    if image.format == "PPM" and image.mode == "RGB":
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return values.reshape(image.height, image.width, 3)
    if image.mode in ("RGB", "RGBA"):
        return _read_16_bit_colour(image, content)
    tile = image.tile[0]
    if tile.codec_name == "libtiff":  # libtiff returns native byte order, which Pillow would swap again.
        image.tile = [tile._replace(args=(re.sub(r"B(?=[SF]$)", "N", tile.args[0]), *tile.args[1:]))]
    values = np.asarray(image)[..., None]
    if image.format != "TIFF":
        return values if image.mode == "F" else values.astype(np.uint16)
    if image.mode != "F":  # Pillow has no modes for signed bytes or unsigned 32-bit values.
        signed = image.tag_v2.get(_Tag.SampleFormat, (1,))[0] == 2
        values = values.astype(f"{'i' if signed else 'u'}{values.itemsize}")
    return _apply_tags(values, image.tag_v2.get(_Tag.PhotometricInterpretation), image.tag_v2.get(_NO_DATA))


def read_tiff(content: bytes, max_pixels: int) -> Page:
    """Reads the first page of a TIFF with tifffile. Some compressions, such as LZW, need imagecodecs."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise UnidentifiedImageError
        page = file.pages.first
        if page.imagewidth * page.imagelength > max_pixels or page.size > 4 * max_pixels:
            raise Image.DecompressionBombError
        if page.dtype is None or page.dtype.kind not in "uif" or page.photometric > 2:
            colours = getattr(page.photometric, "name", "unknown")
            raise ValueError(f"{colours} samples of type {page.dtype} are not supported; save grey or RGB")
        planes = page.asarray(squeeze=False)  # [plane, depth, height, width, sample]
        bands = planes[0, 0] if len(planes) == 1 else np.moveaxis(planes[:, 0, :, :, 0], 0, -1)
        alpha = int(bands.shape[2] in (2, 4) and any(extra in _ALPHA for extra in page.extrasamples))
        used = (3 if bands.shape[2] >= 3 else 1) + alpha
        partial = used < bands.shape[2] or planes.shape[1] > 1 or file.pages.is_multipage
        raw = _apply_tags(bands[..., :used], page.photometric, page.tags.valueof(_NO_DATA))
        return Page(raw, int(page.tags.valueof(_Tag.Orientation.value, 1)), partial)


def _read_16_bit_colour(image: Any, content: bytes) -> RawImage:
    """Reads 16-bit colour by decoding the file twice.

    Pillow keeps only the high byte of each sample. When told the opposite byte order, it keeps the low byte.
    """
    again: Any = Image.open(io.BytesIO(content), formats=[image.format])
    args = again.tile[0].args
    layout, order = (args if isinstance(args, str) else args[0]).split(";16")
    if layout == "LA":  # Grey and alpha take four bytes, which can be read unchanged as 8-bit RGBA.
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return np.asarray(image).view(">u2")
    if image.format == "TIFF" and image.tag_v2.get(_Tag.PlanarConfiguration) == 2:
        raise ValueError("16-bit colour in separate planes needs the package imagecodecs")
    little_endian = order == "L" or (order == "N" and sys.byteorder == "little")
    other = f"{layout};16{'B' if little_endian else 'L'}"
    again.tile = [t._replace(args=other if isinstance(args, str) else (other, *args[1:])) for t in again.tile]
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)


def _apply_tags(raw: RawImage, photometric: int | None, no_data: str | None) -> RawImage:
    """Applies a TIFF's no-data and white-is-zero tags.

    The no-data value, such as -9999 in a map, is replaced by the smallest real value, so that it does not set
    the scale. A white-is-zero image is inverted, so that greater values are brighter.
    """
    if no_data and (missing := raw == float(no_data)).any():
        raw = np.where(missing, 0 if missing.all() else np.nanmin(raw[~missing]), raw)
    if photometric != _WHITE_IS_ZERO or raw.shape[2] > 1:
        return raw
    return 1 - raw if raw.dtype.kind == "f" else ~raw
