import csv
import dataclasses
import logging
import os
from pathlib import Path

import numpy as np
import pytest

from fsljax import Classifier, Layout, cli
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.inputs import labelled
from fsljax.classifier.labelling import Labelling
from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError

FIRST = {0: "blue", 8: "green", 16: "red"}


def rows():
    with open("labels.csv", encoding="utf-8", newline="") as file:
        return [tuple(row) for row in csv.reader(file)][1:]


def read_as_support():
    images = labelled("pile", None, Layout(labels="labels.csv"))
    return {name: images.classes[label] for name, label in zip(images.names, images.labels, strict=True)}


def test_the_answers_are_those_of_a_classifier_that_is_fitted_to_the_file(start, tiny):
    labelling = start()
    assert {answer.guess for answer in labelling.suggest(3)} == {None}
    labelling.label(FIRST | {1: "blue"})
    labelling.progress()
    labelling.label({9: "blue", 17: "red"})  # A wrong label, so that the answers are not all obvious.
    quick = [answer.guess for answer in labelling.answers(range(24)) if answer.guess]
    fitted = Classifier(tiny).fit("pile", layout=Layout(labels="labels.csv"))
    expected = [a for a in fitted.predict("pile") if a.path not in dict(fitted.photos)]
    assert quick == [answer.label for answer in expected]
    found = {answer.path: answer for answer in labelling.predictions()}
    np.testing.assert_allclose(
        [found[a.path].score for a in expected], [a.score for a in expected], atol=1e-3
    )
    assert (found["pile/green1.png"].label, found["pile/green1.png"].score) == ("blue", 1)
    assert labelling.classifier().photos == fitted.photos
    assert labelling.gallery("blue", labelled=True)[0] == 9
    scores = [found[labelling.paths[photo]].score for photo in labelling.gallery("red")]
    assert scores == sorted(scores) != scores[::-1]
    assert labelling.nearest(18, 1)[0].label == "red"


def test_the_suggestions_are_those_of_the_classifier(start, classifier):
    labelling = start()
    assert {answer.name[:3] for answer in labelling.suggest(3)} == {"blu", "gre", "red"}
    labelling.label(FIRST)
    shown = labelling.suggest(5)
    expected = labelling.classifier().suggest("pile", 5)
    assert [labelling.paths[answer.photo] for answer in shown] == [each.path for each in expected]
    assert {a.photo for a in shown}.isdisjoint(
        a.photo for a in labelling.suggest(5, [a.photo for a in shown])
    )


def test_the_running_accuracy_counts_guesses_made_before_labelling_and_survives_a_restart(start):
    labelling = start()
    labelling.label(FIRST)
    labelling.answers([1, 2, 9])
    labelling.label({1: "blue", 2: "red", 9: "green"})
    assert labelling.progress().recent == (2, 3)
    labelling.label({2: "blue"})
    labelling.rename_class("blue", "navy")
    progress = start().progress()
    assert progress.recent == (3, 3)
    counts = [(each.name, each.labelled, each.guessed) for each in progress.classes]
    assert counts == [("navy", 3, 5), ("green", 2, 6), ("red", 1, 7), ("no_class", 0, 0)]


def test_every_change_can_be_undone(start):
    labelling = start()
    changes = [
        lambda: labelling.label(FIRST),
        lambda: labelling.add_class("white"),
        lambda: labelling.label({0: "RED", 3: Labelling.NO_CLASS}),
        lambda: labelling.rename_class("green", "lime"),
        lambda: labelling.rename_class("lime", "red"),
        lambda: labelling.label({0: None}),
        lambda: labelling.remove_class("red"),
    ]
    states = []

    def state():
        return sorted(rows()), [(each.name, each.labelled) for each in labelling.progress(wait=False).classes]

    for change in changes:
        states.append(state())
        change()
        assert state() != states[-1]
    assert states[5][1] == [("blue", 0), ("red", 3), ("white", 0), ("no_class", 1)]
    for earlier in reversed(states):
        labelling.undo()
        assert state() == earlier
    with pytest.raises(UserError, match="nothing to undo"):
        labelling.undo()


