"""The files that each earlier release stored still give the numbers that the release gave."""

import csv
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import fsljax
from fsljax.classifier.photos import Photos
from fsljax.core import storage
from fsljax.learners import driver
from fsljax.methods import discriminant
from tests.release import probes
from tests.release.probes import EPISODES, command
from tests.release.stored import assert_same, assert_same_rows, each_release, each_stored, with_blank_unknown


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_same_answers(actual, expected, tolerance=1e-3):
    expected = expected | {"predictions": with_blank_unknown(expected["predictions"])}
    assert_same(actual, expected, tolerance=tolerance)


def assert_same_fit(copy, original):
    """Checks that a classifier kept its stored settings and fitted state. Format 1 stored neither.

    The answers cannot show this. A state that is not recognised is fitted again without a message, which is
    slow for `tune`, and float32 gives nearly the same scores as bfloat16.
    """
    with np.load(copy) as ours, np.load(original) as theirs:
        our_header, their_header = (json.loads(str(arrays["header"])) for arrays in (ours, theirs))
        assert_same(our_header["params"], their_header.get("params", {}))
        for key in theirs:
            if key.startswith("state."):
                np.testing.assert_array_equal(ours[key], theirs[key], err_msg=key)


@each_release
@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_prints_its_table_and_is_left_as_it_was(release):
    before = contents("finished")
    table = command("run --workdir finished")
    assert all(f"{row['accuracy']:.2f}" in table for row in release.expected["run"]["rows"])
    assert before.items() <= contents("finished").items()
    assert not Path("finished/results-2.json").exists()


@each_release
@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_evaluates_to_its_results(release):
    command("run --workdir finished --mode eval --config.eval.methods=proto,soc")
    assert_same_rows(probes.run_rows("finished", "results-2"), release.expected["run"]["rows"][:2])


@each_release
@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_is_reported(release):
    command("report finished")
    page = Path("finished/report.html").read_text()
    assert all(f"{row['accuracy']:.2f}" in page for row in release.expected["run"]["rows"])


@each_stored("stopped", thorough=["stopped-in-pretrain", "stopped-in-cos"])
@pytest.mark.usefixtures("own_copy")
def test_a_stopped_run_ends_as_the_release_would_have(release, name):
    with mock.patch.object(storage, "read_arrays", wraps=storage.read_arrays) as read:
        log = command(f"run --workdir {name}")
    if shard := release.expected["shards"].get(name):
        assert shard in {Path(call.args[0]).name for call in read.call_args_list}
    else:
        assert "from step 4" in log
    assert_same(probes.curves(name), release.expected["run"]["curves"], tolerance=1e-3)
    assert_same_rows(probes.run_rows(name), release.expected["run"]["rows"])
    for file, array in ("cos/boxes.npz", "boxes"), ("cos/boxes.npz", "scores"), ("bank.npz", "vectors"):
        with np.load(f"{name}/{file}") as ours, np.load(f"finished/{file}") as theirs:
            np.testing.assert_allclose(ours[array], theirs[array], atol=1e-3)
    ours, theirs = (orbax.load_checkpointables(Path(run, "train/6").resolve()) for run in (name, "finished"))
    assert ours["progress"]["kept_step"] == theirs["progress"]["kept_step"]
    for key, array in theirs["backbone"].items():
        np.testing.assert_allclose(ours["backbone"][key], array, atol=1e-3, err_msg=key)


@each_stored("weights")
def test_weights_keep_their_fingerprint_and_features(release, name):
    assert_same(probes.backbone(name), release.expected["weights"][name])


@each_release
def test_export_and_import_give_the_releases_weights(release):
    weights = release.expected["weights"]
    command("export finished again.safetensors")
    assert_same(probes.backbone("again.safetensors"), weights["weights/exported.safetensors"])
    command("import weights/closerlook.tar --workdir again --dataset mini")
    assert_same(probes.backbone("again"), weights["imported"])


