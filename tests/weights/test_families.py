"""Small random models of each family, saved by their own library, from an image file to the feature."""

import dataclasses
import json
import os

import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.weights import fingerprint, hub, load_weights, match_fingerprint, save_weights
from tests.models import reference
from tests.models.reference import torch
from tests.weights.oracle import assert_same_features, head_input, photos, pillow_processor, scrambled

TINY = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "patch_size": 8,
    "image_size": 32,
}
MLP = TINY | {"intermediate_size": 24}
TEXT = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
TOWERS = {"vision_config": MLP, "text_config": TEXT | {"vocab_size": 8}}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 2, 1, 1]}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": 32}
SQUASHED = {"size": {"height": 32, "width": 32}}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


def built(transformers, name, settings):
    kind = getattr(transformers, name)
    return scrambled(kind(kind.config_class(**settings)))


def processed(transformers, name, settings, folder, images):
    """Saves the image processor that resizes with Pillow, and returns what it makes of the images."""
    processor = pillow_processor(transformers, name)(**settings)
    processor.save_pretrained(folder)
    return processor(images, return_tensors="pt").pixel_values


@pytest.mark.parametrize(
    ("name", "settings", "processor", "view"),
    [
        ("ResNet", STAGES | {"layer_type": "basic", "embedding_size": 4}, "ConvNext", {"size": 40}),
        ("ConvNext", STAGES, "ConvNext", {"size": 67}),
        ("DeiT", MLP, "DeiT", {"size": 37, "crop_size": 32}),
        ("Dinov2WithRegisters", TINY | {"image_size": 56, "use_swiglu_ffn": True}, "Bit", CROPPED),
        ("CLIP", TOWERS, "CLIP", CROPPED),
        ("Siglip", TOWERS, "Siglip", SQUASHED),
    ],
)
def test_a_classifier_of_transformers_gives_its_heads_input(
    transformers, tmp_path, name, settings, processor, view
):
    model, images = built(transformers, f"{name}ForImageClassification", settings), photos(tmp_path)
    model.save_pretrained(tmp_path)
    expected = head_input(model, model.classifier, processed(transformers, processor, view, tmp_path, images))
    backbone = load_weights(tmp_path)
    assert_same_features(backbone, images, expected)
    save_weights(backbone, tmp_path / "export.safetensors")
    assert load_weights(tmp_path / "export.safetensors").config == backbone.config


@pytest.mark.parametrize("vision", [{}, {"hidden_act": "gelu", "layer_norm_eps": 0.1}])
def test_clip_gives_its_projected_embedding(transformers, tmp_path, vision):
    settings = TOWERS | {"vision_config": MLP | vision, "projection_dim": 6}
    model, images = built(transformers, "CLIPModel", settings), photos(tmp_path)
    model.save_pretrained(tmp_path)
    pixels = processed(transformers, "CLIP", CROPPED, tmp_path, images)
    expected = model.visual_projection(model.vision_model(pixels).pooler_output)
    assert_same_features(load_weights(tmp_path), images, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Dinov2ForImageClassification", TINY | {"use_swiglu_ffn": True}),
        ("DeiTForImageClassificationWithTeacher", MLP),
        ("CLIPVisionModelWithProjection", MLP),
    ],
)
def test_every_form_of_weights_file_gives_the_same_backbone(transformers, tmp_path, name, settings):
    model = built(transformers, name, settings)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="4KB")
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    sources = "whole", "shards", "bin", "bin/pytorch_model.bin", "shards/model.safetensors.index.json"
    assert len({fingerprint(load_weights(tmp_path / source)) for source in sources}) == 1
    (shard := min((tmp_path / "shards").glob("model-*"))).unlink()
    with pytest.raises(UserError, match=f"lists {shard.name}, which is missing"):
        load_weights(tmp_path / "shards")


def test_settings_that_change_no_tensor_change_the_fingerprint(transformers, tmp_path):
    model, seen = built(transformers, "ViTModel", MLP), set()
    for name, value in ("image_size", 32), ("layer_norm_eps", 1e-6), ("hidden_act", "quick_gelu"):
        setattr(model.config, name, value)
        model.save_pretrained(tmp_path)
        seen.add(fingerprint(load_weights(tmp_path)))
    assert len(seen) == 3


def test_features_that_were_stored_when_heads_and_processors_were_ignored_still_match(transformers, tmp_path):
    model = built(transformers, "SiglipForImageClassification", TOWERS)
    model.vision_model.save_pretrained(tmp_path / "plain")
    stored = fingerprint(plain := load_weights(tmp_path / "plain"))
    model.save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"image_mean": 0.1}}))
    backbone = load_weights(tmp_path)
    assert not match_fingerprint(backbone, "0" * 16)
    assert (backbone.config.pooling, backbone.config.mean) == ("mean", (0.1,) * 3)
    backbone.config = dataclasses.replace(backbone.config, crop_rounding="none")  # As a classifier sets it.
    assert match_fingerprint(backbone, stored)
    assert backbone.config == dataclasses.replace(plain.config, crop_rounding="none")


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("wide_resnet50_2", {"layers": (1, 2, 1, 1), "channels": (2, 2, 4, 4)}),
        ("convnext_atto", {"depths": (1, 1, 2, 1), "dims": (8, 8, 16, 16)}),
        ("vit_tiny_patch16_224", VIT | {"global_pool": "avg"}),
        ("deit_tiny_distilled_patch16_224", VIT),
        ("deit3_small_patch16_224", VIT | {"num_heads": 2}),
        ("vit_small_patch14_reg4_dinov2", VIT),
        ("vit_base_patch32_clip_quickgelu_224", VIT | {"num_heads": 2}),
    ],
)
def test_a_model_of_timm(timm, tmp_path, name, arguments):
    view = {"input_size": (3, 32, 32), "crop_pct": 0.9}
    model = scrambled(timm.create_model(name, num_classes=3, pretrained_cfg_overlay=view, **arguments))
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    images = photos(tmp_path)
    assert_same_features(load_weights(tmp_path), images, timm_features(timm, model, images))


