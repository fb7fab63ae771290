"""Against Hugging Face transformers itself: small random models, and with FSLJAX_TEST_HUB=1 the real ones."""

import json
import os

import numpy as np
import pytest
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.models.readouts import correlations
from fsljax.weights import hub, load_weights
from tests.models import reference
from tests.models.reference import IMAGENET, torch

transformers = pytest.importorskip("transformers")
needs_hub = pytest.mark.skipif(os.environ.get("FSLJAX_TEST_HUB") != "1", reason="set FSLJAX_TEST_HUB=1")

HALVES = (0.5,) * 3, (0.5,) * 3
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "patch_size": 8, "image_size": 24}


def saved(folder, kind, config):
    model = reference.trained(kind, config)
    for tensor in model.state_dict().values():
        if tensor.ndim in (2, 3):
            tensor.normal_(0, 0.3)
    model.save_pretrained(folder)
    return model


def view(backbone):
    config = backbone.config
    return config.image_size, config.crop_fraction, config.squash, config.interpolation


def test_vit_and_its_readouts(tmp_path):
    config = transformers.ViTConfig(num_hidden_layers=2, intermediate_size=24, **SMALL)
    model, x = (
        saved(tmp_path, transformers.ViTForImageClassification, config).vit,
        reference.pixels(2, 32, 40),
    )
    out = model(reference.standardize(x, HALVES), interpolate_pos_encoding=True, output_hidden_states=True)
    first = model.layernorm(out.hidden_states[1])
    patches = first[:, 1:].unflatten(1, (32 // config.patch_size, -1))
    pairs = torch.tensor(np.asarray(correlations(patches.detach().numpy())))
    expected = [patches.mean((1, 2)), pairs, out.last_hidden_state[:, 0]]
    backbone = load_weights(tmp_path)
    actual = nnx.jit(lambda backbone: (*backbone.readouts(x), backbone(x)))(backbone)
    assert max(map(reference.error, actual, [*expected, expected[-1]])) < 1e-4
    assert view(backbone) == (24, 1, True, "bilinear")


def test_siglip_beside_its_text_encoder(tmp_path):
    shape = {"num_hidden_layers": 1, "intermediate_size": 24}
    text = shape | {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.SiglipConfig(text_config=text, vision_config=shape | SMALL)
    model, x = saved(tmp_path, transformers.SiglipModel, config).vision_model, reference.pixels(2, 32, 40)
    expected = model(reference.standardize(x, HALVES), interpolate_pos_encoding=True).pooler_output
    backbone = load_weights(tmp_path)
    assert reference.error(reference.features(backbone, x), expected) < 1e-4
    assert view(backbone) == (24, 1, True, "bicubic")


def test_resnet_and_its_readouts(tmp_path):
    config = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[8, 8, 16, 16])
    model, x = saved(tmp_path, transformers.ResNetForImageClassification, config), reference.pixels(2, 37, 42)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 224, "resample": 3}))
    maps = model.resnet(reference.standardize(x), output_hidden_states=True).hidden_states[1:]
    backbone = load_weights(tmp_path)
    actual = nnx.jit(lambda backbone: backbone.readouts(x)[::2])(backbone)
    assert (
        max(reference.error(a, b.mean((2, 3))) for a, b in zip(actual, [*maps, maps[-1]], strict=True)) < 1e-4
    )
    assert view(backbone) == (224, 0.875, False, "bicubic")
    config.downsample_in_bottleneck = True
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="downsample_in_bottleneck=True"):
        load_weights(tmp_path)


@needs_hub
@pytest.mark.parametrize(
    ("name", "statistics", "feature"),
    [
        ("google/siglip-base-patch16-224", HALVES, lambda model, x: model.vision_model(x).pooler_output),
        ("google/vit-base-patch16-224", HALVES, lambda model, x: model(x).last_hidden_state[:, 0]),
        ("microsoft/resnet-50", IMAGENET, lambda model, x: model(x).pooler_output.flatten(1)),
        ("facebook/dinov2-base", IMAGENET, lambda model, x: model(x).pooler_output),
        ("facebook/dinov2-with-registers-small", IMAGENET, lambda model, x: model(x).pooler_output),
        ("facebook/dinov2-small", IMAGENET, lambda model, x: model(x).pooler_output),
    ],
)
def test_real_weights(name, statistics, feature):
    backbone, x = load_weights(name), reference.pixels(1, 224, 224)
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(hub.download(name))
        expected = feature(model, reference.standardize(x, statistics))
    actual = np.asarray(reference.features(backbone, x))
    error, largest = reference.error(actual, expected), np.abs(actual - expected.numpy()).max()
    print(f"{name}: relative error {error:.1e}, largest {largest:.1e}, view {view(backbone)}")
    assert error < 1e-4 and largest < 1e-3
