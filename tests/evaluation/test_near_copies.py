"""Frames of a clip, from the images to the episodes of a command, a feature file, a pack and a run."""

import re

import numpy as np
import pytest
from PIL import Image

from fsljax.cli import main
from fsljax.config import BackboneConfig, DataConfig, EvalConfig
from fsljax.core import storage
from fsljax.data.benchmark import Benchmark
from fsljax.data.episodes import sample_episodes
from fsljax.evaluation.compare import draw_episodes
from fsljax.features.extract import Extractor
from fsljax.models import build_backbone
from fsljax.weights import save_weights

FRAMES = 4


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Synthetic splits of three classes, each with two clips in which the camera pans."""
    root, rng = tmp_path_factory.mktemp("data") / "clips", np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for clip in range(6):
            (folder := root / split / f"{split}{clip // 2}").mkdir(parents=True, exist_ok=True)
            scene = Image.fromarray(rng.integers(256, size=(7, 7, 3), dtype=np.uint8)).resize((70, 64))
            for k in range(FRAMES):
                scene.crop((k, 0, k + 64, 64)).save(folder / f"{clip}-{k}.jpg", quality=90)
    return root


def episodes_of(command, tmp_path):
    file = tmp_path / "episodes.npz"
    assert main(f"evaluate {command} --way 3 --shot 2 --episodes 20 --save-episodes {file}".split()) == 0
    return storage.read_arrays(file, "episodes")[1]["episodes_2"]


def test_images_features_and_packs_keep_a_clip_on_one_side(clips, tmp_path, capsys):
    save_weights(build_backbone(BackboneConfig("conv4", image_size=16)), tmp_path / "w.safetensors")
    weights = f"--backbone {tmp_path}/w.safetensors"
    assert main(f"evaluate {clips} {weights} --way 3 --shot 2 --queries 6".split()) == 1
    message = capsys.readouterr().err
    assert "frames of one clip" in message and "'test0' (8 images in 2 groups)" in message
    advice = re.search(r"--queries \d+", message)[0]

    episodes = episodes_of(f"{clips} {weights} {advice}", tmp_path)
    assert "24 images are near copies or frames of one clip, in 6 groups" in capsys.readouterr().err
    assert (episodes[:, :, :2, None] // FRAMES != episodes[:, :, None, 2:] // FRAMES).all()

    assert main(f"features {clips} {weights} --output {tmp_path}/test.npz".split()) == 0
    np.testing.assert_array_equal(episodes_of(f"{tmp_path}/test.npz {advice}", tmp_path), episodes)
    assert main(f"data pack {clips} {tmp_path}/pack".split()) == 0
    np.testing.assert_array_equal(episodes_of(f"{tmp_path}/pack {weights} {advice}", tmp_path), episodes)


def test_a_run_that_began_without_groups_keeps_its_validation_episodes(clips):
    backbone = build_backbone(BackboneConfig("conv4", image_size=16))
    protocol = EvalConfig(way=3, shots=(2,), queries=3, episodes=20)

    def unchanged(data, split):
        images = data[split]
        before = sample_episodes(images.labels, images.classes, way=3, shot=2, queries=3, count=20)
        return np.array_equal(draw_episodes(Extractor(backbone, images), protocol)[0].indices, before.indices)

    new = Benchmark(DataConfig(str(clips)))
    resumed, old = (Benchmark(new.config, stored=stored) for stored in (new.describe(), {"splits": {}}))
    assert [unchanged(data, "val") for data in (new, resumed, old)] == [False, False, True]
    assert not unchanged(old, "test")
