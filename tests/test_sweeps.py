"""Tests `fsljax run --sweep` and the default folders, on the tiny config."""

import contextlib
import io
import json
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from fsljax import cli, weights
from fsljax.cli.sweep import combinations
from fsljax.config import ObjectiveConfig
from fsljax.config_files import load_config
from fsljax.core.errors import StorageError, UserError
from fsljax.pipeline import reuse, stages
from fsljax.pipeline.default_folder import default_folder, folder_name, folder_to_evaluate
from fsljax.runs import Run, load_backbone
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.weights.checkpoint import Checkpoints
from tests.bucket import Bucket

RATES = ["--sweep", "train.optimizer.learning_rate=0.01,0.02"]
NO_TRAINING = ["--config.pretrain.objective=none", "--config.train.objective=none"]
PLUGIN = """
import fsljax
from fsljax.config import ObjectiveConfig
from fsljax.training.objective import Objective

class Shrinking(Objective):
    def __call__(self, batch, train):
        return {"loss": (self.backbone(self.views(batch, train)[:, %d], train) ** 2).mean()}

@fsljax.register("swept")
class Swept(ObjectiveConfig):
    def build(self, setup):
        return Shrinking(setup)
"""


@pytest.fixture(scope="module")
def command(tiny_config, tiny_data):
    """Gives a function that runs the tiny config, and returns its standard output and standard error."""

    def run(*extra, status=0):
        words = ["run", "--config", tiny_config, "--data", tiny_data, *extra]
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            assert cli.main([str(word) for word in words]) == status, err.getvalue()
        return out.getvalue(), err.getvalue()

    return run


@pytest.fixture(scope="module")
def swept(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    table, log = command(*RATES, "--workdir", folder)
    return folder, table, log


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "swept_plugin.py"
    ObjectiveConfig.kinds.pop("swept", None)
    sys.modules.pop("swept_plugin", None)


def outcome(run):
    """Returns all of a run that does not depend on its folder or on the clock."""
    curves = [(m["stage"], m["step"], m.get("loss"), m.get("validation_accuracy")) for m in read_metrics(run)]
    rows = json.loads((run / "results.json").read_text())["results"]
    trained = [weights.fingerprint(load_backbone(run / stage)) for stage in ("pretrain", "train")]
    return curves, [row["accuracy"] for row in rows], trained, (run / "cos" / "crops.png").read_bytes()


def test_shared_stages_run_once_and_the_table_is_that_of_the_table_command(swept, capsys):
    folder, table, log = swept
    assert log.count("pretrain: exemplar") == log.count("cos: looking") == 1
    assert log.count("train: cosine") == 2
    assert cli.main(["table", *map(str, sorted(folder.iterdir()))]) == 0
    assert capsys.readouterr().out == table and "0.02" in table


def test_a_run_with_copied_stages_equals_a_separate_run_and_stands_alone(command, swept, tmp_path):
    first, second = sorted(shutil.copytree(swept[0], tmp_path / "sweep", symlinks=True).iterdir())
    assert outcome(first) != outcome(second)
    shutil.rmtree(first)
    assert not [path for path in second.rglob("*") if path.is_symlink()]
    command("--config.train.optimizer.learning_rate=0.02", "--workdir", tmp_path / "separate")
    assert outcome(second) == outcome(tmp_path / "separate")


def test_a_killed_sweep_resumes_to_the_same_table(command, swept, tmp_path):
    class Killed(BaseException):
        pass

    write, copy = MetricsLog.write, shutil.copyfileobj

    def signal_in_pretraining(log, step, figures):
        write(log, step, figures)
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    def die_while_copying(source, target):
        if "backbone" in Path(source.name).parts:
            raise Killed
        copy(source, target)

    with mock.patch.object(MetricsLog, "write", signal_in_pretraining):
        assert command(*RATES, "--workdir", tmp_path, status=143)[0] == ""
    with mock.patch.object(shutil, "copyfileobj", die_while_copying), pytest.raises(Killed):
        command(*RATES, "--workdir", tmp_path)
    table, log = command(*RATES, "--workdir", tmp_path)
    assert table == swept[1] and "pretrain: exemplar" not in log
    assert [outcome(run) for run in sorted(tmp_path.iterdir())] == list(
        map(outcome, sorted(swept[0].iterdir()))
    )


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({"train.objective": "linear"}, ["pretrain", "train boxes"]),
        ({"cos.gamma": "0.9"}, ["pretrain"]),
        ({"eval.episodes": "9"}, ["pretrain", "train boxes", "train"]),
        ({"eval.queries": "2"}, []),  # Validation uses it to choose the checkpoint.
        ({"seed": "1"}, []),
        ({"precision": "bfloat16"}, []),
        ({"backbone.widths": "8"}, []),
        ({"pretrain.objective.temperature": "0.5"}, []),
    ],
)
def test_a_stage_is_shared_only_if_all_its_inputs_are(
    swept, tiny_config, tiny_data, tmp_path, changes, shared
):
    finished, new = Run(min(swept[0].iterdir())), Run(tmp_path)
    config = load_config(tiny_config, {"data.path": str(tiny_data), **changes})
    with new.claimed(config, finished.data()):
        stage_reuse = reuse.StageReuse(new, [finished], stages.open_data(config, new), log=None)
        found = [last for last in ("pretrain", "train boxes", "train") if stage_reuse.alike(last)]
    assert found == shared


