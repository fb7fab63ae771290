"""The loop of labelling without a browser: sort, correct the folders or the CSV, and learn from that."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fsljax import Classifier, Layout, cli
from fsljax.classifier.inputs import labelled
from fsljax.classifier.prediction_table import HEADER


def test_a_synced_classifier_equals_a_new_one_and_embeds_only_new_photos(tiny, folders, photo, monkeypatch):
    classifier = Classifier(tiny).fit("support")
    Path("support/blue/3.png").rename("support/green/moved.png")
    Path("support/blue/4.png").rename("support/blue/renamed.png")
    shutil.rmtree("support/red")
    Path("support/white").mkdir()
    photo("white", 0).save("support/white/0.png")
    embedded, embed = [], classifier.embed_photos
    monkeypatch.setattr(
        classifier, "embed_photos", lambda new, f: embedded.extend(new.names) or embed(new, f)
    )
    changes = classifier.sync("support")
    assert changes.added == embedded == ["support/white/0.png"]
    assert (changes.moved, changes.removed) == (["support/green/moved.png"], ["support/red/0.png"])
    assert (changes.added_classes, changes.removed_classes) == (["white"], ["red"])
    fresh = Classifier(tiny).fit("support")
    assert classifier.photos == fresh.photos
    np.testing.assert_allclose(classifier.probabilities("queries"), fresh.probabilities("queries"), atol=1e-3)
    assert str(classifier.sync("support")) == "Photos: 0 added, 0 moved, 0 removed."


def test_sorted_folders_and_a_corrected_csv_both_teach_the_classifier(tiny, folders, capsys):
    def predict(line):
        assert cli.main(["predict", *line.split()]) == 0
        return capsys.readouterr().err

    Path("queries/green.png").rename("queries/=green.png")
    Path("queries/broken.png").write_bytes(b"no picture")
    first = f"queries --support support --backbone {tiny} --threshold auto --sort-into queries/out"
    predict(f"{first} --output a.csv --save c.npz")
    assert "0 placed, 4 already there" in predict(first)
    assert Path("queries/out/unknown/white.png").exists() and Path("queries/out/red/red.png").exists()

    Path("queries/out/red/red.png").rename("queries/out/blue/red.png")
    said = predict("--classifier c.npz --support queries/out --sync --save c.npz --threshold off")
    assert "3 added, 0 moved, 21 removed" in said and "Removed classes: red" in said
    assert Classifier.load("c.npz").classes == ["blue", "green"]

    def corrected(old, new):
        Path("b.csv").write_text(Path("a.csv").read_text().replace(old, new).replace(",", ";"))
        images = labelled("queries", None, Layout(labels="b.csv"))
        return {
            Path(name).stem: images.classes[k] for name, k in zip(images.names, images.labels, strict=True)
        }

    assert corrected(",red,", ",rose,") == {"blue": "blue", "=green": "green", "red": "rose"}
    assert corrected("white.png,,", "white.png,white,")["white"] == "white"
    assert "white" not in corrected("white.png,,", "white.png,unknown,")


def refusal(line, capsys):
    assert cli.main(["predict", *line.split()]) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "old, new", [("png,red,", "png,rose,"), ("png,red,", "png,,"), ("white.png,,", "white.png,white,")]
)
def test_new_answers_never_replace_corrected_ones(tiny, folders, capsys, old, new):
    line = f"queries --support support --backbone {tiny} --threshold auto --output a.csv"
    assert cli.main(["predict", *line.split()]) == 0
    as_labels = f"queries --support queries --labels a.csv --backbone {tiny} --output a.csv"
    assert "holds the labels" in refusal(as_labels, capsys)
    corrected = Path("a.csv").read_text().replace(old, new, 1)
    Path("a.csv").write_text(corrected)
    assert "corrected by hand" in refusal(line, capsys)
    assert Path("a.csv").read_text() == corrected


@pytest.mark.parametrize("runner_up, classes", [("green", ["blue"]), ("Unknown", ["Unknown", "blue"])])
def test_unknown_typed_over_a_guess_is_a_class_only_if_the_classifier_has_one(folders, runner_up, classes):
    rows = f"blue.png,blue,0.9,ok,blue,{runner_up},0.1\nred.png,Unknown,0.6,ok,blue,green,0.4\n"
    Path("a.csv").write_text(HEADER + rows)
    assert list(labelled("queries", None, Layout(labels="a.csv")).classes) == classes


def test_syncing_with_an_unrelated_folder_changes_nothing(tiny, folders, photo, capsys):
    Classifier(tiny).fit("support").save("c.npz")
    saved = Path("c.npz").read_bytes()
    for seed, name in enumerate(["snow", "milk"]):
        Path("other", name).mkdir(parents=True)
        photo("white", seed).save(f"other/{name}/0.png")
    said = refusal("--classifier c.npz --support other --sync --save c.npz", capsys)
    assert "no photo and no class" in said and Path("c.npz").read_bytes() == saved


def test_guesses_are_sorted_among_earlier_guesses_but_not_among_examples(tiny, folders, capsys):
    line = f"queries --backbone {tiny} --support support --sort-into"
    assert "mixed with its examples" in refusal(f"{line} support/", capsys)
    assert cli.main(["predict", *line.split(), "out"]) == 0
    assert cli.main(["predict", *line.replace(" support", " out").split(), "out"]) == 0


def test_a_mistyped_flag_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        cli.main(["predict", "--unlabeled=pile"])
    assert "Did you mean --unlabelled?" in capsys.readouterr().err
