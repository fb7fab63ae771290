"""timm's ResNets and transformers' DINOv2, from the Hugging Face Hub or a folder with the same files."""

import contextlib
import json
import logging
import math
from pathlib import Path
from typing import Any

from fsljax.core.errors import UserError
from fsljax.models import BackboneConfig
from fsljax.weights import names
from fsljax.weights.export import read_safetensors
from fsljax.weights.tensors import Tensors, Weights

CONFIG, PREPROCESSOR, TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"
TIMEOUT = 10  # Seconds to wait for the Hub's first answer.

# Settings of transformers' model that ours has no switch for.
DINOV2_FIXED = {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "mlp_ratio": 4, "qkv_bias": True}


def download(name: str) -> Path:
    """The model's folder in the cache. A cached model needs no network, and does not change under a run."""
    import huggingface_hub as hf
    from huggingface_hub import errors

    cached = [hf.try_to_load_from_cache(name, file) for file in (CONFIG, TENSORS)]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # One request without retries. With no network, `hf_hub_download` would keep trying for long.
        hf.get_hf_file_metadata(hf.hf_hub_url(name, CONFIG), timeout=TIMEOUT)
        architecture = _architecture(_read_json(Path(hf.hf_hub_download(name, CONFIG))), name)
        logging.getLogger(__name__).info("Downloading %s from Hugging Face.", name)
        if architecture == "dinov2":
            with contextlib.suppress(errors.EntryNotFoundError):
                hf.hf_hub_download(name, PREPROCESSOR)
        return Path(hf.hf_hub_download(name, TENSORS)).parent
    except UserError:
        raise
    except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise UserError(
                f"There is no file or folder {name!r}, and Hugging Face offers no such model with "
                f"{CONFIG} and {TENSORS} (HTTP {status}). Check the spelling."
            ) from error
        raise UserError(
            f"There is no file or folder {name!r}, and it could not be downloaded from Hugging Face "
            f"({type(error).__name__}). With no network, run `hf download {name} --local-dir DIR` on "
            "another machine, copy DIR here and give its path as the backbone."
        ) from error


def read_folder(folder: Path, source: str, tensors: Tensors | None = None) -> Weights:
    for file in [CONFIG] if tensors else [CONFIG, TENSORS]:
        if not (folder / file).exists():
            raise UserError(
                f"{source} has no {file}. Give a run, or a model's folder with {CONFIG} and {TENSORS}."
            )
    settings = _read_json(folder / CONFIG)
    name = _architecture(settings, source)
    tensors = tensors or read_safetensors(folder / TENSORS)[0]
    try:
        if name != "dinov2":
            return _resnet(name, settings.get("pretrained_cfg", settings), tensors)
        preprocessor = _read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).exists() else {}
        return _dinov2(settings, preprocessor, tensors)
    except (KeyError, TypeError) as error:
        raise UserError(f"{source} is not a whole {name} model: {error} is missing or wrong.") from error


def _architecture(settings: dict[str, Any], source: str) -> str:
    name = settings.get("architecture") or settings.get("model_type")
    if name not in ("resnet18", "resnet50", "dinov2"):
        raise UserError(
            f"{source} holds a model of type {name!r}. fsljax reads timm's resnet18 and resnet50, and dinov2 "
            "without registers: timm/resnet50.a1_in1k or facebook/dinov2-small, for example."
        )
    for key, value in DINOV2_FIXED.items():
        if name == "dinov2" and settings.get(key, value) != value:
            raise UserError(f"{source} has {key}={settings[key]!r}. fsljax's dinov2 needs {value!r}.")
    return name


def _resnet(name: str, settings: dict[str, Any], tensors: Tensors) -> Weights:
    config = BackboneConfig(
        name,
        widths=tuple(len(tensors[f"layer{i}.1.conv1.weight"][0]) for i in (1, 2, 3, 4)),
        image_size=settings["input_size"][-1],
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
        crop_fraction=settings["crop_pct"],
        squash=settings.get("crop_mode") == "squash",
    )
    return Weights(config, tensors, names.TORCHVISION)


def _dinov2(settings: dict[str, Any], preprocessor: dict[str, Any], tensors: Tensors) -> Weights:
    # A model with a classification head keeps the backbone under this prefix.
    tensors = {name.removeprefix("dinov2."): value for name, value in tensors.items()}
    resize = preprocessor.get("size", {"shortest_edge": 256})
    side = resize.get("shortest_edge") or resize["height"]
    crop = preprocessor.get("crop_size", {"height": 224})
    size = crop["height"] if preprocessor.get("do_center_crop", True) else side
    config = BackboneConfig(
        "dinov2",
        widths=(settings["hidden_size"],) * settings["num_hidden_layers"],
        pooling="token",
        image_size=size,
        mean=tuple(preprocessor.get("image_mean", BackboneConfig.mean)),
        std=tuple(preprocessor.get("image_std", BackboneConfig.std)),
        interpolation="bilinear" if preprocessor.get("resample") == 2 else "bicubic",  # Pillow's numbers.
        crop_fraction=min(size / side, 1.0),
        squash=not resize.get("shortest_edge"),
        heads=settings["num_attention_heads"],
        patch=settings["patch_size"],
        grid=math.isqrt(tensors["embeddings.position_embeddings"].shape[1] - 1),
        swiglu=settings.get("use_swiglu_ffn", False),
    )
    return Weights(config, tensors, names.DINOV2_SWIGLU if config.swiglu else names.DINOV2)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a model's settings: {error}.") from error
