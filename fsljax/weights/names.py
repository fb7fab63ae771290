"""Translates fsljax's tensor names into those of each PyTorch code base.

A rule is a regular expression and its replacement. Rules apply in order, each to the result of the last.
Where a network is stored under several spellings, its aliases first turn the stored names into one of them.
"""

import re
from collections.abc import Callable, Sequence

RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]

LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

_STEM: list[RenameRule] = [(r"^(conv|bn)\.", r"\g<1>1.")]
_DOWNSAMPLE: list[RenameRule] = [("shortcut_bn", "downsample.1"), ("shortcut", "downsample.0")]

TORCHVISION: list[RenameRule] = [(r"^groups\.(\d)", lambda m: f"layer{int(m[1]) + 1}"), *_STEM, *_DOWNSAMPLE]
# A ResNet without its head, made as `nn.Sequential(*list(resnet.children())[:-1])`.
SEQUENTIAL_RESNET: list[RenameRule] = [
    *TORCHVISION,
    ("^conv1", "0"),
    ("^bn1", "1"),
    (r"^layer(\d)", lambda m: str(int(m[1]) + 3)),
]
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
    (r"^embedding\.registers", "embeddings.register_tokens"),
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
DINOV2: list[RenameRule] = [*_TRANSFORMER, (r"gain(\d)", r"layer_scale\1.lambda1"), (r"fc\d", r"mlp.\g<0>")]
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
CLIP: list[RenameRule] = [
    (r"^embedding\.token", "embeddings.class_embedding"),
    (r"^embedding\.norm", "pre_layrnorm"),
    ("^projection", "visual_projection"),
    *SIGLIP,
]
TIMM_VIT: list[RenameRule] = [
    (r"^embedding\.token", "cls_token"),
    (r"^embedding\.registers", "reg_token"),
    (r"^embedding\.positions", "pos_embed"),
    (r"^embedding\.norm", "norm_pre"),
    (r"^embedding\.", "patch_embed.proj."),
    ("query|key|value", lambda m: f"attn.{m[0][0]}_proj"),
    (r"\.out\.", ".attn.proj."),
    (r"fc\d", r"mlp.\g<0>"),
    (r"gain(\d)", r"ls\1.gamma"),
]
TORCHVISION_VIT: list[RenameRule] = [
    (r"^embedding\.token", "class_token"),
    (r"^embedding\.positions", "encoder.pos_embedding"),
    (r"^embedding\.", "conv_proj."),
    (r"^blocks\.", "encoder.layers.encoder_layer_"),
    ("query|key|value", lambda m: f"self_attention.{m[0][0]}_proj"),
    (r"\.out\.", ".self_attention.out_proj."),
    (r"fc(\d)", r"mlp.linear_\1"),
    (r"norm(\d)", r"ln_\1"),
    ("^norm", "encoder.ln"),
]
CONVNEXT: list[RenameRule] = [
    (r"^downsamples\.0", "embeddings.patch_embeddings"),
    (r"^downsample_norms\.0", "embeddings.norm"),
    (r"^downsamples\.(\d)", r"encoder.stages.\1.downsampling_layer.1"),
    (r"^downsample_norms\.(\d)", r"encoder.stages.\1.downsampling_layer.0"),
    (r"^(groups\.\d\.\d+)\.(weight|bias)", r"\1.dwconv.\2"),
    (r"^groups\.(\d)", r"encoder.stages.\1.layers"),
    ("fc", "pwconv"),
    ("gain", "layer_scale_parameter"),
    ("norm", "layernorm"),
]
TIMM_CONVNEXT: list[RenameRule] = [
    (r"^downsamples\.0", "stem.0"),
    (r"^downsample_norms\.0", "stem.1"),
    (r"^downsamples\.(\d)", r"stages.\1.downsample.1"),
    (r"^downsample_norms\.(\d)", r"stages.\1.downsample.0"),
    (r"^(groups\.\d\.\d+)\.(weight|bias)", r"\1.conv_dw.\2"),
    (r"^groups\.(\d)", r"stages.\1.blocks"),
    (r"fc\d", r"mlp.\g<0>"),
    ("gain", "gamma"),
    ("^norm", "head.norm"),
]
TORCHVISION_CONVNEXT: list[RenameRule] = [
    (r"^downsamples\.0", "features.0.0"),
    (r"^downsample_norms\.0", "features.0.1"),
    (r"^downsamples\.(\d)", lambda m: f"features.{2 * int(m[1])}.1"),
    (r"^downsample_norms\.(\d)", lambda m: f"features.{2 * int(m[1])}.0"),
    (r"^(groups\.\d\.\d+)\.(weight|bias)", r"\1.block.0.\2"),
    (r"^groups\.(\d)", lambda m: f"features.{2 * int(m[1]) + 1}"),
    ("^norm", "classifier.0"),
    ("norm", "block.2"),
    ("fc1", "block.3"),
    ("fc2", "block.5"),
    ("gain", "layer_scale"),
]

# transformers 5 has these names in a `state_dict`, though `save_pretrained` writes the earlier ones.
DINOV2_ALIASES: list[RenameRule] = [
    (r"attention\.q_proj", "attention.attention.query"),
    (r"attention\.k_proj", "attention.attention.key"),
    (r"attention\.v_proj", "attention.attention.value"),
    (r"attention\.o_proj", "attention.output.dense"),
    ("weights_in", "fc1"),
    ("weights_out|down_proj", "fc2"),
]
VIT_ALIASES: list[RenameRule] = [
    *DINOV2_ALIASES,
    (r"^layers\.", "encoder.layer."),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    ("distillation_token", "register_tokens"),
]
TIMM_VIT_ALIASES: list[RenameRule] = [("^register_tokens", "reg_token")]
TORCHVISION_VIT_ALIASES: list[RenameRule] = [(r"mlp\.0", "mlp.linear_1"), (r"mlp\.3", "mlp.linear_2")]


def torch_name(name: str, rules: Sequence[RenameRule]) -> str:
    """Returns the PyTorch name of the tensor that fsljax calls `name`."""
    module, _, leaf = name.rpartition(".")
    return renamed(f"{module}.{LEAVES.get(leaf, leaf)}", rules)


def renamed(name: str, rules: Sequence[RenameRule]) -> str:
    """Applies each of the rules to a name."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
