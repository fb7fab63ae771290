"""Recognises the networks of torchvision, timm and transformers by the names of their tensors."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fsljax.core.errors import UserError
from fsljax.models import BackboneConfig
from fsljax.weights import architectures, names, preprocessing
from fsljax.weights.architectures import Fields, StateDict
from fsljax.weights.tensors import WAY_OUT, Tensors, Weights

FAMILIES = "a ResNet, ConvNeXt, ViT, DeiT, DINOv2, CLIP or SigLIP"


class TensorLayout(NamedTuple):
    """Describes how one library stores one family of networks."""

    marks: tuple[str, ...]  # The names of tensors that identify the layout, together.
    rules: Sequence[names.RenameRule]
    describe: Callable[[StateDict], Fields]
    usual: (
        Fields  # The preprocessing to assume if no file gives it. A transformer's size comes from its grid.
    )
    aliases: Sequence[names.RenameRule] = ()


# Where the marks of two layouts fit, the earlier one is meant.
LAYOUTS = {
    "torchvision_resnet": TensorLayout(
        ("layer1.0.conv1.weight", "conv1.weight", "bn1.running_mean"),
        names.TORCHVISION,
        architectures.resnet_fields,
        preprocessing.TORCHVISION,
    ),
    "sequential_resnet": TensorLayout(
        ("4.0.conv1.weight", "0.weight", "1.running_mean"),
        names.SEQUENTIAL_RESNET,
        architectures.resnet_fields,
        preprocessing.TORCHVISION,
    ),
    "torchvision_convnext": TensorLayout(
        ("features.1.0.layer_scale",),
        names.TORCHVISION_CONVNEXT,
        architectures.convnext_fields,
        preprocessing.TORCHVISION,
    ),
    "torchvision_vit": TensorLayout(
        ("class_token", "encoder.pos_embedding"),
        names.TORCHVISION_VIT,
        architectures.torchvision_vit_fields,
        preprocessing.TORCHVISION,
        names.TORCHVISION_VIT_ALIASES,
    ),
    "timm_convnext": TensorLayout(
        ("stages.0.blocks.0.conv_dw.weight",),
        names.TIMM_CONVNEXT,
        architectures.convnext_fields,
        preprocessing.TIMM,
    ),
    "timm_vit": TensorLayout(
        ("cls_token", "pos_embed", "patch_embed.proj.weight"),
        names.TIMM_VIT,
        architectures.timm_vit_fields,
        preprocessing.TIMM,
        names.TIMM_VIT_ALIASES,
    ),
    "resnet": TensorLayout(
        ("embedder.embedder.convolution.weight",),
        names.RESNET,
        architectures.resnet_fields,
        preprocessing.RESNET,
    ),
    "convnext": TensorLayout(
        ("encoder.stages.0.layers.0.dwconv.weight",),
        names.CONVNEXT,
        architectures.convnext_fields,
        preprocessing.DINOV2,
    ),
    "dinov2": TensorLayout(
        ("embeddings.cls_token", "encoder.layer.0.layer_scale1.lambda1"),
        names.DINOV2,
        architectures.dinov2_fields,
        preprocessing.DINOV2,
        names.DINOV2_ALIASES,
    ),
    "vit": TensorLayout(
        ("embeddings.cls_token",), names.VIT, architectures.vit_fields, preprocessing.VIT, names.VIT_ALIASES
    ),
    "clip": TensorLayout(
        ("embeddings.class_embedding",), names.CLIP, architectures.clip_fields, preprocessing.CLIP
    ),
    "siglip": TensorLayout(
        ("embeddings.patch_embedding.weight",),
        names.SIGLIP,
        architectures.siglip_fields,
        preprocessing.SIGLIP,
    ),
}


class Network(NamedTuple):
    """A network that was found in a file, with the config that its tensors and its layout suggest."""

    fields: Fields
    tensors: Tensors
    layout: TensorLayout
    place: str  # The entry of the file, and the prefix of the tensors' names.

    def weights(self, fields: Fields, note: str = "") -> Weights:
        """Returns the weights, with `fields` in place of the suggested ones."""
        return Weights(BackboneConfig(**self.fields | fields), self.tensors, self.layout.rules, note=note)


def find_network(entries: dict[str, Tensors], layouts: Sequence[TensorLayout], source: str) -> Network | None:
    """Returns the first network in a file's `entries` that has one of the layouts, if there is any."""
    for entry, state in entries.items():
        for layout in layouts:
            if (prefix := find_prefix(state, layout.marks)) is not None:
                beside = without_prefix(state, re.sub(r"[^.]*\.$", "", prefix))
                try:
                    found = StateDict(_respelled(without_prefix(state, prefix), layout), layout.rules, beside)
                    fields = layout.describe(found)
                except (LookupError, ValueError) as error:
                    raise UserError(
                        f"{source} is not a whole network that fsljax knows: {error} is missing or wrong. "
                        f"{WAY_OUT}"
                    ) from error
                size = fields.get("patch", 0) * fields.get("grid", 0) or preprocessing.USUAL_SIZE
                place = " ".join(filter(None, [entry, prefix and f"{prefix}*"]))
                return Network({"image_size": size} | layout.usual | fields, found.tensors, layout, place)
    return None


def read_state_dict(entries: dict[str, Tensors], source: str) -> Weights | None:
    """Reads a network that comes with no config, or returns None if the file has none that fsljax knows."""
    network = find_network(entries, list(LAYOUTS.values()), source)
    if network is None:
        return None
    config = network.weights({}).config
    heads = f"{config.heads} attention heads, " if config.heads else ""
    place = f" (under {network.place})" if network.place else ""
    note = (
        f"holds a {config.name}{place} but no settings, so fsljax assumes {heads}"
        f"{preprocessing.describe(config)}. For others, put the model's config.json beside it."
    )
    return network.weights({}, note)


def find_prefix(state: Tensors, marks: Sequence[str]) -> str | None:
    """Returns the prefix, such as `module.`, under which `state` has all the `marks`, or else None.

    A file may hold both `backbone.` and the momentum encoder `backbone_m.`. The shortest prefix is taken.
    """
    prefixes = [name.removesuffix(marks[0]) for name in state if f".{name}".endswith(f".{marks[0]}")]
    return min((p for p in prefixes if all(p + mark in state for mark in marks)), key=len, default=None)


def without_prefix(state: Tensors, prefix: str) -> Tensors:
    """Returns the tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def _respelled(tensors: Tensors, layout: TensorLayout) -> Tensors:
    """Applies a layout's aliases, and splits or joins the projections that fsljax stores otherwise."""
    result = {}
    for name, value in tensors.items():
        if fused := re.fullmatch(r"(.*\.)(?:qkv\.|in_proj_)(weight|bias)", name):
            for letter, part in zip("qkv", np.split(value, 3), strict=True):
                result[f"{fused[1]}{letter}_proj.{fused[2]}"] = part
        elif ".gate_proj." in name:
            up = tensors[name.replace("gate_proj", "up_proj")]
            result[name.replace("gate_proj", "fc1")] = np.concatenate([value, up])
        elif ".up_proj." not in name:
            result[names.renamed(name, layout.aliases)] = value
    return result