def test_a_sweep_over_evaluation_uses_one_run_and_tabulates_only_its_own_results(command, swept, tmp_path):
    run = shutil.copytree(min(swept[0].iterdir()), tmp_path / "run")
    for mode in "train", "eval":
        table, log = command(
            "--sweep", "eval.methods=[proto,euclidean],matching", "--workdir", run, "--mode", mode
        )
        assert "euclidean" in table and "matching" in table and "| soc" not in table
        assert "from step" not in log
    assert [file.name for file in sorted(run.glob("results*.json"))] == [
        "results-2.json",
        "results-3.json",
        "results.json",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep train.batch_size=8,6", "With train.batch_size=6: train.batch_size is 6"),
        ("--sweep eval.way=3,4", "too few for 4-way"),
        ("--sweep init=,./absent.safetensors", "no file or folder"),
        ("--sweep sed=0,1", "Did you mean 'seed'"),
        ("--sweep train.objective=cosine,linear --sweep train.objective.way=2,3", "train.objective.way"),
        ("--sweep seed", "as in --sweep seed=0,1,2"),
        ("--sweep seed=0 --sweep seed=1", "given twice"),
        ("--sweep seed=0,1 --config.seed=2", "also set by another flag"),
        ("--sweep preset=small,conv4", "--sweep config="),
        ("--sweep backbone.widths=(8,16", "do not match"),
        ("--sweep seed=0,1 --mode eval", "no run in"),
    ],
)
def test_every_combination_is_checked_before_anything_is_written(command, tmp_path, flags, message):
    assert message in command(*flags.split(), "--workdir", tmp_path, status=1)[1]
    assert not list(tmp_path.iterdir())


def test_a_view_out_of_range_stops_a_sweep_before_it_trains(command, plugin, tmp_path):
    plugin.write_text(PLUGIN % 1)
    flags = "--plugin", plugin, "--sweep", "train.objective=cosine,swept", "--workdir", tmp_path / "runs"
    log = command(*flags, status=1)[1]
    assert "swept_plugin.py, line 8: index 1 out of bounds" in log and "`views()`" in log
    assert not (tmp_path / "runs").exists()


def test_a_users_objective_is_compared_with_ours_in_one_precision(command, plugin, tmp_path):
    plugin.write_text(PLUGIN % 0)
    flags = "--plugin", plugin, "--sweep", "train.objective=cosine,swept", "--workdir", tmp_path / "runs"
    with mock.patch("fsljax.pipeline.run", side_effect=UserError("Not trained.")) as run:
        command(*flags, "--config.precision=auto", status=1)
    assert [call.args[0].precision for call in run.call_args_list] == ["float32", "float32"]


def test_a_sweeps_folder_in_place_of_a_run_is_named_as_such(swept):
    with pytest.raises(UserError, match=r"is a folder of runs. Name one of them"):
        Run(swept[0]).config()


def test_a_failed_run_does_not_stop_the_others(command, swept, tmp_path):
    shutil.copytree(swept[0], tmp_path, dirs_exist_ok=True)
    flags = "--sweep", "train.optimizer.learning_rate=1e12,0.01,0.02", "--workdir", tmp_path
    table, log = command(*flags, status=1)
    assert table == swept[1] and "1 of the sweep's 3 runs failed" in log and "non-finite" in log


def test_a_copy_into_a_bucket_shows_no_checkpoint_until_it_is_whole(swept, tmp_path, monkeypatch):
    source, bucket = (
        Checkpoints(Run(min(swept[0].iterdir())).folder / "pretrain"),
        Bucket(tmp_path / "bucket", monkeypatch),
    )
    copy = Checkpoints(Run(bucket.root).folder / "pretrain")
    bucket.fail = lambda method, path: (
        OSError("Outage") if method == "put_file" and "training" in Path(path).parts else None
    )
    with pytest.raises(StorageError):
        reuse._copy_checkpoints(source.folder, copy.folder, [10])
    bucket.fail = lambda method, path: None
    assert copy.steps() == []
    reuse._copy_checkpoints(source.folder, copy.folder, [10])
    assert copy.latest() == source.latest()


