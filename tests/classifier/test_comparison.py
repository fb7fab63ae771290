"""`fsljax score` with several choices and with a threshold, against separate runs of each."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fsljax import Classifier
from fsljax.classifier import calibration
from fsljax.classifier.intervals import difference_interval
from fsljax.cli import main
from fsljax.learners.prototypes import Prototypes


@pytest.fixture
def mixed(folders, photo):
    """Test photos that fade from blue to green, with labels on both sides of the middle, and others."""
    for name, shares in {"blue": np.linspace(0, 0.6, 9), "green": np.linspace(0.4, 1, 9)}.items():
        Path("test", name).mkdir(parents=True)
        for seed, share in enumerate(shares, 50):
            Image.blend(photo("blue", seed), photo("green", seed), share).save(f"test/{name}/{seed}.png")
    Image.new("RGB", (64, 48)).save("test/blue/blank.png")
    Path("test/white").mkdir()
    photo("white", 0).save("test/white/0.png")
    return sorted(Path("test").glob("[bg]*/*"))


def test_each_row_is_that_of_a_separate_run_and_is_paired_with_the_first(mixed, tiny, write_backbone, capsys):
    other = write_backbone("a|*b*.safetensors", seed=1)
    line = ["score", "test", "--support", "support", "--json", "s.json"]
    assert main([*line, "--method", "adapt, proto", "--backbone", f"{tiny},{other}"]) == 0
    results = json.loads(Path("s.json").read_text())["results"]
    pairs = [(backbone, method) for backbone in (str(tiny), other) for method in ("adapt", "proto")]
    assert [(row["backbone"], row["method"]) for row in results] == pairs
    assert capsys.readouterr().out.count(r"| a\|\*b\*.safetensors ") == 2
    first, last = (
        np.array(
            [a.label == Path(a.path).parent.name for a in Classifier(*pair).fit("support").predict(mixed)]
        )
        for pair in (pairs[0], pairs[-1])
    )
    gain = results[-1]["gain"]
    assert (gain["gained"], gain["lost"]) == ((last & ~first).sum(), (first & ~last).sum())
    assert gain["points"] == pytest.approx(results[-1]["accuracy"] - results[0]["accuracy"])
    assert results[0]["gain"] is None and all(row["fit_seconds"] > 0 for row in results)

    shutil.copy(other, "one,two.safetensors")
    assert main([*line, "--method", "proto", "--backbone", "one,two.safetensors"]) == 0
    alone = json.loads(Path("s.json").read_text())
    assert alone["kind"] == "score" and "results" not in alone
    for key in "accuracy", "ci95", "interval", "classes", "confused", "strangers", "duplicates":
        assert alone[key] == results[-1][key]


@pytest.mark.parametrize(
    "flags",
    [
        "--method adapt,protto",
        "--method ,",
        "--quality fast,bestt",
        "--method adapt,soc --unlabelled test",
        "--unlabelled test --unlabelled typo",
    ],
)
def test_a_mistake_in_a_later_row_costs_no_fit(flags, mixed, tiny, capsys, monkeypatch):
    monkeypatch.setattr(Classifier, "add", lambda *args, **kwargs: pytest.fail("It was fitted."))
    assert main(f"score test --support support --backbone {tiny} {flags}".split()) == 1
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--method logistic:c=1,logistic:c=9", ["logistic:c=1", "logistic:c=9"]),
        ("--method proto,simpleshot --base support", ["proto", "simpleshot"]),
        ("--method listed:sizes=1,2", []),
    ],
)
def test_methods_keep_their_own_settings_and_bank(flags, expected, mixed, tiny, monkeypatch):
    class Listed(Prototypes):
        name = "listed"
        sizes: tuple[int, ...] = ()

    monkeypatch.setitem(Prototypes.kinds, "listed", Listed)
    assert main(f"score test --support support --backbone {tiny} --json s.json {flags}".split()) == 0
    assert [row["method"] for row in json.loads(Path("s.json").read_text()).get("results", [])] == expected


def test_each_threshold_refuses_what_it_would_if_it_were_set(mixed, tiny, capsys, monkeypatch):
    validations, scenes = [], calibration.scenes
    monkeypatch.setattr(calibration, "scenes", lambda support: validations.append(1) or scenes(support))
    line = f"score test --support support --backbone {tiny} --threshold auto:15% --json s.json"
    assert main(line.split()) == 0
    rows = json.loads(Path("s.json").read_text())["thresholds"]
    assert len(validations) == 1
    tried = [row["threshold"] for row in rows]
    assert {None, "auto:15%", "auto:20%", 0.9} <= set(tried) and "auto:1%" not in tried
    assert rows[0]["errors"] > 0 and len({row["refused"] for row in rows}) > 1
    assert "errors that remain" in capsys.readouterr().out
    classifier = Classifier(tiny).fit("support")
    for row in rows:
        classifier.threshold = row["threshold"]
        answers = classifier.predict(mixed)
        assert row["refused"] == sum(answer.label is None for answer in answers)
        assert row["errors"] == sum(a.label not in (None, Path(a.path).parent.name) for a in answers)
        assert row["strangers_refused"] == (classifier.predict("test/white")[0].label is None)


@pytest.mark.parametrize(("gained", "lost"), [(0.15, 0.05), (0.3, 0.3)])
def test_the_paired_interval_covers_the_true_gain(gained, lost):
    draws = np.random.default_rng(0).multinomial(60, [gained, lost, 1 - gained - lost], 4000)
    low, high = np.array([difference_interval(a, b, 60) for a, b, _ in draws]).T
    truth = 100 * (gained - lost)
    assert ((low < truth) & (truth < high)).mean() == pytest.approx(0.95, abs=0.02)


def test_the_report_gives_an_interval_and_advises_only_if_the_accuracy_is_low(folders, tiny):
    def report():
        classifier = Classifier(tiny).fit("support")
        classifier.report("report.html")
        return Path("report.html").read_text("utf-8"), classifier.review()

    assert "--quality" not in report()[0]
    for seed in range(4):
        Path(f"support/blue/{seed}.png").rename(f"support/green/blue{seed}.png")
    page, review = report()
    right, count = map(sum, zip(*review.tested.values(), strict=True))
    low, high = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert f"{100 * low:.1f} to {100 * high:.1f}" in page and "--quality" in page
