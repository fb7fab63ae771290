"""Translates fsljax's tensor names into those of each PyTorch code base.

A rule is a regular expression and its replacement. Rules apply in order, each to the result of the last.
"""

import re
from collections.abc import Callable, Sequence

RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]

LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

_STEM: list[RenameRule] = [(r"^(conv|bn)\.", r"\g<1>1.")]
_DOWNSAMPLE: list[RenameRule] = [("shortcut_bn", "downsample.1"), ("shortcut", "downsample.0")]

TORCHVISION: list[RenameRule] = [(r"^groups\.(\d)", lambda m: f"layer{int(m[1]) + 1}"), *_STEM, *_DOWNSAMPLE]
RESNET12: list[RenameRule] = [(r"^blocks\.(\d)", lambda m: f"layer{int(m[1]) + 1}"), *_DOWNSAMPLE]
RESNET12_NESTED: list[RenameRule] = [*RESNET12, (r"^layer\d", r"\g<0>.0")]
WRN: list[RenameRule] = [
    (r"^groups\.(\d)", lambda m: f"block{int(m[1]) + 1}.layer"),
    *_STEM,
    ("shortcut", "convShortcut"),
]
TRUNK_CONV4: list[RenameRule] = [("^blocks", "trunk"), ("conv", "C"), ("bn", "BN")]
TRUNK_RESNET18: list[RenameRule] = [
    ("^conv", "trunk.0"),
    ("^bn", "trunk.1"),
    (r"^groups\.(\d)\.(\d)", lambda m: f"trunk.{4 + 2 * int(m[1]) + int(m[2])}"),
    ("shortcut_bn", "BNshortcut"),
    ("conv", "C"),
    ("bn", "BN"),
]
RESNET: list[RenameRule] = [
    (r"^(conv|bn)\.", r"embedder.embedder.\1."),
    (r"^groups\.(\d)", r"encoder.stages.\1.layers"),
    (r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}"),
    (r"shortcut\.", "shortcut.conv."),
    ("shortcut_bn", "shortcut.bn"),
    ("conv", "convolution"),
    ("bn", "normalization"),
]
_TRANSFORMER: list[RenameRule] = [
    (r"^embedding\.token", "embeddings.cls_token"),
    (r"^embedding\.positions", "embeddings.position_embeddings"),
    (r"^embedding\.", "embeddings.patch_embeddings.projection."),
    ("^blocks", "encoder.layer"),
    ("query|key|value", r"attention.attention.\g<0>"),
    (r"\.out\.", ".attention.output.dense."),
    ("^norm", "layernorm"),
]
VIT: list[RenameRule] = [
    *_TRANSFORMER,
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("fc1", "intermediate.dense"),
    ("fc2", "output.dense"),
]
SIGLIP: list[RenameRule] = [
    (r"^embedding\.positions", "embeddings.position_embedding.weight"),
    (r"^embedding\.", "embeddings.patch_embedding."),
    ("^blocks", "encoder.layers"),
    ("query|key|value", lambda m: f"self_attn.{m[0][0]}_proj"),
    (r"\.out\.", ".self_attn.out_proj."),
    (r"fc\d", r"mlp.\g<0>"),
    (r"^head\.self_attn", "head.attention"),
    (r"^head\.norm2", "head.layernorm"),
    (r"norm\d", r"layer_\g<0>"),
    ("^norm", "post_layernorm"),
]
DINOV2: list[RenameRule] = [*_TRANSFORMER, (r"gain(\d)", r"layer_scale\1.lambda1"), (r"fc\d", r"mlp.\g<0>")]
DINOV2_SWIGLU: list[RenameRule] = [*DINOV2, ("fc1", "weights_in"), ("fc2", "weights_out")]


def torch_name(name: str, rules: Sequence[RenameRule]) -> str:
    """Returns the PyTorch name of the tensor that fsljax calls `name`."""
    module, _, leaf = name.rpartition(".")
    name = f"{module}.{LEAVES.get(leaf, leaf)}"
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
