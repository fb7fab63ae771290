"""Surveying a folder, its boxes, and the `data` commands that build on both."""

import argparse
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from fsljax.cli.data import add_parser
from fsljax.core.errors import UserError
from fsljax.data import survey as surveying
from fsljax.data.boxes import with_boxes
from fsljax.data.pixels.images import UnreadableImage
from fsljax.data.sources import open_dataset, packed
from fsljax.data.survey import fingerprint, survey, warn_if_shrunk

BOXES = "path,x0,y0,x1,y1\ntest/café/0.png,20,12.5,100,100\ntrain/cat/0.png,0,0,50,50\n"


@pytest.fixture
def root(tmp_path):
    """Flat 200×100 images, each of its own colour."""
    for shade, folder in enumerate(["train/cat", "train/dog", "test/café", "test/owl"]):
        (tmp_path / "set" / folder).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (200, 100), (60 * shade, 60 * index, 0)).save(
                tmp_path / f"set/{folder}/{index}.png"
            )
    return tmp_path / "set"


def novel(root):
    return open_dataset(str(root)).splits["test"]


def colours(images):
    return [images.open(index).getpixel((0, 0)) for index in range(len(images))]


def run(*arguments):
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["data", *map(str, arguments)])
    return args.handler(args)


@pytest.mark.parametrize(("memory", "held_as"), [(10**6, np.ndarray), (10**5, bytes), (100, str)])
def test_a_set_is_held_in_the_best_form_that_fits(root, monkeypatch, memory, held_as):
    expected = fingerprint(novel(root))
    monkeypatch.setattr(surveying, "MEMORY", memory)
    images = survey(novel(root))
    assert isinstance(images.records[7], held_as)
    assert images.sizes.tolist() == [[200, 100]] * 8
    assert colours(images) == colours(novel(root))
    assert fingerprint(images) == expected
    assert survey(images) is images


@pytest.mark.parametrize("memory", [10**6, 10**5, 100])
def test_bad_files_stop_the_work_unless_skipped(root, monkeypatch, caplog, memory):
    monkeypatch.setattr(surveying, "MEMORY", memory)
    expected = novel(root)
    (root / "test/owl/1b.png").write_bytes((root / "test/owl/1.png").read_bytes()[:100])
    (root / "test/bat").mkdir()
    (root / "test/bat/0.png").symlink_to("gone.png")
    with pytest.raises(UnreadableImage, match=r"(?s)test/bat/0\.png.*test/owl/1b\.png.*--skip-unreadable"):
        survey(novel(root))
    images = survey(novel(root), skip_unreadable=True)
    assert (fingerprint(images), colours(images)) == (fingerprint(expected), colours(expected))
    assert "test/owl/1b.png" in caplog.text and "no image: bat" in caplog.text


def test_the_fingerprint_follows_content_and_names_but_not_place(root):
    seen = [fingerprint(novel(root))]
    root = root.rename(root.with_name("moved"))
    (root / "test/café").rename(root / "test/cafe\u0301")
    assert fingerprint(novel(root)) == seen[0]
    (root / "test/owl/3.png").rename(root / "test/owl/4.png")
    seen.append(fingerprint(novel(root)))
    shutil.copy(root / "train/cat/0.png", root / "test/owl/4.png")
    assert len({*seen, fingerprint(novel(root))}) == 3


@pytest.mark.parametrize(("image_size", "warned"), [(84, False), (92, True), (224, True)])
def test_shrunk_images_are_warned_of(root, caplog, image_size, warned):
    warn_if_shrunk(novel(root), image_size)
    assert ("about 100 px" in caplog.text) == warned


@pytest.mark.parametrize(
    "text",
    [
        BOXES,
        "\ufeffBoxes\r\n\r\nYmax;File Name;x0;y0;x1\r\n100;test\\cafe\u0301\\0.png;20;12,5;100\r\n;;;;",
        "path,x0,y0,x1,y1\n./test/café/0.png,20,12.5,30,30\ntest/café/0.png,50,50,100,101\ntest/owl/0.png,,,,",
    ],
)
def test_boxes_are_relative_to_the_image(root, text):
    (root / "boxes.csv").write_bytes(text.encode())
    boxes = with_boxes(novel(root), root / "boxes.csv").boxes
    np.testing.assert_allclose(boxes[0], [0.1, 0.125, 0.5, 1])
    assert np.isnan(boxes[1:]).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x1,y1", "w,h", "columns path,x0,y0,x1,y1"),
        ("12.5", "top", "line 2: .*numbers"),
        ("12.5", "nan", "line 2: .*numbers"),
        ("12.5", '"1,250"', "line 2: .*ambiguous"),
        ("12.5", "12,5", "line 2: more cells"),
        ("100,100", "10,100", "line 2: .*x0 < x1"),
        ("20,12.5,100", "300,12.5,400", "line 2: .*outside"),
        ("100,100", "400,200", "larger copy"),
        ("20,12.5,100,100", "0.1,0.1,0.5,1", "in pixels"),
        ("test/", "", "must look like test/café/0.png"),
    ],
)
def test_broken_boxes_are_named_and_stop_nothing_else(root, old, new, message):
    (root / "boxes.csv").write_bytes(BOXES.replace(old, new).encode())
    images = survey(novel(root))
    with pytest.raises(UserError, match=message):
        with_boxes(images, root / "boxes.csv")


