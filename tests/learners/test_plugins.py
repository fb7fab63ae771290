"""A user's own learner, through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

from fsljax import Views, cli
from fsljax.core import storage
from fsljax.evaluation import parse_method
from fsljax.features import load_features
from fsljax.learners import Learner

RIDGE = '''
import jax.numpy as jnp

import fsljax


@fsljax.register("ridge")
class Ridge(fsljax.Learner):
    """Ridge regression to one-hot labels."""

    penalty: float = 1.0

    def fit(self, task):
        x = task.support.features
        gram = x @ x.T + self.penalty * jnp.eye(len(x))
        return x.T @ jnp.linalg.solve(gram, task.onehot)

    def score(self, state, query):
        return query.features @ state
'''
CORNER = """

import numpy as np


@fsljax.register("corner")
class Corner(fsljax.Views):
    def boxes(self, embed, images, seeds):
        return np.tile(np.float32([0, 0, 0.5, 0.5]), (len(images), 1, 1))
"""
EPISODES = "--way 3 --shot 2 --queries 3 --episodes 20"


@pytest.fixture
def command(tiny_data, tmp_path, monkeypatch, capsys):
    from fsljax.models import BackboneConfig, build_backbone
    from fsljax.weights import save_weights

    monkeypatch.chdir(tmp_path)
    Path("ridge.py").write_text(RIDGE)
    Path("data").symlink_to(tiny_data)
    save_weights(build_backbone(BackboneConfig("conv4", widths=(16,), image_size=8)), "tiny.safetensors")

    def run(line, status=0):
        found, (out, err) = cli.main(line.split()), capsys.readouterr()
        assert found == status, err
        return out, err

    yield run
    Learner.kinds.pop("ridge", None)
    Views.kinds.pop("corner", None)


def test_it_evaluates_as_scikit_learns_ridge_does(command):
    from sklearn.linear_model import Ridge

    command("features data --backbone tiny.safetensors --output test.npz")
    flags = (
        f"--plugin ridge.py --method proto,ridge:penalty=1e-1 {EPISODES} --save-episodes e.npz --json r.json"
    )
    command(f"evaluate data --backbone tiny.safetensors {flags}")
    row, x, stored = (
        json.loads(Path("r.json").read_text())["results"][1],
        load_features("test.npz").vectors[:, 0],
        np.load("e.npz"),
    )
    assert row["params"]["classifier"] == {"name": "ridge", "penalty": 0.1} and not row["transductive"]
    x = x / np.linalg.norm(x, axis=1, keepdims=True)
    for episode, ours in zip(stored["episodes_2"], stored["predictions_1"], strict=True):
        model = Ridge(0.1, fit_intercept=False).fit(x[episode[:, :2].ravel()], np.eye(3).repeat(2, axis=0))
        np.testing.assert_array_equal(ours.ravel(), model.predict(x[episode[:, 2:].ravel()]).argmax(1))


def test_it_predicts_is_saved_and_is_fitted_again_once_its_code_changes(command):
    fit = "--support data/test --backbone tiny.safetensors --method ridge:0.1 --save c.npz"
    first, _ = command(f"predict data/val/val0 {fit} --plugin ridge.py")
    assert command("predict data/val/val0 --classifier c.npz --plugin ridge.py")[0] == first
    Learner.kinds.pop("ridge")
    assert "--plugin" in command("predict data/val/val0 --classifier c.npz", status=1)[1]
    Path("ridge.py").write_text(RIDGE.replace("task.onehot", "-task.onehot"))
    changed, err = command("predict data/val/val0 --classifier c.npz --plugin ridge.py")
    assert "has changed" in err and changed != first


def test_one_that_needs_the_queries_is_marked_and_needs_a_flag(command):
    Path("ridge.py").write_text(
        RIDGE.replace("    penalty:", "    needs = fsljax.Needs(queries=True)\n    penalty:")
    )
    flags = "--backbone tiny.safetensors --plugin ridge.py --method ridge"
    assert "ridge (transductive)" in command(f"evaluate data {flags} {EPISODES}")[0]
    assert "--transductive" in command(f"predict data/val/val0 --support data/test {flags}", status=1)[1]
    command(f"predict --support data/test {flags} --transductive --save c.npz")
    assert "--transductive" in command("predict data/val/val0 --classifier c.npz", status=1)[1]
    assert "ok" in command("predict data/val/val0 --classifier c.npz --transductive")[0]


def test_nan_scores_are_no_answer(command):
    Path("ridge.py").write_text(RIDGE.replace("features @ state", "features @ state * jnp.nan"))
    flags = "--backbone tiny.safetensors --plugin ridge.py --method ridge"
    out, err = command(f"predict data/val/val0 --support data/test {flags}", status=1)
    assert "NaN scores" in err and not out


@pytest.mark.parametrize(
    "code",
    [
        RIDGE + CORNER.replace("0.5", "0.6"),
        RIDGE.replace("    penalty:", "    needs = fsljax.Needs(readouts=True)\n    penalty:"),
    ],
    ids=["views", "needs"],
)
def test_a_saved_support_is_not_compared_with_queries_that_are_seen_otherwise(command, code):
    own_views = "corner" in code
    Path("ridge.py").write_text(RIDGE + CORNER * own_views)
    fit = f"--support data/test --backbone tiny.safetensors --method {'corner+' * own_views}ridge"
    command(f"predict {fit} --plugin ridge.py --save c.npz")
    Path("ridge.py").write_text(code)
    _, err = command("predict data/val/val0 --classifier c.npz --plugin ridge.py", status=1)
    assert "Fit it again from the photos" in err


def test_changed_code_reuses_neither_results_nor_cached_features(command, tiny_config, monkeypatch):
    monkeypatch.setattr(type(storage.locate(".")), "rmtree", lambda *_, **__: None)  # As if it was killed.
    stages = "--config.pretrain.objective=none --config.train.objective=none --config.train.foreground=none"
    line = f"run --config {tiny_config} --data data --workdir run {stages} --config.eval.methods=corner"
    for side in "0.5", "0.5", "0.2":
        Path("ridge.py").write_text(RIDGE + CORNER.replace("0.5", side))
        command(f"{line} --plugin ridge.py")
    assert sorted(file.name for file in Path("run").glob("results*.json")) == [
        "results-2.json",
        "results.json",
    ]
    boxes = [np.load(file)["boxes"].max() for file in Path("run/cache").glob("*.npz")]
    assert sorted(boxes) == pytest.approx([0.2, 0.5])


def test_the_sign_of_an_exponent_joins_no_parts():
    method = parse_method("power:5E-1+logistic:c=1e+2+crops:3")
    assert (method.transform.exponent, method.classifier.c, method.views.count) == (0.5, 100, 3)