def test_any_name_reads_back_as_support_and_after_a_restart(start, pile, write_photo):
    files = ["=1+1.png", "# a.png", " b.png", "sub/blue0.png", "sub/pile/c,d;e.png", "鳥'\".png"]
    for seed, name in enumerate(files):
        write_photo(pile / name, "white", seed)
    classes = ["=cmd()", '<b>"a;b"</b>', "n/a", "unsorted", "3.0", "cat, dog", "cat"]
    labelling = start()
    wanted = {f"pile/{name}": label for name, label in zip([*files, "blue0.png"], classes, strict=True)}
    labelling.label({labelling.paths.index(path): label for path, label in wanted.items()})
    labelling.label({labelling.paths.index("pile/red0.png"): Labelling.NO_CLASS})
    assert not [cell for row in rows() for cell in row if cell.startswith("=")]
    assert read_as_support() == wanted == dict(start().classifier().photos)
    for name in "", " / ", "a\0b", "x" * 300:
        with pytest.raises(UserError, match="needs a name"):
            labelling.label({0: name})


def test_no_label_is_lost_to_a_second_program_a_failed_write_or_an_absent_photo(start, pile, monkeypatch):
    first, second = start(), start()
    first.label({0: "blue"})
    second.label({8: "green"})
    first.label({16: "red"})
    first.undo()
    assert [row[:2] for row in rows()] == [("blue0.png", "blue"), ("green0.png", "green")]

    def full(*_):
        raise StorageError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(storage, "write_bytes", full)
        first.label({1: "navy"})
    assert first.answers([1])[0].label is None
    (pile / "blue0.png").unlink()
    start().label({0: "blue"})
    assert [row[0] for row in rows()] == ["blue0.png", "green0.png", "blue1.png"]


def test_an_edit_by_hand_counts_at_once_and_a_stale_spreadsheet_can_be_undone(start):
    labelling = start()
    labelling.label(FIRST)
    opened = Path("labels.csv").read_text()
    labelling.label({1: "blue", 9: "green"})
    Path("labels.csv").write_text(opened.replace(",red,", ",rose,"))
    assert labelling.classifier().classes == ["blue", "green", "rose"]
    progress = labelling.progress(wait=False)
    assert (progress.last_change, progress.last_change_is_outside) == ("removing 2 labels", True)
    assert labelling.undo() == [1, 9]
    assert [row[1] for row in rows()] == ["blue", "green", "rose", "blue", "green"]
    assert labelling.undo() == [16] and not labelling.progress(wait=False).last_change_is_outside


def test_a_row_may_give_a_path_as_suggest_prints_it(start, pile):
    Path("labels.csv").write_text(f"path,label\npile/blue0.png,blue\n{pile}/red0.png,red\n,lost\n")
    labelling = start()
    assert labelling.progress(wait=False).labelled == 2
    labelling.label({0: "navy\r\tblue"})
    assert rows()[0][:2] == ("pile/blue0.png", "navy blue") and len(rows()) == 3


def test_a_file_from_a_spreadsheet_opens_and_one_with_other_columns_is_left_alone(start):
    Path("labels.csv").write_text(
        "\ufeffMy labels\r\nLabel;Path\r\n\r\nred;red0.png\r\n;red1.png\r\n", "utf-8"
    )
    assert start().classifier().photos == [("pile/red0.png", "red")]
    Path("labels.csv").write_text(text := "path,label,notes\nred0.png,red,precious\n")
    with pytest.raises(UserError, match="would drop any others"):
        start()
    assert Path("labels.csv").read_text() == text


def test_only_new_and_changed_photos_are_embedded_again(start, pile, write_photo, monkeypatch):
    start().label(FIRST)
    embedded, embed = [], Classifier.embed_photos

    def watched(self, images, advance):
        embedded.extend(images.names)
        return embed(self, images, advance)

    monkeypatch.setattr(Classifier, "embed_photos", watched)
    start().sort_into("pile/sorted")
    assert not embedded
    write_photo(pile / "a-new.png", "red", 50)
    write_photo(pile / "blue5.png", "green", 51)
    (pile / "broken.png").write_bytes(b"no picture")
    answers = {os.path.basename(a.path): a.label or a.status for a in start().predictions()}
    assert embedded == ["pile/a-new.png", "pile/blue5.png"]
    expected = {"a-new.png": "red", "blue5.png": "green", "blue6.png": "blue", "broken.png": "unreadable"}
    assert expected.items() <= answers.items()
    for file in Path("cache").rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:-50])
    assert len(start().paths) == 25 and len(embedded) == 27


