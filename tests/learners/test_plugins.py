"""A user's own learner, through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

from fsljax import cli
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