@each_stored("evaluations", thorough=["views"])
def test_features_packs_and_images_evaluate_alike(release, name):
    arguments, rows = release.expected["evaluations"][name]
    assert_same_rows(probes.evaluate(f"{arguments} {EPISODES}"), rows)


@each_release
@pytest.mark.usefixtures("own_copy")
def test_a_pack_can_stand_in_for_a_runs_images(release):
    command("data check pack")
    shutil.rmtree("data")
    accuracy = release.expected["run"]["rows"][0]["accuracy"]
    assert f"{accuracy:.2f}" in command("run --workdir finished --data pack")


@each_release
@pytest.mark.parametrize(("views", "moved"), [("center", 0), ("crops:3", 0.15)])
def test_features_are_extracted_as_before(release, views, moved):
    """The device's crops round a rare pixel to another level than Pillow did, which moves a few features."""
    output = f"{views.partition(':')[0]}.npz"
    command(f"features data --backbone finished --views {views} --output {output}")
    with np.load(output) as ours, np.load(f"features/{output}") as theirs:
        errors = np.abs(ours["vectors"] - theirs["vectors"]).max(-1)
        assert (errors > 1e-5).mean() <= moved and errors.max() < 2e-3
        np.testing.assert_array_equal(ours["labels"], theirs["labels"])


@each_stored("classifiers")
def test_a_saved_classifier_answers_alike(release, name, tmp_path):
    file, copy = f"classifiers/{name}.npz", tmp_path / "again.npz"
    expected = release.expected["classifiers"][name]
    # Another CPU may round a product to the next bfloat16 number, which is 0.4% away.
    tolerance = 5e-3 if name.endswith("bfloat16") else 1e-3
    classifier = fsljax.Classifier.load(file)
    assert_same_answers(probes.answers(classifier), expected, tolerance)
    classifier.save(copy)
    assert_same_fit(copy, file)
    moved = shutil.copy(
        f"weights/{'dinov2' if name.startswith('dinov2') else 'exported'}.safetensors", tmp_path
    )
    assert_same_answers(probes.answers(fsljax.Classifier.load(copy, backbone=moved)), expected, tolerance)


@pytest.fixture
def without_later_corrections(monkeypatch):
    """Turns off what a new fit does on purpose and the releases did not, so that the rest can be compared.

    The support's classes are uneven, and one of its photos is a stretched copy of another.
    """
    monkeypatch.setattr(discriminant, "_NOISE_KEPT", 0.0)
    monkeypatch.setattr(driver, "_fit_once", jax.jit(lambda *arguments: driver._fit(*arguments)))
    monkeypatch.setattr(Photos, "groups", lambda photos: np.arange(len(photos)))


@each_stored("edits")
@pytest.mark.usefixtures("own_copy", "without_later_corrections")
def test_a_saved_classifier_can_be_reviewed_and_changed_without_its_photos(release, name):
    shutil.rmtree("support")
    ours = probes.reviewed_and_edited(fsljax.Classifier.load(f"classifiers/{name}.npz"))
    theirs = release.expected["edits"][name]
    assert_same(ours["review"], theirs["review"])
    assert_same_answers(ours["edited"], theirs["edited"])


@each_release
@pytest.mark.parametrize(
    "source",
    [
        "--classifier classifiers/proto.npz",
        "--support support --backbone finished --method proto --threshold 0.6",
    ],
)
@pytest.mark.usefixtures("without_later_corrections")
def test_predict_writes_the_releases_answers(release, source):
    command(f"predict queries {source} --output answers.csv --report answers.html --save saved.npz")
    rows = csv.DictReader(io.StringIO(Path("answers.csv").read_text("utf-8")))
    columns = "path", "label", "score", "status"
    ours = [
        {name: row[name] for name in columns} | {"label": row["label"] or None, "score": float(row["score"])}
        for row in rows
    ]
    theirs = [
        {name: row[name] for name in columns}
        for row in with_blank_unknown(release.expected["classifiers"]["proto"]["predictions"])
    ]
    assert_same(ours, theirs, tolerance=1e-3)
    assert "émeu" in Path("answers.html").read_text("utf-8")
