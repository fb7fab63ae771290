"""Reads a network's architecture from the shapes of its tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsljax.models import resnet
from fsljax.weights.names import RenameRule, torch_name
from fsljax.weights.tensors import Tensors

Fields = dict[str, Any]  # Values of fields of `BackboneConfig`, by name.

_HEAD_WIDTH = 64  # Every standard transformer has this many channels in a head, except for the next ones.
_SIXTEEN_HEADS = (1152, 1280, 1408, 1664)


class StateDict:
    """A network's PyTorch tensors, which are looked up by fsljax's names but keep PyTorch's axes."""

    def __init__(self, tensors: Tensors, rules: Sequence[RenameRule], beside: Tensors):
        self.tensors, self.rules = tensors, rules
        self.beside = beside  # The tensors of the module that holds the network, such as its head.

    def __contains__(self, name: str) -> bool:
        return torch_name(name, self.rules) in self.tensors

    def __getitem__(self, name: str) -> np.ndarray:
        return self.tensors[torch_name(name, self.rules)]

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        self.tensors[torch_name(name, self.rules)] = value

    def count(self, pattern: str) -> int:
        """Returns how many tensors in a row have the name `pattern`, with 0, 1, 2 and so on for its `{}`."""
        return next(index for index in itertools.count() if pattern.format(index) not in self)


def resnet_fields(state: StateDict) -> Fields:
    block: type[resnet.Residual] = resnet.Bottleneck if "groups.0.0.conv3.kernel" in state else resnet.Basic
    last = "conv3.kernel" if block is resnet.Bottleneck else "conv2.kernel"
    widths, depths = _stages(state, last)
    name, usual = resnet.resnet_name(block, depths), widths[0] // block.expansion
    stem, inner = len(state["conv.kernel"]), len(state["groups.0.0.conv1.kernel"])
    return {
        "name": name,
        "widths": widths,
        "depths": depths,
        "stem": 0 if stem == usual else stem,
        "hidden": 0 if inner == usual else inner,
    }


def convnext_fields(state: StateDict) -> Fields:
    widths, depths = _stages(state, "kernel")
    return {"name": "convnext", "widths": widths, "depths": depths, "pooling": "mean_then_norm"}


def _stages(state: StateDict, tensor: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns each stage's width and depth. Every block has a `tensor` whose length is its width."""
    groups = range(max(state.count(f"groups.{{}}.0.{tensor}"), 1))
    widths = tuple(len(state[f"groups.{group}.0.{tensor}"]) for group in groups)
    return widths, tuple(state.count(f"groups.{group}.{{}}.{tensor}") for group in groups)


def vit_fields(state: StateDict) -> Fields:
    """Describes a transformer. No tensor shows the number of heads, so this gives the usual number."""
    width, _, patch, _ = state["embedding.kernel"].shape
    hidden = state["blocks.0.fc2.kernel"].shape[1]
    registers = state["embedding.registers"].shape[1] if "embedding.registers" in state else 0
    grid = math.isqrt(state["embedding.positions"].size // width)  # Rounding down leaves out other tokens.
    if "embedding.token" in state:
        _keep_one_leading_position(state, width, grid)
    return {
        "name": "vit",
        "widths": (width,) * state.count("blocks.{}.norm1.scale"),
        "pooling": "two_tokens" if "distillation_classifier.weight" in state.beside else "token",
        "heads": 16 if width in _SIXTEEN_HEADS else max(width // _HEAD_WIDTH, 1),
        "patch": patch,
        "grid": grid,
        "hidden": hidden,
        "swiglu": len(state["blocks.0.fc1.kernel"]) == 2 * hidden,
        "layer_scale": "blocks.0.gain1" in state,
        "registers": registers,
    }


def _keep_one_leading_position(state: StateDict, width: int, grid: int) -> None:
    """Leaves the class token as the only token with a position that is no patch, without changing any sum.

    DeiT III stores no position for the class token, and DeiT also stores one for its distillation token.
    """
    positions = state["embedding.positions"].reshape(-1, width).astype(np.float32)
    leading, patches = np.split(positions, [len(positions) - grid**2])
    if len(leading) > 1:
        if "embedding.registers" not in state or state["embedding.registers"].size != leading[1:].size:
            raise ValueError("a square grid of position embeddings")
        state["embedding.registers"] = state["embedding.registers"] + leading[1:]
    first = leading[:1] if len(leading) else np.zeros_like(patches[:1])
    state["embedding.positions"] = np.concatenate([first, patches])


def dinov2_fields(state: StateDict) -> Fields:
    fields: Fields = vit_fields(state) | {"name": "dinov2", "layer_scale": False}
    head = state.beside.get("classifier.weight")
    if head is not None and head.shape[-1] == 2 * fields["widths"][0]:
        fields["pooling"] = "token_and_mean"
    return fields | {"antialias": fields["registers"] > 0}


def siglip_fields(state: StateDict) -> Fields:
    pooling = "mean" if "classifier.weight" in state.beside else "token"
    return vit_fields(state) | {"name": "siglip", "pooling": pooling}


def clip_fields(state: StateDict) -> Fields:
    """Describes CLIP's image encoder, and adds zeros for the biases that its two projections lack."""
    fields: Fields = vit_fields(state) | {"name": "clip"}
    if "embedding.bias" not in state:
        state["embedding.bias"] = np.zeros(fields["widths"][0])
    if (projection := state.beside.get("visual_projection.weight")) is not None:
        state["projection.kernel"], state["projection.bias"] = projection, np.zeros(len(projection))
        return fields | {"projection": len(projection)}
    return fields | ({"pooling": "mean_without_norm"} if "classifier.weight" in state.beside else {})


def timm_vit_fields(state: StateDict) -> Fields:
    """Describes a transformer of timm, which stores CLIP's with its own names too."""
    if distilled := "dist_token" in state.tensors:
        state["embedding.registers"] = state.tensors["dist_token"]
    if "embedding.norm.scale" in state:
        fields = clip_fields(state) | {"activation": "gelu", "pooling": "token"}
    else:
        fields = vit_fields(state) | {"epsilon": 1e-6}
    if "fc_norm.weight" in state.tensors:  # This norm follows the pooling, and replaces the usual one.
        fields["pooling"] = "mean_then_norm"
        state["norm.scale"] = state.tensors["fc_norm.weight"]
        state["norm.bias"] = state.tensors["fc_norm.bias"]
    if distilled:
        fields["pooling"] = "two_tokens"
    return fields | {"antialias": True}


def torchvision_vit_fields(state: StateDict) -> Fields:
    return vit_fields(state) | {"epsilon": 1e-6}
