"""Converts the preprocessing settings of timm and transformers to fields of `BackboneConfig`.

A setting that fsljax would compute differently raises `UnsupportedSetting`.
"""

import math
import re
from typing import Any

import numpy as np

from fsljax.models import BackboneConfig
from fsljax.weights.architectures import Fields

Settings = dict[str, Any]  # The content of a JSON file.

USUAL_SIZE = 224

_IMAGENET = BackboneConfig.mean, BackboneConfig.std
_HALVES = (0.5,) * 3, (0.5,) * 3
_OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_STEPS = ("do_convert_rgb", "do_resize", "do_center_crop", "do_rescale", "do_normalize")


class UnsupportedSetting(Exception):
    """A model has a setting that fsljax cannot honour."""

    def __init__(self, name: str, value: object, needed: object):
        super().__init__(f"has {name}={value!r}, and fsljax needs {needed}")


def _usual(
    statistics: tuple[Any, Any], interpolation: str, fraction: float, rounding: str = "down"
) -> Fields:
    """Returns the fields for a square from the middle of the image."""
    fields = {"mean": statistics[0], "std": statistics[1], "interpolation": interpolation}
    return fields | {"crop_fraction": fraction, "squash": False, "crop_rounding": rounding}


# The preprocessing of each family's best-known model, for weights that come without their own.
TORCHVISION = _usual(_IMAGENET, "bilinear", 0.875, "nearest")
TIMM = _usual(_IMAGENET, "bicubic", 0.875, "nearest")
RESNET = _usual(_IMAGENET, "bilinear", 0.875)
DINOV2 = _usual(_IMAGENET, "bicubic", 0.875) | {"image_size": USUAL_SIZE}
CLIP = _usual(_OPENAI, "bicubic", 1.0)
VIT = _usual(_HALVES, "bilinear", 1.0) | {"squash": True}
SIGLIP = _usual(_HALVES, "bicubic", 1.0) | {"squash": True}

