import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from fsljax.data.pixels import images
from fsljax.data.pixels.images import UnreadableImage, decode, load

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = PIXELS[..., 0]
BLOCKS = PIXELS[:2, :3].repeat(32, axis=0).repeat(32, axis=1)  # Survives lossy formats.
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def encode(image, format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def pixels(record):
    return np.asarray(decode(record, "photo")).astype(int)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_photos_come_out_upright(format, orientation):
    stored = np.ascontiguousarray(STORED[orientation](BLOCKS))
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
    content = encode(stored, format, exif=oriented(orientation), **options)
    assert np.abs(pixels(content) - BLOCKS).max() <= 3
    assert load(content, "photo", reduce=8).size == (96, 64)


@pytest.mark.parametrize(
    ("stored", "format", "expected"),
    [
        (PIXELS, "BMP", PIXELS),
        (PIXELS, "PPM", PIXELS),
        (GREY, "PNG", GREY),
        (GREY > 127, "PNG", 255 * (GREY > 127)),
        (GREY.astype(np.uint16) * 257, "PNG", GREY),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF", GREY),
        (GREY.astype(np.uint16) * 257, "PPM", GREY),
        (GREY.astype(np.float32) / 255, "TIFF", GREY),
        (Image.fromarray(BLOCKS).quantize(), "GIF", BLOCKS),
        (Image.fromarray(PIXELS).convert("RGBA"), "PNG", PIXELS),
        (Image.fromarray(GREY).convert("LA"), "PNG", GREY),
        (Image.fromarray(PIXELS).convert("CMYK"), "TIFF", PIXELS),
    ],
)
def test_every_mode_gives_the_same_rgb(stored, format, expected):
    found = pixels(encode(stored, format))
    np.testing.assert_array_equal(found, np.broadcast_to(np.atleast_3d(expected), found.shape))


def test_cmyk_jpeg_is_not_inverted():
    content = encode(Image.fromarray(BLOCKS).convert("CMYK"), "JPEG", quality=98)
    assert np.abs(pixels(content) - BLOCKS).max() <= 3
    assert decode(content, "photo", reduce=2).mode == "RGB"


def test_transparency_is_white_whatever_lies_under_it():
    alpha = np.where(GREY > 127, 255, 0).astype(np.uint8)
    expected = np.where(alpha[..., None], PIXELS, 255)
    np.testing.assert_array_equal(pixels(encode(np.dstack([PIXELS, alpha]), "PNG")), expected)
    palette = Image.fromarray(BLOCKS).quantize()
    assert (pixels(encode(palette, "PNG", transparency=palette.getpixel((0, 0))))[0, 0] == 255).all()


def test_content_not_suffix_picks_the_decoder(tmp_path):
    (tmp_path / "a.JPEG").write_bytes(encode(PIXELS, "PNG"))
    np.testing.assert_array_equal(pixels(str(tmp_path / "a.JPEG")), PIXELS)


def test_damaged_exif_leaves_the_pixels_usable():
    content = encode(BLOCKS, "JPEG", quality=98, subsampling=0, exif=b"Exif\0\0not a TIFF header")
    assert np.abs(pixels(content) - BLOCKS).max() <= 3


def test_reduce_shrinks_a_jpeg_by_no_more_than_asked():
    content = encode(BLOCKS, "JPEG")
    assert [decode(content, "photo", reduce).width for reduce in (1, 2, 3, 4)] == [96, 48, 48, 24]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("reduce", [1, 8])
def test_truncated_files_are_errors(format, reduce):
    content = encode(PIXELS, format)
    with pytest.raises(UnreadableImage, match=r"cat/1\.jpg"):
        decode(content[: len(content) * 3 // 4], "cat/1.jpg", reduce)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "damaged"),
        ("no/such/file.jpg", "No such file"),
    ],
)
def test_the_reason_is_named(record, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(record, "photo")


@pytest.mark.parametrize(
    ("side", "reason"), [(14_200, "truncated"), (16_000, "million"), (60_000, "million")]
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_above_phones_and_read_from_the_header(side, reason):
    content = bytearray(encode(GREY, "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImage, match=reason):
        decode(bytes(content[:60]), "photo")


def test_heic_is_read_upright():
    pytest.importorskip("pillow_heif").register_heif_opener()
    stored = np.ascontiguousarray(STORED[6](BLOCKS))
    content = encode(stored, "HEIF", quality=95, chroma=444, exif=oriented(6).tobytes())
    assert np.abs(pixels(content) - BLOCKS).mean() < 3
    assert load(content, "photo", reduce=8).size == (96, 64)


def test_heic_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    images._heic_formats.cache_clear()
    with pytest.raises(UnreadableImage, match=r"fsljax\[heic\]"):
        decode(b"\0\0\0\x18ftypheic" + bytes(32), "photo")


ANIMATED = {
    "GIF": {},
    "PNG": {},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
}
BLACK, TITLE = np.zeros_like(BLOCKS), 255 - BLOCKS


def animation(format, frames, durations, **options):
    first, *rest = map(Image.fromarray, frames)
    options |= ANIMATED[format]
    return encode(first, format, save_all=True, append_images=rest, duration=durations, **options)


@pytest.mark.parametrize("format", ANIMATED)
@pytest.mark.parametrize(
    ("frames", "durations"),
    [
        ([BLACK, BLOCKS, TITLE], [40, 2000, 500]),
        ([BLACK, BLOCKS, BLACK + 255], [3000, 100, 3000]),
        ([BLOCKS // 8, BLOCKS // 4, BLOCKS // 2, BLOCKS, BLOCKS // 2], [100, 100, 100, 900, 100]),
        ([TITLE, BLOCKS, BLOCKS ^ 2, BLOCKS, BLOCKS ^ 2, TITLE], [300, 200, 200, 200, 200, 100]),
        ([TITLE, BLOCKS, BLOCKS ^ 2], [0, 0, 0]),
    ],
    ids=["black first", "mostly blank", "fades", "titles held longer than any frame", "no durations"],
)
def test_an_animation_gives_the_picture_that_it_mostly_shows(format, frames, durations):
    assert np.abs(pixels(animation(format, frames, durations)) - BLOCKS).mean() < 4


def test_the_still_that_an_apng_never_plays_is_not_used():
    content = animation("PNG", [TITLE, BLOCKS, BLOCKS ^ 2], [20, 20], default_image=True)
    assert np.abs(pixels(content) - BLOCKS).max() <= 2


@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_an_animation_that_is_cut_short_gives_a_frame_that_is_whole(format):
    noise = np.random.default_rng(0).integers(0, 256, BLOCKS.shape, np.uint8)
    content = animation(format, [BLACK, BLOCKS, noise], [40, 100, 5000])
    np.testing.assert_array_equal(pixels(content[:-1000]), BLOCKS)


@pytest.mark.parametrize("orientation", STORED)
def test_a_callers_pil_image_is_turned_as_its_file_is(orientation):
    stored = np.ascontiguousarray(STORED[orientation](PIXELS))
    for format in "PNG", "TIFF":
        image = Image.open(io.BytesIO(encode(stored, format, exif=oriented(orientation))))
        np.testing.assert_array_equal(images.from_pil(image, "photo"), PIXELS)
    deep = encode(stored[..., 0].astype(np.uint16) * 257, "PNG", exif=oriented(orientation))
    np.testing.assert_array_equal(pixels(deep)[..., 0], GREY)
