"""What release 108dbda stored opens to the numbers that it gave."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import fsljax
from tests.release import probes
from tests.release.probes import EPISODES, command
from tests.release.stored import EXPECTED, assert_same, assert_same_rows, cases, with_blank_unknown

RUN = EXPECTED["run"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_same_answers(actual, expected):
    assert_same(
        actual, expected | {"predictions": with_blank_unknown(expected["predictions"])}, tolerance=1e-3
    )


@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_prints_its_table_and_is_left_as_it_was():
    before = contents("finished")
    table = command("run --workdir finished")
    assert all(f"{row['accuracy']:.2f}" in table for row in RUN["rows"])
    assert before.items() <= contents("finished").items()
    assert not Path("finished/results-2.json").exists()


@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_evaluates_to_its_results():
    command("run --workdir finished --mode eval --config.eval.methods=proto,soc")
    assert_same_rows(probes.run_rows("finished", "results-2"), RUN["rows"][:2])


@pytest.mark.usefixtures("own_copy")
def test_a_finished_run_is_reported():
    command("report finished")
    page = Path("finished/report.html").read_text()
    assert all(f"{row['accuracy']:.2f}" in page for row in RUN["rows"])


@pytest.mark.parametrize("run", cases(["stopped-in-pretrain", "stopped-in-train"], ["stopped-in-pretrain"]))
@pytest.mark.usefixtures("own_copy")
def test_a_stopped_run_ends_as_the_release_would_have(run):
    assert "from step 4" in command(f"run --workdir {run}")
    assert_same(probes.curves(run), RUN["curves"], tolerance=1e-3)
    assert_same_rows(probes.run_rows(run), RUN["rows"])
    for file, array in ("cos/boxes.npz", "boxes"), ("cos/boxes.npz", "scores"), ("bank.npz", "vectors"):
        with np.load(f"{run}/{file}") as ours, np.load(f"finished/{file}") as theirs:
            np.testing.assert_allclose(ours[array], theirs[array], atol=1e-3)
    ours, theirs = (orbax.load_checkpointables(Path(name, "train/6").resolve()) for name in (run, "finished"))
    assert ours["progress"]["kept_step"] == theirs["progress"]["kept_step"]
    for name, array in theirs["backbone"].items():
        np.testing.assert_allclose(ours["backbone"][name], array, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("source", EXPECTED["weights"])
def test_weights_keep_their_fingerprint_and_features(source):
    assert_same(probes.backbone(source), EXPECTED["weights"][source])


def test_export_and_import_give_the_releases_weights():
    command("export finished again.safetensors")
    assert_same(probes.backbone("again.safetensors"), EXPECTED["weights"]["weights/exported.safetensors"])
    command("import weights/closerlook.tar --workdir again --dataset mini")
    assert_same(probes.backbone("again"), EXPECTED["weights"]["imported"])


@pytest.mark.parametrize("name", cases(EXPECTED["evaluations"], ["views"]))
def test_features_packs_and_images_evaluate_alike(name):
    arguments, rows = EXPECTED["evaluations"][name]
    assert_same_rows(probes.evaluate(f"{arguments} {EPISODES}"), rows)


@pytest.mark.usefixtures("own_copy")
def test_a_pack_can_stand_in_for_a_runs_images():
    command("data check pack")
    shutil.rmtree("data")
    assert f"{RUN['rows'][0]['accuracy']:.2f}" in command("run --workdir finished --data pack")


def test_features_are_extracted_as_before():
    command("features data --backbone finished --views crops:3 --output again.npz")
    with np.load("again.npz") as ours, np.load("features/crops.npz") as theirs:
        np.testing.assert_allclose(ours["vectors"], theirs["vectors"], atol=1e-5)
        np.testing.assert_array_equal(ours["labels"], theirs["labels"])


@pytest.mark.parametrize("name", EXPECTED["classifiers"])
def test_a_saved_classifier_answers_alike(name, tmp_path):
    classifier = fsljax.Classifier.load(f"classifiers/{name}.npz")
    assert_same_answers(probes.answers(classifier), EXPECTED["classifiers"][name])
    classifier.save(tmp_path / "again.npz")
    again = fsljax.Classifier.load(tmp_path / "again.npz", backbone="weights/exported.safetensors")
    assert_same_answers(probes.answers(again), EXPECTED["classifiers"][name])


@pytest.mark.usefixtures("own_copy")
def test_a_saved_classifier_can_be_reviewed_and_changed_without_its_photos():
    shutil.rmtree("support")
    classifier = fsljax.Classifier.load("classifiers/proto.npz")
    assert_same(classifier.review().accuracy, EXPECTED["review"])
    assert_same_answers(probes.edited(classifier), EXPECTED["edited"])


@pytest.mark.parametrize(
    "source",
    [
        "--classifier classifiers/proto.npz",
        "--support support --backbone finished --method proto --threshold 0.6",
    ],
)
def test_predict_writes_the_releases_answers(source):
    command(f"predict queries {source} --output answers.csv --report answers.html --save saved.npz")
    rows = csv.DictReader(io.StringIO(Path("answers.csv").read_text("utf-8")))
    ours = [row | {"label": row["label"] or None, "score": float(row["score"])} for row in rows]
    columns = "path", "label", "score", "status"
    theirs = [
        {name: row[name] for name in columns}
        for row in with_blank_unknown(EXPECTED["classifiers"]["proto"]["predictions"])
    ]
    assert_same(ours, theirs, tolerance=1e-3)
    assert "émeu" in Path("answers.html").read_text("utf-8")
