import dataclasses

import numpy as np
import pytest

from fsljax import weights
from fsljax.core import storage
from fsljax.data.sources import open_dataset
from fsljax.features import Features, save_features
from fsljax.features.bank import holds_images_of
from fsljax.features.extract import Extractor
from fsljax.features.views import Center, Crops
from fsljax.models import BackboneConfig, build_backbone
from fsljax.runs import Run

CONFIG = BackboneConfig("conv4", widths=(16,), image_size=8)


@pytest.fixture(scope="module")
def splits(tiny_data):
    backbone = build_backbone(CONFIG)
    return {name: Extractor(backbone, images) for name, images in open_dataset(str(tiny_data)).splits.items()}


@pytest.mark.parametrize("known", [("digests", "names"), ("names",), ()])
def test_a_bank_that_holds_the_test_images_is_noticed_whatever_it_records(splits, known):
    def stored(*names):
        parts = [splits[name].as_bank() for name in names]
        classes = [part.classes[label] for part in parts for label in part.labels]
        about = {key: np.concatenate([getattr(part, key) for part in parts]) for key in known}
        return Features.of(
            np.concatenate([part.vectors for part in parts]), np.arange(len(classes)), classes, **about
        )

    sources = [splits["test"], stored("test"), *[splits["test"].extract(Crops(2))] * bool(known)]
    assert all(holds_images_of(stored("train", "test"), source) for source in sources)
    assert not any(holds_images_of(stored("train", "val"), source) for source in sources)


@pytest.mark.parametrize("change", [{"crop_fraction": 0.5}, {"squash": False}, {"interpolation": "bicubic"}])
def test_the_cache_knows_how_an_image_was_cut(splits, tmp_path, change):
    def features(config, cache):
        return Extractor(build_backbone(config), splits["test"].images, cache=cache).extract(Center()).vectors

    other, cache = dataclasses.replace(CONFIG, **change), storage.locate(tmp_path)
    assert not np.allclose(features(CONFIG, cache), features(other, None))
    np.testing.assert_array_equal(features(other, cache), features(other, None))


def test_a_run_keeps_its_format_1_bank_of_a_users_backbone(splits, tmp_path, monkeypatch):
    run, backbone = Run(tmp_path), splits["train"].backbone
    save_features(bank := splits["train"].as_bank(), run.bank_file)
    monkeypatch.setattr(weights, "fingerprint", lambda _: bank.origin["weights"] + "+code")
    assert run.bank(backbone)
    monkeypatch.setattr(weights, "fingerprint", lambda _: "other+code")
    assert run.bank(backbone) is None
