"""The command line on a tiny run, in this process."""

import dataclasses
import hashlib
import json
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from orbax.checkpoint import v1 as orbax

from fsljax import cli, methods, weights
from fsljax.config import CosConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.sources import open_dataset
from fsljax.data.survey import survey
from fsljax.features.embed import Embedder
from fsljax.features.extract import Extractor
from fsljax.features.views import random_boxes
from fsljax.foreground import seek
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.pipeline import foreground
from fsljax.runs import Run, load_backbone, lock
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.weights import checkpoint_items

EPISODES = ["--way", "3", "--shot", "2", "--queries", "3", "--episodes", "20"]
COSINE_ONLY = [
    "--config.pretrain.objective=none",
    "--config.train.foreground=none",
    "--config.eval.methods=proto",
]


@pytest.fixture(scope="module")
def command(tiny_config, tiny_data):
    def run(workdir, *extra):
        return cli.main(
            ["run", "--config", tiny_config, "--data", str(tiny_data), "--workdir", str(workdir), *extra]
        )

    return run


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "a"
    assert command(folder) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def contents(folder):
    return {str(f): hashlib.md5(f.read_bytes()).hexdigest() for f in folder.rglob("*") if f.is_file()}


def accuracies(file):
    return [row["accuracy"] for row in json.loads(file.read_text())["results"]]


def test_a_run_leaves_every_stages_output(finished):
    content = json.loads((finished / "results.json").read_text())
    assert content["format"] == storage.FORMAT and content["protocol"]["input_resolution"] == 8
    assert [(row["method"], row["shot"], row["episodes"]) for row in content["results"]] == [
        ("proto", 2, 20),
        ("soc", 2, 20),
    ]
    assert content["protocol"]["training_precision"] == "float32"
    assert min(accuracies(finished / "results.json")) > 45
    _, arrays = storage.read_arrays(finished / "results-episodes.npz", "episodes")
    assert arrays["accuracies_1"].mean() == pytest.approx(content["results"][1]["accuracy"])
    assert all(
        (finished / name).exists() for name in ("cos/crops.png", "results-soc.png", "tensorboard/train")
    )
    assert [line["step"] for line in read_metrics(finished) if "loss" in line] == [*range(1, 11)] * 2


def test_the_best_checkpoint_is_used_and_plain_orbax_reads_it(finished):
    validations = [m for m in read_metrics(finished) if m["stage"] == "train" and "validation_accuracy" in m]
    best = max(validations, key=lambda line: line["validation_accuracy"])["step"]
    backbone, progress = Run(finished).backbone()
    stored = orbax.load_checkpointables(finished / "train" / str(best))["backbone"]
    assert progress.kept_step == best
    np.testing.assert_array_equal(stored["blocks.0.conv.kernel"], backbone.blocks[0].conv.kernel[...])


def test_the_same_command_again_changes_nothing(command, copy, capsys):
    before = contents(copy)
    assert command(copy) == 0
    assert contents(copy) == before and "| soc" in capsys.readouterr().out


def test_eval_mode_restores_and_writes_beside_the_first_results(copy, capsys):
    before = contents(copy)
    assert cli.main(["run", "--workdir", str(copy), "--mode", "eval"]) == 0
    assert (
        contents(copy) == before and f"{accuracies(copy / 'results.json')[1]:.2f}" in capsys.readouterr().out
    )
    assert (
        cli.main(["run", "--workdir", str(copy), "--mode", "eval", "--config.eval.methods=proto,tcpr+proto"])
        == 0
    )
    assert before.items() <= contents(copy).items() and (copy / "bank.npz").exists()
    assert accuracies(copy / "results-2.json")[0] == accuracies(copy / "results.json")[0]
    assert cli.main(["run", "--workdir", str(copy), "--mode", "eval", "--config.seed=4"]) == 1


