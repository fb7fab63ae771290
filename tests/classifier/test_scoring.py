import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.utils import get_tags

import fsljax
from fsljax.cli import main
from fsljax.core.errors import UserError
from fsljax.sklearn import FewShotClassifier


@pytest.fixture
def test_folder(folders, photo):
    """New blue and green photos, a green one filed as blue, a stranger, and a copy of a support photo."""
    for colour, count in {"blue": 5, "green": 5, "white": 1}.items():
        Path("test", colour).mkdir(parents=True)
        for seed in range(count):
            photo(colour, 50 + seed).save(f"test/{colour}/{seed}.png")
    photo("green", 60).save("test/blue/wrong.png")
    photo("green", 2).resize((96, 72)).save("test/green/copy.jpg", quality=95)


def test_score_counts_confusions_strangers_and_copies(tiny, test_folder, capsys):
    assert main(f"score test --support support --backbone {tiny} --json s.json".split()) == 0
    (out, err), found = capsys.readouterr(), json.loads(Path("s.json").read_text())
    interval = 100 * np.array(stats.binomtest(11, 12).proportion_ci(method="wilson"))
    assert found["accuracy"] == pytest.approx(100 * 11 / 12) and found["interval"] == pytest.approx(interval)
    assert found["ci95"] == pytest.approx(np.ptp(interval) / 2)
    assert found["classes"] == {"blue": {"right": 5, "photos": 6}, "green": {"right": 6, "photos": 6}}
    assert found["confused"] == [{"class": "blue", "taken_for": "green", "photos": 1}]
    assert found["strangers"] == {"refused": 0, "photos": 1} and "white" in err
    assert found["duplicates"] == [["test/green/copy.jpg", "support/green/2.png"]]
    assert "11 of 12" in out and "WARNING" in out


def test_score_prints_class_names_as_text(tiny, test_folder, capsys):
    for folder in "support", "test":
        Path(folder, "green").rename(Path(folder, "a|*b*\n<i>"))
    assert main(f"score test --support support --backbone {tiny}".split()) == 0
    assert capsys.readouterr().out.count(r"| a\|\*b\* \<i\> |") == 2  # As a class, and as a wrong answer.


def test_score_names_folders_that_match_no_class_and_bad_files(tiny, test_folder):
    classifier = fsljax.Classifier(tiny).fit("support")
    shutil.copytree("test/blue", "other/Blue")
    shutil.copytree("test/green", "other/Green")
    with pytest.raises(ValueError, match=r"No test class .*Blue"):
        classifier.score("other")
    Path("test/blue/broken.png").write_bytes(b"text")
    with pytest.raises(ValueError, match=r"broken\.png"):
        classifier.score("test")
    assert classifier.score("test", skip_unreadable=True).counts == (11, 12)


def test_the_estimator_clones_cross_validates_and_pickles(tiny, folders):
    paths = [
        str(path) for colour in ("green", "blue") for path in sorted(Path("support", colour).iterdir())[:6]
    ]
    labels, estimator = [10] * 6 + [9] * 6, FewShotClassifier(tiny)
    assert cross_val_score(clone(estimator), paths, labels, cv=2, error_score="raise").tolist() == [1, 1]
    estimator.fit([Path(path).read_bytes() for path in paths], labels)
    queries = ["queries/blue.png", Image.open("queries/green.png")]
    chances = estimator.predict_proba(queries)
    assert estimator.classes_.tolist() == [9, 10] and estimator.predict(queries).tolist() == [9, 10]
    np.testing.assert_allclose(
        chances.max(1), [answer.score for answer in estimator.classifier_.predict(queries)]
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(queries), chances)


def test_the_estimator_refuses_feature_rows_and_missing_labels(tiny, photo):
    photos = [photo("blue", 0), photo("green", 0)]
    estimator = FewShotClassifier(tiny, "soft-kmeans", transductive=True).fit(photos, [0, 1])
    with pytest.raises(ValueError, match="not features"):
        estimator.predict(np.random.default_rng(0).random((12, 16)))
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(photos, [0, np.nan])


def test_a_failed_fit_leaves_the_estimator_as_it_was(tiny, photo):
    photos, estimator = [photo("blue", 0), photo("green", 0)], FewShotClassifier(tiny)
    with pytest.raises(ValueError, match="#1"):
        estimator.fit([photos[0], b"no image"], ["x", "y"])
    with pytest.raises(NotFittedError):
        estimator.predict(photos)
    estimator.fit(photos, ["blue", "green"])
    with pytest.raises(ValueError, match="#1"):
        estimator.fit([photos[0], b"no image"], ["x", "y"])
    with pytest.raises(ValueError, match="continuous"):
        estimator.fit(photos, [0.5, 1.7])
    assert estimator.predict(photos).tolist() == ["blue", "green"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_estimator_asks_for_no_matrix_and_expects_one_shot(tiny, photo):
    estimator = FewShotClassifier(tiny, "proto").fit([photo("red", seed) for seed in range(24)], range(24))
    assert not get_tags(estimator).input_tags.two_d_array and len(estimator.classes_) == 24


def test_embed_gives_the_backbones_features_in_order(tiny):
    backbone = fsljax.load_backbone(tiny)
    backbone.config.crop_fraction = 1.0
    pixels = np.random.default_rng(0).integers(0, 256, (11, 32, 32, 3), np.uint8)
    np.testing.assert_allclose(fsljax.embed(pixels, backbone), backbone(pixels / 255), atol=1e-5)
    assert fsljax.embed([], backbone).shape == (0, 16)
    with pytest.raises(UserError, match="#1") as refusal:
        fsljax.embed([pixels[0], b"no image"], backbone)
    assert "--skip" not in str(refusal.value)


@pytest.mark.parametrize("spelling", ["ble\u0301", "bl\udcc3\udca9"], ids=["macOS", "ASCII locale"])
def test_another_spelling_of_a_known_class_is_that_class(tiny, photo, spelling):
    classifier = fsljax.Classifier(tiny).fit([photo("blue", 0), photo("green", 0)], ["blé", "green"])
    assert classifier.score([photo("blue", 50)], [spelling]).classes == {"blé": (1, 1)}
    assert list(classifier.add([photo("blue", 1)], spelling).classes) == ["blé", "green"]