def test_a_support_in_the_folder_of_the_pile_leaves_the_kept_features_alone(start, pile, monkeypatch):
    support = labelled(["pile/blue0.png", "pile/red0.png"], ["blue", "red"])
    start(support=support)
    monkeypatch.delattr(Classifier, "embed_photos")
    assert len(start(support=support).paths) == 24


def test_only_the_saved_classifier_has_the_threshold_and_the_unlabelled_photos(pile, tiny, monkeypatch):
    fitted, piles = FittedClassifier.fit, []

    def watched(learner, photos, threshold, pile):
        piles.append((threshold, pile is not None))
        return dataclasses.replace(fitted(learner, photos, threshold), pile=pile)

    monkeypatch.setattr(FittedClassifier, "fit", watched)  # Self-training would take long to compile.
    classifier = Classifier(tiny, threshold=0.5)
    classifier.fit(["pile/blue0.png", "pile/red0.png"], ["blue", "red"], unlabelled="pile")
    piles.clear()
    labelling = Labelling("pile", "labels.csv", classifier)
    labelling.label({8: "green"})
    assert labelling.answers([9])[0].guess == "green" and set(piles) == {(None, False)}
    labelling.classifier()
    assert piles[-1] == (0.5, True)


def test_each_pile_has_its_own_labels_and_serving_draws_no_progress_bar(pile, tiny, monkeypatch):
    pytest.importorskip("aiohttp")

    async def serve(labelling, outputs, listener, ready):
        ready("address", "address")
        assert not logging.getLogger("fsljax.core.progress").isEnabledFor(logging.INFO)

    monkeypatch.setattr("fsljax.label.server.serve", serve)
    assert cli.main(["label", "pile/", "--backbone", str(tiny), "--no-browser"]) == 0
    assert [path.name for path in Path().glob("*.csv")] == ["pile-labels.csv"]


def test_photos_like_one_of_no_class_are_set_aside(start, pile, write_photo):
    for seed in range(4):
        write_photo(pile / f"white{seed}.png", "white", seed)
    labelling = start()
    labelling.label(FIRST | {1: "blue", 9: "green", 17: "red", 24: Labelling.NO_CLASS})
    assert sorted(labelling.gallery(Labelling.NO_CLASS)) == [25, 26, 27]
    assert labelling.classifier().classes == ["blue", "green", "red"]
    labelling.sort_into("sorted")
    assert {path.name for path in Path("sorted/unknown").glob("*.png")} == {f"white{i}.png" for i in range(4)}


def test_a_support_counts_as_labelled_and_the_page_overrules_it(start, pile, write_photo):
    write_photo(Path("support/blue/other.png"), "blue", 40)
    write_photo(Path("support/red/same.png"), "green", 0)
    labelling = start(support=labelled("support", None))
    assert labelling.classifier().photos == [("support/blue/other.png", "blue"), ("pile/green0.png", "red")]
    labelling.label({8: "green"})
    assert labelling.classifier().classes == ["blue", "green"]
    assert labelling.nearest(0, 1)[0].name == "support/blue/other.png"
    with pytest.raises(UserError, match="class of the support"):
        labelling.rename_class("blue", "navy")
    with pytest.raises(UserError, match="Only photos of the pile"):
        labelling.label({24: "red"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere", "There is no folder"),
        ("pile --labels labels.xlsx", "must end in .csv"),
        ("pile --port 99999", "Cannot listen"),
        ("pile --sort-into .", "since it holds pile"),
        ("pile --output pile-labels.csv", "different names"),
        ("pile --method tune", "too slow"),
    ],
)
def test_a_mistake_in_the_command_is_explained(pile, tiny, capsys, line, message):
    pytest.importorskip("aiohttp")
    assert cli.main(["label", *line.split(), "--backbone", str(tiny), "--no-browser"]) == 1
    assert message in capsys.readouterr().err
