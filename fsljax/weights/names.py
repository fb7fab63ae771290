"""What each PyTorch code base calls our tensors. Rules apply in order, each to the last one's result."""

import re
from collections.abc import Callable, Sequence

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

_STEM: list[Rule] = [(r"^(conv|bn)\.", r"\g<1>1.")]
_DOWNSAMPLE: list[Rule] = [("shortcut_bn", "downsample.1"), ("shortcut", "downsample.0")]

TORCHVISION: list[Rule] = [(r"^groups\.(\d)", lambda m: f"layer{int(m[1]) + 1}"), *_STEM, *_DOWNSAMPLE]
RESNET12: list[Rule] = [(r"^blocks\.(\d)", lambda m: f"layer{int(m[1]) + 1}"), *_DOWNSAMPLE]
RESNET12_NESTED: list[Rule] = [*RESNET12, (r"^layer\d", r"\g<0>.0")]
WRN: list[Rule] = [
    (r"^groups\.(\d)", lambda m: f"block{int(m[1]) + 1}.layer"),
    *_STEM,
    ("shortcut", "convShortcut"),
]
TRUNK_CONV4: list[Rule] = [("^blocks", "trunk"), ("conv", "C"), ("bn", "BN")]
TRUNK_RESNET18: list[Rule] = [
    ("^conv", "trunk.0"),
    ("^bn", "trunk.1"),
    (r"^groups\.(\d)\.(\d)", lambda m: f"trunk.{4 + 2 * int(m[1]) + int(m[2])}"),
    ("shortcut_bn", "BNshortcut"),
    ("conv", "C"),
    ("bn", "BN"),
]
DINOV2: list[Rule] = [
    (r"^embedding\.token", "embeddings.cls_token"),
    (r"^embedding\.positions", "embeddings.position_embeddings"),
    (r"^embedding\.", "embeddings.patch_embeddings.projection."),
    ("^blocks", "encoder.layer"),
    ("query|key|value", r"attention.attention.\g<0>"),
    (r"\.out\.", ".attention.output.dense."),
    (r"gain(\d)", r"layer_scale\1.lambda1"),
    (r"fc\d", r"mlp.\g<0>"),
    ("^norm", "layernorm"),
]
DINOV2_SWIGLU: list[Rule] = [*DINOV2, ("fc1", "weights_in"), ("fc2", "weights_out")]


def torch_name(name: str, rules: Sequence[Rule]) -> str:
    module, _, leaf = name.rpartition(".")
    name = f"{module}.{LEAVES.get(leaf, leaf)}"
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
