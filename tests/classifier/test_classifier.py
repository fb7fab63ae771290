import copy
import dataclasses
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import fsljax
from fsljax import Classifier
from fsljax.classifier import classifier as module
from fsljax.classifier import queries
from fsljax.core.errors import UserError
from fsljax.features import views
from fsljax.learners import driver
from fsljax.learners.logistic import Logistic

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
def test_an_answer_is_the_same_alone_and_predicting_fits_nothing(tiny, folders, monkeypatch, method):
    monkeypatch.setattr(queries, "CHUNK", 2)
    classifier = Classifier(tiny, method).fit(QUERIES, ["a", "b", "c"])
    fits, together = spy(monkeypatch, driver, "_fit_once"), classifier.predict("support/green")
    for answer in together:
        (alone,) = classifier.predict(answer.path)
        assert (alone.label, alone.nearest, alone.crop) == ("b", QUERIES[1], answer.crop)
        assert alone.score == pytest.approx(answer.score, abs=1e-6)
    assert not fits


def test_queries_are_taken_as_they_are_needed(tiny, folders, monkeypatch):
    monkeypatch.setattr(queries, "CHUNK", 2)
    remaining = iter(QUERIES)
    assert next(Classifier(tiny).fit("support").stream(remaining)).label == "blue"
    assert list(remaining) == QUERIES[2:]


def test_adding_embeds_only_what_is_new_and_equals_fitting(tiny, folders, monkeypatch):
    whole, classifier = Classifier(tiny).fit("support"), Classifier(tiny).fit("support/red", "red")
    calls = spy(monkeypatch, module, "embed_photos")
    classifier.add("support/green", "green").add("support").add("support")
    assert [len(images) for *_, images in calls] == [8, 12]
    # The red photo was embedded alone here, and in a batch there, which rounds differently.
    for ours, fresh in zip(rankings(classifier), rankings(whole), strict=True):
        assert dict(ours) == pytest.approx(dict(fresh), rel=1e-4, abs=0)

    shutil.move("support/blue/1.png", "moved.png")
    shutil.rmtree("support/green")
    (folders / "support/blue/0.png").unlink()
    classifier.remove("green", photos=["support/blue/0.png", "moved.png"])
    assert len(calls) == 2
    for ours, fresh in zip(rankings(classifier), rankings(whole.fit("support")), strict=True):
        assert dict(ours) == pytest.approx(dict(fresh), rel=1e-4, abs=0)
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
    # The planted photo may draw the green one that is most like it into its class, depending on the rounding.
    greens = review.tested["green"][0]
    assert greens >= 7 and review.tested == {"blue": (13, 14), "green": (greens, 8), "red": (0, 0)}
    assert review.accuracy == pytest.approx(100 * (13 + greens) / 22)
    assert review.confused == [("blue", "green", 1)] + [("green", "blue", 1)] * (8 - greens)
    assert [(names[row], other) for row, other, _ in review.suspects] == [("blue/wrong.png", "green")]
    assert [{names[a], names[b]} for a, b in review.duplicates] == [{"blue/3.png", "blue/copy.jpg"}]


@pytest.mark.parametrize("classifier", ["proto", "soc"])
def test_the_deciding_crop_is_the_views_own_box(tiny, folders, photo, monkeypatch, classifier):
    halves = np.array([[0, 0, 0.5, 1], [1, 0, 0.5, 1]], np.float32)  # The right one is mirrored.

    class Halves(views.Views):
        name = "looking"

        def boxes(self, embed, images, seeds):
            return np.broadcast_to(halves, (len(images), 2, 4))

    monkeypatch.setitem(views.Views.kinds, "looking", Halves)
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


