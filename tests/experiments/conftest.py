import csv
import importlib

import numpy as np
import pytest
from PIL import Image

from fsljax.evaluation import compare
from fsljax.features import Features, save_features

TINY = {
    "backbone.widths": "8",
    "backbone.image_size": 8,
    "pretrain.steps": 2,
    "pretrain.validation.every": 0,
    "train.steps": 2,
    "train.validation.method": "proto",
    "train.validation.shot": 1,
    "train.validation.episodes": 40,
    "train.batch_size": 8,
    "pretrain.batch_size": 8,
    "cos.crops": 3,
    "cos.clusters": 2,
    "eval.methods": "proto",
    "eval.way": 3,
    "eval.shots": 1,
    "eval.queries": 3,
    "eval.episodes": 40,
}


@pytest.fixture(scope="session")
def boxed(tmp_path_factory):
    """A class is the colour of a square, on a ground of any dull colour. A silhouette has a grey ground."""
    root, rng = tmp_path_factory.mktemp("studies"), np.random.default_rng(0)
    rows = [["path", "x0", "y0", "x1", "y1"]]
    for split in "train", "val", "test":
        for label in range(3):
            for index in range(8):
                side, (x, y) = 6 + 2 * label, rng.integers(2, 8, 2)
                rows.append([name := f"{split}/{split}{label}/{index}.png", x, y, x + side, y + side])
                for folder, ground in ("data", rng.integers(50, 200, 3)), ("silhouettes", 128):
                    pixels = np.full((20, 20, 3), ground, np.uint8)
                    pixels[y : y + side, x : x + side] = 255 * np.eye(3)[label]
                    (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(root / folder / name)
    with (root / "data" / "boxes.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    return root


@pytest.fixture(scope="session")
def skewed(tmp_path_factory):
    """Flags for features that share a direction, along which each image lies at random. TCPR must help."""
    root, rng = tmp_path_factory.mktemp("skewed"), np.random.default_rng(0)
    labels = np.arange(120) // 30
    novel = np.eye(8)[1 + labels] + rng.normal(0, 0.2, (120, 8))
    novel[:, 0] += rng.uniform(0.5, 10, 120)
    base = rng.normal(0, 0.1, (120, 8)) + np.eye(8)[np.where(labels < 2, 0, 7)]
    base[:, 0] += 0.5  # The unrelated half is near enough to count, once k reaches it.
    for name, vectors in ("novel", novel), ("base", base):
        features = Features.of(vectors[:, None].astype(np.float32), labels, list("abcd"))
        save_features(features, root / f"{name}.npz")
    return "--data", str(root / "novel.npz"), "--base", str(root / "base.npz")


@pytest.fixture(scope="session")
def arguments(boxed):
    settings = [f"--config.{name}={value}" for name, value in TINY.items()]
    return ["--data", str(boxed / "data"), "--preset", "demo", "--runs", str(boxed / "runs"), *settings]


@pytest.fixture
def study(arguments, tmp_path, monkeypatch):
    """Runs a script. Returns its tables in order, each as {first cell: the other cells' leading numbers}.

    Whatever it compares on one set of classes must meet the same episodes, or its differences are not paired.
    """
    met = {}

    def paired(source, protocol, *others):
        for outcome in (outcomes := compare(source, protocol, *others)):
            indices = outcome.episodes.indices
            np.testing.assert_array_equal(met.setdefault((*source.labels, indices.shape), indices), indices)
        return outcomes

    monkeypatch.setattr("experiments.common.study.compare", paired)

    def run(name, *extra):
        stem = tmp_path / name
        importlib.import_module(f"experiments.{name}").main([*arguments, "--output", str(stem), *extra])
        assert np.asarray(Image.open(f"{stem}.png").convert("L")).std() > 10
        tables = []
        for block in stem.with_suffix(".md").read_text().split("\n\n"):
            if block.startswith("|"):
                lines = [line.strip("|").split("|") for line in block.splitlines()[2:]]
                tables.append({row.strip(): [float(c.split()[0]) for c in cells] for row, *cells in lines})
        return tables

    return run
