"""Users' own backbones and objectives, and runs that start from given weights."""

import dataclasses
import shutil
import sys
import typing
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import fsljax
from fsljax import cli, pipeline, weights
from fsljax.config import Config, ObjectiveConfig
from fsljax.config_files import load_config
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.models import BACKBONES, Backbone, BackboneConfig, build_backbone
from fsljax.models.layers import TrainContext
from fsljax.pipeline.checks import check_config
from fsljax.runs import Run, first_backbone, import_weights

OWN = Path(__file__).with_name("own_parts.py")
PIXELS = np.random.default_rng(0).random((4, 4, 4, 3), np.float32)


@pytest.fixture(scope="module")
def config(tiny_data):
    return load_config(str(OWN), {"data.path": str(tiny_data), "train.objective.cap": "1e+2"})


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "run"
    pipeline.run(config, folder)
    return folder


def test_flax_layers_follow_train(config):
    graph, state = nnx.split(build_backbone(config.backbone))

    @jax.jit
    def passes(state):
        model = nnx.merge(graph, state, copy=True)
        resting = model(PIXELS)[0], model(PIXELS[:1])[0], model.norm.mean[...]
        return (
            resting,
            [model(PIXELS, TrainContext(jax.random.key(seed))) for seed in (0, 0, 1)],
            model.norm.mean[...],
        )

    (in_batch, alone, mean_before), (first, same, other), mean_after = passes(state)
    np.testing.assert_allclose(in_batch, alone, rtol=1e-5)
    np.testing.assert_array_equal(first, same)
    assert not np.allclose(first, other)
    assert not mean_before.any() and mean_after.all()


def test_a_run_with_dropout_resumes_exactly_and_exports(config, run, tmp_path):
    shutil.copytree(run, tmp_path / "cut", ignore=shutil.ignore_patterns("4", "results*", "bank*"))
    pipeline.run(config, tmp_path / "cut")
    trained = fsljax.load_backbone(run)
    assert trained.norm.mean[...].all()
    weights.save_weights(fsljax.load_backbone(tmp_path / "cut"), tmp_path / "a.safetensors")
    assert weights.fingerprint(weights.load_weights(tmp_path / "a.safetensors")) == weights.fingerprint(
        trained
    )


def test_a_run_opens_without_its_objective_and_names_what_is_missing(run, tmp_path, monkeypatch):
    monkeypatch.delitem(ObjectiveConfig.kinds, "own-loss")
    stored = Run(run).config()
    assert settings.to_dict(stored.train.objective) == {"name": "own-loss", "rate": 0.1, "cap": 100.0}
    assert pipeline.evaluate_run(stored, run)["results"]
    assert not cli.main(["export", str(run), str(tmp_path / "a.safetensors")])
    assert not cli.main(["report", str(run)])
    with pytest.raises(UserError, match=r"objective 'own-loss' is not loaded.*--plugin"):
        pipeline.run(stored, run)
    monkeypatch.delitem(BACKBONES, "own-net")
    for source in run, tmp_path / "a.safetensors":
        with pytest.raises(UserError, match=r"Unknown backbone 'own-net'.*--plugin"):
            fsljax.load_backbone(source)


def test_changed_code_changes_a_backbones_fingerprint_but_changed_settings_do_not(
    config, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def fingerprint(old="", new=""):
        (tmp_path / "edited.py").write_text(OWN.read_text().replace('"own-', '"edited-').replace(old, new))
        return weights.fingerprint(build_backbone(load_config(str(tmp_path / "edited.py")).backbone))

    before, after = fingerprint(), fingerprint("relu", "gelu")
    assert fingerprint("episodes=10", "episodes=20") == before
    assert not weights.same_fingerprint(before, after)
    assert weights.same_fingerprint(before[:16], after)  # As format 1 stored it.


def test_a_config_imports_a_file_beside_it_and_a_mistake_gives_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "its_seed.py").write_text("SEED = 7")
    text = (
        "import fsljax.config as c\nimport its_seed\ndef get_config():\n  return c.Config(seed=its_seed.%s)"
    )
    (tmp_path / "recipe.py").write_text(text % "SEED")
    assert load_config(str(tmp_path / "recipe.py")).seed == 7
    (tmp_path / "recipe.py").write_text(text % "SEAD")
    with pytest.raises(UserError, match=r"recipe\.py, line 4: AttributeError"):
        load_config(str(tmp_path / "recipe.py"))


