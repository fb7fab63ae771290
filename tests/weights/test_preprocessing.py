"""Every setting of transformers' image processors gives the library's pixels, or is refused."""

import json

import pytest

from fsljax.models import BackboneConfig
from fsljax.weights import preprocessing
from tests.weights.oracle import centre_views, photos, pillow_processor

USUAL = preprocessing.VIT | {"image_size": 224}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("Bit", "CLIP", "ConvNext", "DeiT", "Siglip", "ViT")],
        ("Bit", {"size": 45, "crop_size": 32}),
        ("Bit", {"size": 45, "crop_size": 32, "default_to_square": True}),
        ("ConvNext", {"size": 50, "crop_pct": 0.7}),
        ("ViT", {"size": 32, "do_rescale": False}),
        ("ViT", {"size": [32, 32], "rescale_factor": 1 / 127.5, "image_mean": 1.0}),
        ("ViT", {"size": 32, "do_normalize": False, "do_center_crop": True, "crop_size": 27}),
    ],
)
def test_settings_give_the_librarys_pixels(tmp_path, name, settings):
    transformers = pytest.importorskip("transformers")
    stored = settings | {"image_processor_type": f"{name}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    processor = pillow_processor(transformers, name).from_pretrained(tmp_path)
    images = photos(tmp_path)
    expected = processor(images, return_tensors="np").pixel_values.transpose(0, 2, 3, 1)
    config = BackboneConfig(**preprocessing.from_transformers(stored, "ViT", USUAL))
    levels = abs(centre_views(config, images) - (expected * config.std + config.mean)) * 255
    assert levels.max() < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": {"height": 256, "width": 128}}, "a square"),
        ({"size": {"max_height": 9, "max_width": 9}}, "a square"),
        ({"size": {"shortest_edge": 256}}, "do_center_crop"),
        (
            {"size": {"shortest_edge": 256, "longest_edge": 300}, "do_center_crop": True},
            "shortest_edge alone",
        ),
        ({"do_center_crop": True, "crop_size": 256}, "at most the 224 px"),
        ({"do_resize": False}, "do_resize=False"),
        ({"do_pad": True}, "do_pad=True"),
        ({"resample": 1}, "resample=1"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "MobileViT"),
    ],
)
def test_other_settings_are_refused(settings, message):
    with pytest.raises(preprocessing.UnsupportedSetting, match=message):
        preprocessing.from_transformers(settings, "ViT", USUAL)
