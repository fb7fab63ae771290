import argparse
import csv
import errno
import io
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from fsljax import Classifier
from fsljax.cli import main
from fsljax.cli import predict as command
from fsljax.core.errors import OutOfMemory, StorageError
from fsljax.data.pixels import images
from fsljax.report import page


@pytest.fixture
def predict(tiny, folders, capsys):
    def run(line, fit=True):
        status = main(["predict", *line.split(), *["--support", "support", "--backbone", str(tiny)] * fit])
        out, err = capsys.readouterr()
        return status, list(csv.DictReader(io.StringIO(out, newline=""))), err

    return run


def test_a_corrupt_query_is_named_and_the_rest_are_answered(predict):
    Path("queries/broken.JPG").write_bytes(Path("queries/red.png").read_bytes()[:200])
    Path("queries/._blue.png").write_bytes(b"litter")
    status, rows, err = predict("queries --threshold auto")
    assert (status, list(rows[0])[:4]) == (0, ["path", "label", "score", "status"])
    found = {row["path"]: (row["label"], row["status"]) for row in rows}
    assert len(found) == 5
    assert found["queries/broken.JPG"] == ("", "unreadable")
    assert found["queries/green.png"] == ("green", "ok")
    assert found["queries/white.png"] == ("", "unknown")
    assert all(0 <= float(row["score"]) <= 1 for row in rows)
    assert "queries/broken.JPG" in err


def test_it_fails_and_keeps_the_old_answers_if_no_query_can_be_read(predict):
    assert predict("queries --output out.csv")[0] == 0
    before = Path("out.csv").read_bytes()
    for query in Path("queries").iterdir():
        query.write_bytes(b"<html>")
    status, _, err = predict("queries --output out.csv")
    assert (status, Path("out.csv").read_bytes()) == (1, before)
    assert "No query could be read" in err and "queries/red.png" in err


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (MemoryError(), OutOfMemory, "memory"),
        (OSError(errno.ECONNRESET, "Reset"), StorageError, "connection"),
    ],
)
def test_a_sound_query_is_not_called_unreadable(predict, monkeypatch, failure, error, message):
    predict("--save c.npz")
    classifier = Classifier.load("c.npz")

    def fail(*arguments):
        raise failure

    monkeypatch.setattr(images, "open", fail, raising=False)
    status, rows, err = predict("queries --classifier c.npz", fit=False)
    assert (status, rows) == (1, []) and message in err
    with Image.open("queries/red.png") as picture, pytest.raises(error):
        picture.load = fail
        classifier.predict(picture)


def test_two_commands_that_update_one_classifier_both_count(predict, photo, monkeypatch):
    predict("--save c.npz")
    parser, load = argparse.ArgumentParser(), Classifier.load
    command.add_parser(parser.add_subparsers())

    def load_and_linger(*arguments, **keywords):
        """Gives the other command time to load the same version, which it would do if it did not wait."""
        classifier = load(*arguments, **keywords)
        time.sleep(0.3)
        return classifier

    def update(name):
        Path(f"more-{name}", name).mkdir(parents=True)
        photo("white", ord(name)).save(f"more-{name}/{name}/0.png")
        args = parser.parse_args(f"predict --classifier c.npz --support more-{name} --save c.npz".split())
        args.handler(args)

    monkeypatch.setattr(Classifier, "load", load_and_linger)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(update, "xy"))
    assert load("c.npz").classes == ["blue", "green", "red", "x", "y"]


def test_parts_of_one_class_are_not_added_as_classes(predict, photo):
    predict("--save c.npz")
    for seed, part in enumerate(["first", "second"]):
        Path("more/white", part).mkdir(parents=True)
        photo("white", 50 + seed).save(f"more/white/{part}/0.png")
    status, _, err = predict("--classifier c.npz --support more --save c.npz", fit=False)
    assert status == 1 and "--class-level 0" in err
    with pytest.raises(ValueError, match="--class-level 0"):
        Classifier.load("c.npz").add("more")
    Path("more/white").rename("more/red")  # The parts of a class that is known need no question.
    assert Classifier.load("c.npz").add("more").classes == ["blue", "green", "red"]


def test_a_corrupt_support_photo_stops_unless_skipped(predict):
    Path("support/red/broken.png").write_bytes(b"text")
    status, rows, err = predict("queries")
    assert (status, rows) == (1, [])
    assert "support/red/broken.png" in err
    assert len(predict("queries --skip-unreadable")[1]) == 4


def test_save_then_add_a_class(predict, photo):
    assert predict("--save birds.npz")[:2] == (0, [])
    Path("more/white").mkdir(parents=True)
    photo("white", 0).save("more/white/0.png")
    shutil.rmtree("support")
    assert predict("--classifier birds.npz --support more --save birds.npz", fit=False)[0] == 0
    rows = predict("queries --classifier birds.npz", fit=False)[1]
    assert [row["label"] for row in rows] == ["blue", "green", "red", "white"]


def test_names_stay_text(predict):
    label = '=1+1,"<script>鳥\r'
    Path("support/red").rename(f"support/{label}")
    Path("queries/red.png").rename("@<b>.png")
    for _ in range(2):  # Our own files may be replaced.
        assert predict("@<b>.png --output out.csv --report out.html")[0] == 0
    with open("out.csv", encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["path"], row["label"]) == ("'@<b>.png", f"'{label}")
    html = Path("out.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;鳥" in html
    assert not re.search("<script|<b>", html)
    assert set(re.findall('(?:src|href)="(.{5})', html)) == {"data:", "#sect"}


@pytest.mark.parametrize("flag", ["--output", "--save", "--report"])
def test_other_files_are_not_overwritten(predict, flag):
    Path("mine.csv").write_text("path,label\n")
    for name in "mine.csv", "queries":
        status, _, err = predict(f"queries {flag} {name}")
        assert (status, name in err and "another name" in err) == (1, True)
    assert Path("mine.csv").read_text() == "path,label\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("queries", "Give --support"),
        ("--support support", "Give the images"),
        ("queries --support typo", "no folder typo"),
        ("typo.png --support support", "no file or folder 'typo.png'"),
        ("queries --classifier x.npz --method soc", "its own --method"),
        ("queries --classifier queries/red.png", "not an fsljax classifier"),
        ("queries --support support --output a --report a", "different files"),
    ],
)
def test_mistakes_get_a_message(predict, line, message):
    status, rows, err = predict(line, fit=False)
    assert (status, rows) == (1, [])
    assert message in err


def test_a_page_escapes_all_but_its_own_markup():
    made = page.tag("p", "<", page.tag("b", "&"), class_='"')
    assert made == '<p class="&quot;">&lt;<b>&amp;</b></p>'
