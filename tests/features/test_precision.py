import json

import numpy as np
import pytest

from fsljax import cli, weights
from fsljax.core import resources, sharding
from fsljax.data.sources import open_dataset
from fsljax.evaluation import parse_method
from fsljax.features import Features
from fsljax.features.bank import holds_images_of
from fsljax.features.embed import Embedder
from fsljax.features.extract import Extractor
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.precision import extraction_dtype, training_dtype


@pytest.fixture(scope="module")
def backbone():
    return build_backbone(BackboneConfig("conv4", (8, 8), image_size=8))


@pytest.fixture(scope="module")
def images(tiny_data):
    return open_dataset(str(tiny_data)).splits["test"]


@pytest.mark.parametrize("views", ["crops:3:flip=true", "crops:1", "grid"])
def test_views_cut_on_the_device_are_those_that_pillow_cuts(backbone, images, views):
    source, views = Extractor(backbone, images), parse_method(views).views
    rows = source.extract(views).rows
    assert views.embedder(Embedder(backbone), source.images, "float32").canvas
    # The tolerance is what one level of one pixel can change.
    np.testing.assert_allclose(rows.views, Embedder(backbone)(source.images, rows.boxes), atol=0.02)
    some = np.array([17, 2, 3])
    np.testing.assert_allclose(source.extract(views, some).vectors, rows.views[some], atol=5e-3)


def test_an_accelerator_extracts_in_bfloat16_unless_it_is_told_not_to(backbone, images, monkeypatch):
    def features(**settings):
        return Extractor(backbone, images, **settings).extract(parse_method("center").views)

    exact = features()
    monkeypatch.setattr(sharding, "on_accelerator", lambda: True)
    halved, asked = features(), features(precision="float32")
    assert [each.origin["precision"] for each in (exact, halved, asked)] == ["float32", "bfloat16", "float32"]
    np.testing.assert_allclose(asked.vectors, exact.vectors, atol=1e-5)
    assert 1e-4 < np.abs(halved.vectors - exact.vectors).max() < 0.05 and halved.vectors.dtype == np.float32
    assert backbone.dtype == "float32"


def test_a_cpu_with_bfloat16_trains_only_our_convolutional_backbones_in_it(backbone, monkeypatch):
    transformer = build_backbone(
        BackboneConfig("dinov2", (8,), "token", heads=2, image_size=14), abstract=True
    )
    monkeypatch.setattr(sharding, "on_lone_cpu", lambda: True)
    assert training_dtype("auto", backbone) == "float32"
    monkeypatch.setattr(resources, "multiplies_bfloat16", lambda: True)
    assert training_dtype("auto", backbone) == "bfloat16"
    assert training_dtype("float32", backbone) == training_dtype("auto", transformer) == "float32"
    assert extraction_dtype("auto") == "float32"


def test_results_record_the_precision_and_one_flag_gives_float32(tiny_data, tmp_path, monkeypatch):
    def recorded(*flags):
        episodes = [
            "--way",
            "3",
            "--shot",
            "1",
            "--queries",
            "2",
            "--episodes",
            "4",
            "--method",
            "proto,whole",
        ]
        files = ["--backbone", str(tmp_path / "w.safetensors"), "--json", str(tmp_path / "r.json")]
        assert cli.main(["evaluate", str(tiny_data), *episodes, *files, *flags]) == 0
        return [row["precision"] for row in json.loads((tmp_path / "r.json").read_text())["results"]]

    config = BackboneConfig("dinov2", (8,), "token", heads=2, patch=4, grid=2, image_size=8)
    weights.save_weights(build_backbone(config), tmp_path / "w.safetensors")
    monkeypatch.setattr(resources, "multiplies_bfloat16", lambda: True)
    assert recorded() == ["float32", "bfloat16"]
    assert recorded("--precision", "float32") == ["float32"] * 2
    assert recorded("--precision", "bfloat16") == ["bfloat16"] * 2


def test_views_that_round_only_linear_layers_report_float32_for_a_convolutional_backbone(backbone):
    assert parse_method("whole:precision=bfloat16").views.at("auto", backbone)[1] == "float32"


def test_a_bank_of_the_test_images_is_noticed_on_an_accelerator_too(backbone, images, monkeypatch):
    known = Extractor(backbone, images).extract(parse_method("center").views)
    anonymous = Features.of(known.vectors, known.labels, known.classes)
    monkeypatch.setattr(sharding, "on_accelerator", lambda: True)
    assert holds_images_of(anonymous, Extractor(backbone, images))