def test_our_names_are_kept_and_an_unnamed_objective_is_not_taken_for_its_parent():
    with pytest.raises(UserError, match="its own backbone named 'conv4'"):
        BACKBONES["conv4"] = type("Mine", (Backbone,), {})
    with pytest.raises(UserError, match="its own objective named 'cosine'"):
        fsljax.register("cosine")(type("Mine", (ObjectiveConfig,), {}))
    config = Config()
    config.train.objective = type("Mine", (ObjectiveConfig,), {})()
    with pytest.raises(UserError, match="Mine has no name"):
        settings.checked(config)


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (float, "1e+2", 100.0),
        (int | None, "1e+2", 100),
        (typing.Optional[float], "None", None),  # noqa: UP045
        (str | float, "0.5", 0.5),
        (tuple[int, str], "(3, 'a')", (3, "a")),
        (tuple, "1,2.5,b", (1, 2.5, "b")),
        (list[bool], "true,0", [True, False]),
        (typing.Literal[1, 2], "2", 2),
    ],
)
def test_plain_hints_convert(hint, text, value):
    assert repr(settings.convert("x", text, hint)) == repr(value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone.image_size": "100000"}, "at most 2048"),
        ({"backbone.mean": "0.5"}, "three values"),
        ({"backbone.widths": "1000000"}, "at most 8192"),
        ({"backbone.widths": "8," * 65}, "64 entries at most"),
        ({"backbone.widths": "8192," * 5}, "the limit is 2,000,000,000"),
        ({"pretrain.objective.queue": "1e9"}, "at most 4194304"),
        ({"pretrain.objective.queue": "4e6", "pretrain.objective.dim": "4096"}, "queue times dim"),
    ],
)
def test_limits(overrides, message):
    with pytest.raises(UserError, match=message):
        first_backbone(check_config(load_config("cosoc", overrides)))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    weights.save_weights(build_backbone(BackboneConfig("resnet12", (4,), image_size=8)).adjust(6), path)
    return str(path)


def test_an_import_keeps_the_training_size(start, tmp_path):
    import_weights(start, tmp_path / "run")
    backbone = fsljax.load_backbone(tmp_path / "run")
    assert (backbone.config.image_size, backbone.trained_size) == (6, 8)


@pytest.mark.parametrize("recipe", ["cosoc:demo", "cosine:paper", "protonet:small", "tcpr:small"])
def test_given_weights_take_a_chosen_pooling_but_not_a_recipes(start, recipe):
    assert first_backbone(check_config(load_config(recipe, {"init": start}))).config.pooling == "mean"
    chosen = check_config(load_config(recipe, {"init": start, "backbone.pooling": "unit"}))
    assert first_backbone(chosen).config.pooling == "unit"


def test_a_run_records_the_real_architecture_and_an_older_one_resumes(start, config, tmp_path):
    idle = dataclasses.replace(load_config("cosoc:demo"), data=config.data, eval=config.eval, init=start)
    idle.pretrain.objective = idle.train.objective = ObjectiveConfig()
    idle.backbone.image_size, idle.backbone.pooling = 4, "unit"
    first = pipeline.run(idle, tmp_path)
    stored = Run(tmp_path).config().backbone
    assert (stored.name, stored.widths, stored.pooling) == ("resnet12", (4,), "unit")
    assert fsljax.load_backbone(tmp_path).config == stored
    assert pipeline.run(idle, tmp_path)["results"] == first["results"]

    # Format 1 stored the recipe's backbone, and used none of it but the size.
    storage.write_json(tmp_path / "config.json", settings.to_dict(idle))
    storage.write_json(tmp_path / "data.json", {k: v for k, v in Run(tmp_path).data().items() if k != "init"})
    Run(tmp_path).check_config(idle)
    assert first_backbone(idle, Run(tmp_path)).config.pooling == "mean"
