"""Reads the supported timm and transformers models from a folder that holds their files."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.models import BackboneConfig
from fsljax.weights import names
from fsljax.weights.export import read_safetensors
from fsljax.weights.tensors import Tensors, Weights

CONFIG, PREPROCESSOR, TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"

Settings = dict[str, Any]


class HubModel(NamedTuple):
    """Describes how to read one type of model."""

    read: Callable[[Settings, Settings, Tensors], Weights]  # Takes the config, preprocessor and tensors.
    prefix: str = ""  # The prefix of the backbone's tensors in a model with a head or a text encoder.
    fixed: tuple[tuple[str, Any], ...] = ()  # Settings for which fsljax supports only the given value.


def read_folder(folder: epath.Path, source: str, file: str = TENSORS) -> Weights:
    """Reads the config, preprocessing and tensors of a model. `source` names the model in messages."""
    for needed in CONFIG, file:
        if not storage.exists(folder / needed):
            raise UserError(
                f"{source} has no {needed}. Give a run, or a model's folder with {CONFIG} and {TENSORS}."
            )
    settings = read_settings(folder / CONFIG, source)
    kind = _kind(settings)
    model = MODELS[kind]
    tensors = read_safetensors(folder / file, skip="text_model.")
    tensors = {name.removeprefix(model.prefix): value for name, value in tensors.items()}
    preprocessor = _read_json(folder / PREPROCESSOR) if storage.exists(folder / PREPROCESSOR) else {}
    try:
        return model.read(settings.get("vision_config", settings), preprocessor, tensors)
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{source} is not a whole {kind} model: {error} is missing or wrong.") from error


def read_settings(path: epath.PathLike, source: str) -> Settings:
    """Reads a model's config, and raises an error if fsljax does not support that model."""
    settings = _read_json(path)
    if (kind := _kind(settings)) not in MODELS:
        raise UserError(
            f"{source} holds a model of type {kind!r}. fsljax reads timm's resnet18 and resnet50, and "
            "transformers' resnet, vit, siglip and dinov2 without registers: facebook/dinov2-small, say."
        )
    for key, value in MODELS[kind].fixed:
        if (found := settings.get("vision_config", settings).get(key, value)) != value:
            raise UserError(f"{source} has {key}={found!r}. fsljax's {kind} needs {value!r}.")
    return settings


def _kind(settings: Settings) -> str:
    return str(settings.get("architecture") or settings.get("model_type"))


def _timm(settings: Settings, _: Settings, tensors: Tensors) -> Weights:
    view = settings.get("pretrained_cfg", settings)
    config = BackboneConfig(
        settings["architecture"],
        widths=tuple(len(tensors[f"layer{i}.1.conv1.weight"][0]) for i in (1, 2, 3, 4)),
        image_size=view["input_size"][-1],
        mean=tuple(view["mean"]),
        std=tuple(view["std"]),
        interpolation="bilinear" if view["interpolation"] == "bilinear" else "bicubic",
        crop_fraction=view["crop_pct"],
        squash=view.get("crop_mode") == "squash",
    )
    return Weights(config, tensors, names.TORCHVISION)


def _resnet(settings: Settings, preprocessor: Settings, tensors: Tensors) -> Weights:
    size = preprocessor.get("size", 224)
    size = size if isinstance(size, int) else size["shortest_edge"]
    # ConvNeXt's preprocessor, which this model borrows, squashes the whole image from 384 px up.
    side = {"shortest_edge": int(size / preprocessor.get("crop_pct", 0.875))} if size < 384 else size
    crop = {"size": side, "crop_size": size, "do_center_crop": True}
    view = _preprocessing({"resample": 2} | preprocessor | crop)
    name = {"basic": "resnet18", "bottleneck": "resnet50"}[settings.get("layer_type", "bottleneck")]
    return Weights(BackboneConfig(name, tuple(settings["hidden_sizes"]), **view), tensors, names.RESNET)