@pytest.mark.parametrize("upright", [False, True])
def test_the_default_sees_the_ends_of_a_long_picture(tiny, folders, photo, upright):
    def strip(colour, seed, parts):
        ground = [photo("white", seed + n) for n in range(parts)]
        pixels = np.concatenate([*ground, photo(colour, seed)][:: 1 if seed % 2 else -1], axis=1)
        return pixels.swapaxes(0, 1) if upright else pixels

    colours = ["blue", "green", "red"] * 2
    support, strips = ([strip(c, seed + i // 3, 3) for i, c in enumerate(colours)] for seed in (0, 10))
    tiny = fsljax.load_backbone(tiny)
    tiny.config = dataclasses.replace(tiny.config, squash=False)  # As the pretrained ones are.
    answers = Classifier(tiny).fit(support, colours).predict(strips)
    assert [(answer.label, answer.crop) for answer in answers] == [(c, (0, 0, 1, 1)) for c in colours]
    assert [a.label for a in Classifier(tiny, "proto").fit(support, colours).predict(strips)] != colours
    assert rankings(Classifier(tiny, "whole").fit("support")) == rankings(
        Classifier(tiny, "proto").fit("support")
    )


def test_a_blank_query_is_never_ok_and_two_labels_are_named(tiny, folders, caplog):
    shutil.copy("support/red/0.png", "support/blue/red.png")
    blank, other = Classifier(tiny).fit("support").predict([np.full((9, 9, 3), 7, np.uint8), QUERIES[1]])
    assert (blank.status, blank.label, blank.score, other.label) == ("unknown", None, 0, "green")
    assert "support/blue/red.png = support/red/0.png" in caplog.text


def test_threads_lose_no_class_and_no_crop(tiny, folders, photo):
    classifier = Classifier(tiny).fit(QUERIES, ["a", "b", "c"])

    def work(number):
        classifier.add([photo("white", number)], f"new{number}")
        return classifier.predict(QUERIES)

    with ThreadPoolExecutor(5) as pool:
        answers = [answer for batch in pool.map(work, range(5)) for answer in batch]
    assert len(classifier.classes) == 8
    assert [answer.label for answer in answers] == ["a", "b", "c"] * 5 and all(a.crop for a in answers)


def test_a_failed_change_raises_at_once_and_leaves_the_classifier_as_it_was(
    tiny, folders, photo, monkeypatch
):
    classifier = Classifier(tiny).fit("support")
    before = classifier.photos, classifier.predict(QUERIES)

    def fail(*arguments):
        raise UserError("The learner failed.")

    monkeypatch.setattr(driver, "_fit_once", fail)
    for change in (
        lambda: classifier.fit(QUERIES, ["a", "b", "c"]),
        lambda: classifier.add(photo("white", 0), "white"),
        lambda: classifier.remove("red"),
    ):
        with pytest.raises(UserError, match="The learner failed"):
            change()
        assert (classifier.photos, classifier.predict(QUERIES)) == before


def test_a_classifier_and_its_copy_do_not_wait_for_each_other(tiny, folders, monkeypatch):
    first = Classifier(tiny).fit("support")
    both_embedding, embed_photos = threading.Barrier(2, timeout=10), module.embed_photos

    def embed_together(*arguments):
        both_embedding.wait()
        with one_at_a_time:  # Two threads must not run programs on the tests' four devices at once.
            return embed_photos(*arguments)

    one_at_a_time = threading.Lock()
    monkeypatch.setattr(module, "embed_photos", embed_together)
    with ThreadPoolExecutor(2) as pool:
        changed = pool.map(lambda each, name: each.add(QUERIES[0], name), [first, copy.deepcopy(first)], "yz")
        assert [each.classes[3:] for each in changed] == [["y"], ["z"]]


def test_a_loaded_classifier_sets_its_threshold_and_reviews_without_fitting(tiny, folders, monkeypatch):
    classifier = Classifier(tiny, threshold="auto:20%").fit("support")
    classifier.save("saved.npz")
    fits, loaded = spy(monkeypatch, driver, "_fit_once"), Classifier.load("saved.npz")
    assert (loaded.predict("queries"), loaded.review()) == (
        classifier.predict("queries"),
        classifier.review(),
    )
    assert not fits


def test_progress_moves_before_the_first_answer_and_counts_every_image(tiny, folders, photo):
    images = [photo("blue", seed) for seed in range(200)] + [b"no image", np.zeros((9, 9), np.uint8)]
    counts = []
    next(Classifier(tiny, image_size=64).fit("support").stream(images, advance=counts.append))
    assert sum(counts) == len(images) and max(counts) <= 64


def test_a_saved_classifier_keeps_its_settings_and_needs_no_refit(tiny, folders, monkeypatch):
    classifier = Classifier(tiny, "logistic").fit("support")
    classifier.save("saved.npz")
    monkeypatch.setattr(Logistic, "c", 50.0)
    fits, loaded = spy(monkeypatch, driver, "_fit_once"), Classifier.load("saved.npz")
    assert rankings(loaded) == rankings(classifier) and not fits
    assert rankings(loaded.remove("red")) == rankings(classifier.remove("red"))


def test_a_transductive_method_answers_only_when_allowed(tiny, folders):
    classifier = Classifier(tiny, "tcpr-transductive+proto", transductive=True).fit("support")
    assert [answer.label for answer in classifier.predict(QUERIES)] == ["blue", "green", "red"]
    assert rankings(classifier, QUERIES[:1])[0] != rankings(classifier)[0]
