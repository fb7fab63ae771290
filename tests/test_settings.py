import json

import pytest

from fsljax.config import Config
from fsljax.config_files import load_config, shipped
from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.pipeline.checks import check_config
from fsljax.presets import PRESETS
from fsljax.runs import differences


@pytest.mark.parametrize("name", shipped())
def test_every_preset_is_valid_and_survives_json(name):
    for preset in PRESETS:
        config = check_config(load_config(f"{name}:{preset}"))
        assert settings.from_dict(Config, json.loads(json.dumps(settings.to_dict(config)))) == config


def test_the_paper_preset_is_the_papers_recipe():
    config = load_config("cosoc:paper")
    recipe = [(s.steps, s.batch_size, s.optimizer.learning_rate) for s in config.stages().values()]
    assert recipe == [(150_000, 256, 0.1), (6000, 128, 0.005)]
    assert (config.cos.crops, config.cos.top_k, config.cos.gamma) == (30, 3, 0.5)
    assert (config.backbone.name, config.backbone.image_size) == ("resnet12", 84)
    assert (config.eval.repeats, config.eval.episodes) == (5, 2000)


@pytest.mark.parametrize("preset", ["demo", "small", "conv4"])
def test_the_baseline_gets_as_many_steps_as_cosoc(preset):
    cosoc, cosine = load_config(f"cosoc:{preset}"), load_config(f"cosine:{preset}")
    assert cosine.train.steps == cosoc.pretrain.steps + cosoc.train.steps
    assert (cosine.backbone, cosine.train.batch_size) == (cosoc.backbone, cosoc.train.batch_size)


def test_overrides_are_read_as_people_type_them():
    typed = {
        "train.objective.way": "10",
        "train.objective": "protonet",
        "train.epochs": "2.5",
        "pretrain.steps": "1e3",
        "cos.reference": "TRUE",
        "backbone.widths": "(8, 16)",
        "eval.shots": "5",
        "eval.methods": "('proto', 'crops:9+tcpr')",
    }
    config = load_config("cosoc", typed)
    assert (config.train.objective.name, config.train.objective.way) == ("protonet", 10)
    assert config.train.length(images=640) == 25
    assert (config.pretrain.steps, config.cos.reference, config.backbone.widths) == (1000, True, (8, 16))
    assert (config.eval.shots, config.eval.methods) == ((5,), ("proto", "crops:9+tcpr"))


def test_naming_the_objective_that_is_set_keeps_its_values():
    assert load_config("inv_equ", {"train.objective": "inv-equ"}).train.objective.distil
    assert (
        load_config(
            "cosoc", {"train.objective.way": "4", "train.objective.name": "protonet"}
        ).train.objective.way
        == 4
    )


def test_a_group_of_settings_is_matched_by_its_whole_name():
    flat = dict.fromkeys(["eval.way", "evaluator", "data.path", "data.path_column"], 1)
    assert list(settings.without(flat, ["eval", "data.path"])) == ["evaluator", "data.path_column"]


def test_initial_weights_may_move_between_resumes_but_not_come_or_go():
    assert not differences(Config(init="here"), Config(init="there"))
    assert "init is ''" in differences(Config(), Config(init="there"))
    assert "init is 'here'" in differences(Config(init="here"), Config())


def test_a_get_config_without_a_default_gets_the_demo(tmp_path):
    (tmp_path / "own.py").write_text(
        "from fsljax.config import Config\nget_config = lambda p: Config(preset=p)"
    )
    assert load_config(str(tmp_path / "own.py")).preset == "demo"


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("sed", "1", "Did you mean 'seed'"),
        ("objective", "cosine", "Did you mean 'pretrain.objective' or 'train.objective'"),
        ("train.learning_rate", "1", "Did you mean 'train.optimizer.learning_rate'"),
        ("train.optimizer.learning_rat", "1", "Did you mean 'train.optimizer.learning_rate'"),
        ("seed.x", "1", "seed has no parts"),
        ("train", "1", "train is a group"),
        ("train.batch_size", "0.5", "train.batch_size must be a whole number"),
        ("train.batch_size", "6", "4 devices cannot share"),
        ("train.optimizer.learning_rate", "nan", "must be a number"),
        ("train.optimizer.learning_rate", "0", "must be above 0"),
        ("cos.gamma", "1.5", "cos.gamma must be at least 0 and at most 1"),
        ("cos.top_k", "99", "cannot exceed cos.crops"),
        ("cos.reference", "maybe", "true or false"),
        ("precision", "float16", "Choose from"),
        ("train.objective", "cosin", "Did you mean 'cosine'"),
        ("pretrain.objective", "none", "COS needs a trained backbone"),
        ("pretrain.objective.queue", "8", "must hold a batch"),
        ("eval.methods", "sok", "Did you mean 'soc'"),
    ],
)
def test_a_bad_setting_is_named(path, text, message):
    with pytest.raises(UserError, match=message):
        check_config(load_config("cosoc", {path: text}))
