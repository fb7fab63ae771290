"""Reads a model of timm or transformers: its config.json, its preprocessing and its tensors."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.weights import preprocessing, release_02
from fsljax.weights.architectures import Fields
from fsljax.weights.layouts import FAMILIES, LAYOUTS, Network, find_network
from fsljax.weights.model_files import (
    CONFIG,
    PREPROCESSOR,
    PROCESSOR,
    optional_settings,
    read_entries,
    read_settings,
)
from fsljax.weights.preprocessing import Settings, UnsupportedSetting
from fsljax.weights.tensors import WAY_OUT, Weights


class ModelType(NamedTuple):
    """Describes one `model_type` of transformers."""

    layout: str  # Its key in `LAYOUTS`.
    processor: str  # Its usual image processor.
    fixed: Settings  # Settings for which fsljax supports only the given value.
    # A transformer's defaults for `layer_norm_eps` and `hidden_act`, which are also those of fsljax's class.
    epsilon: float = 0.0
    activation: str = ""


_BIASED = {"qkv_bias": True}
_STRIDES = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
_DINOV2 = ModelType("dinov2", "Bit", _BIASED, 1e-6, "gelu")
_SIGLIP = ModelType("siglip", "Siglip", {"vision_use_head": True}, 1e-6, "gelu_tanh")
_CLIP = ModelType("clip", "CLIP", {}, 1e-5, "quick_gelu")
MODEL_TYPES = {
    "resnet": ModelType("resnet", "ConvNext", {"hidden_act": "relu"} | _STRIDES),
    "convnext": ModelType("convnext", "ConvNext", {"hidden_act": "gelu", "patch_size": 4}),
    "vit": ModelType("vit", "ViT", _BIASED, 1e-12, "gelu"),
    "deit": ModelType("vit", "DeiT", _BIASED, 1e-12, "gelu"),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}

# The number of attention heads of timm's transformers, by the size in their names.
_TIMM_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16, "giant": 16}
# The layouts of timm's architectures, by patterns for their names. Others have layers that fsljax lacks.
_TIMM_LAYOUTS = {
    r"resnet\d+|wide_resnet\d+_2": "torchvision_resnet",
    "convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)": "timm_convnext",
    rf"(vit|deit3?)_({'|'.join(_TIMM_HEADS)})(_distilled)?_patch\d+(_clip(_quickgelu)?)?_\d+": "timm_vit",
    "vit_(small|base|large)_patch14(_reg4)?_dinov2": "timm_vit",
}
# timm's `model_args` that are read below, that the tensors show, or that matter only in training.
_TIMM_ARGUMENTS = re.compile(
    r"num_heads|global_pool|fc_norm|img_size|dynamic_img_size|strict_img_size|num_classes|in_chans|layers|channels"
    r"|base_width|depths?|dims|conv_mlp|embed_dim|patch_size|mlp_ratio|reg_tokens|no_embed_class|pre_norm"
    r"|(ls_)?init_values?|zero_init_last|weight_init|head_init_scale|\w*drop\w*_rate"
)


def has_config(file: epath.Path) -> bool:
    """Returns whether the config.json beside a weights file is the model's, and not a training script's."""
    if not storage.exists(file.parent / CONFIG):
        return False
    if file.suffix.lower() in (".safetensors", ".bin", ".json"):
        return True
    with contextlib.suppress(UserError):
        return not {"pretrained_cfg", "transformers_version"}.isdisjoint(read_settings(file.parent / CONFIG))
    return False


def read_config(path: epath.PathLike, source: str) -> tuple[Settings, str]:
    """Returns a model's config and the name of its layout, or raises an error if fsljax lacks that model."""
    settings = read_settings(path)
    kind = str(settings.get("architecture") or settings.get("model_type"))
    with _checked(source):
        if "architecture" in settings:
            for pattern, layout in _TIMM_LAYOUTS.items():
                if re.fullmatch(pattern, kind):
                    return settings, layout
        elif kind in MODEL_TYPES:
            for name, needed in MODEL_TYPES[kind].fixed.items():
                if (found := _vision(settings).get(name, needed)) != needed:
                    raise UnsupportedSetting(name, found, repr(needed))
            return settings, MODEL_TYPES[kind].layout
    raise UserError(
        f"{source} holds a model of type {kind!r}. fsljax reads {FAMILIES}, in its plain form. {WAY_OUT}"
    )