def test_eval_mode_can_change_the_precision_and_then_makes_its_own_bank(copy):
    flags = ["run", "--workdir", str(copy), "--mode", "eval", "--config.eval.methods=simpleshot"]
    assert cli.main(flags) == 0
    bank = (copy / "bank.npz").read_bytes()
    with mock.patch.object(Extractor, "extract", autospec=True, side_effect=Extractor.extract) as extract:
        assert cli.main([*flags, "--config.precision=bfloat16"]) == 0
    assert [call.args[0].name for call in extract.call_args_list] == ["tiny/train", "tiny/test"]
    rows = [json.loads((copy / f"results-{n}.json").read_text())["results"][0] for n in (2, 3)]
    assert [row["precision"] for row in rows] == ["float32", "bfloat16"]
    assert (copy / "bank.npz").read_bytes() == bank


def test_evaluate_features_export_and_import_all_give_the_runs_numbers(finished, tiny_data, tmp_path):
    def evaluate(*arguments):
        assert (
            cli.main(["evaluate", *map(str, arguments), *EPISODES, "--json", str(tmp_path / "r.json")]) == 0
        )
        return accuracies(tmp_path / "r.json")

    expected = accuracies(finished / "results.json")
    assert evaluate(tiny_data, "--backbone", finished, "--method", "proto,soc") == expected
    flags = ["--backbone", str(finished), "--views", "crops", "--output", str(tmp_path / "f.npz")]
    assert cli.main(["features", str(tiny_data), *flags]) == 0
    assert evaluate(tmp_path / "f.npz", "--method", "soc") == expected[1:]
    assert cli.main(["export", str(finished), str(tmp_path / "w.safetensors")]) == 0
    assert cli.main(["import", str(tmp_path / "w.safetensors"), "--workdir", str(tmp_path / "imported")]) == 0
    assert evaluate(tiny_data, "--backbone", tmp_path / "imported") == expected[:1]


def test_outputs_do_not_replace_a_runs_results_or_stored_features(copy, tiny_data, capsys):
    before, flags = contents(copy), [str(tiny_data), "--backbone", str(copy)]
    assert cli.main(["evaluate", *flags, *EPISODES, "--json", str(copy / "results.json")]) == 1
    assert cli.main(["features", *flags, "--output", str(copy / "cos" / "boxes.npz")]) == 1
    assert contents(copy) == before
    flags[0] += "/test"
    assert cli.main(["features", *flags, "--split", "train", "--output", str(copy / "bank2.npz")]) == 0
    assert "taken whole" in capsys.readouterr().err


def test_training_classes_are_never_scored_silently(finished, tiny_data, tmp_path, capsys):
    for index in range(3):
        shutil.copytree(tiny_data / "train" / f"base{index}", tmp_path / f"renamed{index}")
    assert cli.main(["evaluate", str(tmp_path), "--backbone", str(finished), *EPISODES]) == 0
    output = capsys.readouterr()
    assert "trained on 3 classes" in output.err and "WARNING" in output.out


def test_exported_and_inherited_weights_remember_their_training_classes(
    command, finished, tiny_data, tmp_path, capsys
):
    export = tmp_path / "w.safetensors"
    assert cli.main(["export", str(finished), str(export)]) == 0
    swapped = shutil.copytree(tiny_data / "train", tmp_path / "swapped" / "test").parent
    shutil.copytree(tiny_data / "test", swapped / "train")
    idle = "--config.pretrain.objective=none", "--config.train.objective=none", "--config.eval.methods=proto"
    assert command(tmp_path / "run", "--data", str(swapped), f"--config.init={export}", *idle) == 0
    assert "trained on 4 classes" in capsys.readouterr().err


def test_a_run_that_trains_nothing_serves_as_a_backbone(command, tiny_data, tmp_path):
    assert command(tmp_path / "run", *COSINE_ONLY, "--config.train.objective=none") == 0
    flags = ["--backbone", str(tmp_path / "run"), *EPISODES, "--json", str(tmp_path / "r.json")]
    assert cli.main(["evaluate", str(tiny_data), *flags]) == 0
    assert accuracies(tmp_path / "r.json") == accuracies(tmp_path / "run" / "results.json")


def test_a_bank_of_the_scored_images_is_marked_and_like_named_sets_stay_apart(finished, tiny_data, capsys):
    test, val = str(tiny_data / "test"), str(tiny_data / "val")
    flags = ["--backbone", str(finished), "--method", "tcpr+proto", "--base", test, *EPISODES]
    assert cli.main(["evaluate", test, val, val, *flags]) == 0
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert ["transductive" in line for line in lines] == [True, False, False] and "val (2)" in lines[2]