@pytest.mark.skipif(os.environ.get("FSLJAX_TEST_HUB") != "1", reason="set FSLJAX_TEST_HUB=1")
@pytest.mark.parametrize("name", [name for name in hub.REVISIONS if name.startswith("timm/")])
def test_real_weights_of_timm(timm, tmp_path, name):
    model = timm.create_model(f"local-dir:{hub.download(name)}", pretrained=True).eval()
    images = photos(tmp_path)
    assert_same_features(load_weights(name), images, timm_features(timm, model, images))


def timm_features(timm, model, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tokens = model.forward_features(torch.stack([transform(image) for image in images]))
    return model.forward_head(tokens, pre_logits=True)


@pytest.mark.parametrize("family", ["convnext", "vit"])
def test_a_state_dict_of_torchvision(torchvision, tmp_path, family):
    models, transforms = torchvision.models, torchvision.transforms
    if family == "vit":
        model, size = models.VisionTransformer(56, 8, 1, 2, 128, 8, num_classes=3), 56
        head = model.heads
    else:
        stages = [models.convnext.CNBlockConfig(*stage) for stage in ((4, 8, 1), (8, None, 2))]
        model, size = models.ConvNeXt(stages, num_classes=3), 224
        head = model.classifier[2]
    torch.save(scrambled(model).state_dict(), tmp_path / "model.pth")
    transform = transforms._presets.ImageClassification(crop_size=size, resize_size=size * 8 // 7)
    images = photos(tmp_path)
    expected = head_input(model, head, torch.stack([transform(image) for image in images]))
    assert_same_features(load_weights(tmp_path / "model.pth"), images, expected)


def test_a_state_dict_is_found_inside_a_training_checkpoint_with_a_note(tmp_path, caplog):
    model = reference.trained(reference.resnet, 18)
    state = model.state_dict() | {"fc.weight": torch.ones(3, 32)}
    other = {name: x + 1 for name, x in state.items()}

    def under(prefix, state):
        return {prefix + name: x for name, x in state.items()}

    numbered = {"conv1": "0", "bn1": "1"} | {f"layer{i}": str(i + 3) for i in (1, 2, 3, 4)}
    parts = [(*name.split(".", 1), x) for name, x in model.state_dict().items()]
    contents = [
        state,
        {"epoch": 3, "optimizer": {0: torch.ones(1)}, "state_dict": under("module.", state)},
        {"model": under("backbone_m.", other) | under("backbone.", state), "ema": other},
        {"params": {f"_orig_mod.{numbered[first]}.{rest}": x for first, rest, x in parts}},
    ]
    (tmp_path / "config.json").write_text('{"model_type": "a training script\'s own"}')
    backbones = []
    for content in contents:
        torch.save(content, tmp_path / "best.pth.tar")
        backbones.append(load_weights(tmp_path / "best.pth.tar"))
    assert len(set(map(fingerprint, backbones))) == 1
    assert "resnet18 (under state_dict module.*) but no settings" in caplog.messages[1]
    assert "assumes 87.5% of the shorter side at 224 px (bilinear), the mean 0.485" in caplog.messages[0]
    x = reference.pixels(2, 37, 42)
    expected = model(reference.standardize(x)).mean((2, 3))
    assert reference.error(np.asarray(reference.features(backbones[0], x)), expected) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.weight": torch.ones(4, 3, 3, 3)}, r"conv1\.weight has the shape"),
        ({"layer1.0.se.fc1.weight": torch.ones(1)}, r"also has layer1\.0\.se"),
        ({"attn_pool.q.weight": torch.ones(1)}, "also has attn_pool"),
    ],
)
def test_a_state_dict_with_other_layers_is_refused_with_the_way_out(tmp_path, change, message):
    torch.save(reference.resnet(18).state_dict() | change, tmp_path / "model.pth")
    with pytest.raises(UserError, match=f"{message}.*feature file.*backbone plugin"):
        load_weights(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_args": {"act_layer": "silu"}}, "model_args.act_layer='silu'"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode='border'"),
        ({"pretrained_cfg": {"input_size": [3, 256, 128]}}, "needs a square"),
        ({"pretrained_cfg": {"interpolation": "nearest"}}, "interpolation='nearest'"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "crop_pct=1.15"),
        ({"pretrained_cfg": {"mean": [1, 2]}}, "damaged"),
    ],
)
def test_timm_settings_that_would_be_computed_otherwise_are_refused(tmp_path, change, message):
    torch.save(reference.resnet(18).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | change))
    with pytest.raises(UserError, match=message):
        load_weights(tmp_path)
