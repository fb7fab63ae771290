"""`--mode check`, and what a run shares with it."""

import shutil

import jax
import pytest

from fsljax import cli
from fsljax.config import Config, TrainConfig
from fsljax.core import resources, storage
from fsljax.core.errors import UserError
from fsljax.pipeline import rehearsal, stages
from fsljax.pipeline.rehearsal import measure
from fsljax.pipeline.rehearsal.measure import Cost
from fsljax.runs import Run
from fsljax.training import memory
from tests.bucket import Bucket

COSINE_ONLY = "--config.pretrain.objective=none", "--config.train.foreground=none"


@pytest.fixture
def command(tiny_config, tiny_data):
    def run(workdir, *extra):
        return cli.main(
            ["run", "--config", tiny_config, "--data", str(tiny_data), "--workdir", str(workdir), *extra]
        )

    return run


def test_every_stage_is_projected_from_a_few_steps_and_nothing_is_left(
    command, tiny_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(measure, "TRAINING_SECONDS", 0)
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 0)
    data = shutil.copytree(tiny_data, tmp_path / "data")
    (data / "boxes.csv").write_text("path,x0,y0,x1,y1\ntrain/base0/0.png,1,2,three,4\n")
    flags = (
        "--mode",
        "check",
        "--data",
        str(data),
        "--config.pretrain.steps=100000",
        "--config.eval.methods=proto,tcpr+proto",
    )
    assert command(tmp_path / "runs" / "a", *flags) == 0
    output = capsys.readouterr()
    rows = {
        row[0]: row
        for line in output.out.splitlines()[2:]
        if (row := [cell.strip() for cell in line.split("|")[1:]])
    }
    assert list(rows) == [
        "start",
        "pretrain",
        "pretrain validation",
        "cos",
        "train",
        "train validation",
        "eval",
        "total",
    ]
    assert "100,000 steps" in rows["pretrain"][5] and "46,667 × save" in rows["pretrain"][5]
    assert rows["pretrain validation"][5].startswith("20,000 ×") and rows["train"][3].endswith("%")
    assert "pretrain: step 4," in output.err and "boxes.csv, line 2" in output.err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_scratch_folder_keeps_out_of_a_run_and_goes_after_an_error(tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in "config.json", "data.json":
        (run / name).touch()
    with pytest.raises(KeyError), rehearsal._scratch(Run(run)) as scratch:
        (scratch.folder / "train").mkdir()
        assert len(list(run.iterdir())) == 2
        raise KeyError
    assert list(tmp_path.iterdir()) == [run]


def test_a_run_keeps_to_the_splits_that_it_began_with(tiny_data, tmp_path):
    config = Config()
    config.data.path = str(tiny_data)
    assert "val" in stages.open_data(config, Run(tmp_path))
    storage.write_json(tmp_path / "config.json", {})
    storage.write_json(tmp_path / "data.json", {"splits": {"train": {}, "test": {}}})
    assert list(stages.open_data(config, Run(tmp_path)).dataset.splits) == ["train", "test"]


def test_a_sample_grows_until_its_fixed_cost_is_small():
    cost, size = measure.grown(lambda size: Cost(0.1 + size / 1000, compiling=7), 4, 10**6)
    assert size < 10**4 and (cost * (10**6 / size)).total == pytest.approx(1007, rel=0.05)
    assert measure.grown(lambda size: Cost(size / 1000), 4, 50)[1] == 50


def test_compiling_is_timed_apart():
    double = jax.jit(lambda x: 2 * x)
    assert measure.timed(lambda: double(1.0)).compiling > 0 == measure.timed(lambda: double(1.0)).compiling


def test_a_batch_that_the_machine_cannot_hold_is_refused_before_it_is_loaded(
    command, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(resources, "memory", lambda: 10**7)
    assert command(tmp_path, *COSINE_ONLY, "--config.train.batch_size=4096") == 1
    message = capsys.readouterr().err
    assert "a batch of 4096 needs" in message and "--config.train.batch_size=" in message


def test_a_devices_failed_allocation_names_the_setting():
    advice = memory.smaller_batch("train", TrainConfig(batch_size=100))
    with (
        pytest.raises(UserError, match=r"does not fit.*train\.batch_size=48"),
        memory.fitting("train", advice),
    ):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 9GiB")
    with pytest.raises(ValueError, match=r"^other$"), memory.fitting("train", advice):
        raise ValueError("other")
    assert "cannot be smaller" in memory.smaller_batch("train", TrainConfig(batch_size=4))


def test_the_compilation_cache_is_set_for_the_call_and_xla_gets_no_bucket(tmp_path, monkeypatch):
    def options():
        return jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_enable_xla_caches

    config, before = Config(), options()
    config.runtime.compilation_cache = str(Bucket(tmp_path / "bucket", monkeypatch).root)
    with stages.started(config, Run(tmp_path)):
        assert options() == (config.runtime.compilation_cache, "none")
        jax.jit(lambda x: x + 41)(1)
    assert options() == before and any((tmp_path / "bucket").iterdir())
