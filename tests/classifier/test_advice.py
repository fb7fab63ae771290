"""What a classifier says about its own answers."""

import base64
import io
import re

import pytest
from PIL import Image
from scipy import special

from fsljax import Classifier
from fsljax.classifier.review import suspects
from fsljax.classifier.thresholds import check_enough_photos, false_reject_rate, parse_threshold
from fsljax.core.errors import UserError
from fsljax.learners.adapt import Adapt
from tests.classifier.test_calibration import calibrated, clusters, rows_of


@pytest.mark.parametrize(
    ("typed", "kept"),
    [("Auto", "auto"), ("auto:10%", "auto:10%"), ("auto: 2.5 %", "auto:2.5%"), ("auto:0.07", "auto:7%")],
)
def test_a_rate_of_wrong_refusals_is_read(typed, kept):
    assert parse_threshold(typed) == kept == parse_threshold(kept)


@pytest.mark.parametrize("typed", ["auto:10", "auto:0%", "auto:100%", "auto:", "auto:-1%"])
def test_an_impossible_rate_is_refused(typed):
    with pytest.raises(UserError, match="auto:10%"):
        parse_threshold(typed)


def test_a_hard_task_is_calibrated_refuses_at_the_rate_asked_and_accuses_few():
    features, labels = clusters([40] * 6, 1.5)
    fit, (queries, truth) = calibrated(Adapt(), features, labels), clusters([200] * 6, 1.5, 1)
    found = fit.fitted(rows_of(queries))
    scores = special.softmax(fit.inverse_temperature * found.scores, axis=1)
    assert scores.max(1).mean() == pytest.approx((scores.argmax(1) == truth).mean(), abs=0.05)
    for threshold, rate in ("auto", 0.05), ("auto:25%", 0.25):
        refused = (found.familiarity < fit.rejection_threshold(false_reject_rate(threshold))).mean()
        assert abs(refused - rate) < 3 * (rate * (1 - rate) / len(labels)) ** 0.5  # A quantile's own error.
    assert (fit.held_out.predicted != labels).sum() > 25 and len(suspects(fit.held_out)) <= 3


@pytest.mark.parametrize("count", [0, 2, 3, 6, 18])
def test_a_rate_is_suggested_only_if_it_would_serve(count):
    with pytest.raises(UserError) as refusal:
        check_enough_photos(count, 0.05, 2)
    rates = [int(text) / 100 for text in re.findall(r"auto:(\d+)%", str(refusal.value))]
    assert [rate * (count + 1) >= 1 for rate in rates] == [True] * (count > 0)


def test_the_rate_is_saved_and_sets_how_many_photos_are_needed(tiny, folders):
    classifier = Classifier(tiny, threshold="auto:20%").fit("support")
    classifier.save("saved.npz")
    loaded = Classifier.load("saved.npz")
    assert loaded.threshold == "auto:20%" and loaded.predict("queries") == classifier.predict("queries")
    assert loaded.predict("queries/white.png")[0].status == "unknown"
    loaded.threshold = "auto:2%"
    with pytest.raises(UserError, match="at 2% needs 49 different photos"):
        loaded.predict("queries")


def test_the_report_says_what_to_do_next(tiny, folders, photo):
    photo("green", 70).save("support/blue/wrong.png")
    classifier = Classifier(tiny).fit("support")
    classifier.report("report.html", "queries")
    page = (folders / "report.html").read_text(encoding="utf-8")
    sections = dict(re.findall("<h2>(.*?)</h2>(.*?)(?=<h2>|$)", page, re.S))
    assert classifier.review().wanting == ["red"] and "Add photos of red." in sections["What to do next"]
    assert "only for photos like the support" in sections["Cross-validated accuracy"]
    shown = re.findall('title="support/(.*?)"', sections["Confused pairs"])
    assert shown[0] == "blue/wrong.png" and [name[:5] for name in shown[1:3]] == ["green"] * 2
    surest_last = [answer.path for answer in sorted(classifier.predict("queries"), key=lambda a: a.score)]
    assert re.findall('title="(queries.*?)"', sections["Predictions"]) == surest_last != sorted(surest_last)


def test_the_report_has_contents_short_names_and_large_pictures_of_unchanged_files(tiny, folders, photo):
    def pictures():
        page = (folders / "report.html").read_text(encoding="utf-8")
        found = re.findall('class="card"><img src="[^,]*,([^"]*)".*?title=".*?">(.*?)<', page)
        return page, {name: Image.open(io.BytesIO(base64.b64decode(data))).width for data, name in found}

    for path in "support/blue/wrong.png", "queries/green.png":
        photo("green", 70).resize((640, 480)).save(path)
    classifier = Classifier(tiny).fit("support")
    classifier.report("report.html", "queries")
    page, widths = pictures()
    assert widths["wrong.png"] == widths["green.png"] == 320
    links = re.findall('href="#(.*?)">(.*?)<', page)
    assert len(links) == 7 and links == re.findall('id="([^"]*)"></div><h2>(.*?)<', page)
    photo("red", 70).resize((640, 480)).save("support/blue/wrong.png")
    classifier.report("report.html")
    assert pictures()[1]["wrong.png"] == 128


def test_the_report_says_what_it_did_not_check(tiny, folders, photo):
    def page(classifier):
        classifier.report("report.html")
        return (folders / "report.html").read_text(encoding="utf-8")

    lone = page(Classifier(tiny).fit([photo("red", 0), photo("blue", 0)], ["red", "blue"]))
    assert "were not looked for" in lone and "Confused pairs" not in lone
    tuned, plain = (page(Classifier(tiny, m).fit("support")) for m in ("tune:steps=1:batch=4", "adapt"))
    assert "those of the method adapt" in tuned and "those of the method" not in plain


def test_a_class_that_differs_only_in_case_is_named(tiny, folders, photo, caplog):
    classifier = Classifier(tiny).fit("support")
    assert "letter case" not in caplog.text
    classifier.add(photo("red", 50), "Red")
    assert "letter case, and are learnt as two: Red and red" in caplog.text
