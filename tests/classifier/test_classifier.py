import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fsljax
from fsljax import Classifier
from fsljax.classifier import classifier as module
from fsljax.classifier import fitting
from fsljax.core.errors import UserError
from fsljax.core.parts import Part
from fsljax.features import views

QUERIES = [f"queries/{colour}.png" for colour in ("blue", "green", "red")]


def rankings(classifier, images=QUERIES):
    return [answer.ranking for answer in classifier.predict(images)]


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


def test_importing_the_package_and_its_command_needs_no_jax():
    code = "import sys, fsljax.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_folders_paths_arrays_and_pil_images_agree(tiny, folders):
    classifier = Classifier(fsljax.load_backbone(tiny)).fit("support")
    answers = classifier.predict(QUERIES)
    assert [answer.label for answer in answers] == ["blue", "green", "red"]
    assert answers[2].nearest == "support/red/0.png"
    assert sum(score for _, score in answers[0].ranking) == pytest.approx(1)
    paths, labels = zip(*classifier.photos, strict=True)
    stack = np.stack([Image.open(path) for path in paths])
    for images in paths, stack, stack / 255, stack.astype(int), map(Image.fromarray, stack):
        other = classifier.fit(images, np.array(labels)).predict(np.asarray(Image.open(QUERIES[0])))[0]
        assert (other.path, other.label) == ("#0", "blue")
        assert other.score == pytest.approx(answers[0].score, abs=0.01)  # The folds differ.


