"""Our export, and fingerprints."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import fingerprint, load_weights, save_weights
from fsljax.weights.export import read_training_splits
from fsljax.weights.tensors import named_tensors
from tests.bucket import Bucket

CONFIG = BackboneConfig("dinov2", (8,), "token", image_size=28, mean=(0.1, 0.2, 0.3), heads=2, grid=2)


def random_backbone(config):
    graph, state = nnx.split(build_backbone(config, abstract=True))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.device_put(rng.random(x.shape, "f")), state))


@pytest.fixture(scope="module")
def backbone():
    return random_backbone(CONFIG)


def test_an_export_restores_features_and_preprocessing(backbone, tmp_path):
    path = tmp_path / "new folder" / "modèle.SAFETENSORS"
    save_weights(backbone, path)
    loaded = load_weights(str(path))
    assert loaded.config == CONFIG
    x, run = np.random.default_rng(0).random((2, 28, 28, 3), np.float32), nnx.jit(lambda model, x: model(x))
    np.testing.assert_array_equal(run(loaded, x), run(backbone, x))
    assert list(path.parent.iterdir()) == [path]
    assert load_weights(path, image_size=56).config == dataclasses.replace(CONFIG, image_size=56)


def test_the_fingerprint_follows_the_feature_space(tmp_path):
    original = random_backbone(BackboneConfig("conv4", widths=(2,)))
    save_weights(original, tmp_path / "a.safetensors")
    copy = load_weights(tmp_path / "a.safetensors", image_size=32)
    copy.dtype = "bfloat16"
    seen = [fingerprint(original)]
    assert fingerprint(copy) == seen[0]
    for change in {"pooling": "unit"}, {"std": (1, 1, 1)}:
        copy.config = dataclasses.replace(copy.config, **change)
        seen.append(fingerprint(copy))
    for variable in copy.blocks[0].bn.mean, copy.blocks[0].conv.bias:
        variable[...] += 1e-3
        seen.append(fingerprint(copy))
    assert len(set(seen)) == 5


def test_the_training_size_survives_a_resize_and_a_save(backbone, tmp_path):
    save_weights(backbone, tmp_path / "a.safetensors")
    save_weights(load_weights(tmp_path / "a.safetensors", image_size=56), tmp_path / "b.safetensors")
    again = load_weights(tmp_path / "b.safetensors")
    assert (again.config.image_size, again.trained_size) == (56, 28)


def test_an_export_is_read_back_from_a_bucket(backbone, tmp_path, monkeypatch):
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    save_weights(backbone, path := bucket.root / "a.safetensors", {"train": {"classes": ["a"]}})
    assert fingerprint(load_weights(path)) == fingerprint(backbone)
    assert read_training_splits(path) == {"train": {"classes": ["a"]}}
    assert len(list((tmp_path / "bucket-cache").rglob("a.safetensors"))) == 1


def test_damage_anywhere_in_an_export_is_named_or_harmless(tmp_path):
    backbone, path = random_backbone(BackboneConfig("conv4", widths=(2,))), tmp_path / "a.safetensors"
    save_weights(backbone, path)
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.choice(len(sound), 400, replace=False):
        content = bytearray(sound)
        content[place] = content[place] ^ 1 << rng.integers(8) if place % 5 else 0
        path.write_bytes(content)
        if content == sound:
            continue
        try:
            loaded = load_weights(path)
        except UserError as error:
            assert "a.safetensors" in str(error) and "\n" not in str(error)
        else:
            assert (loaded.config, fingerprint(loaded)) == (backbone.config, fingerprint(backbone))


def test_a_format_1_export_opens_without_checksums(backbone, tmp_path):
    config = {name: value for name, value in dataclasses.asdict(CONFIG).items() if name != "hidden"}
    metadata = {"fsljax": json.dumps({"format": 1, "config": config, "splits": {}})}
    safetensors.numpy.save_file(named_tensors(backbone), tmp_path / "a.safetensors", metadata)
    assert fingerprint(load_weights(tmp_path / "a.safetensors")) == fingerprint(backbone)


def test_bad_files_are_named(backbone, tmp_path):
    path = tmp_path / "a.safetensors"
    for metadata, message in [
        (None, "no backbone in a known layout"),
        ({"fsljax": '{"format": 99}'}, "newer than this fsljax"),
        ({"fsljax": "{"}, "damaged"),
    ]:
        safetensors.numpy.save_file(named_tensors(backbone), path, metadata)
        with pytest.raises(UserError, match=message):
            load_weights(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"Cannot read .*a\.safetensors"):
        load_weights(path)
    with pytest.raises(UserError, match=r"has no config\.json"):
        load_weights(tmp_path)
    with pytest.raises(UserError, match=r"must end in \.safetensors"):
        save_weights(backbone, tmp_path / "a.pth")
    with pytest.raises(UserError, match="Did you mean 'tiered'"):
        load_weights(path, dataset="teired")