def test_check_describes_a_sound_set(root, capsys):
    (root / "test/bat").mkdir()
    (root / "test/owl").rename(root / os.fsdecode(b"test/hibou\xe9"))
    assert run("check", root) == 0
    out = capsys.readouterr().out
    assert ["test", "2", "8", "4", "100", "0", fingerprint(novel(root))] in map(str.split, out.splitlines())
    assert "hold no images: test/bat" in out and "0 errors" in out


def test_check_lists_every_error(root, capsys):
    (root / "test/cat").mkdir()
    shutil.copy(root / "train/dog/1.png", root / "test/cat/copy.png")
    (root / "train/cat/empty.jpg").touch()
    (root / "boxes.csv").write_text("nonsense")
    assert run("check", root) == 1
    errors = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Error")]
    expected = ["train/cat/empty.jpg", "boxes.csv", "not novel: cat", "train/dog/1.png = test/cat/copy.png"]
    assert all(text in line for text, line in zip(expected, errors, strict=True))


def test_a_pack_carries_everything_and_needs_no_survey(root, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "SHARD_BYTES", 900)
    (root / "boxes.csv").write_bytes(BOXES.encode())
    source = with_boxes(novel(root), root / "boxes.csv")
    run("pack", root, tmp_path / "out")
    shutil.rmtree(root)
    images = novel((tmp_path / "out").rename(tmp_path / "moved"))
    assert len(list(tmp_path.glob("moved/test-*"))) > 1
    assert survey(images) is images
    assert (fingerprint(images), colours(images)) == (fingerprint(source), colours(source))
    np.testing.assert_array_equal(images.boxes, source.boxes)
    assert run("check", tmp_path / "moved") == 0


def test_a_pack_holds_each_file_byte_for_byte(root, tmp_path):
    Image.new("RGB", (10, 30), "blue").save(root / "test/owl/4.jpg")
    run("pack", root, tmp_path / "out")
    images = novel(tmp_path / "out")
    assert [images.records[i] for i in range(9)] == [(root / name).read_bytes() for name in images.names]


def test_max_side_shrinks_only_larger_images(root, tmp_path):
    Image.new("RGB", (10, 30), "blue").save(root / "test/owl/3.png")
    (root / "test/owl/bad.png").touch()
    run("pack", root, tmp_path / "out", "--max-side", 50, "--skip-unreadable")
    images, source = novel(tmp_path / "out"), survey(novel(root), skip_unreadable=True)
    assert (
        images.sizes.tolist() == [list(images.open(i).size) for i in range(8)] == [[50, 25]] * 7 + [[10, 30]]
    )
    assert (images.digests == source.digests).tolist() == [False] * 7 + [True]
    np.testing.assert_allclose(colours(images), colours(source), atol=2)


def test_pack_overwrites_nothing_and_writes_nothing_for_bad_input(root, tmp_path):
    with pytest.raises(UserError, match="already exists"):
        run("pack", root, root)
    with pytest.raises(UserError, match="--max-side"):
        run("pack", root, tmp_path / "out", "--max-side", 0)
    (root / "test/owl/bad.png").touch()
    with pytest.raises(UnreadableImage):
        run("pack", root, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_packs_are_named(root, tmp_path):
    out = tmp_path / "out"
    run("pack", root, out)
    shard = out / "test-00000.array_record"
    shard.write_bytes(shard.read_bytes()[:500])
    with pytest.raises(UserError, match="damaged"):
        novel(out).open(0)
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks the shard {shard.name}"):
        novel(out)
    (out / packed.INDEX).unlink()
    with pytest.raises(UserError, match="did not finish"):
        novel(out)
