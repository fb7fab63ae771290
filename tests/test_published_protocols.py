import json
from types import SimpleNamespace

import numpy as np
import pytest

from fsljax.config import Config
from fsljax.config_files import load_config
from fsljax.core import settings
from fsljax.data.dataset import ImageSet
from fsljax.evaluation.compare import Comparison
from fsljax.pipeline import checks, published
from fsljax.report.table import evaluation_text


class Data(dict):
    name = "DIR"

    def __init__(self, benchmark, side):
        self["train"] = ImageSet(
            ["a"], np.zeros(1, int), ["x"], [np.diag(np.full(side, 255, np.uint8))[..., None].repeat(3, 2)]
        )
        self.dataset = SimpleNamespace(benchmark=benchmark, synthetic=False)


@pytest.mark.parametrize(
    ("spec", "benchmark", "side", "warning"),
    [
        *[
            (f"{n}:paper", "miniImageNet", 84, "about 84 px")
            for n in ("cosoc", "protonet", "tcpr", "baseline_pp")
        ],
        ("cosoc:paper", "miniImageNet", 375, ""),
        ("inv_equ:paper", "miniImageNet", 84, ""),
        ("cosine:cifar", "CIFAR-FS", 32, ""),
        ("cosoc:paper", "tieredImageNet", 375, "--config cosoc:tiered"),
        ("cosoc:tiered", "tieredImageNet", 375, ""),
    ],
)
def test_departures_are_named_before_training(spec, benchmark, side, warning, caplog):
    config = load_config(spec)
    data, backbone = Data(benchmark, side), SimpleNamespace(config=config.backbone)
    checks._warn_of_departures(config, data, backbone, Comparison.of(config.eval), data["train"])
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_preset_evaluates_every_row_that_has_a_published_figure():
    for preset, recipes in published._FIGURES.items():
        for name, figures in recipes.items():
            assert set(figures) <= set(load_config(f"{name}:{preset}").eval.methods), (name, preset)


@pytest.mark.parametrize(
    ("spec", "changes", "benchmark", "shown"),
    [
        ("tcpr:paper", {}, "miniImageNet", True),
        ("tcpr:paper", {}, "", False),
        ("tcpr:paper", {}, "tieredImageNet", False),
        ("tcpr:small", {}, "miniImageNet", False),
        ("tcpr:paper", {"eval.way": "10"}, "miniImageNet", False),
        ("tcpr:paper", {"eval.split": "val"}, "miniImageNet", False),
    ],
)
def test_a_published_figure_is_marked_and_shown_on_its_own_benchmark_alone(spec, changes, benchmark, shown):
    row = {"method": "tcpr@reference", "shot": 1, "accuracy": 1.0, "ci95": 0.1, "transductive": False}
    row |= {"split": "test", "episodes": 2, "way": 5, "queries": 15, "disjoint": False}
    published.add_published([row], load_config(spec, changes), benchmark)
    lines = [line for line in evaluation_text([row]).splitlines() if "68.05" in line]
    assert [line.startswith("Published") for line in lines] == [True] * shown


@pytest.mark.parametrize(
    ("name", "method", "change"),
    [
        ("baseline_pp", "head@reference", {"backbone.name": "resnet12"}),
        ("rfs", "logistic:c=5", {"train.objective": "none"}),
        ("cosoc", "soc", {"train.foreground": "none"}),
        ("feat", "feat", {"train.objective.shot": "5"}),
        ("deepemd_grid", "grid+deepemd", {"init": "weights.safetensors"}),
    ],
)
def test_another_model_is_not_given_the_recipes_figure(name, method, change):
    def shown(changes):
        stored = json.loads(json.dumps(settings.to_dict(load_config(f"{name}:paper", changes))))
        row = {"method": method, "shot": 1}
        published.add_published([row], settings.from_dict(Config, stored), "miniImageNet")
        return "published" in row

    assert shown({"seed": "1", "train.batch_size": "160"}) and not shown(change)
