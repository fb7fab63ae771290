"""Frames that are not 8-bit, transparent grounds, further pages and blank images."""

import dataclasses
import io
import json
import pickle
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, PngImagePlugin

from fsljax.config import DataConfig
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import ImageSet
from fsljax.data.pixels.images import UnreadableImage, decode
from fsljax.data.pixels.scale import FULL_RANGE
from fsljax.data.sources import open_dataset
from fsljax.data.sources.packed import pack
from fsljax.data.survey import fingerprint, read_all, survey

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
COLOUR[0, :2], COLOUR[-1, :2] = 0, 255
GREY = COLOUR[..., 0]


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def tiff(values, **options):
    options = {"photometric": "rgb" if values.ndim == 3 else "minisblack"} | options
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def png16(values):
    """Pillow cannot write 16-bit colour. Each row has the filter that subtracts the row above."""
    height, width, channels = np.atleast_3d(values).shape
    rows = values.astype(">u2").view(np.uint8).reshape(height, -1)
    data = np.insert(np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1])), 0, 2, axis=1).tobytes()
    header = struct.pack(">IIBBxxx", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def lzw(values, dtype="<u2"):
    """Each byte as a code of its own, and a fresh table before the codes would grow."""
    data = values.astype(dtype).tobytes()
    codes = [code for start in range(0, len(data), 200) for code in (256, *data[start : start + 200])]
    strip = np.packbits([int(bit) for code in (*codes, 257) for bit in f"{code:09b}"]).tobytes()
    shape = {"shape": values.shape, "dtype": dtype, "byteorder": dtype[0], "rowsperstrip": len(values)}
    shape["photometric"] = "rgb" if values.ndim == 3 else "minisblack"
    tifffile.imwrite(buffer := io.BytesIO(), iter([strip]), compression="zlib", **shape)
    buffer.seek(0)
    with tifffile.TiffFile(buffer, mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(5)
    return buffer.getvalue()


def ppm16(values):
    header = f"P{5 + (values.ndim == 3)} {values.shape[1]} {values.shape[0]} 65535\n"
    return header.encode() + values.astype(">u2").tobytes()


def deep(pixels, bits=12):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def set_of(*records):
    return ImageSet.build([f"frame{n}" for n in range(len(records))], ["a"] * len(records), records)


def assert_shows(images, *expected, atol=0):
    for index, pixels in enumerate(expected):
        found = np.asarray(images.open(index)).astype(int)
        np.testing.assert_allclose(found, np.broadcast_to(np.atleast_3d(pixels), found.shape), atol=atol)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("pixels", "write"),
    [
        *((pixels, write) for pixels in (GREY, COLOUR) for write in (png16, tiff, ppm16, np.asarray)),
        (GREY, lambda values: saved(values, "TIFF", compression="tiff_lzw")),
        (COLOUR, lzw),
        (COLOUR, lambda values: tiff(values, byteorder=">", compression="zlib", tile=(16, 16))),
        (COLOUR, lambda values: tiff(np.moveaxis(values, 2, 0), planarconfig="separate")),
        (GREY, lambda values: png16(np.dstack([values, np.full_like(values, 65535)]))),
        (COLOUR, lambda values: png16(np.dstack([values, np.full_like(values[..., 0], 65535)]))),
    ],
)
def test_any_depth_in_16_bits_shows_as_8_bits_would_and_dim_frames_stay_dim(pixels, write, bits):
    assert_shows(
        survey(set_of(write(deep(pixels, bits)), write(deep(pixels // 9, bits)))), pixels, pixels // 9
    )


@pytest.mark.parametrize("pixels", [GREY, COLOUR])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("f4", 0, 1), ("f4", 0, 255), ("f4", 0, 7e4), ("f8", 0, 1e-6), ("f2", 0, 1), (">f4", -3, 8)),
        *(("f4", 290, 310), ("i2", -1024, 3071), (">i2", -500, 500), ("i1", -128, 127), ("i4", 0, 4095)),
        *(("u4", 0, 2**32 - 1), ("u2", 29_000, 31_000)),
    ],
)
def test_instruments_values_span_black_to_white(pixels, dtype, black, white):
    frames = [tiff((black + each / 255 * (white - black)).astype(dtype)) for each in (pixels, pixels // 3)]
    assert_shows(survey(set_of(*frames)), pixels, pixels // 3, atol=1)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("pixels", "dtype", "black", "white"),
    [(GREY, "f4", 0, 900), (GREY, "i2", -600, 600), (GREY, "i4", -9, 10**6), (COLOUR, "u2", 0, 4095)],
)
def test_lzw_needs_no_further_package(pixels, order, dtype, black, white):
    assert_shows(survey(set_of(lzw(black + pixels / 255 * (white - black), order + dtype))), pixels, atol=1)


def test_each_kind_of_frame_has_its_own_scale():
    frames = tiff(GREY * np.float32(3)), tiff(COLOUR / np.float32(255)), saved(deep(GREY)), saved(COLOUR)
    assert_shows(survey(set_of(*frames)), GREY, COLOUR, GREY, COLOUR)


def test_hot_pixels_and_missing_values_do_not_set_the_scale():
    hot, holes = deep(GREY), GREY * np.float32(3)
    hot[5, 5], holes[5, 5], holes[7:9] = 65535, np.inf, np.nan
    white = GREY.copy()
    white[5, 5] = 255
    assert_shows(survey(set_of(saved(hot), tiff(holes))), white, np.where(np.isnan(holes), 0, white))


@pytest.mark.parametrize(("dtype", "mark"), [("f4", "-3.4028234663852886e+38"), ("i2", "-9999")])
def test_a_maps_missing_values_do_not_set_the_scale(dtype, mark):
    values, expected = GREY.astype(dtype), GREY.copy()
    values[4:8], expected[4:8] = float(mark), 0
    assert_shows(survey(set_of(tiff(values, extratags=[(42113, "s", 0, mark)]))), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_frames_are_turned_as_8_bit_ones_are(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    upright = np.asarray(decode(saved(GREY, exif=exif), "photo"))
    forms = {"format": "PNG"}, {"format": "TIFF"}, {"format": "TIFF", "compression": "tiff_lzw"}
    images = survey(set_of(*(saved(deep(GREY), exif=exif, **form) for form in forms)))
    assert_shows(images, *[upright] * 3)
    assert (images.sizes == upright.shape[1::-1]).all()


def test_a_tiff_whose_zero_is_white_is_no_negative():
    assert_shows(survey(set_of(tiff(deep(255 - GREY, 16), photometric="miniswhite"))), GREY)


@pytest.mark.parametrize("write", [png16, tiff, ppm16, lzw])
def test_truncated_frames_are_errors(write):
    with pytest.raises(UnreadableImage, match="the frame"):
        decode(write(deep(COLOUR))[:-200], "the frame")


def test_an_unsupported_sample_type_is_named():
    with pytest.raises(UnreadableImage, match="complex64"):
        decode(tiff(GREY.astype(np.complex64)), "frame")


@pytest.mark.parametrize("memory", [10**6, 2000, 0])
def test_a_scale_holds_cached_or_not_and_in_a_worker(memory):
    images = read_all(set_of(saved(deep(GREY // 20)), saved(deep(GREY)), saved(COLOUR)), memory=memory).images
    assert json.loads(json.dumps(images.scale)) == {"unsigned grey": [0, 4095]}
    assert_shows(pickle.loads(pickle.dumps(images.take(np.array([0, 2])))), GREY // 20, COLOUR)


def test_splits_share_a_scale_and_plain_ones_leave_the_others_unread():
    splits = [set_of(saved(deep(GREY // 20))), set_of(saved(deep(GREY)), b"damaged")]
    dim = survey(splits[0], among=splits)
    assert dim.scale == survey(splits[1], among=splits, skip_unreadable=True).scale
    assert_shows(dim, GREY // 20)
    assert fingerprint(dim) != fingerprint(splits[0])
    assert survey(set_of(saved(GREY)), among=[dataclasses.replace(splits[1], records=None)]).scale == {}


def test_an_index_without_a_scale_gets_one():
    images = survey(set_of(saved(deep(GREY // 20)), saved(deep(GREY))), keep=False)
    assert_shows(survey(dataclasses.replace(images, scale=None)), GREY // 20, GREY)


def test_frames_that_fill_their_range_keep_format_1s_pixels_and_fingerprint():
    rng = np.random.default_rng(0)
    whole, floats = rng.integers(65536, size=(64, 64), dtype=np.uint16), rng.random((64, 64), np.float32)
    images = survey(set_of(saved(whole), saved(floats, "TIFF")))
    assert_shows(images, whole >> 8, np.rint(floats * 255))
    assert fingerprint(images) == fingerprint(dataclasses.replace(images, scale={}))
    assert_shows(survey(set_of(saved(deep(GREY))), scale=FULL_RANGE), deep(GREY) >> 8)


def test_queries_keep_to_a_given_scale_and_have_no_bearing_on_each_other(caplog):
    queries = set_of(deep(GREY // 5), deep(GREY, 16), GREY * np.float32(2), GREY * np.float32(50))
    images = read_all(queries, scale={"unsigned grey": [0, 4095]}, apart=True).images
    assert_shows(images, GREY // 5, (deep(GREY, 16) >> 4).clip(0, 255), GREY, GREY)
    assert caplog.messages[0].endswith("4095]}: frame1.") and "clipped" in caplog.text


def icon(fill, outline=None, under=(0, 0, 0, 0)):
    image = Image.new("RGBA", (90, 60), under)
    ImageDraw.Draw(image).ellipse((20, 10, 60, 50), fill, outline, width=1)
    return image


@pytest.mark.parametrize(
    ("image", "ground"),
    [
        (icon("white"), "black"),
        (icon(None, "white", (255, 255, 255, 0)), "black"),
        (icon((240, 236, 230, 90)), "black"),
        (icon("white").convert("LA"), "black"),
        (icon("white").quantize(), "black"),
        (icon("white", "black"), "white"),
        (icon("red", "white"), "white"),
        (icon(None, "black", (255, 255, 255, 0)), "white"),
    ],
)
def test_the_ground_is_black_only_for_ink_that_would_be_lost_on_white(image, ground):
    expected = Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))
    assert_shows(set_of(saved(image)), np.asarray(expected)[..., :3])


def test_large_profiles_and_notes_are_passed_over():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", " " * 1_500_000, zip=True)
    large = saved(COLOUR, icc_profile=bytes(1_500_000)), saved(deep(GREY), pnginfo=notes)
    assert_shows(survey(set_of(*large)), COLOUR, GREY)


def test_files_with_more_than_is_used_are_named(caplog):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    several = [saved(first, form, save_all=True, append_images=[second]) for form in ("TIFF", "GIF", "PNG")]
    several += [tiff(deep(np.stack([GREY, GREY // 2])), photometric="minisblack")]
    several += [tiff(deep(np.dstack([GREY] * 6)), photometric="minisblack", planarconfig="contig")]
    single = [
        saved(GREY, "GIF"),
        tiff(deep(GREY)),
        saved(first, "MPO", save_all=True, append_images=[second]),
    ]
    assert_shows(survey(set_of(*several, *single)), *[GREY] * 7)
    assert caplog.messages[0].endswith("is used: frame0, frame1, frame2, frame3, frame4.")


@pytest.mark.parametrize("memory", [10**6, 0])
def test_blank_images_are_named(memory, caplog):
    speck = np.full((64, 64), 255, np.uint8)
    speck[9, 13] = 0
    blank = [saved(Image.new("RGB", (64, 64), "teal"), "JPEG"), saved(icon((9, 9, 9, 0))), saved(GREY % 2)]
    blank += [saved(GREY.astype(np.uint16)), tiff(np.full((9, 9), np.nan, np.float32))]
    fine = (np.indices((64, 64)).sum(0) % 2 * 255).astype(np.uint8)  # Even grey when decoded at an eighth.
    others = [saved(speck), saved(deep(speck, 16)), saved(fine, "JPEG"), saved(icon("white"))]
    images = read_all(set_of(*blank, *others), memory=memory).images
    assert images.blank.tolist() == [True] * 5 + [False] * 4
    assert caplog.messages == ["Blank, one colour all over: frame0, frame1, frame2, frame3, frame4."]


def test_every_level_and_opacity_is_blended_as_in_format_1():
    level, alpha = np.indices((256, 256)).astype(np.uint8)
    expected = np.rint(255 - (255 - level) * (alpha / 255))
    assert_shows(set_of(np.dstack([level, level, level, alpha])), expected)


@pytest.mark.parametrize("max_side", [None, 16])
def test_a_benchmark_and_its_pack_show_the_same(tmp_path, max_side):
    ramp = np.linspace(0, 255, 20).astype(np.uint8)[None].repeat(12, 0)
    for split, pixels in {"train": ramp, "test": ramp // 5}.items():
        (folder := tmp_path / "set" / split / f"{split} class").mkdir(parents=True)
        (folder / "0.png").write_bytes(saved(deep(pixels)))
    pack(open_dataset(str(tmp_path / "set")), tmp_path / "pack", max_side=max_side)
    source, packed = (Benchmark(DataConfig(str(tmp_path / name)))["test"] for name in ("set", "pack"))
    assert_shows(source, ramp // 5)
    assert np.mean(packed.open(0)) == pytest.approx(np.mean(ramp // 5), abs=1)
    assert (fingerprint(packed) == fingerprint(source)) == (max_side is None)
