import numpy as np
import pytest
from PIL import Image

from experiments import guided_crops
from fsljax.core.errors import UserError
from fsljax.data.sources import open_dataset
from fsljax.evaluation import parse_method
from fsljax.features.embed import Embedder
from fsljax.features.extract import Extractor
from fsljax.features.views import random_boxes
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights


def test_a_tiny_run_keeps_to_the_budget_and_reuses_its_features(tiny_data, tmp_path):
    backbones = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for seed, file in enumerate(backbones):
        save_weights(build_backbone(BackboneConfig("conv4", widths=(8,), image_size=24), seed), file)
    argv = ["--data", str(tiny_data), "--classes", "1:", "--images", "6", "--output", str(tmp_path / "out")]
    argv += ["--backbones", *(f"{file}@16" for file in backbones)]
    argv += ["--way", "2", "--shots", "1", "--queries", "3", "--episodes", "20"]
    guided_crops.main(argv)

    text = (tmp_path / "out.md").read_text()
    assert "12 images of 2 classes" in text
    assert np.asarray(Image.open(tmp_path / "out.png").convert("L")).std() > 10
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    guided = [line for line in lines if line[:1] == ["guided"]]
    assert len(guided) == 3 and all(5 < float(line[2]) <= 7 for line in guided)
    first, second, mean = (float(line[3].split()[0]) for line in guided)
    assert mean == pytest.approx((first + second) / 2, abs=0.11) and mean > 60

    def stored():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "features").iterdir()}

    before = stored()
    guided_crops.main(argv)
    assert stored() == before and (tmp_path / "out.md").read_text() == text


def test_weighted_rivals_pool_the_same_boxes_as_guided_does(tiny_data):
    backbone = build_backbone(BackboneConfig("conv4", widths=(8,), pooling="mean", image_size=16), 0)
    source = Extractor(backbone, open_dataset(str(tiny_data)).splits["test"].take(np.arange(3)))
    views = parse_method("crops:2").views
    boxes = random_boxes(source.images, np.array([[0, 0, row] for row in range(3)]), 2)
    embed = Embedder(backbone).for_crops(source.images, min_area=0.08)
    maps = embed(source.images, boxes, 0, type(backbone).feature_map).reshape(3, 2, -1, 8)
    np.testing.assert_allclose(source.extract(views).vectors, maps.mean(2), rtol=1e-4, atol=1e-6)
    heat = np.maximum((maps * maps.mean(2, keepdims=True)).sum(-1, keepdims=True), 0)
    expected = (maps * heat).sum(2) / heat.sum(2)
    np.testing.assert_allclose(
        source.extract(guided_crops.Weighted(views)).vectors, expected, rtol=1e-4, atol=1e-6
    )


def test_the_best_rival_is_chosen_at_each_shot():
    rows = {name: guided_crops.Row("", "", 7, np.zeros((2, 2))) for name in guided_crops.RIVALS}
    rows["one larger view"].accuracies[:] = [[90, 10], [30, 30]]
    rows[guided_crops.SOC].accuracies[:] = [[40, 40], [20, 60]]
    assert guided_crops.best_rival(rows).tolist() == [[90, 10], [20, 60]]


def test_a_slice_without_classes_is_refused(tiny_data):
    with pytest.raises(UserError, match="picks none of the 3 classes"):
        guided_crops.main(["--data", str(tiny_data), "--classes", "10:"])