def _dinov2(settings: Settings, preprocessor: Settings, tensors: Tensors) -> Weights:
    usual = {"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": True}
    config = _transformer("dinov2", settings, usual | preprocessor, tensors["embeddings.position_embeddings"])
    config.swiglu = settings.get("use_swiglu_ffn", False)
    return Weights(config, tensors, names.DINOV2_SWIGLU if config.swiglu else names.DINOV2)


def _vit(settings: Settings, preprocessor: Settings, tensors: Tensors) -> Weights:
    settings = _BASE | settings
    usual = _HALVES | {"size": settings["image_size"], "resample": 2}
    config = _transformer("vit", settings, usual | preprocessor, tensors["embeddings.position_embeddings"])
    config.hidden = settings["intermediate_size"]
    return Weights(config, tensors, names.VIT)


def _siglip(settings: Settings, preprocessor: Settings, tensors: Tensors) -> Weights:
    settings = _BASE | settings
    positions = "embeddings.position_embedding.weight"
    tensors[positions] = tensors[positions][None]
    # PyTorch stores the query, key and value projections of the pooling head as one tensor.
    for leaf in "weight", "bias":
        fused = tensors.pop(f"head.attention.in_proj_{leaf}")
        for letter, part in zip("qkv", np.split(fused, 3), strict=True):
            tensors[f"head.attention.{letter}_proj.{leaf}"] = part
    usual = _HALVES | {"size": settings["image_size"]}
    config = _transformer("siglip", settings, usual | preprocessor, tensors[positions])
    config.hidden = settings["intermediate_size"]
    return Weights(config, tensors, names.SIGLIP)


def _transformer(
    name: str, settings: Settings, preprocessor: Settings, positions: np.ndarray
) -> BackboneConfig:
    return BackboneConfig(
        name,
        widths=(settings["hidden_size"],) * settings["num_hidden_layers"],
        pooling="token",
        heads=settings["num_attention_heads"],
        patch=settings["patch_size"],
        grid=math.isqrt(positions.shape[1]),  # Rounding down leaves out any class token.
        **_preprocessing(preprocessor),
    )


def _preprocessing(preprocessor: Settings) -> Settings:
    """Converts the preprocessor settings of transformers to fields of `BackboneConfig`."""

    def side(size: Any) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    resize, normalizes = preprocessor["size"], preprocessor.get("do_normalize", True)
    size = side(preprocessor["crop_size"] if preprocessor.get("do_center_crop") else resize)
    return {
        "image_size": size,
        "mean": tuple(preprocessor.get("image_mean", BackboneConfig.mean)) if normalizes else (0, 0, 0),
        "std": tuple(preprocessor.get("image_std", BackboneConfig.std)) if normalizes else (1, 1, 1),
        # `resample` holds the number of a Pillow filter.
        "interpolation": "bilinear" if preprocessor.get("resample") == 2 else "bicubic",
        "crop_fraction": min(size / side(resize), 1.0),
        "squash": isinstance(resize, int) or not resize.get("shortest_edge"),
    }


def _read_json(path: epath.PathLike) -> Settings:
    content = storage.read_bytes(path)
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a model's settings: {error}.") from error


# These are the defaults of transformers, which a config may leave out.
_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_HALVES = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}
_GELU = ("hidden_act", "gelu"), ("qkv_bias", True)
_STRIDES = ("downsample_in_first_stage", False), ("downsample_in_bottleneck", False)
_SIGLIP = HubModel(_siglip, "vision_model.", (("hidden_act", "gelu_pytorch_tanh"), ("layer_norm_eps", 1e-6)))

MODELS = {
    "resnet18": HubModel(_timm),
    "resnet50": HubModel(_timm),
    "resnet": HubModel(_resnet, "resnet.", (("hidden_act", "relu"), *_STRIDES)),
    "dinov2": HubModel(_dinov2, "dinov2.", (*_GELU, ("layer_norm_eps", 1e-6), ("mlp_ratio", 4))),
    "vit": HubModel(_vit, "vit.", (*_GELU, ("layer_norm_eps", 1e-12))),
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
}
