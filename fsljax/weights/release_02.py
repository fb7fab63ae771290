"""Reads a model's settings as release 0.2 did, for the classifiers and the runs that it stored.

That release did not store a classifier's preprocessing. It ignored a classification head,
processor_config.json and all settings that are not read below, and it refused no preprocessing.
"""

from typing import Any

from etils import epath

from fsljax.models import BackboneConfig
from fsljax.weights.architectures import Fields
from fsljax.weights.model_files import PREPROCESSOR, optional_settings
from fsljax.weights.preprocessing import USUAL_SIZE, Settings

_HALVES = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}


def read_fields(settings: Settings, folder: epath.Path) -> Fields | None:
    """Returns the preprocessing and the pooling that 0.2 gave a model, or None if it could not read it."""
    try:
        if "architecture" in settings:
            known = settings["architecture"] in ("resnet18", "resnet50")
            return _from_timm(settings.get("pretrained_cfg", settings)) if known else None
        return _from_transformers(settings, optional_settings(folder / PREPROCESSOR))
    except (AttributeError, LookupError, TypeError, ZeroDivisionError):
        return None


def _from_timm(view: Settings) -> Fields:
    return {
        "image_size": view["input_size"][-1],
        "mean": tuple(view["mean"]),
        "std": tuple(view["std"]),
        "interpolation": "bilinear" if view["interpolation"] == "bilinear" else "bicubic",
        "crop_fraction": view["crop_pct"],
        "squash": view.get("crop_mode") == "squash",
    }


def _from_transformers(settings: Settings, preprocessor: Settings) -> Fields | None:
    if settings["model_type"] == "resnet":
        size = preprocessor.get("size", USUAL_SIZE)
        size = size if isinstance(size, int) else size["shortest_edge"]
        resize = {"shortest_edge": int(size / preprocessor.get("crop_pct", 0.875))} if size < 384 else size
        crop = {"size": resize, "crop_size": size, "do_center_crop": True}
        return _view({"resample": 2} | preprocessor | crop)
    squashed = _HALVES | {"size": settings.get("vision_config", settings).get("image_size", USUAL_SIZE)}
    defaults: dict[str, Settings] = {
        "dinov2": {"size": {"shortest_edge": 256}, "crop_size": USUAL_SIZE, "do_center_crop": True},
        "vit": squashed | {"resample": 2},
        "siglip": squashed,
        "siglip_vision_model": squashed,
    }
    usual = defaults.get(settings["model_type"])
    return _view(usual | preprocessor) | {"pooling": "token"} if usual else None


def _view(preprocessor: Settings) -> Fields:
    def side(size: Any) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    resize, normalizes = preprocessor["size"], preprocessor.get("do_normalize", True)
    size = side(preprocessor["crop_size"] if preprocessor.get("do_center_crop") else resize)
    return {
        "image_size": size,
        "mean": tuple(preprocessor.get("image_mean", BackboneConfig.mean)) if normalizes else (0, 0, 0),
        "std": tuple(preprocessor.get("image_std", BackboneConfig.std)) if normalizes else (1, 1, 1),
        "interpolation": "bilinear" if preprocessor.get("resample") == 2 else "bicubic",  # Pillow's numbers.
        "crop_fraction": min(size / side(resize), 1.0),
        "squash": isinstance(resize, int) or not resize.get("shortest_edge"),
    }
