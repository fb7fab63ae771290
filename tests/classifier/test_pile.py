import csv
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from fsljax import Classifier
from fsljax.classifier import pile as pile_module
from fsljax.cli import main
from fsljax.core.errors import UserError


@pytest.fixture
def pile(folders, photo):
    """A folder `pile` with six new photos of each colour. White is no class of the support."""
    (folders / "pile").mkdir()
    for colour in "blue", "green", "red", "white":
        for seed in range(100, 106):
            photo(colour, seed).save(f"pile/{colour}{seed}.png")
    return folders / "pile"


def test_a_classifier_with_a_pile_is_an_ordinary_one(tiny, pile):
    classifier = Classifier(tiny).fit("support", unlabelled="pile")
    queries = ["queries/red.png", "pile/red100.png", "queries/green.png", "pile/white101.png"]
    expected = classifier.probabilities(queries)
    plain = Classifier(tiny).fit("support")
    assert np.abs(np.log(expected) - np.log(plain.probabilities(queries))).max() > 0.01
    np.testing.assert_allclose(classifier.probabilities(queries[::-1])[::-1], expected, atol=1e-4)
    answers = classifier.predict(queries)
    assert [answer.label for answer in answers[:3]] == ["red", "red", "green"]
    np.testing.assert_allclose([answer.score for answer in answers], expected.max(1), atol=1e-3)

    # The pseudo-labels are neither listed nor tested.
    assert classifier.photos == plain.photos
    review = classifier.review()
    assert [count for _, count in review.tested.values()] == [n for _, n in plain.review().tested.values()]
    assert review.stand_in is None

    classifier.save("saved.npz")
    shutil.copy("pile/red100.png", "red100.png")
    loaded = Classifier.load("saved.npz")
    np.testing.assert_allclose(loaded.probabilities(queries), expected, atol=1e-6)
    assert loaded.add("red100.png", "red").fitted.pile is not None
    assert loaded.fit("support").fitted.pile is None

    runtime = pytest.importorskip("onnxruntime")
    images = [Image.open(path).resize((32, 32)) for path in queries]
    small = Classifier(tiny).fit("support", unlabelled=[*images[1::2], *sorted(pile.glob("*10[2-5].png"))])
    small.export("model.onnx")
    exported = runtime.InferenceSession("model.onnx").run(["probabilities"], {"images": np.stack(images)})[0]
    np.testing.assert_allclose(exported, small.probabilities(images), atol=0.02)


def test_the_command_learns_from_its_queries_and_suggests_in_its_report(tiny, pile, capsys):
    (pile / "broken.png").write_bytes(b"no image")
    words = f"predict pile --support support --unlabelled pile --backbone {tiny} --report report.html"
    assert main(words.split()) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert all(row["label"] in row["path"] for row in rows if "white" not in row["path"])
    page = (pile.parent / "report.html").read_text()
    assert "Unlabelled photos" in page
    assert "Label these next</h2>" in page


def test_score_says_if_it_has_learnt_from_the_test_photos(tiny, pile, caplog):
    classifier = Classifier(tiny).fit("support", unlabelled="pile")
    classifier.score("queries/red.png", "red")
    assert "among the unlabelled" not in caplog.text
    classifier.score(["queries/red.png", "pile/red100.png", "pile/red101.png"], "red")
    assert "2 test photos are among the unlabelled" in caplog.text


def test_sorted_copies_inside_the_pile_are_not_suggested(tiny, pile, capsys):
    flags = f"--support support --backbone {tiny}"
    assert main(f"predict pile {flags} --sort-into pile/a --output a.csv".split()) == 0
    assert main(f"suggest pile {flags}".split()) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert len(rows) == 20 and not any(row["path"].startswith("pile/a/") for row in rows)


def test_a_large_pile_is_sampled_and_copies_of_the_support_are_not_used(tiny, pile, monkeypatch, caplog):
    monkeypatch.setattr(pile_module, "_SAMPLE_LIMITS", (10, 10))
    classifier = Classifier(tiny).fit("support", unlabelled="support")
    assert len(classifier.fitted.pile.digests) == 10
    assert "none is used" in caplog.text


@pytest.mark.parametrize(("method", "cause"), [("tim", "queries already"), ("soc", "too slow")])
def test_a_method_that_cannot_use_a_pile_is_refused(tiny, pile, method, cause):
    with pytest.raises(UserError, match=cause):
        Classifier(tiny, method, transductive=True).fit("support", unlabelled="pile")


def test_suggestions_cover_the_pile_before_there_are_labels(tiny, pile, capsys):
    assert main(f"suggest pile --backbone {tiny} --count 4".split()) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert {row["path"][5:-7] for row in rows} == {"blue", "green", "red", "white"}


def test_no_labelled_photo_or_copy_is_suggested(tiny, pile):
    new = sorted(f"pile/{path.name}" for path in pile.iterdir())
    shutil.copy("support/blue/0.png", "pile/same.png")
    shutil.copy("pile/red100.png", "pile/twice.png")
    Image.open("support/green/0.png").resize((96, 72)).save("pile/resized.jpg", quality=95)
    suggestions = Classifier(tiny).fit("support").suggest("pile", 100)
    assert sorted(suggestion.path for suggestion in suggestions) == new
    with pytest.raises(UserError, match="count"):
        Classifier(tiny).suggest("pile", 0)
