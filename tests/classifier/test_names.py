"""Class names, classes without photos, and pairs of backbones, with a small random SigLIP."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsljax
from fsljax import Classifier, cli
from fsljax.classifier import names, quality
from fsljax.classifier.descriptions import prompt, read_descriptions, spelt_like
from fsljax.core.errors import UserError
from fsljax.methods.sphere import unit
from fsljax.sklearn import FewShotClassifier
from fsljax.weights.text_models import TextModel
from tests.weights.test_text import write_model

COLOURS = ["blue", "green", "red", "white"]  # The order of the queries. The support has no white.


@pytest.fixture(scope="module")
def models(tmp_path_factory, photo):
    """Two models, and for each colour the first one's feature, less what all colours share."""
    folders = [tmp_path_factory.mktemp(name) for name in ("siglip", "clip")]
    for folder, name in zip(folders, ("SiglipModel", "CLIPModel"), strict=True):
        write_model(folder, name)
    features = unit(fsljax.embed([photo(colour, 50) for colour in COLOURS], folders[0], views="focus"))
    return *folders, dict(zip(COLOURS, np.linalg.pinv(features).T, strict=True))


@pytest.fixture
def embedded(models, monkeypatch):
    """Makes the models the defaults, with a text encoder that knows the colours. Lists what it embeds."""
    siglip, clip, meanings = models
    seen = []

    class Encoder(TextModel):
        def __call__(self, texts):
            seen.extend(texts)
            return unit(np.stack([meanings[text.split()[-1]] for text in texts]))

    scale = 8 * max(np.linalg.norm(x) for x in meanings.values())
    monkeypatch.setattr(names, "load_text_model", lambda _: Encoder(None, None, float(scale)))
    monkeypatch.setattr(quality, "TEXT_BACKBONE", str(siglip))
    monkeypatch.setitem(quality._BACKBONES, "best", f"{siglip}+{clip}")
    return seen


def labels(classifier):
    return [prediction.label for prediction in classifier.predict("queries")]


def test_names_alone_classify_and_are_saved(folders, embedded, capsys):
    assert cli.main(["predict", "queries", "--classes", "red, white,blue,green,", "--save", "c.npz"]) == 0
    assert [line.split(",")[1] for line in capsys.readouterr().out.splitlines()[1:]] == COLOURS
    embedded.clear()
    loaded = Classifier.load("c.npz")
    assert (labels(loaded), loaded.photos) == (COLOURS, [])
    assert loaded.score("support").accuracy > 90
    assert loaded.remove("red").classes == ["blue", "green", "white"]
    assert not embedded
    with pytest.raises(UserError, match="no support photos"):
        loaded.review()


def test_best_with_a_class_that_has_no_photo_saves_and_exports(folders, embedded, photo):
    classifier = Classifier(
        quality="best", method="focus:precision=float32+adapt", descriptions={"Snow": "white"}
    )
    classifier.fit("support")
    assert embedded == [f"a photo of {colour}" for colour in COLOURS]
    assert labels(classifier) == classifier.classes == ["blue", "green", "red", "Snow"]
    expected = classifier.probabilities("queries")
    np.testing.assert_allclose(expected.sum(1), 1, rtol=1e-5)
    classifier.save("c.npz")
    embedded.clear()
    loaded = Classifier.load("c.npz")
    np.testing.assert_array_equal(loaded.probabilities("queries"), expected)
    loaded.threshold = "auto"
    with pytest.raises(UserError, match="Snow has none"):
        loaded.predict("queries")
    loaded.threshold = None

    session = pytest.importorskip("onnxruntime").InferenceSession
    loaded.export("c.onnx")
    images = np.stack([photo(colour, 7).resize((32, 32)) for colour in COLOURS])
    exported = session("c.onnx").run(["probabilities"], {"images": images})[0]
    np.testing.assert_allclose(exported, loaded.probabilities(images), atol=1e-3)
    assert loaded.add([photo("white", 0)], ["snow"]).classes == ["blue", "green", "red", "snow"]
    assert not embedded


def test_names_alone_suggest_and_score_folders_that_are_spelt_otherwise(folders, embedded, capsys):
    classifier = Classifier(classes="Dark-blue,bright green")
    assert {each.guess for each in classifier.suggest("support/blue", 3)} == {"Dark-blue"}
    Path("support/blue").rename("support/dark_blue")
    Path("support/green").rename("support/Bright_green")
    score = classifier.score("support")
    assert (score.counts[1], score.strangers[1]) == (20, 1)
    classifier.save("c.npz")
    assert cli.main(["predict", "queries", "--classifier", "c.npz", "--report", "r.html"]) == 1
    assert not capsys.readouterr().out


def test_sync_forgets_a_described_class_whose_folder_has_gone(folders, embedded):
    described = {"green": "green", "red": "red", "snow": "white"}
    classifier = Classifier(descriptions=described).fit("support")
    shutil.rmtree("support/red")
    Path("support/green").rename("support/Green")
    embedded.clear()
    classifier.sync("support")
    classifier.save("c.npz")
    assert classifier.classes == Classifier.load("c.npz").classes == ["Green", "blue", "snow"]
    assert not embedded  # Green has kept its description.