# The defaults of transformers' image processors, which a file may leave out.
_PLAIN: Settings = {"size": 224, "resample": 3, "image_mean": _HALVES[0], "image_std": _HALVES[1]}
_CROPPING = _PLAIN | {"do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPING | {"default_to_square": False, "image_mean": _OPENAI[0], "image_std": _OPENAI[1]}
_PROCESSORS = {
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _PLAIN | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": _CROPPING | {"size": (256, 256)},
    "Siglip": _PLAIN | {"size": (224, 224), "default_to_square": False},
    "ViT": _PLAIN | {"resample": 2},
}


def describe(config: BackboneConfig) -> str:
    """Describes a backbone's preprocessing in words."""
    view = f"{config.crop_fraction:.1%} of {'each' if config.squash else 'the shorter'} side"
    mean, std = (" ".join(f"{x:.3g}" for x in values) for values in (config.mean, config.std))
    return (
        f"{view} at {config.image_size} px ({config.interpolation}), the mean {mean} and the deviation {std}"
    )


def from_timm(settings: Settings) -> Fields:
    """Converts timm's `pretrained_cfg`. As in timm's own default, `test_input_size` is not applied."""
    channels, *sides = settings.get("input_size") or (3, USUAL_SIZE, USUAL_SIZE)
    interpolation, mode = settings.get("interpolation") or "bicubic", settings.get("crop_mode") or "center"
    fraction = settings.get("crop_pct") or 0.875
    if channels != 3:
        raise UnsupportedSetting("input_size", settings["input_size"], "three channels")
    if interpolation not in _FILTERS.values():
        raise UnsupportedSetting("interpolation", interpolation, "bilinear or bicubic")
    if mode not in ("center", "squash"):
        raise UnsupportedSetting("crop_mode", mode, "center or squash")
    if fraction > 1:
        raise UnsupportedSetting("crop_pct", fraction, "at most 1")
    statistics = _rgb(settings.get("mean") or _IMAGENET[0]), _rgb(settings.get("std") or _IMAGENET[1])
    view = {"image_size": square_side("input_size", sides), "squash": mode == "squash"}
    return _usual(statistics, interpolation, fraction, "nearest") | view


def from_transformers(stored: Settings, processor: str, usual: Fields) -> Fields:
    """Converts the settings of an image processor.

    If they do not name their class, it is `processor`, and any that are left out are the `usual` ones.
    """
    stored = {name: value for name, value in stored.items() if value is not None}
    if kind := stored.get("image_processor_type") or stored.get("feature_extractor_type"):
        processor = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
        if processor not in _PROCESSORS:
            raise UnsupportedSetting("image_processor_type", kind, f"that of {', '.join(_PROCESSORS)}")
        settings = _PROCESSORS[processor] | stored
    else:
        settings = _PROCESSORS[processor] | _as_settings(usual, processor) | stored
    for name, value in settings.items():
        if value and name not in _STEPS and (name.startswith("do_") or name == "use_square_size"):
            raise UnsupportedSetting(name, value, False)
    if not settings.get("do_resize", True):
        raise UnsupportedSetting("do_resize", False, True)
    if settings["resample"] not in _FILTERS:
        raise UnsupportedSetting("resample", settings["resample"], "2 (bilinear) or 3 (bicubic)")
    resized, size, squash = _convnext_view(settings) if processor == "ConvNext" else _view(settings)
    if size > resized:
        raise UnsupportedSetting("a crop", size, f"at most the {resized} px that images are resized to")
    fields = _usual(_statistics(settings), _FILTERS[settings["resample"]], size / resized)
    return fields | {"image_size": size, "squash": squash}


def square_side(name: str, size: Any) -> int:
    """Returns the side of a square size, which is a number, a pair, or a dict with a height and a width."""
    sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else np.ravel(size).tolist()
    if len(set(sides)) != 1 or not isinstance(sides[0], int):
        raise UnsupportedSetting(name, size, "a square")
    return sides[0]


def _as_settings(usual: Fields, processor: str) -> Settings:
    size = usual["image_size"]
    resized = size if processor == "ConvNext" else round(size / usual["crop_fraction"])
    return {
        "size": (resized, resized) if usual["squash"] else resized,
        "crop_size": size,
        "resample": next(number for number, name in _FILTERS.items() if name == usual["interpolation"]),
        "image_mean": usual["mean"],
        "image_std": usual["std"],
    }


def _shorter_side(settings: Settings) -> int | None:
    """Returns the length that the shorter side is resized to, or None if `size` gives both sides."""
    size = settings["size"]
    if isinstance(size, int):
        return None if settings.get("default_to_square", True) else size
    if not isinstance(size, dict) or not size.get("shortest_edge"):
        return None
    if any(value for name, value in size.items() if name != "shortest_edge"):
        raise UnsupportedSetting("size", size, "shortest_edge alone, or a square")
    return size["shortest_edge"]


def _view(settings: Settings) -> tuple[int, int, bool]:
    """Returns the side after resizing, the side after cropping, and whether the image is squashed."""
    shorter = _shorter_side(settings)
    resized = shorter or square_side("size", settings["size"])
    if settings.get("do_center_crop"):
        return resized, square_side("crop_size", settings["crop_size"]), not shorter
    if shorter:
        raise UnsupportedSetting("size", settings["size"], "a height and a width, or do_center_crop")
    return resized, resized, True


def _convnext_view(settings: Settings) -> tuple[int, int, bool]:
    """Like `_view`, for a processor that crops by `crop_pct`, and from 384 px up squashes the whole image."""
    if not (size := _shorter_side(settings)):
        raise UnsupportedSetting("size", settings["size"], "shortest_edge")
    resized, squash = (int(size / settings["crop_pct"]), False) if size < 384 else (size, True)
    if settings.get("do_center_crop") and square_side("crop_size", settings["crop_size"]) != size:
        raise UnsupportedSetting("crop_size", settings["crop_size"], size)
    return resized, size, squash


def _statistics(settings: Settings) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and the deviation for pixels in [0, 1], which also account for any other rescaling."""
    mean, std = (
        (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    )
    scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    scale = 1 if math.isclose(scale, 1, rel_tol=1e-6) else scale
    return _rgb(np.divide(mean, scale)), _rgb(np.divide(std, scale))


def _rgb(values: Any) -> tuple[float, ...]:
    """Returns a value for each of the three channels, given one or three."""
    return tuple(np.broadcast_to(values, 3).astype(float).tolist())