def test_an_unsplit_folder_is_split_once_and_evaluated_on_that_split(
    command, finished, make_folders, tmp_path, capsys
):
    data = make_folders(tmp_path / "flat", {f"class{i}": 6 for i in range(9)})
    tuned = [f"--config.init={finished}", "--config.pretrain.objective=none", "--config.train.steps=2"]
    assert command(tmp_path / "run", "--data", str(data), *tuned, "--config.eval.methods=proto") == 0
    assert ", ".join(Run(tmp_path / "run").data()["splits"]["test"]["classes"]) in capsys.readouterr().err
    flags = ["--backbone", str(tmp_path / "run"), *EPISODES, "--json", str(tmp_path / "r.json")]
    assert cli.main(["evaluate", str(data), *flags]) == 0
    assert accuracies(tmp_path / "r.json") == accuracies(tmp_path / "run" / "results.json")


def test_cos_boxes_are_the_kernels_top_crops_and_resume_by_class(finished, tiny_data, tmp_path, monkeypatch):
    images, backbone = (
        survey(open_dataset(str(tiny_data)).splits["train"]),
        load_backbone(finished / "pretrain"),
    )
    found = ForegroundBoxes.load(finished / "cos" / "boxes.npz")
    rows = np.flatnonzero(images.labels == 1)
    boxes = random_boxes(images.take(rows), np.column_stack([0 * rows, rows]), 4)
    features = Embedder(backbone)(images.take(rows), boxes)
    scores = np.asarray(
        methods.foreground_scores(features, jax.random.fold_in(jax.random.key(0), 1), clusters=2)
    )
    best = np.argsort(-scores)[:, :3]
    assert found.names == list(images.names)
    np.testing.assert_allclose(found.scores[rows], np.take_along_axis(scores, best, 1), atol=1e-5)
    np.testing.assert_array_equal(found.boxes[rows], np.take_along_axis(boxes, best[..., None], 1))

    arguments = backbone, images, CosConfig(crops=4, clusters=2), 0, storage.locate(tmp_path)
    seek.seek_foreground(*arguments)
    next(tmp_path.glob("*-2.npz")).unlink()
    sought, original = [], seek._seek
    monkeypatch.setattr(seek, "_seek", lambda *given: sought.append(given[2]) or original(*given))
    np.testing.assert_array_equal(seek.seek_foreground(*arguments).scores, found.scores)
    assert sought == [[2]]


def test_a_half_written_checkpoint_falls_back_to_the_one_before(command, copy, finished, capsys):
    for file in (copy / "train" / "10" / "backbone").rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:20])
    (copy / "results.json").unlink()
    assert command(copy) == 0
    assert "Going back" in capsys.readouterr().err
    assert weights.fingerprint(load_backbone(copy)) == weights.fingerprint(load_backbone(finished))
    assert [m.get("loss") for m in read_metrics(copy)] == [m.get("loss") for m in read_metrics(finished)]


