import errno
import os
from pathlib import Path

import pytest

from fsljax.classifier import Prediction
from fsljax.classifier.sorting import sort_into
from fsljax.core.errors import UserError
from fsljax.data.unlabelled import MARKER


@pytest.fixture(autouse=True)
def pile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.jpg", "b.jpg", "day2/a.jpg":
        Path("pile", name).parent.mkdir(exist_ok=True)
        Path("pile", name).write_text(name)


def sort(labels):
    answers = [
        Prediction(f"pile/{name}", label, 1, "ok" if label else "unknown") for name, label in labels.items()
    ]
    return sort_into("out", answers)


def contents(folder="out"):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in Path(folder).rglob("*.jpg")}


@pytest.mark.parametrize("links", [True, False])
def test_a_second_run_brings_the_folders_up_to_date(links, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EXDEV, "Another disk")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    before = contents("pile")
    sort({"a.jpg": "cat", "day2/a.jpg": "cat", "b.jpg": None})
    assert contents() == {"cat/a.jpg": "a.jpg", "cat/a (2).jpg": "day2/a.jpg", "unknown/b.jpg": "b.jpg"}
    assert Path("out/cat/a.jpg").samefile("pile/a.jpg") == links
    assert sort({"day2/a.jpg": "cat", "a.jpg": "cat", "b.jpg": None}).unchanged == 3
    sort({"a.jpg": "dog", "day2/a.jpg": "dog", "b.jpg": "bird"})
    assert contents() == {"dog/a.jpg": "a.jpg", "dog/a (2).jpg": "day2/a.jpg", "bird/b.jpg": "b.jpg"}
    assert not Path("out/cat").exists() and not Path("out/unknown").exists() and contents("pile") == before


def test_no_photo_of_the_user_is_overwritten_or_removed():
    Path("out/cat").mkdir(parents=True)
    Path("out/cat/a.jpg").write_text("mine")
    sort({"a.jpg": "cat", "b.jpg": "cat", "day2/a.jpg": "fox"})
    Path("out/cat/b.jpg").unlink()
    Path("out/cat/b.jpg").write_text("edited")
    Path("pile/day2/a.jpg").unlink()  # The sorted file is now the only one.
    sort({"a.jpg": "dog", "b.jpg": "dog"})
    kept = {"cat/a.jpg": "mine", "cat/b.jpg": "edited", "fox/a.jpg": "day2/a.jpg"}
    assert contents() == kept | {"dog/a.jpg": "a.jpg", "dog/b.jpg": "b.jpg"}
    with pytest.raises(UserError, match="since it holds"):
        sort_into("pile", [Prediction("pile/a.jpg", "cat", 1, "ok")])


def test_a_photo_that_the_user_has_moved_stays_there():
    sort({"a.jpg": "cat", "b.jpg": "dog"})
    Path("out/cat/a.jpg").rename("out/dog/a.jpg")
    for _ in range(2):
        assert sort({"a.jpg": "cat", "b.jpg": "dog"}).left == 1
        assert contents() == {"dog/a.jpg": "a.jpg", "dog/b.jpg": "b.jpg"}


def test_a_photo_that_has_gone_since_it_was_classified_stops_nothing(caplog):
    sort({"a.jpg": "cat", "b.jpg": "cat"})
    Path("pile/a.jpg").unlink()
    Path("out/cat/b.jpg").unlink()
    assert sort({"a.jpg": "dog", "b.jpg": "dog"}).placed == 1
    assert contents() == {"cat/a.jpg": "a.jpg", "dog/b.jpg": "b.jpg"} and "pile/a.jpg" in caplog.text


def test_a_class_keeps_its_photos_if_its_new_name_leads_to_the_same_folder():
    sort({"a.jpg": "cat"})
    Path("out/cat/notes.txt").touch()
    if not Path("out/Cat").exists():  # This imitates a disk that ignores letter case.
        Path("out/Cat").symlink_to("cat")
    sort({"a.jpg": "Cat"})
    assert Path("out/Cat/a.jpg").read_text() == "a.jpg"


@pytest.mark.parametrize("labels", [(None, "unknown"), ("unknown", None)])
def test_a_class_called_unknown_is_kept_apart_from_the_unknown_photos_of_another_run(labels):
    for name, label in zip(("a.jpg", "b.jpg"), labels, strict=True):
        sort({name: label})
    assert contents() == {"unknown/a.jpg": "a.jpg", "unknown (2)/b.jpg": "b.jpg"}
    marked = [Path("out", folder, MARKER).exists() for folder in ("unknown", "unknown (2)")]
    assert marked == [label is None for label in labels]


def test_every_class_gets_its_own_visible_folder_inside_the_destination():
    sort({"a.jpg": "../up", "b.jpg": "unknown", "day2/a.jpg": None})
    assert contents() == {
        "_.._up/a.jpg": "a.jpg",
        "unknown/b.jpg": "b.jpg",
        "unknown (2)/a.jpg": "day2/a.jpg",
    }
