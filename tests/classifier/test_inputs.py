"""The forms in which images and labels are handed over."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsljax.classifier.inputs import labelled
from fsljax.core.errors import UserError
from fsljax.data.survey import survey

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 10, 3), np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


FILES = [png(pixels) for pixels in PIXELS]


@pytest.mark.parametrize(
    "images",
    [
        FILES[0],
        bytearray(FILES[0]),
        FILES,
        np.array(FILES, object),
        np.array(FILES, object)[:, None],
        [memoryview(FILES[0]), Image.fromarray(PIXELS[1])],
        PIXELS.astype(object),
        PIXELS / 255,
        PIXELS.astype(np.uint16),
        PIXELS.astype(np.uint16) * 16,
        PIXELS.astype(np.uint16) * 257,
    ],
    ids=lambda images: type(images).__name__,
)
def test_every_form_gives_the_same_pixels(images):
    found = survey(labelled(images, "a"))
    expected = PIXELS[:1] if isinstance(images, bytes | bytearray) else PIXELS
    np.testing.assert_array_equal([found.open(index) for index in range(len(found))], expected)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (None, "a", "this NoneType"),
        (np.float32(1), "a", "this float32"),
        ({"a": FILES}, "a", "this dict"),
        (io.BytesIO(FILES[0]), "a", "this BytesIO"),
        ([FILES[0], None], "a", "#1 is of type NoneType"),
        ([[[1, 2], [3]]], "a", "#0 cannot be made an array"),
        (PIXELS.astype(complex), "a", "array of complex"),
        (b"<html>", "a", "#0: it is damaged"),
        (Image.new("RGB", (0, 0)), "a", "no pixels"),
        (FILES, ["a", None], "#1 has an empty label"),
        (FILES, np.array([1, np.nan]), "#1 has an empty label"),
        (FILES, np.eye(2), "#0 has a list"),
        (FILES, {"a", "b"}, "not as a set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(images, labels, message):
    with pytest.raises(UserError, match=message):
        survey(labelled(images, labels))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "cat/0", "cat/1", "cat/2", "dog/0", "inbox/0", "inbox/1":
        (file := Path(f"photos/{name}.png")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(FILES[0])
    os.symlink("photos/inbox", "link")


@pytest.mark.parametrize(
    ("queries", "classes", "warning"),
    [
        (["photos/inbox"], ["cat", "dog"], "Leaving 2 queries"),
        (["./photos/cat/../inbox/"], ["cat", "dog"], "from: inbox"),
        (["link"], ["cat", "dog"], "from: inbox"),
        (["photos/inbox/0.png", "photos/inbox/1.png"], ["cat", "dog"], "from: inbox"),
        (["photos/cat/0.png", "photos/dog/0.png"], ["cat", "dog", "inbox"], "also support photos"),
        (["photos"], ["cat", "dog", "inbox"], "all of the support, whose classes are cat, dog, inbox"),
        (["photos/cat", "photos/dog", "photos/inbox"], ["cat", "dog", "inbox"], "all of the support"),
        (["photos/in"], ["cat", "dog", "inbox"], None),
    ],
)
def test_queries_in_the_support_folder_are_no_class(photos, caplog, queries, classes, warning):
    assert list(labelled("photos", None, queries=queries).classes) == classes
    assert warning in caplog.text if warning else not caplog.text


def test_photos_are_named_by_their_path_through_an_outer_folder(photos):
    os.renames("photos", "outer/photos")
    names = labelled("outer/", None).names
    assert names[0] == "outer/photos/cat/0.png" and all(map(os.path.exists, names))
    with pytest.raises(UserError, match="among the queries"):
        labelled("outer", None, queries=["outer/photos"])