def test_a_pil_image_is_read_as_its_file_is(tiny, folders, photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo("blue", 50).save("turned.jpg", exif=exif)
    photo("green", 50).quantize(8).save("palette.png", transparency=0)
    classifier, files = Classifier(tiny).fit("support"), ["turned.jpg", "palette.png"]
    assert rankings(classifier, [Image.open(file) for file in files]) == rankings(classifier, files)


@pytest.mark.parametrize("method", ["proto", "soc:search=iterative+crops:3"])
def test_an_answer_is_the_same_alone_and_the_fit_is_made_once(tiny, folders, monkeypatch, method):
    monkeypatch.setattr(module, "_CHUNK", 2)
    classifier = Classifier(tiny, method).fit(QUERIES, ["a", "b", "c"])
    fits, together = spy(monkeypatch, fitting, "fit"), classifier.predict("support/green")
    for answer in together:
        (alone,) = classifier.predict(answer.path)
        assert (alone.label, alone.nearest, alone.crop) == ("b", QUERIES[1], answer.crop)
        assert alone.score == pytest.approx(answer.score, abs=1e-6)
    assert len(fits) == 1


def test_queries_are_taken_as_they_are_needed(tiny, folders, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 2)
    queries = iter(QUERIES)
    assert next(Classifier(tiny).fit("support").stream(queries)).label == "blue"
    assert list(queries) == QUERIES[2:]


def test_adding_embeds_only_what_is_new_and_equals_fitting(tiny, folders, monkeypatch):
    whole, classifier = Classifier(tiny).fit("support"), Classifier(tiny).fit("support/red", "red")
    calls = spy(monkeypatch, module, "embed_photos")
    classifier.add("support/green", "green").add("support").add("support")
    assert [len(images) for *_, images in calls] == [8, 12]
    assert rankings(classifier) == rankings(whole)

    shutil.move("support/blue/1.png", "moved.png")
    shutil.rmtree("support/green")
    (folders / "support/blue/0.png").unlink()
    classifier.remove("green", photos=["support/blue/0.png", "moved.png"])
    assert len(calls) == 2
    assert rankings(classifier) == rankings(whole.fit("support"))
    for arguments, message in [
        ({"classes": "green"}, "no class 'green'"),
        ({"photos": QUERIES[0]}, "not a photo of"),
        ({"classes": ["red", "blue"]}, "every photo"),
    ]:
        with pytest.raises(UserError, match=message):
            classifier.remove(**arguments)


def test_a_saved_classifier_needs_no_photos_but_the_same_weights(tiny, folders, write_backbone):
    shutil.copy(tiny, "mine.safetensors")
    classifier = Classifier("mine.safetensors", "tcpr+proto", threshold=0.4, base="support").fit("support")
    classifier.save("saved.npz")
    shutil.rmtree("support")
    loaded = Classifier.load("saved.npz")
    assert (loaded.predict(QUERIES), loaded.threshold) == (classifier.predict(QUERIES), 0.4)
    loaded.report("report.html", QUERIES)
    assert (folders / "report.html").read_text().count("<img") >= 6

    write_backbone("mine.safetensors", seed=1)
    with pytest.raises(UserError, match=r"not those that saved\.npz was fitted"):
        Classifier.load("saved.npz")
    assert rankings(Classifier.load("saved.npz", tiny)) == rankings(classifier)
    with pytest.raises(UserError, match="not an fsljax classifier"):
        classifier.save(QUERIES[0])


def test_none_of_these(tiny, folders):
    classifier = Classifier(tiny).fit("support")
    (white,) = classifier.predict("queries/white.png")
    assert white.status == "ok"
    for threshold in "auto", (white.score + 1) / 2:
        classifier.threshold = threshold
        (white,) = classifier.predict("queries/white.png")
        assert (white.status, white.label) == ("unknown", None)
    classifier.threshold = "auto"
    assert classifier.predict("support/red")[0].label == "red"
    with pytest.raises(UserError, match=r"needs 19 different photos .* there are 8"):
        classifier.remove("blue").predict(QUERIES)


def test_the_review_finds_what_was_planted(tiny, folders, photo):
    photo("green", 70).save("support/blue/wrong.png")
    photo("blue", 3).resize((128, 96)).save("support/blue/copy.jpg", quality=95)
    classifier = Classifier(tiny).fit("support")
    review, names = classifier.review(), [name.removeprefix("support/") for name, _ in classifier.photos]
    assert review.tested == {"blue": (13, 14), "green": (8, 8), "red": (0, 0)}
    assert review.accuracy == pytest.approx(100 * 21 / 22)
    assert review.confused == [("blue", "green", 1)]
    assert [(names[row], other) for row, other, _ in review.suspects] == [("blue/wrong.png", "green")]
    assert [{names[a], names[b]} for a, b in review.duplicates] == [{"blue/3.png", "blue/copy.jpg"}]


@pytest.mark.parametrize("classifier", ["proto", "soc"])
def test_the_deciding_crop_of_a_view_that_looks_first(tiny, folders, photo, monkeypatch, classifier):
    halves = np.array([[0, 0, 0.5, 1], [1, 0, 0.5, 1]], np.float32)  # The right one is mirrored.

    def looking(embed, images, seeds, *, size: int = 0):
        views.center(embed, images, seeds)
        return embed(images, np.broadcast_to(halves, (len(images), 2, 4)))

    monkeypatch.setitem(views.VIEWS, "looking", Part(looking))
    query = np.concatenate([photo("white", 0), photo("red", 0)], axis=1)
    fitted = Classifier(tiny, f"looking+{classifier}").fit(QUERIES, ["blue", "green", "red"])
    left, right = fitted.predict([query[:, ::-1], query])
    assert (left.label, left.crop, right.crop) == ("red", (0, 0, 0.5, 1), (0.5, 0, 1, 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "tcpr-transductive"}, "transductive"),
        ({"method": "auto"}, "validation classes"),
        ({"method": "box"}, "true boxes"),
        ({"method": "tcpr"}, "--base"),
        ({"base": "somewhere"}, "uses no base"),
        ({"threshold": 80}, "from 0 to 1"),
        ({"threshold": "nan"}, "from 0 to 1"),
    ],
)
def test_impossible_settings_are_refused_before_the_backbone_is_loaded(settings, message):
    with pytest.raises(UserError, match=message):
        Classifier("missing.safetensors", **settings)


def test_mistaken_images_are_explained(tiny, folders):
    classifier = Classifier(tiny)
    for arguments, message in [
        (("support/blue",), "no class folders"),
        ((QUERIES,), "Give labels"),
        ((QUERIES, ["a", "b"]), "3 images but 2 labels"),
        ((np.zeros((3, 20, 20), np.uint8), "a"), r"shape \(3, 20, 20\)"),
        ((np.full((20, 20, 3), -1.0), "a"), "not standardised"),
    ]:
        with pytest.raises(UserError, match=message):
            classifier.fit(*arguments)
    with pytest.raises(UserError, match="Call fit"):
        classifier.predict(QUERIES)
    with pytest.raises(UserError, match="only class"):
        classifier.fit(QUERIES, "a").predict(QUERIES)