def test_a_saved_classifier_needs_the_text_encoder_only_for_a_new_class(folders, embedded, models, photo):
    Classifier(models[0]).fit("support").save("c.npz")
    loaded = Classifier.load("c.npz", models[0] / "model.safetensors")
    assert labels(loaded)[:3] == COLOURS[:3]
    with pytest.raises(UserError, match="needs the text encoder"):
        loaded.add([photo("white", 0)], "white")


def test_the_estimator_takes_its_labels_for_names(folders, embedded):
    paths = sorted(Path("support").glob("*/*"))
    estimator = FewShotClassifier(quality="best").fit(paths, [path.parent.name for path in paths])
    assert embedded == [f"a photo of {colour}" for colour in COLOURS[:3]]
    assert estimator.predict("queries")[:3].tolist() == estimator.classifier_.classes == COLOURS[:3]


def test_score_leaves_out_a_combination_that_cannot_work(folders, embedded, tiny, monkeypatch, capsys):
    monkeypatch.setitem(quality._BACKBONES, "fast", str(tiny))
    line = "score support --support support --quality fast,best --method adapt,proto --json s.json"
    assert cli.main(line.split()) == 0
    rows = [(row["quality"], row["method"]) for row in json.loads(Path("s.json").read_text())["results"]]
    assert rows == [("fast", "adapt"), ("fast", "proto"), ("best", "adapt")]
    assert "no row for best with proto" in capsys.readouterr().err


def test_names_that_read_alike_are_named(folders, embedded, caplog):
    assert len(Classifier(classes=["A+ red", "blue", "A- red"]).classes) == 3
    assert "A+ red and A- red" in caplog.text


def test_a_misspelt_description_that_takes_a_classs_photos_is_named(folders, embedded, caplog):
    Classifier(descriptions={"snow": "white"}).fit("support")
    assert "most photos" not in caplog.text
    Classifier(descriptions={"red": "white", "rde": "red"}).fit("support")
    assert "rde for red" in caplog.text


def test_a_name_finds_its_class_however_it_is_typed():
    known = ["007", "Blue_Jay", "5", "0"]
    assert spelt_like(["7", "blue-jay", "-5", "00"], known) == ["007", "Blue_Jay", "-5", "0"]


def test_a_pair_gives_the_readouts_of_both_backbones(models, photo):
    def readouts(backbone):
        classifier = Classifier(backbone, "focus:precision=float32+adapt")
        return classifier.fit([photo("red", 0)], ["red"])._fitted.photos.rows.readouts

    siglip, clip, _ = models
    for ours, alone in zip(readouts(f"{siglip}+{clip}"), readouts(clip) + readouts(siglip), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-4)


def test_options_that_cannot_work_are_refused(embedded, tiny):
    for options, message in [
        ({"backbone": tiny, "classes": ["a", "b"]}, "a backbone that reads text"),
        ({"method": "proto", "classes": ["a", "b"]}, "need the method adapt"),
        ({"classes": ["a", " "]}, "name is empty"),
        ({"backbone": tiny, "quality": "best"}, "its own backbones"),
        ({"method": "proto", "quality": "best"}, "needs the method adapt"),
        ({"quality": "finest"}, "quality"),
    ]:
        with pytest.raises(UserError, match=message):
            Classifier(**options)


@pytest.mark.parametrize(
    ("name", "description", "expected"),
    [
        ("004.Groove_billed_Ani", "", "a photo of Groove billed Ani"),
        ("01_RiverLake", "", "a photo of River Lake"),
        ("10_euro", "", "a photo of 10 euro"),
        ("cat/kitten", "", "a photo of cat kitten"),
        ("007", "", "a photo of 007"),
        ("3", "a hand-drawn three", "a photo of a hand drawn three"),
        ("3", "An aerial image of a lake", "An aerial image of a lake"),
    ],
)
def test_prompts(name, description, expected):
    assert prompt(name, description) == expected


def test_descriptions_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "d.csv"
    path.write_text("\ufeffMy birds\n\nDescription;CLASS\nsmall, brown;wren\n;heron\n", encoding="utf-8")
    expected = {"wren": "small, brown", "heron": ""}
    assert read_descriptions(path) == read_descriptions(expected | {"heron": None}) == expected
    path.write_text('```csv\nclass,description\nwren,"small, brown"\nheron\n```\nI hope that helps.\n')
    assert read_descriptions(path) == expected
    for text, message in [
        ("wren,small\n", "needs the header"),
        ("class,description\nwren,small, brown\n", "line 2 has more cells"),
        ("class,description\nwren,small\nwren,brown\n", "line 3 describes wren a second time"),
        ("class,description\n,small\n", "line 2 has no class"),
    ]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_descriptions(path)
