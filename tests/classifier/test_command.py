import csv
import io
import re
import shutil
from pathlib import Path

import pytest

from fsljax.cli import main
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
    assert (status, list(rows[0])) == (0, ["path", "label", "score", "status"])
    found = {row["path"]: (row["label"], row["status"]) for row in rows}
    assert len(found) == 5
    assert found["queries/broken.JPG"] == ("", "unreadable")
    assert found["queries/green.png"] == ("green", "ok")
    assert found["queries/white.png"] == ("", "unknown")
    assert all(0 <= float(row["score"]) <= 1 for row in rows)
    assert "queries/broken.JPG" in err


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
    assert set(re.findall('(?:src|href)="(.{5})', html)) == {"data:"}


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