def test_values_may_hold_commas():
    def values(text):
        return [choice["key"] for choice in combinations([f"--config.key={text}"], fixed=[])]

    assert values("(8, 16), [4],2") == ["(8, 16)", "[4]", "2"]
    assert values("""'1,2',"a,b",,crops:9+tcpr:k=5,""") == ["1,2", "a,b", "", "crops:9+tcpr:k=5"]
    with pytest.raises(UserError, match="1,024 combinations"):
        combinations([f"key{n}=0,1" for n in range(10)], fixed=[])


def test_an_objectives_setting_applies_to_the_objectives_and_recipes_that_have_it(capsys):
    sweeps = "--sweep config=cosine,protonet --sweep train.objective.way=2,3"
    assert cli.main(f"run {sweeps} --print-config".split()) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "#" in line or "objective.way" in line]
    assert lines == [
        "# config=cosine",
        "# config=protonet train.objective.way=2",
        "--config.train.objective.way=2",
        "# config=protonet train.objective.way=3",
        "--config.train.objective.way=3",
    ]


def test_the_default_name_changes_with_training_and_with_nothing_else():
    def name(**overrides):
        given = {key.replace("__", "."): value for key, value in overrides.items()}
        return folder_name(load_config("cosine", given), load_config("cosine"))

    assert (
        name()
        == name(eval__way="3", runtime__log_every="1", train__objective="cosine")
        == "cosine-demo-scenes-seed0"
    )
    assert name(train__objective="protonet").startswith("cosine-demo-scenes-seed0-objective-protonet-")
    names = [
        name(),
        name(seed="1"),
        name(train__steps="5"),
        name(pretrain__steps="5"),
        name(precision="float32"),
    ]
    names += [name(init="a/w"), name(init="b/w"), name(init="a/w", backbone__pooling="unit")]
    assert len(set(names)) == len(names) and not any("/" in each for each in names)


def test_a_run_with_overrides_is_found_under_its_plain_name(
    swept, tiny_config, tiny_data, tmp_path, monkeypatch
):
    """Earlier releases left it there."""
    monkeypatch.chdir(tmp_path)
    plain = shutil.copytree(max(swept[0].iterdir()), tmp_path / "runs" / "cosoc-tiny-tiny-seed0")
    recipe, datasets = load_config(tiny_config), stages.DataCache()
    data, rate = {"data.path": str(tiny_data)}, {"train.optimizer.learning_rate": "0.02"}
    assert default_folder(load_config(tiny_config, data | rate), recipe, datasets).folder == plain
    assert default_folder(load_config(tiny_config, data), recipe, datasets).folder.name == f"{plain.name}_2"
    for given in data, data | rate | {"precision": "bfloat16"}:
        assert folder_to_evaluate(load_config(tiny_config, given), recipe, datasets).folder == plain


def test_data_sets_of_one_name_get_a_folder_each_and_find_it_again(tiny_config, tiny_data, tmp_path):
    other = shutil.copytree(tiny_data, tmp_path / "other" / "tiny")
    (other / "test" / "test0" / "0.png").unlink()

    def sweep(*paths):
        flags = ["--sweep", f"data.path={','.join(map(str, paths))}", "--config.eval.methods=proto"]
        assert not cli.main(
            ["run", "--config", tiny_config, *NO_TRAINING, *flags, "--workdir", f"{tmp_path}/runs"]
        )
        return [Run(run).data()["path"] for run in sorted((tmp_path / "runs").iterdir())]

    assert sweep(tiny_data, other) == sweep(other, tiny_data) == [str(tiny_data), str(other)]
    shutil.rmtree(min((tmp_path / "runs").iterdir()))
    assert sweep(other) == [str(other)]


def test_an_edited_plugin_gets_a_new_folder(command, plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = "pretrain.objective=none train.foreground=none train.objective=swept eval.methods=proto"
    flags = ["--plugin", plugin, *(f"--config.{setting}" for setting in settings.split())]
    plugin.write_text(PLUGIN % 0)
    command(*flags)
    (first,) = Path("runs").iterdir()
    plugin.write_text(PLUGIN % 0 + "# A comment changes nothing.")
    assert "train: already done" in command(*flags)[1]
    plugin.write_text(PLUGIN % 0 + "edited = True")
    with mock.patch.object(stages, "train", side_effect=UserError("Training has begun.")):
        log = command(*flags, status=1)[1]
    assert "its plugin has been edited" in log and Run(f"{first}_2").exists()


@pytest.mark.parametrize("flags", ["cosoc:paper", "tcpr:tiered", "cosine:cifar --sweep seed=0,1"])
def test_a_benchmarks_preset_needs_its_data(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = f"run --config {flags}".split()
    with mock.patch("fsljax.pipeline.stages.open_data", side_effect=UserError("The run has begun.")):
        assert cli.main(words) == 1 and "add --data DIR" in capsys.readouterr().err
        assert cli.main([*words, "--data", "scenes"]) == 1 and "has begun" in capsys.readouterr().err
        assert cli.main([*words, "--print-config"]) == 0
    assert not list(tmp_path.iterdir())