@pytest.mark.parametrize("item", ["backbone", "progress"])
def test_evaluating_a_damaged_checkpoint_gives_one_line_that_names_it(copy, item, capsys):
    folder = copy / "train" / str(Run(copy).backbone()[1].kept_step if item == "backbone" else 10)
    for file in (folder / item).rglob("*"):
        if file.is_file() and (content := bytearray(file.read_bytes())):
            content[len(content) // 2] ^= 4
            file.write_bytes(content)
    assert cli.main(["run", "--workdir", str(copy), "--mode", "eval"]) == 1
    (message,) = capsys.readouterr().err.partition(f"Folder:  {copy}\n")[2].splitlines()
    assert str(folder) in message and "damaged" in message


@pytest.mark.parametrize("steps", [(10, 9), (9,)], ids=["finished", "unfinished"])
def test_a_damaged_best_checkpoint_is_replaced_only_in_an_unfinished_stage(command, copy, steps, capsys):
    (copy / "results.json").unlink()
    for step in 10, 9:
        file = copy / "train" / str(step) / "progress" / "data.json"
        storage.write_json(file, storage.read_json(file) | {"kept_step": 1, "best_accuracy": 101})
    for folder in (copy / "train").iterdir():
        if int(folder.name) not in steps:
            shutil.rmtree(folder)
    status, said = command(copy), capsys.readouterr().err
    assert "train/1 is damaged" in said
    if 10 in steps:
        assert status == 1 and "afresh" not in said
    else:
        assert status == 0 and "afresh" in said and Run(copy).backbone()[1].kept_step == 10


def test_other_rounding_resumes_but_other_boxes_do_not(command, copy, monkeypatch, capsys):
    real = foreground.fusion_from_cos
    for changed, status in ("probabilities", 0), ("boxes", 1):

        def nudged(*given, changed=changed):
            fusion = real(*given)
            return dataclasses.replace(fusion, **{changed: np.nextafter(getattr(fusion, changed), 0)})

        monkeypatch.setattr(foreground, "fusion_from_cos", nudged)
        assert command(copy) == status
    assert "trained from other COS boxes" in capsys.readouterr().err


def test_sigterm_and_a_full_disk_lose_nothing(command, copy, finished, monkeypatch, capsys):
    shutil.rmtree(copy / "train")
    (copy / "results.json").unlink()
    write = MetricsLog.write

    def interrupted(log, step, figures):
        write(log, step, figures)
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    def no_space(path, *_, **__):
        path.with_name(f"{path.name}.orbax-checkpoint-tmp").mkdir()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "write", interrupted)
        assert command(copy) == 143 and (copy / "train" / "4").exists()
        patch.setattr(checkpoint_items, "write", no_space)
        assert command(copy) == 1 and "No space left" in capsys.readouterr().err
    assert command(copy) == 0
    assert weights.fingerprint(load_backbone(copy)) == weights.fingerprint(load_backbone(finished))
    assert accuracies(copy / "results.json") == accuracies(finished / "results.json")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(command, tmp_path, capsys):
    rate = "--config.train.optimizer.learning_rate=1e12"
    assert (
        command(
            tmp_path,
            *COSINE_ONLY,
            rate,
            "--config.runtime.checkpoint_every=1",
            "--config.train.validation.every=0",
        )
        == 1
    )
    assert "last good checkpoint" in capsys.readouterr().err and not (tmp_path / "results.json").exists()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(nnx.state(load_backbone(tmp_path))))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--data", "nowhere"], "no folder 'nowhere'"),
        (["--config.eval.way=4"], "3 classes, too few for 4-way"),
        (["--config.train.validation.shot=6"], "'val0' (8)"),
        (["--config.backbone.image_size=2"], "at least 4"),
        (["--config.train.foreground=boxes"], "boxes.csv"),
        (["--mode", "eval"], "no checkpoint"),
        (["--wrokdir", "x"], "Unknown argument --wrokdir"),
        (["--config", "cosoc"], "cosoc:small"),
        (["--config", "cosoc:smal"], "Did you mean 'small'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(command, tmp_path, capsys, extra, message):
    assert command(tmp_path / "run", *extra) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_another_config_other_data_or_a_second_run_is_refused(command, copy, tiny_data, tmp_path, capsys):
    before = contents(copy)
    assert command(copy, "--config.seed=1") == 1 and "seed is 0 there and 1 here" in capsys.readouterr().err
    with lock.exclusive(storage.locate(copy)):
        assert command(copy) == 1 and "Another run" in capsys.readouterr().err
    moved = shutil.copytree(tiny_data, tmp_path / "moved")
    shutil.copy(moved / "train/base0/0.png", moved / "train/base0/1.png")
    assert command(copy, "--data", str(moved)) == 1 and "are not those" in capsys.readouterr().err
    (moved / "test/test0/0.png").write_bytes(b"no image")
    assert command(copy, "--data", str(moved)) == 1 and "test/test0/0.png" in capsys.readouterr().err
    assert contents(copy) == before


def test_a_lease_keeps_others_out_only_while_its_holder_lives(tmp_path):
    folder = storage.locate(tmp_path)
    (folder / ".lease").write_text("left by a killed run")
    with (
        lock.lease(folder, period=0.02),
        pytest.raises(UserError, match="Another run"),
        lock.lease(folder, 0.5),
    ):
        pass
    assert not (folder / ".lease").exists()
