"""The loop of labelling without a browser: sort, correct the folders or the CSV, and learn from that."""

import shutil
from pathlib import Path

import numpy as np

from fsljax import Classifier, Layout, cli
from fsljax.classifier.inputs import labelled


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
