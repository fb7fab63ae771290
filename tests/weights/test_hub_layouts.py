import json
import os

import numpy as np
import pytest
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.weights import fingerprint, hub, load_weights
from tests.models import reference
from tests.models.reference import torch

save_file = pytest.importorskip("safetensors.torch").save_file
needs_hub = pytest.mark.skipif(os.environ.get("FSLJAX_TEST_HUB") != "1", reason="set FSLJAX_TEST_HUB=1")

STATISTICS = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
DINOV2 = {
    "model_type": "dinov2",
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
}


def write(folder, state, **files):
    save_file(state, folder / "model.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("depth", [18, 50])
def test_timm_folder(tmp_path, depth):
    model, x = reference.trained(reference.resnet, depth), reference.pixels(2, 37, 42)
    settings = {"input_size": [3, 160, 160], "interpolation": "bicubic", "crop_pct": 0.95}
    settings |= {"mean": STATISTICS[0], "std": STATISTICS[1]}
    state = model.state_dict() | {"fc.weight": torch.ones(3, 32)}
    write(tmp_path, state, config={"architecture": f"resnet{depth}", "pretrained_cfg": settings})
    backbone = load_weights(str(tmp_path))
    expected = model(reference.standardize(x, STATISTICS)).mean((2, 3))
    assert reference.error(reference.features(backbone, x), expected) < 1e-4
    config = backbone.config
    assert (config.image_size, config.crop_fraction, config.squash) == (160, 0.95, False)
    assert config.interpolation == "bicubic"


@pytest.mark.parametrize(("swiglu", "height", "width"), [(False, 42, 42), (False, 75, 30), (True, 28, 56)])
def test_dinov2_folder(tmp_path, swiglu, height, width):
    model, x = reference.trained(reference.Dinov2, swiglu), reference.pixels(2, height, width)
    preprocessor = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}
    preprocessor |= {"image_mean": STATISTICS[0], "image_std": STATISTICS[1]}
    config = DINOV2 | {"use_swiglu_ffn": swiglu}
    backbone = load_weights(
        write(tmp_path, model.state_dict(), config=config, preprocessor_config=preprocessor)
    )
    token, patches = nnx.jit(lambda backbone: (backbone(x), backbone.feature_map(x)))(backbone)
    expected = model(reference.standardize(x, STATISTICS))
    assert reference.error(token, expected[:, 0]) < 1e-4
    assert reference.error(patches, expected[:, 1:].unflatten(1, (height // 14, width // 14))) < 1e-4
    config = backbone.config
    assert (config.image_size, config.crop_fraction, config.squash) == (56, 56 / 64, False)


def test_a_bfloat16_classifier_given_by_its_file_loads_as_its_backbone(tmp_path):
    model = reference.trained(reference.Dinov2).bfloat16()
    state = model.state_dict(prefix="dinov2.") | {"classifier.bias": torch.ones(3)}
    backbone = load_weights(write(tmp_path, state, config=DINOV2) / "model.safetensors")
    assert (backbone.config.image_size, backbone.config.crop_fraction) == (224, 224 / 256)
    plain = load_weights(write(tmp_path, model.float().state_dict()))
    assert fingerprint(backbone) == fingerprint(plain)


@pytest.mark.parametrize(
    ("config", "size", "message"),
    [
        ({"architecture": "resnet50d"}, None, "type 'resnet50d'.*feature file.*backbone plugin"),
        (DINOV2 | {"model_type": "resnet"}, None, "not hold the model that its config.json describes"),
        (DINOV2 | {"image_size": [256, 64]}, None, r"image_size=\[256, 64\], and fsljax needs a square"),
        (DINOV2 | {"hidden_act": "relu"}, None, "hidden_act='relu'"),
        (DINOV2 | {"num_hidden_layers": 1}, None, r"also has encoder\.layer\.1"),
        ({"model_type": "dinov2"}, None, "has the shape"),
        (DINOV2, 13, "at least 14, not 13"),
    ],
)
def test_models_that_we_would_compute_wrongly_are_refused(tmp_path, config, size, message):
    with pytest.raises(UserError, match=message):
        load_weights(write(tmp_path, reference.Dinov2().state_dict(), config=config), image_size=size)


@needs_hub
@pytest.mark.parametrize("depth", [18, 50])
def test_real_timm_weights(depth):
    from safetensors.torch import load_file

    name, model = f"timm/resnet{depth}.a1_in1k", reference.resnet(depth, 64).eval()
    backbone, x = load_weights(name), reference.pixels(2, 224, 224)
    state = load_file(hub.download(name) / "model.safetensors")
    model.load_state_dict({key: value for key, value in state.items() if not key.startswith("fc.")})
    error = reference.error(reference.features(backbone, x), model(reference.standardize(x)).mean((2, 3)))
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-4


@needs_hub
@pytest.mark.parametrize("size", [112, 128])
def test_real_dinov2_weights(size):
    name = "facebook/dinov2-small"
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(name)
    backbone, x = load_weights(name, image_size=size), reference.pixels(2, size, size)
    error = reference.error(reference.features(backbone, x), model(reference.standardize(x)).pooler_output)
    print(f"{name} at {size} px: relative error {error:.1e}")
    assert error < 1e-4


@needs_hub
def test_a_gated_dinov2_saved_by_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=40, num_hidden_layers=2, num_attention_heads=2, use_swiglu_ffn=True, initializer_range=0.2
    )
    model, x = reference.trained(transformers.Dinov2Model, config), reference.pixels(2, 42, 70)
    model.save_pretrained(tmp_path)
    actual = np.asarray(reference.features(load_weights(tmp_path), x))
    assert reference.error(actual, model(reference.standardize(x)).pooler_output) < 1e-4