def read_model(file: epath.Path, source: str, *, reopening: bool = False) -> Weights:
    """Reads the weights in `file`, with the settings that lie beside it. `source` names them in messages.

    `load_weights` describes `reopening`.
    """
    settings, layout = read_config(file.parent / CONFIG, source)
    network = find_network(read_entries(file), [LAYOUTS[layout]], source)
    if network is None:
        raise UserError(
            f"{source} does not hold the model that its {CONFIG} describes: it lacks "
            f"{' or '.join(LAYOUTS[layout].marks)}. Give each model a folder of its own."
        )
    with _checked(source):
        if "architecture" not in settings:
            network = network._replace(fields=network.fields | _architecture_fields(settings, network))
        earlier = release_02.read_fields(settings, file.parent)
        try:
            if "architecture" in settings:
                weights = network.weights(_timm_fields(settings, network.fields))
            else:
                weights = _with_processor(settings, network, file.parent)
        except UnsupportedSetting:
            if reopening and earlier:
                return network.weights(earlier)
            raise
    weights.earlier_config = dataclasses.replace(weights.config, **earlier) if earlier else None
    return weights


@contextlib.contextmanager
def _checked(source: str) -> Iterator[None]:
    """Turns the errors that a model's settings can cause into messages."""
    try:
        yield
    except UserError:
        raise
    except UnsupportedSetting as error:
        raise UserError(f"{source} {error}. {WAY_OUT}") from error
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"The settings of {source} are damaged: {error} is missing or wrong.") from error


def _timm_fields(settings: Settings, found: Fields) -> Fields:
    arguments = settings.get("model_args") or {}
    for name, value in arguments.items():
        if not _TIMM_ARGUMENTS.fullmatch(name):
            raise UnsupportedSetting(f"model_args.{name}", value, "timm's default")
    view = settings.get("pretrained_cfg", settings)
    fields = preprocessing.from_timm(view)
    if arguments.get("img_size"):
        size = preprocessing.square_side("model_args.img_size", arguments["img_size"])
        fields["image_size"] = size if view.get("fixed_input_size") else fields["image_size"]
    poolings = {"": found.get("pooling", "mean"), "avg": found.get("pooling", "mean")}
    if "heads" in found:
        fields["heads"] = arguments.get("num_heads") or _TIMM_HEADS[settings["architecture"].split("_")[1]]
        if "quickgelu" in settings["architecture"]:
            fields["activation"] = "usual"
        poolings["token"] = "two_tokens" if found["pooling"] == "two_tokens" else "token"
        poolings["avg"] = "mean_then_norm" if found["pooling"] == "mean_then_norm" else "mean"
    pool = arguments.get("global_pool") or settings.get("global_pool") or ""
    if pool not in poolings:
        raise UnsupportedSetting("global_pool", pool, " or ".join(filter(None, poolings)))
    return fields | {"pooling": poolings[pool]}


def _architecture_fields(settings: Settings, network: Network) -> Fields:
    """Returns what the config of a model of transformers says of its architecture."""
    model, vision = MODEL_TYPES[settings["model_type"]], _vision(settings)
    return _transformer_fields(vision, model) if model.activation else _convolutional_fields(vision, network)


def _with_processor(settings: Settings, network: Network, folder: epath.Path) -> Weights:
    """Returns the weights of a model of transformers, with the preprocessing of its image processor."""
    # transformers 5 saves the settings of a processor that also reads text in one file, which comes first.
    stored = optional_settings(folder / PROCESSOR).get("image_processor")
    stored = stored or optional_settings(folder / PREPROCESSOR)
    processor = MODEL_TYPES[settings["model_type"]].processor
    weights = network.weights(preprocessing.from_transformers(stored, processor, network.fields))
    if not stored:
        weights.note = f"has no {PREPROCESSOR}, so fsljax assumes {preprocessing.describe(weights.config)}."
    return weights


def _vision(settings: Settings) -> Settings:
    """Returns the settings of the image encoder, which a model with a text encoder keeps apart."""
    return settings.get("vision_config_dict") or settings.get("vision_config") or settings


def _transformer_fields(settings: Settings, model: ModelType) -> Fields:
    preprocessing.square_side("image_size", settings.get("image_size", preprocessing.USUAL_SIZE))
    epsilon = settings.get("layer_norm_eps", model.epsilon)
    activation = ACTIVATIONS.get(settings["hidden_act"]) if "hidden_act" in settings else model.activation
    if activation is None:
        raise UnsupportedSetting("hidden_act", settings["hidden_act"], " or ".join(ACTIVATIONS))
    # The numbers are transformers' defaults, which a config may leave out.
    return {
        "widths": (settings.get("hidden_size", 768),) * settings.get("num_hidden_layers", 12),
        "heads": settings.get("num_attention_heads", 12),
        "epsilon": 0.0 if epsilon == model.epsilon else epsilon,
        "activation": "usual" if activation == model.activation else activation,
    }


def _convolutional_fields(settings: Settings, network: Network) -> Fields:
    depths = list(network.fields["depths"])
    if settings.get("depths", depths) != depths:
        raise UnsupportedSetting("depths", settings["depths"], f"those of its tensors, {depths}")
    return {"epsilon": settings.get("layer_norm_eps", 1e-12)} if network.layout is LAYOUTS["convnext"] else {}
